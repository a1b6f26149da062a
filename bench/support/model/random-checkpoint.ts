import { appendFileSync, mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import type { JsonObject } from '../../../src/common/json/json-file.ts';
import { ConfigReader } from '../../../src/model/config-reader.ts';
import type { ModelSpec } from '../../../src/model/model-spec.ts';
import { CONFIG_FILE, createModelSpec } from '../../../src/model/read-model-spec.ts';
import { createRandomValues } from '../../../src/model/weights/random-values.ts';
import { MAX_IO_BYTES, SHARD_INDEX_FILE, WEIGHTS_FILE } from '../../../src/model/weights/safetensors.ts';
import type { FloatType, StoredTensor } from '../../../src/model/weights/stored-tensor.ts';
import { getTensorBytes } from '../../../src/model/weights/tensor-bytes.ts';
import { createByteTokenizerFiles } from './byte-tokenizer.ts';
import { getVariedOutputGain, getWeightDistribution } from './weight-distribution.ts';

export interface RandomCheckpointOptions {
  readonly seed?: number;
  readonly type?: FloatType;
  /** The maximum shard size, unless a single tensor exceeds it. Sharding does not change the values. */
  readonly shardBytes?: number;
  /** Rescales a few tensors, so that the generated text is varied. See `getVariedOutputGain`. */
  readonly hasVariedOutput?: boolean;
  /** For `count` processes that write one checkpoint together: this call writes only the files of worker `index`. */
  readonly worker?: { readonly index: number; readonly count: number };
}

/** Writes a servable checkpoint directory with seeded weights. `config` is the content of its config.json. */
export function writeRandomCheckpoint(
  directory: string,
  config: JsonObject,
  {
    seed = 0,
    type = 'bf16',
    shardBytes = Number.POSITIVE_INFINITY,
    hasVariedOutput = false,
    worker = { index: 0, count: 1 },
  }: RandomCheckpointOptions = {},
): void {
  const tensors: StoredTensor[] = [];
  const spec: ModelSpec = createModelSpec(new ConfigReader(config, CONFIG_FILE), (names, shape) => {
    const tensor: StoredTensor = {
      name: config.text_config ? names[0]!.replace(/^model\./, 'model.language_model.') : names[0]!,
      type,
      shape,
      read() {
        const { mean, deviation } = getWeightDistribution(tensor, spec);
        const gain = hasVariedOutput ? getVariedOutputGain(tensor, spec) : 1;
        return createRandomValues(tensor, { mean: gain * mean, deviation: gain * deviation }, seed);
      },
    };
    tensors.push(tensor);
    return tensor;
  });
  mkdirSync(directory, { recursive: true });
  const shards = assignFileNames(splitIntoShards(tensors, shardBytes));
  for (const [index, { file, tensors }] of shards.entries()) {
    if (index % worker.count === worker.index) writeSafetensors(join(directory, file), tensors);
  }
  if (worker.index > 0) return;
  const weightMap = Object.fromEntries(shards.flatMap(({ file, tensors }) => tensors.map(({ name }) => [name, file])));
  const files = {
    [CONFIG_FILE]: config,
    ...createByteTokenizerFiles(spec.vocabularySize),
    ...(shards.length > 1 && { [SHARD_INDEX_FILE]: { metadata: {}, weight_map: weightMap } }),
  };
  for (const [file, json] of Object.entries(files)) writeFileSync(join(directory, file), JSON.stringify(json));
}

function splitIntoShards(tensors: readonly StoredTensor[], shardBytes: number): StoredTensor[][] {
  const shards: StoredTensor[][] = [];
  let currentShardBytes = 0;
  for (const tensor of tensors) {
    const byteCount = getTensorBytes(tensor.type, tensor.shape);
    if (shards.length === 0 || currentShardBytes + byteCount > shardBytes) {
      shards.push([]);
      currentShardBytes = 0;
    }
    shards.at(-1)!.push(tensor);
    currentShardBytes += byteCount;
  }
  return shards;
}

function assignFileNames(shards: readonly StoredTensor[][]): { file: string; tensors: StoredTensor[] }[] {
  const padNumber = (count: number) => String(count).padStart(5, '0');
  return shards.map((tensors, index) => ({
    file: shards.length > 1 ? `model-${padNumber(index + 1)}-of-${padNumber(shards.length)}.safetensors` : WEIGHTS_FILE,
    tensors,
  }));
}

export function encodeSafetensorsHeader(tensors: readonly Omit<StoredTensor, 'read'>[]): Buffer {
  const header: JsonObject = { __metadata__: { format: 'pt' } };
  let offset = 0;
  for (const { name, type, shape } of tensors) {
    const end = offset + getTensorBytes(type, shape);
    header[name] = { dtype: type.toUpperCase(), shape, data_offsets: [offset, end] };
    offset = end;
  }
  const json = Buffer.from(JSON.stringify(header));
  // Spaces pad the header so that the data is aligned for readers that map the file.
  const headerBytes = Buffer.alloc(8 + 8 * Math.ceil(json.length / 8), ' ');
  headerBytes.writeBigUInt64LE(BigInt(headerBytes.length - 8));
  json.copy(headerBytes, 8);
  return headerBytes;
}

export function writeSafetensors(path: string, tensors: readonly StoredTensor[]): void {
  writeFileSync(path, encodeSafetensorsHeader(tensors));
  for (const tensor of tensors) {
    const bytes = tensor.read();
    for (let chunkOffset = 0; chunkOffset < bytes.length; chunkOffset += MAX_IO_BYTES)
      appendFileSync(path, bytes.subarray(chunkOffset, chunkOffset + MAX_IO_BYTES));
  }
}
