import { createHash } from 'node:crypto';
import { expect, test } from 'vitest';
import { writeRandomCheckpoint } from '../../../bench/support/model/random-checkpoint.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { getCpuPageSegments } from '../../../src/runner/cpu/page-segments.ts';
import { serializeModelSpec, serializePageLayout } from '../../../src/runner/fingerprint-format.ts';
import { createTempDirectory, TINY_MODELS } from '../../support/tiny-models.ts';

// The digests were recorded with release 0.1.0. A mismatch means that the pages that users have stored no longer hit.

const hashJson = (value) => createHash('sha256').update(JSON.stringify(value)).digest('hex').slice(0, 16);

test.each([
  ['llama', {}, '8e14881c7633cc53'],
  ['llama', { tie_word_embeddings: false }, '6d88c9d0efb08024'],
  ['llama', { rope_scaling: null }, 'd12759706c9d82ee'],
  ['llama', { hidden_act: 'gelu_new' }, '6daa2dcf0cefea3f'],
  ['llama-biased', {}, 'dc3991de259077b7'],
  ['llama-biased', { mlp_bias: false }, '1a76084ac9bbba77'],
  ['mistral', {}, '396b231096858df8'],
  ['mistral', { sliding_window: null }, '9a56916ff0f4398d'],
  ['qwen2', {}, 'eea139cf770dc531'],
  ['qwen2', { use_sliding_window: true, max_window_layers: 1 }, '595dfb6ec1befc11'],
  ['qwen3', {}, '1b3ee0c2e7dab850'],
  ['qwen3', { attention_bias: true }, '1a895e074e580a06'],
  ['qwen3', { use_sliding_window: true, max_window_layers: 1 }, '4dc65c6df6e666e3'],
  ['gemma3', {}, 'b02e69f528da68d2'],
  ['gemma3', { attention_bias: true, tie_word_embeddings: false }, 'bd66e664e5b21b3a'],
  ['gemma3', { layer_types: ['full_attention', 'sliding_attention', 'full_attention'] }, 'e04488e181330546'],
  ['gpt2', {}, '59e1cc84f665b8da'],
  ['gpt2', { tie_word_embeddings: false }, '4af2d7ae5a1461a8'],
  ['gpt2', { scale_attn_weights: false, n_inner: 64 }, '54a3b0f10d5f5482'],
])('the serialization of %s with %j is stable', (name, overrides, expected) => {
  const directory = createTempDirectory();
  writeRandomCheckpoint(directory, { ...TINY_MODELS[name], ...overrides });
  expect(hashJson(serializeModelSpec(readModelSpec(directory)))).toBe(expected);
});

test.each([
  ['bf16', 'portable', '67ff50a71e8683ce'],
  ['f32', 'portable', 'c6f12c8a57dfe853'],
  ['int8', 'portable', 'e98bc7c7e7b749a7'],
  ['int8', 'avx512-bf16', '167e3a4fe2b95506'],
])('the serialization of a %s page for the %s kernels is stable', (format, name, expected) => {
  const layer = { mixer: { kind: 'attention', kvHeadCount: 2, headSize: 32 } };
  const segments = getCpuPageSegments({ layers: [layer, layer] }, format, { name });
  expect(hashJson(serializePageLayout({ pageSize: 64, segments }))).toBe(expected);
});
