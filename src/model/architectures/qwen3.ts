import { type ModelArchitecture, readLayerCount } from './architecture.ts';
import { createLlamaSpec } from './llama-base.ts';
import { readAttentionBiases } from './llama-layer.ts';
import { getExpertCountKey, readQwen3Moe } from './qwen-moe.ts';
import { qwen2, readQwenSlidingWindow } from './qwen2.ts';

export const qwen3: ModelArchitecture = {
  name: 'qwen3',
  modelTypes: ['qwen3'],
  defaults: { ...qwen2.defaults, head_dim: 128 },
  createSpec(checkpoint) {
    const { config } = checkpoint;
    return createLlamaSpec(checkpoint, {
      biases: readAttentionBiases(config),
      hasQkNorm: true,
      isSlidingWindowLayer: readQwenSlidingWindow(config),
    });
  },
};

export const qwen3Moe: ModelArchitecture = {
  name: 'qwen3_moe',
  modelTypes: ['qwen3_moe'],
  defaults: {
    ...qwen2.defaults,
    hidden_size: 2048,
    intermediate_size: 6144,
    num_hidden_layers: 24,
    num_key_value_heads: 4,
    moe_intermediate_size: 768,
    num_experts: 128,
    num_experts_per_tok: 8,
  },
  createSpec(checkpoint) {
    const { config } = checkpoint;
    const isIndexList = (value: unknown) => Array.isArray(value) && value.every(Number.isInteger);
    const denseLayers = config.get<number[]>('mlp_only_layers', 'a list of layer indices', isIndexList, []);
    const isMoeLayer = (index: number) =>
      !denseLayers.includes(index) &&
      config.getNonNegativeInteger(getExpertCountKey(config)) > 0 &&
      (index + 1) % config.getPositiveInteger('decoder_sparse_step', 1) === 0;
    // Unlike in Qwen3, a window applies to every layer.
    const hasWindow = config.getBoolean('use_sliding_window') && config.has('sliding_window');
    return createLlamaSpec(checkpoint, {
      biases: readAttentionBiases(config),
      hasQkNorm: true,
      layerTypes: Array(readLayerCount(config)).fill(hasWindow ? 'sliding_attention' : 'full_attention'),
      readLayer: (layer) => ({
        mixer: layer.readAttention(),
        feedForward: isMoeLayer(layer.index)
          ? readQwen3Moe(config, layer, layer.readFeedForwardInputNorm())
          : layer.readMlp(),
      }),
    });
  },
};
