import type { ModelArchitecture } from './architecture.ts';
import { createLlamaSpec, LLAMA_BASE_DEFAULTS } from './llama-base.ts';
import { readLlamaBiases } from './llama-layer.ts';

export const llama: ModelArchitecture = {
  name: 'llama',
  modelTypes: ['llama'],
  defaults: { ...LLAMA_BASE_DEFAULTS, max_position_embeddings: 2048 },
  createSpec: (checkpoint) => createLlamaSpec(checkpoint, { biases: readLlamaBiases(checkpoint.config) }),
};
