import type { ConfigReader } from '../config-reader.ts';
import { type ModelArchitecture, readLogitsSoftCap } from './architecture.ts';
import { type AttentionLayerType, createLlamaSpec, LLAMA_BASE_DEFAULTS } from './llama-base.ts';
import { readAttentionBiases } from './llama-layer.ts';

export const gemma3: ModelArchitecture = {
  name: 'gemma3',
  modelTypes: ['gemma3_text', 'gemma3'],
  // The configs of the multimodal sizes omit most of these.
  defaults: {
    ...LLAMA_BASE_DEFAULTS,
    vocab_size: 262_208,
    hidden_size: 2304,
    intermediate_size: 9216,
    num_hidden_layers: 26,
    num_attention_heads: 8,
    num_key_value_heads: 4,
    head_dim: 256,
    hidden_activation: 'gelu_pytorch_tanh',
    max_position_embeddings: 131_072,
    query_pre_attn_scalar: 256,
    rope_theta: 1_000_000,
    rope_local_base_freq: 10_000,
    sliding_window: 4096,
    sliding_window_pattern: 6,
    tie_word_embeddings: true,
  },
  createSpec(checkpoint) {
    const { config } = checkpoint;
    if (config.getBoolean('use_bidirectional_attention'))
      throw config.createError('use_bidirectional_attention is not supported');
    const spec = createLlamaSpec(checkpoint, {
      biases: readAttentionBiases(config),
      hasQkNorm: true,
      hasOutputNorms: true,
      normWeightOffset: 1,
      attentionScale: config.getPositiveNumber('query_pre_attn_scalar') ** -0.5,
      activationKey: 'hidden_activation',
      isSlidingWindowLayer: (layerIndex) =>
        (layerIndex + 1) % config.getPositiveInteger('sliding_window_pattern') !== 0,
      getRopeConfig: (layerType) => readRopeConfig(config, layerType),
    });
    return {
      ...spec,
      embeddingScale: Math.sqrt(spec.hiddenSize),
      logitsSoftCap: readLogitsSoftCap(config),
    };
  },
};

/** `rope_scaling`, and parameters that are not nested under a layer type, apply to the full attention layers. */
function readRopeConfig(config: ConfigReader, layerType: AttentionLayerType): ConfigReader {
  const [parameters, scaling] = [config.getSection('rope_parameters'), config.getSection('rope_scaling')];
  if (layerType === 'full_attention') {
    const selectSection = (rope: ConfigReader) => (rope.has(layerType) ? rope.getSection(layerType) : rope);
    return selectSection(parameters).withSection(selectSection(scaling));
  }
  const sliding = parameters.getSection(layerType).withSection(scaling.getSection(layerType));
  if (sliding.has('rope_theta')) return sliding;
  return sliding.withOverrides({ rope_theta: config.getPositiveNumber('rope_local_base_freq') });
}
