import type { FloatType } from './stored-tensor.ts';

export const FLOAT_BYTES: Readonly<Record<FloatType, number>> = { bf16: 2, f16: 2, f32: 4 };

/** Converts little-endian values losslessly. For f32, the result may share memory with `bytes`. */
export function toFloat32(type: FloatType, bytes: Uint8Array): Float32Array {
  const { buffer, byteOffset, length } = bytes.byteOffset % FLOAT_BYTES[type] === 0 ? bytes : new Uint8Array(bytes);
  if (type === 'f32') return new Float32Array(buffer, byteOffset, length / 4);
  const halves = new Uint16Array(buffer, byteOffset, length / 2);
  const values = new Float32Array(halves.length);
  if (type === 'bf16') {
    const words = new Uint32Array(values.buffer);
    for (let i = 0; i < halves.length; i++) words[i] = halves[i]! << 16;
  } else {
    float16Table ??= Float32Array.from({ length: 0x10000 }, (_, bits) => decodeFloat16(bits));
    for (let i = 0; i < halves.length; i++) values[i] = float16Table[halves[i]!]!;
  }
  return values;
}

let float16Table: Float32Array | undefined;

function decodeFloat16(bits: number): number {
  const sign = bits & 0x8000 ? -1 : 1;
  const exponent = (bits >> 10) & 0x1f;
  const fraction = bits & 0x3ff;
  if (exponent === 0x1f) return fraction ? Number.NaN : sign * Number.POSITIVE_INFINITY;
  return sign * (exponent ? (0x400 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

/** Rounds to nearest, ties to even. For f32, the result shares memory with `values`. */
export function fromFloat32(type: FloatType, values: Float32Array): Uint8Array {
  if (type === 'f32') return new Uint8Array(values.buffer, values.byteOffset, values.byteLength);
  const words = new Uint32Array(values.buffer, values.byteOffset, values.length);
  const halves = new Uint16Array(values.length);
  const encode = type === 'bf16' ? encodeBfloat16 : encodeFloat16;
  for (let i = 0; i < words.length; i++) halves[i] = ((words[i]! >>> 16) & 0x8000) | encode(words[i]! & 0x7fffffff);
  return new Uint8Array(halves.buffer);
}

const F32_INFINITY_BITS = 0x7f800000;

function encodeBfloat16(magnitudeBits: number): number {
  return magnitudeBits > F32_INFINITY_BITS ? 0x7fc0 : shiftRightRoundToEven(magnitudeBits, 16);
}

function encodeFloat16(magnitudeBits: number): number {
  if (magnitudeBits > F32_INFINITY_BITS) return 0x7e00;
  const exponent = (magnitudeBits >>> 23) - 112;
  if (exponent > 0) return Math.min(shiftRightRoundToEven(magnitudeBits - (112 << 23), 13), 0x7c00);
  return exponent < -10 ? 0 : shiftRightRoundToEven((magnitudeBits & 0x7fffff) | 0x800000, 14 - exponent);
}

function shiftRightRoundToEven(bits: number, shift: number): number {
  return (bits + (1 << (shift - 1)) - 1 + ((bits >>> shift) & 1)) >>> shift;
}
