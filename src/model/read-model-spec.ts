import { join } from 'node:path';
import { type JsonObject, readJsonFile } from '../common/json/json-file.ts';
import {
  LM_HEAD_NAME,
  type ModelArchitecture,
  resolveWeight,
  type TensorResolver,
} from './architectures/architecture.ts';
import { gemma3 } from './architectures/gemma3.ts';
import { gemma4, gemma4Unified } from './architectures/gemma4.ts';
import { gptOss } from './architectures/gpt-oss.ts';
import { gpt2 } from './architectures/gpt2.ts';
import { granite, graniteMoe } from './architectures/granite.ts';
import { llama } from './architectures/llama.ts';
import { mistral } from './architectures/mistral.ts';
import { museGlimmer } from './architectures/muse-glimmer.ts';
import { phi3 } from './architectures/phi3.ts';
import { qwen2 } from './architectures/qwen2.ts';
import { qwen3, qwen3Moe } from './architectures/qwen3.ts';
import { qwen3_5, qwen3_5Moe } from './architectures/qwen3-5.ts';
import { qwen4, qwen4Exp, qwen4Moe } from './architectures/qwen4.ts';
import { smollm3 } from './architectures/smollm3.ts';
import { applyConfigOverrides } from './config-overrides.ts';
import { ConfigReader } from './config-reader.ts';
import type { ModelSpec } from './model-spec.ts';
import { readQuantization } from './quantization/read-quantization.ts';
import { normalizeTensorName } from './tensor-names.ts';
import { createTensorResolver } from './tensor-resolver.ts';
import { haveEqualValues } from './weights/compare-tensors.ts';
import { isQuantized } from './weights/quantized-weight.ts';
import type { StoredTensor } from './weights/stored-tensor.ts';

const ARCHITECTURES: readonly ModelArchitecture[] = [
  llama,
  mistral,
  qwen2,
  qwen3,
  qwen3Moe,
  qwen3_5,
  qwen3_5Moe,
  qwen4,
  qwen4Moe,
  qwen4Exp,
  gemma3,
  gemma4,
  gemma4Unified,
  museGlimmer,
  phi3,
  smollm3,
  granite,
  graniteMoe,
  gptOss,
  gpt2,
];

const CLASSIFIER_PATTERN = /Classification|QuestionAnswering|RewardModel/;
const LAYER_PARAMETER_PATTERN = /^layers\.(\d+)\..*\.(?:weight|bias)$/;

export const CONFIG_FILE = 'config.json';

/** A checkpoint's config.json with `--hf-overrides` applied. `name` identifies the checkpoint in error messages. */
export function readModelConfig(directory: string, overrides?: JsonObject, name = directory): ConfigReader {
  const values = applyConfigOverrides(readJsonFile(join(directory, CONFIG_FILE)), overrides);
  return new ConfigReader(values, `${join(name, CONFIG_FILE)}${overrides ? ' with --hf-overrides' : ''}`);
}

/** Validates a checkpoint's config against its tensor headers. Weights are read lazily. `maxModelLength` overrides the default context length. */
export function readModelSpec(directory: string, maxModelLength?: number, configOverrides?: JsonObject): ModelSpec {
  const config = readModelConfig(directory, configOverrides);
  assertSupportedConfig(config, directory);
  const resolveTensor = createTensorResolver(directory, readQuantization(config, directory));
  const baseSpec = createModelSpec(config, resolveTensor, maxModelLength);
  const unusedTensorNames = resolveTensor.listUnusedNames().filter((name) => isLayerParameter(baseSpec, name));
  const spec = unusedTensorNames.length > 0 ? { ...baseSpec, unusedTensorNames } : baseSpec;
  const { tokenEmbedding } = spec;
  if (spec.lmHead !== tokenEmbedding || !resolveTensor.has([LM_HEAD_NAME])) return spec;
  // As in transformers, a stored lm_head that differs from the embeddings overrides tie_word_embeddings.
  const embedding = resolveTensor([tokenEmbedding.name], tokenEmbedding.shape);
  const lmHead = resolveWeight(resolveTensor, [LM_HEAD_NAME], [spec.vocabularySize, spec.hiddenSize]);
  const isTied = lmHead === embedding || (!isQuantized(lmHead) && haveEqualValues(lmHead, embedding));
  return isTied ? spec : { ...spec, lmHead };
}

/** Whether `name` is a decoder layer's weight or bias. Gemma 4 stores redundant ones in the layers that share KV. */
function isLayerParameter({ layers }: ModelSpec, name: string): boolean {
  const layerIndex = LAYER_PARAMETER_PATTERN.exec(normalizeTensorName(name))?.[1];
  if (layerIndex === undefined) return false;
  const mixer = layers[Number(layerIndex)]?.mixer;
  return !(mixer?.kind === 'attention' && mixer.kvSourceLayer !== undefined && /self_attn\.[kv]_/.test(name));
}

/** Throws the errors of `readModelSpec` that depend only on `config` and the other JSON files in `directory`. */
export function assertSupportedConfig(config: ConfigReader, directory: string): void {
  createModelSpec(config, createEmptyTensor);
  readQuantization(config, directory);
}

/** A `TensorResolver` for a spec that needs only shapes. */
export function createEmptyTensor(names: readonly string[], shape: readonly number[]): StoredTensor {
  return { name: names[0]!, type: 'f32', shape, read: () => new Uint8Array() };
}

export function createModelSpec(
  config: ConfigReader,
  resolveTensor: TensorResolver,
  maxModelLength?: number,
): ModelSpec {
  const architecture = findArchitecture(config);
  const textConfig = getTextConfig(config, architecture).withDefaults(architecture.defaults);
  if (!textConfig.getBoolean('is_causal', true))
    throw textConfig.createError('bidirectional attention (is_causal: false) is not supported');
  const spec = architecture.createSpec({ config: textConfig, resolveTensor, maxModelLength });
  for (const key of ['attn_logit_softcapping', ...(spec.logitsSoftCap ? [] : ['final_logit_softcapping'])]) {
    if (textConfig.has(key))
      throw textConfig.createError(`soft-capping (${key}) is not supported for this architecture`);
  }
  return { architecture: architecture.name, ...spec };
}

/**
 * A multimodal checkpoint nests its language model's config, but lm_head and tie_word_embeddings belong to the outer
 * model.
 */
function getTextConfig(config: ConfigReader, architecture: ModelArchitecture): ConfigReader {
  if (!config.has('text_config')) return config;
  const tieKey = 'tie_word_embeddings';
  return config
    .getSection('text_config')
    .withOverrides({ [tieKey]: config.getBoolean(tieKey, architecture.defaults[tieKey] === true) });
}

/** As in transformers' auto classes, `model_type` decides. Tools write base, wrapper and legacy names in `architectures`. */
function findArchitecture(config: ConfigReader): ModelArchitecture {
  const modelType = config.getString('model_type');
  const architecture = ARCHITECTURES.find(({ modelTypes }) => modelTypes.includes(modelType));
  if (!architecture) {
    const supported = ARCHITECTURES.flatMap(({ modelTypes }) => modelTypes).filter((type) => !type.endsWith('_text'));
    throw config.createUnsupportedError('model_type', modelType, supported);
  }
  const classNames = [config.get<unknown>('architectures', 'any value', () => true, [])].flat().map(String);
  const classifierName = classNames.find((name) => CLASSIFIER_PATTERN.test(name));
  if (classifierName)
    throw config.createError(
      `architectures has ${JSON.stringify(classifierName)}, whose head scores text and cannot generate it`,
    );
  return architecture;
}
