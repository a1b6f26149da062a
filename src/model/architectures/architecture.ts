import { SetupError } from '../../common/errors.ts';
import type { JsonObject } from '../../common/json/json-file.ts';
import type { ConfigReader } from '../config-reader.ts';
import type { Activation, ModelSpec } from '../model-spec.ts';
import type { QuantizedModule } from '../quantization/quantized-module.ts';
import { readQuantizedWeight } from '../quantization/read-quantized-weight.ts';
import type { Weight } from '../weights/quantized-weight.ts';
import type { MatrixShape, RawTensor, StoredTensor } from '../weights/stored-tensor.ts';

export interface TensorResolver {
  /** Returns the tensor with one of `names`, or throws if there is none or it lacks `shape`. Prefixes are ignored. */
  (names: readonly string[], shape: readonly number[]): StoredTensor;
  /** Whether one of `names` exists, quantized or not. Absent if there are no files, in which case the canonical layout applies. */
  has?(names: readonly string[]): boolean;
  /** Returns the first of `names` that exists, whatever its element type and shape. */
  findRaw?(names: readonly string[]): RawTensor | undefined;
  /** Returns the first of the weights `names` that exists, if it is quantized. */
  findQuantized?(names: readonly string[]): QuantizedModule | undefined;
}

/** `resolveTensor` for a matrix that may be quantized. */
export function resolveWeight(resolveTensor: TensorResolver, names: readonly string[], shape: MatrixShape): Weight {
  const module = resolveTensor.findQuantized?.(names);
  return module ? readQuantizedWeight(module, shape) : resolveTensor(names, shape);
}

export interface Checkpoint {
  /** The language model's config, with the architecture's defaults. */
  readonly config: ConfigReader;
  readonly resolveTensor: TensorResolver;
  /** `--max-model-len`, if it is set. */
  readonly maxModelLength?: number;
}

export type ArchitectureSpec = Omit<ModelSpec, 'architecture'>;

export interface ModelArchitecture {
  readonly name: string;
  /** Values of `model_type` in config.json. */
  readonly modelTypes: readonly string[];
  /** The defaults of transformers' config class. */
  readonly defaults: JsonObject;
  createSpec(checkpoint: Checkpoint): ArchitectureSpec;
}

const ACTIVATIONS_BY_CONFIG_NAME = new Map<string, Activation>([
  ['silu', 'silu'],
  ['swish', 'silu'],
  ['gelu_new', 'gelu-tanh'],
  ['gelu_fast', 'gelu-tanh'],
  ['gelu_pytorch_tanh', 'gelu-tanh'],
  ['gelu_python_tanh', 'gelu-tanh'],
  ['gelu_accurate', 'gelu-tanh'],
]);

export function readActivation(config: ConfigReader, key: string): Activation {
  const activation = ACTIVATIONS_BY_CONFIG_NAME.get(config.getString(key));
  if (!activation)
    throw config.createUnsupportedError('activation', config.getString(key), ACTIVATIONS_BY_CONFIG_NAME.keys());
  return activation;
}

export function readLogitsSoftCap(config: ConfigReader): number | undefined {
  return config.has('final_logit_softcapping') ? config.getPositiveNumber('final_logit_softcapping') : undefined;
}

/** The quotient of two config values. Throws unless it is an integer. */
export function divideExactly(config: ConfigReader, dividendKey: string, divisorKey: string): number {
  const [dividend, divisor] = [config.getPositiveInteger(dividendKey), config.getPositiveInteger(divisorKey)];
  if (dividend % divisor !== 0) {
    throw config.createError(`${dividendKey} (${dividend}) must be a multiple of ${divisorKey} (${divisor})`);
  }
  return dividend / divisor;
}

/** Far above any real model's layer count or head size. It keeps a mistyped config from exhausting memory. */
export const MAX_DIMENSION = 4096;

export function readLayerCount(config: ConfigReader, key = 'num_hidden_layers'): number {
  const layerCount = config.getPositiveInteger(key);
  if (layerCount > MAX_DIMENSION)
    throw config.createError(`${key} must be at most ${MAX_DIMENSION}, got ${layerCount}`);
  return layerCount;
}

export function assertOneEntryPerLayer(config: ConfigReader, key: string, entries: readonly unknown[]): void {
  const layerCount = readLayerCount(config);
  if (entries.length !== layerCount)
    throw config.createError(`${key} must have num_hidden_layers (${layerCount}) entries, got ${entries.length}`);
}

/** Returns whether a layer's entry in the list `key` is nonzero, or undefined if `key` is unset. */
export function readLayerFlags(config: ConfigReader, key: string): ((layerIndex: number) => boolean) | undefined {
  if (!config.has(key)) return undefined;
  const isValid = (value: unknown) => Array.isArray(value) && value.every(Number.isFinite);
  const entries = config.get<number[]>(key, 'a list of numbers', isValid);
  assertOneEntryPerLayer(config, key, entries);
  return (layerIndex) => entries[layerIndex] !== 0;
}

/** The requested context length, or by default `limit`, the model's own. */
export function resolveModelLength({ maxModelLength }: Checkpoint, limit: number): number {
  if (maxModelLength !== undefined && maxModelLength > limit)
    throw new SetupError(
      `--max-model-len must be at most this model's context length, ${limit}, got ${maxModelLength}. ` +
        'Lower it, or extend the model with --hf-overrides as its model card describes.',
    );
  return maxModelLength ?? limit;
}

export const LM_HEAD_NAME = 'lm_head.weight';

export function readEmbeddings(config: ConfigReader, resolveTensor: TensorResolver, name: string, hiddenSize: number) {
  const vocabularySize = config.getPositiveInteger('vocab_size');
  const shape = [vocabularySize, hiddenSize] as const;
  const isTied = config.getBoolean('tie_word_embeddings');
  // A checkpoint stores only one of two tied tensors, and exporters differ on which.
  const tokenEmbedding = resolveTensor(isTied ? [name, LM_HEAD_NAME] : [name], shape);
  if (!isTied && resolveTensor.has?.([LM_HEAD_NAME]) === false) {
    throw config.createError(
      `tie_word_embeddings is false, but the checkpoint has no tensor ${LM_HEAD_NAME}. Save it from the causal LM class, or set tie_word_embeddings to true if the model was trained so`,
    );
  }
  return {
    vocabularySize,
    hiddenSize,
    tokenEmbedding,
    lmHead: isTied ? tokenEmbedding : resolveWeight(resolveTensor, [LM_HEAD_NAME], shape),
  };
}
