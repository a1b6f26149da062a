import type { ConfigReader } from '../config-reader.ts';
import type { DecoderLayer, RopeSpec } from '../model-spec.ts';
import {
  type ArchitectureSpec,
  assertOneEntryPerLayer,
  type Checkpoint,
  readEmbeddings,
  readLayerCount,
} from './architecture.ts';
import { type LlamaLayerOptions, LlamaLayerReader, readHeadShape } from './llama-layer.ts';
import { getRopeConfig, type RopeOptions, readContextLength, readRopeSpec } from './rope.ts';
import { WeightReader } from './weight-reader.ts';

/** How an architecture differs from Llama, whose tensor names and config keys it shares. */
export interface LlamaVariantOptions extends LlamaLayerOptions, Pick<RopeOptions, 'supportsPartialRotary'> {
  readonly normWeightOffset?: number;
  /** Each layer's entry in `layer_types`, for an architecture that validates them itself. */
  readonly layerTypes?: readonly string[];
  /** Whether a layer uses sliding-window attention. `layer_types` in config.json takes precedence. */
  readonly isSlidingWindowLayer?: (layerIndex: number) => boolean;
  /** By default, every layer has RoPE. */
  readonly hasRope?: (layerIndex: number) => boolean;
  /** By default, all layers have the same RoPE parameters. */
  readonly getRopeConfig?: (layerType: AttentionLayerType) => ConfigReader;
  /** By default, all layers have the same head shape. */
  readonly getLayerConfig?: (layerIndex: number) => ConfigReader;
  readonly readLayer?: (layer: LlamaLayerReader) => DecoderLayer;
}

export type FeedForwardReader = (layer: LlamaLayerReader) => DecoderLayer['feedForward'];

export const LLAMA_BASE_DEFAULTS = {
  vocab_size: 32_000,
  hidden_size: 4096,
  intermediate_size: 11_008,
  num_hidden_layers: 32,
  num_attention_heads: 32,
  hidden_act: 'silu',
  rms_norm_eps: 1e-6,
  rope_theta: 10_000,
};

export const ATTENTION_LAYER_TYPES = ['full_attention', 'sliding_attention'] as const;
export type AttentionLayerType = (typeof ATTENTION_LAYER_TYPES)[number];

export function createLlamaSpec(checkpoint: Checkpoint, variant: LlamaVariantOptions): ArchitectureSpec {
  const { config, resolveTensor } = checkpoint;
  const { readLayer = readLlamaLayer, getRopeConfig: getLayerRopeConfig = () => getRopeConfig(config) } = variant;
  const hiddenSize = config.getPositiveInteger('hidden_size');
  const weights = createWeightReader(checkpoint, variant.normWeightOffset);
  const context = readContextLength(checkpoint, getLayerRopeConfig('full_attention'));
  const layerTypes = variant.layerTypes ?? readAttentionLayerTypes(config, variant.isSlidingWindowLayer);
  if (!variant.getLayerConfig && config.getSection('per_layer_config').listKeys().length > 0)
    throw config.createError('per_layer_config is not supported for this architecture');

  const ropeSpecs = new Map<string, RopeSpec>();
  const getRopeSpec = (layerType: AttentionLayerType, headSize: number) => {
    const options = { headSize, ...context, supportsPartialRotary: variant.supportsPartialRotary };
    const key = `${variant.getRopeConfig && layerType} ${headSize}`;
    return ropeSpecs.getOrInsertComputed(key, () => readRopeSpec(config, getLayerRopeConfig(layerType), options));
  };
  const createLayerReader = (index: number) => {
    const heads = readHeadShape(variant.getLayerConfig?.(index) ?? config);
    const isSliding = layerTypes[index] === 'sliding_attention';
    const hasRope = variant.hasRope?.(index) ?? true;
    const layout = {
      ...heads,
      rope: hasRope ? getRopeSpec(isSliding ? 'sliding_attention' : 'full_attention', heads.headSize) : undefined,
      slidingWindow: isSliding ? config.getPositiveInteger('sliding_window') : undefined,
    };
    return new LlamaLayerReader({ index, config, weights: weights.getSubmodule(`layers.${index}`), layout }, variant);
  };

  return {
    ...readEmbeddings(config, resolveTensor, 'model.embed_tokens.weight', hiddenSize),
    ...context,
    embeddingScale: 1,
    layers: layerTypes.map((_, index) => readLayer(createLayerReader(index))),
    finalNorm: variant.hasInputNorms === false ? undefined : weights.readNorm('norm', hiddenSize),
  };
}

function readLlamaLayer(layer: LlamaLayerReader): DecoderLayer {
  return { mixer: layer.readAttention(), feedForward: layer.readMlp() };
}

/** The reader of the language model's top-level module. */
export function createWeightReader({ config, resolveTensor }: Checkpoint, weightOffset?: number): WeightReader {
  return new WeightReader(resolveTensor, { epsilon: config.getPositiveNumber('rms_norm_eps'), weightOffset });
}

/** Returns `layer_types`, or the result of `getDefaultType` for each layer if it is unset. */
export function readLayerTypes<Type extends string>(
  config: ConfigReader,
  supportedTypes: readonly Type[],
  getDefaultType: (layerIndex: number) => Type,
): Type[] {
  if (!config.has('layer_types'))
    return Array.from({ length: readLayerCount(config) }, (_, index) => getDefaultType(index));
  const layerTypes = config
    .getStringList('layer_types')
    .map((type) => (type === 'attention' ? 'full_attention' : type)) as Type[];
  const unknownType = layerTypes.find((type) => !supportedTypes.includes(type));
  if (unknownType !== undefined) throw config.createUnsupportedError('layer type', unknownType, supportedTypes);
  assertOneEntryPerLayer(config, 'layer_types', layerTypes);
  return layerTypes;
}

/** An architecture with no `isSlidingWindowLayer` has no window, whatever `layer_types` says, as in transformers. */
export function readAttentionLayerTypes(
  config: ConfigReader,
  isSlidingWindowLayer: LlamaVariantOptions['isSlidingWindowLayer'],
): AttentionLayerType[] {
  const layerTypes = readLayerTypes(config, ATTENTION_LAYER_TYPES, (index) =>
    isSlidingWindowLayer?.(index) ? 'sliding_attention' : 'full_attention',
  );
  return isSlidingWindowLayer ? layerTypes : layerTypes.map(() => 'full_attention');
}
