import type { ConfigReader } from '../config-reader.ts';
import type { ModelArchitecture } from './architecture.ts';
import { createLlamaSpec, LLAMA_BASE_DEFAULTS, type LlamaVariantOptions } from './llama-base.ts';

export const qwen2: ModelArchitecture = {
  name: 'qwen2',
  modelTypes: ['qwen2'],
  defaults: {
    ...LLAMA_BASE_DEFAULTS,
    vocab_size: 151_936,
    intermediate_size: 22_016,
    num_key_value_heads: 32,
    max_position_embeddings: 32_768,
    sliding_window: 4096,
    max_window_layers: 28,
  },
  createSpec: (checkpoint) =>
    createLlamaSpec(checkpoint, {
      biases: { qkv: true },
      isSlidingWindowLayer: readQwenSlidingWindow(checkpoint.config),
    }),
};

/**
 * Qwen's configs often set `sliding_window` but disable it. When it is enabled, the first `max_window_layers` layers
 * still use full attention.
 */
export function readQwenSlidingWindow(config: ConfigReader): LlamaVariantOptions['isSlidingWindowLayer'] {
  if (!config.getBoolean('use_sliding_window') || !config.has('sliding_window')) return undefined;
  const fullLayerCount = config.get<number>('max_window_layers', 'an integer', Number.isInteger);
  return (layerIndex) => layerIndex >= fullLayerCount;
}
