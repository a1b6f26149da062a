import { createHash } from 'node:crypto';
import { FLOAT_BYTES, fromFloat32 } from './float-types.ts';
import type { StoredTensor } from './stored-tensor.ts';
import { getTensorBytes } from './tensor-bytes.ts';

export interface UniformDistribution {
  readonly mean: number;
  /** The standard deviation. */
  readonly deviation: number;
}

const LEVEL_BITS = 12;
const LEVEL_COUNT = 1 << LEVEL_BITS;

/**
 * The bytes of a tensor whose values depend only on `seed` and its name. Each xorshift step samples two of
 * `LEVEL_COUNT` pre-encoded values, so that billions of elements take seconds.
 */
export function createRandomValues(
  { name, type, shape }: Omit<StoredTensor, 'read'>,
  { mean, deviation }: UniformDistribution,
  seed: number,
): Uint8Array {
  const getLevel = (index: number) => mean + deviation * Math.sqrt(12) * ((index + 0.5) / LEVEL_COUNT - 0.5);
  const unencoded = Float32Array.from({ length: LEVEL_COUNT }, (_, index) => getLevel(index));
  const ElementArray = type === 'f32' ? Uint32Array : Uint16Array;
  const levels = new ElementArray(fromFloat32(type, unencoded).buffer as ArrayBuffer);
  const byteCount = getTensorBytes(type, shape);
  const values = new ElementArray(2 * Math.ceil(byteCount / FLOAT_BYTES[type] / 2));
  let state = createHash('sha256').update(`${seed} ${name}`).digest().readInt32LE() | 1;
  for (let i = 0; i < values.length; i += 2) {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    values[i] = levels[state >>> (32 - LEVEL_BITS)]!;
    values[i + 1] = levels[state & (LEVEL_COUNT - 1)]!;
  }
  return new Uint8Array(values.buffer, 0, byteCount);
}
