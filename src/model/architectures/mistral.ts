import type { ModelArchitecture } from './architecture.ts';
import { createLlamaSpec, LLAMA_BASE_DEFAULTS } from './llama-base.ts';

export const mistral: ModelArchitecture = {
  name: 'mistral',
  // transformers saves a Mistral config that has layer_types as Ministral.
  modelTypes: ['mistral', 'ministral'],
  defaults: {
    ...LLAMA_BASE_DEFAULTS,
    intermediate_size: 14_336,
    max_position_embeddings: 131_072,
    num_key_value_heads: 8,
    sliding_window: 4096,
  },
  createSpec: (checkpoint) =>
    createLlamaSpec(checkpoint, { isSlidingWindowLayer: () => checkpoint.config.has('sliding_window') }),
};
