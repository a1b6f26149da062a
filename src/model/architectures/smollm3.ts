import { type ModelArchitecture, readLayerFlags } from './architecture.ts';
import { createLlamaSpec, LLAMA_BASE_DEFAULTS } from './llama-base.ts';
import { readLlamaBiases } from './llama-layer.ts';

export const smollm3: ModelArchitecture = {
  name: 'smollm3',
  modelTypes: ['smollm3'],
  defaults: {
    ...LLAMA_BASE_DEFAULTS,
    vocab_size: 128_256,
    hidden_size: 2048,
    num_hidden_layers: 36,
    num_attention_heads: 16,
    num_key_value_heads: 4,
    max_position_embeddings: 32_768,
    rope_theta: 2_000_000,
    no_rope_layer_interval: 4,
    tie_word_embeddings: true,
  },
  createSpec(checkpoint) {
    const { config } = checkpoint;
    // Despite the key's name, an entry of 1 means that the layer has RoPE.
    const hasRope =
      readLayerFlags(config, 'no_rope_layers') ??
      ((layerIndex: number) => (layerIndex + 1) % config.getPositiveInteger('no_rope_layer_interval') !== 0);
    const hasWindow = config.getBoolean('use_sliding_window') && config.has('sliding_window');
    return createLlamaSpec(checkpoint, {
      biases: readLlamaBiases(config),
      hasRope,
      isSlidingWindowLayer: (layerIndex) => hasWindow && !hasRope(layerIndex),
    });
  },
};
