import { hash } from 'node:crypto';
import { readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { isJsonObject, readJsonFile } from '../common/json/json-file.ts';
import { CONFIG_FILE } from './read-model-spec.ts';
import { openSafetensors } from './weights/safetensors.ts';
import { getElementCount } from './weights/tensor-bytes.ts';

/** What a model listing shows about a checkpoint. */
export interface CheckpointSummary {
  readonly modelType: string;
  /** The size of the weight files. */
  readonly byteCount: number;
  readonly modifiedMs: number;
  /** Identifies the config and the files' size and time. It does not hash the weights. */
  readonly digest: string;
  /** Undefined for a quantized checkpoint, whose tensors pack several parameters into one element. */
  readonly parameterCount: number | undefined;
  /** The quantization method, or else the type of the largest tensor. */
  readonly weightType: string;
}

/** Reads only config.json and the safetensors headers. A custom runner's directory may have neither. */
export function readCheckpointSummary(directory: string): CheckpointSummary {
  const config = readJsonFile(join(directory, CONFIG_FILE), { optional: true });
  const files = readdirSync(directory)
    .filter((name) => /^model.*\.safetensors$/.test(name))
    .flatMap((name) => statSync(join(directory, name), { throwIfNoEntry: false }) ?? []);
  const byteCount = files.reduce((sum, { size }) => sum + size, 0);
  const modifiedMs = Math.max(0, ...files.map(({ mtimeMs }) => mtimeMs));
  const { quantization_config: quantization } = config;
  return {
    modelType: String(config.model_type ?? 'unknown'),
    byteCount,
    modifiedMs,
    digest: hash('sha256', JSON.stringify([config, byteCount, modifiedMs])),
    ...(isJsonObject(quantization) || files.length === 0
      ? { parameterCount: undefined, weightType: String(Object(quantization).quant_method ?? '') }
      : summarizeTensors(directory)),
  };
}

function summarizeTensors(directory: string): Pick<CheckpointSummary, 'parameterCount' | 'weightType'> {
  let [parameterCount, maxElementCount, weightType] = [0, 0, ''];
  for (const tensor of openSafetensors(directory).values()) {
    if (!('shape' in tensor)) continue;
    const elementCount = getElementCount(tensor.shape);
    parameterCount += elementCount;
    if (elementCount > maxElementCount) [maxElementCount, weightType] = [elementCount, tensor.type];
  }
  return { parameterCount, weightType };
}
