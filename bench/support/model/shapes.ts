import type { JsonObject } from '../../../src/common/json/json-file.ts';

const QWEN3_5 = {
  model_type: 'qwen3_5_text',
  vocab_size: 248_320,
  head_dim: 256,
  linear_num_key_heads: 16,
  linear_key_head_dim: 128,
  linear_value_head_dim: 128,
  max_position_embeddings: 262_144,
  rope_parameters: { rope_type: 'default', rope_theta: 10_000_000, partial_rotary_factor: 0.25 },
};

const GEMMA4 = { vocab_size: 262_144, head_dim: 256, global_head_dim: 512, final_logit_softcapping: 30 };

/** The `layer_types` of a model whose every `interval`th layer has full attention. */
const createLayerTypes = (layerCount: number, interval: number) =>
  Array.from({ length: layerCount }, (_, index) => ((index + 1) % interval ? 'sliding_attention' : 'full_attention'));

const GEMMA4_E2B = {
  ...GEMMA4,
  model_type: 'gemma4_text',
  hidden_size: 1536,
  intermediate_size: 6144,
  num_hidden_layers: 35,
  layer_types: createLayerTypes(35, 5),
  num_attention_heads: 8,
  num_key_value_heads: 1,
  num_kv_shared_layers: 20,
  use_double_wide_mlp: true,
  hidden_size_per_layer_input: 256,
  sliding_window: 512,
  max_position_embeddings: 131_072,
};

/** The configs of well-known models, for `writeRandomCheckpoint`: speed depends on shape and not on weights. */
export const MODEL_SHAPES = {
  'SmolLM2-135M': {
    model_type: 'llama',
    vocab_size: 49_152,
    hidden_size: 576,
    intermediate_size: 1536,
    num_hidden_layers: 30,
    num_attention_heads: 9,
    num_key_value_heads: 3,
    max_position_embeddings: 8192,
    rms_norm_eps: 1e-5,
    rope_theta: 100_000,
    tie_word_embeddings: true,
  },
  'Qwen3-0.6B': {
    model_type: 'qwen3',
    vocab_size: 151_936,
    hidden_size: 1024,
    intermediate_size: 3072,
    num_hidden_layers: 28,
    num_attention_heads: 16,
    num_key_value_heads: 8,
    head_dim: 128,
    max_position_embeddings: 40_960,
    rope_theta: 1_000_000,
    tie_word_embeddings: true,
  },
  'Llama-3.1-8B': {
    model_type: 'llama',
    vocab_size: 128_256,
    hidden_size: 4096,
    intermediate_size: 14_336,
    num_hidden_layers: 32,
    num_attention_heads: 32,
    num_key_value_heads: 8,
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-5,
    rope_theta: 500_000,
    rope_scaling: {
      rope_type: 'llama3',
      factor: 8,
      low_freq_factor: 1,
      high_freq_factor: 4,
      original_max_position_embeddings: 8192,
    },
  },
  'Qwen3.5-0.8B': {
    ...QWEN3_5,
    hidden_size: 1024,
    intermediate_size: 3584,
    num_hidden_layers: 24,
    num_attention_heads: 8,
    num_key_value_heads: 2,
    linear_num_value_heads: 16,
    tie_word_embeddings: true,
  },
  'Qwen3.5-9B': {
    ...QWEN3_5,
    hidden_size: 4096,
    intermediate_size: 12_288,
    num_hidden_layers: 32,
    num_attention_heads: 16,
    num_key_value_heads: 4,
    linear_num_value_heads: 32,
  },
  'Qwen3.5-27B': {
    ...QWEN3_5,
    hidden_size: 5120,
    intermediate_size: 17_408,
    num_hidden_layers: 64,
    num_attention_heads: 24,
    num_key_value_heads: 4,
    linear_num_value_heads: 48,
  },
  // Not a published size: E2B's design and heads, with fewer and narrower layers, for CPU benchmarks.
  'Gemma-4-small': {
    ...GEMMA4_E2B,
    hidden_size: 768,
    intermediate_size: 3072,
    num_hidden_layers: 20,
    layer_types: createLayerTypes(20, 5),
    num_attention_heads: 4,
    num_kv_shared_layers: 10,
    hidden_size_per_layer_input: 64,
  },
  'Gemma-4-E2B': GEMMA4_E2B,
  'Gemma-4-12B': {
    ...GEMMA4,
    model_type: 'gemma4_unified_text',
    hidden_size: 3840,
    intermediate_size: 15_360,
    num_hidden_layers: 48,
    num_attention_heads: 16,
    num_key_value_heads: 8,
    num_global_key_value_heads: 1,
    attention_k_eq_v: true,
    sliding_window: 1024,
    max_position_embeddings: 262_144,
  },
} satisfies Record<string, JsonObject>;
