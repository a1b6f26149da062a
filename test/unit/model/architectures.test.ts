import { describe, expect, test } from 'vitest';
import { ConfigReader } from '../../../src/model/config-reader.ts';
import { listAttentionMixers } from '../../../src/model/model-spec.ts';
import { createEmptyTensor, createModelSpec } from '../../../src/model/read-model-spec.ts';
import { getSetupErrorMessage } from '../../support/setup-error.ts';
import {
  EXTENDED_TINY_MODELS,
  MOE_TINY_MODELS,
  QWEN4_TINY_MODELS,
  readFixture,
  TINY_MODELS,
} from '../../support/tiny-models.ts';

/** The spec of a tiny model under config overrides. It has no weights. */
function createSpec(name, overrides, maxModelLength) {
  const config = { ...TINY_MODELS, ...EXTENDED_TINY_MODELS, ...MOE_TINY_MODELS, ...QWEN4_TINY_MODELS }[name];
  const reader = new ConfigReader({ ...(config.text_config ?? config), ...overrides }, 'config.json');
  return createModelSpec(reader, (names, shape) => ({ name: names[0], type: 'f32', shape }), maxModelLength);
}

const listMixerField = (spec, field) => spec.layers.map(({ mixer }) => mixer[field]);
const listRopeFlags = (spec) => listMixerField(spec, 'rope').map(Boolean);

/** Some defaults turn a tiny model into one that is beyond a limit of ours. */
const LIMIT_ERROR_PATTERN = /at least one full_attention layer|vocab_size_per_layer_input must be at least/;

/** `patch` maps dotted paths to values, as test/support/oracles/record_configs.py writes it. */
function serializePatchedSpec(savedConfig, patch) {
  const config = structuredClone(savedConfig);
  for (const [path, value] of Object.entries(patch)) {
    const keys = path.split('.');
    const section = keys.slice(0, -1).reduce((parent, key) => parent[key], config);
    if (value === '<absent>') delete section[keys.at(-1)];
    else section[keys.at(-1)] = value;
  }
  const spec = createModelSpec(new ConfigReader(config, 'config.json'), createEmptyTensor);
  return JSON.stringify(spec, (_, value) => (typeof value === 'bigint' ? String(value) : value));
}

test.each(Object.entries(readFixture('logits/resolved-configs')))(
  '%s resolves absent, null and respelled config keys as transformers does',
  (name, cases) => {
    const { savedConfig } = readFixture(`logits/${name}`);
    const savedSpec = serializePatchedSpec(savedConfig, {});
    const mismatches = cases.flatMap(([patch, resolvedPatch]) => {
      try {
        const isUnchanged = Object.keys(resolvedPatch).length === 0;
        const expected = isUnchanged ? savedSpec : serializePatchedSpec(savedConfig, resolvedPatch);
        return serializePatchedSpec(savedConfig, patch) === expected ? [] : [JSON.stringify(patch)];
      } catch (error) {
        return LIMIT_ERROR_PATTERN.test(error.message) ? [] : [`${JSON.stringify(patch)}: ${error.message}`];
      }
    });
    expect(cases.length).toBeGreaterThan(15);
    expect(mismatches).toEqual([]);
  },
);

describe('RoPE', () => {
  const original = { original_max_position_embeddings: 256 };
  const longRope = { rope_type: 'longrope', ...original, short_factor: [1, 2, 3, 4], long_factor: [5, 6, 7, 8] };
  const createRopeSpec = (rope, maxModelLength) =>
    createSpec('llama', { head_dim: 8, rope_theta: 10_000, rope_scaling: rope }, maxModelLength);

  // The expected values are from transformers 5.27.1.
  test.each([
    [{ type: 'yarn', factor: 4 }, undefined, [1, 0.1, 0.00625, 0.00025], 1.138629],
    [
      { type: 'yarn', factor: 4, ...original, mscale: 1, mscale_all_dim: 0.5 },
      undefined,
      [1, 0.0625, 0.0025, 0.00025],
      1.064822,
    ],
    [
      { type: 'yarn', ...original, attention_factor: 1.5, truncate: false, beta_fast: 8, beta_slow: 2 },
      undefined,
      [1, 0.05741269, 0.00125, 0.000125],
      1.5,
    ],
    [{ rope_type: 'proportional', partial_rotary_factor: 0.5, factor: 2 }, undefined, [0.5, 0.05, 0, 0], 1],
    [longRope, undefined, [1, 0.05, 0.003333333, 0.00025], 1.172604],
    [longRope, 256, [1, 0.05, 0.003333333, 0.00025], 1.172604],
    [longRope, 257, [0.2, 0.01666667, 0.001428571, 0.000125], 1.172604],
  ])('%j with a context length of %s matches transformers', (config, maxModelLength, frequencies, attentionFactor) => {
    const [{ rope }] = listAttentionMixers(createRopeSpec(config, maxModelLength));
    expect([...rope.inverseFrequencies]).toEqual(frequencies.map((frequency) => expect.closeTo(frequency, 7)));
    expect(rope.attentionFactor ?? 1).toBeCloseTo(attentionFactor, 5);
  });

  test('YaRN extends the context length, and never shortens it', () => {
    expect(createRopeSpec({ type: 'yarn', factor: 4 }).maxModelLength).toBe(8192);
    expect(createRopeSpec({ type: 'yarn', factor: 4, ...original }).maxModelLength).toBe(2048);
  });

  test("LongRoPE's context length defaults to the original one", () => {
    expect(createRopeSpec(longRope)).toMatchObject({ maxModelLength: 256, longRopeLength: 2048 });
    expect(createRopeSpec(longRope, 2048).maxModelLength).toBe(2048);
  });

  test.each(['su', 'yarn'])('Phi-3 reads the type %s as LongRoPE', (type) => {
    const rope = { ...EXTENDED_TINY_MODELS.phi3.rope_scaling, type };
    expect(listMixerField(createSpec('phi3', { rope_scaling: rope }), 'rope')).toEqual(
      listMixerField(createSpec('phi3'), 'rope'),
    );
  });
});

describe('maxModelLength', () => {
  test("selects the first rows of GPT-2's position embeddings", () => {
    const { maxModelLength, positionEmbedding } = createSpec('gpt2', {}, 100);
    expect([maxModelLength, positionEmbedding.shape]).toEqual([100, [100, 48]]);
  });

  test.each([
    ['llama', 2048],
    ['gpt2', 1024],
    ['phi3', 8192],
  ])('of %s is at most %i', async (name, limit) => {
    expect(await getSetupErrorMessage(() => createSpec(name, {}, limit + 1))).toBe(
      `--max-model-len must be at most this model's context length, ${limit}, got ${limit + 1}. Lower it, or extend the model with --hf-overrides as its model card describes.`,
    );
  });
});

test('Gemma 4 shares the KV of the last caching layer of the same type', () => {
  expect(listMixerField(createSpec('gemma4'), 'kvSourceLayer').slice(3)).toEqual([undefined, 2, 3]);
  expect(listMixerField(createSpec('gemma4', { num_kv_shared_layers: 3 }), 'kvSourceLayer').slice(3)).toEqual([
    1, 2, 1,
  ]);
});

test("Gemma 4's per_layer_config takes precedence over global_head_dim", () => {
  const spec = createSpec('gemma4-unified', { per_layer_config: { '02': { head_dim: 64 } } });
  expect(listMixerField(spec, 'headSize')).toEqual([256, 256, 64]);
  expect(listMixerField(spec, 'kvHeadCount')).toEqual([2, 2, 2]);
});

test('a Phi-3 window that covers the context is full attention', () => {
  expect(listMixerField(createSpec('phi3', { sliding_window: 2047 }), 'slidingWindow')).toEqual([2047, 2047]);
  expect(listMixerField(createSpec('phi3', { sliding_window: 2048 }), 'slidingWindow')).toEqual([undefined, undefined]);
});

test('the layers without RoPE follow the config', () => {
  expect(listRopeFlags(createSpec('smollm3', { no_rope_layers: [0, 1, 1] }))).toEqual([false, true, true]);
  expect(listRopeFlags(createSpec('muse_glimmer'))).toEqual([false, true, true, true, false]);
  expect(listRopeFlags(createSpec('muse_glimmer', { layer_rope_theta: [5e5, 0, 0, 0, 5e5] }))).toEqual([
    true,
    false,
    false,
    false,
    true,
  ]);
});

test.each([
  ['qwen3_5', { model_type: 'qwen3_next' }, /model_type "qwen3_next" is not supported/],
  ['qwen3_moe', { num_experts_per_tok: 7 }, /num_experts_per_tok must be at most num_experts \(6\), got 7/],
  ['qwen3_moe', { mlp_only_layers: '1' }, /mlp_only_layers must be a list of layer indices, got "1"/],
  ['granitemoe', { num_local_experts: 1e6 }, /num_local_experts must be at most 4096, got 1000000/],
  ['gpt_oss', { swiglu_limit: -1 }, /swiglu_limit must be a positive number, got -1/],
  ['qwen4', { hc_count: 1 }, /hc_count must be an integer from 2 to 16, got 1/],
  ['qwen4', { output_gate_type: 'gelu' }, /output_gate_type "gelu" is not supported/],
  ['qwen4', { indexer_kv_heads: 2 }, /indexer_kv_heads must be 1, got 2/],
  ['qwen4', { indexer_budget: 30 }, /indexer_budget \(30\).*indexer_compress_ratio \(4\)/],
  ['qwen4', { indexer_head_dim: 8 }, /indexer_head_dim must be at least RoPE's rotary size \(16\), got 8/],
  ['qwen4_moe', { ple_layer_ids: [4] }, /ple_layer_ids must be a list of linear_attention layers, counted from 1/],
  ['qwen4_moe', { ple_embed_dim: 100 }, /ple_embed_dim \(100\) must be a multiple of .* \(6\)/],
  ['qwen4_moe', { ngram_size: 1 }, /ngram_size must be an integer from 2 to 16, got 1/],
  ['qwen4_moe', { eos_token_id: [] }, /eos_token_id must be a token id or a list of them, got \[\]/],
  ['qwen3_5', { attn_output_gate: false }, /attn_output_gate must be true/],
  ['qwen3_5', { output_gate_type: 'sigmoid' }, /output_gate_type "sigmoid" is not supported/],
  ['qwen3_5', { hidden_act: 'gelu_new' }, /hidden_act "gelu_new" is not supported/],
  ['qwen3_5', { layer_types: ['sliding_attention'] }, /layer type "sliding_attention" is not supported/],
  ['qwen3_5', { full_attention_interval: 6 }, /at least one full_attention layer/],
  ['qwen3_5', { linear_num_value_heads: 3 }, /linear_num_value_heads \(3\) must be a multiple of/],
  ['qwen3_5', { partial_rotary_factor: 0.05 }, /partial_rotary_factor \(0.05\) times the head size \(64\)/],
  ['qwen3_5', { partial_rotary_factor: 2 }, /partial_rotary_factor must be a number greater than 0 and at most 1/],
  ['qwen3_5', { per_layer_config: { 1: { head_dim: 32 } } }, /per_layer_config is not supported/],
  ['gemma4', { enable_moe_block: true }, /num_experts is missing/],
  ['gemma4', { use_bidirectional_attention: 'all' }, /use_bidirectional_attention must be "vision" or null, got "all"/],
  ['gemma4', { attn_logit_softcapping: 50 }, /soft-capping \(attn_logit_softcapping\)/],
  ['gemma4', { num_kv_shared_layers: 5 }, /num_kv_shared_layers \(5\) leaves no full_attention layer/],
  ['gemma4', { vocab_size_per_layer_input: 300 }, /must be at least vocab_size \(331\), got 300/],
  ['gemma4', { rope_parameters: { rope_type: 'yarn', factor: 2 } }, /rope_parameters: full_attention is missing/],
  ['gemma4', { per_layer_config: { 1: { skip: ['mlp'] } } }, /per_layer_config: 1: key "skip" is not supported/],
  ['gemma4', { per_layer_config: { 6: {} } }, /keys must be layer indices below 6, got "6"/],
  ['gemma4', { per_layer_config: { 5: { head_dim: 64 } } }, /layer 5 shares the KV of layer 3, but has another/],
  ['muse_glimmer', { layer_rope_theta: [0] }, /layer_rope_theta must have num_hidden_layers \(5\) entries, got 1/],
  ['phi3', { partial_rotary_factor: 1 }, /short_factor must be a list of 48 positive numbers/],
  ['phi3', { rope_scaling: { type: 'longrope', long_mscale: 1.2 } }, /long_mscale is not supported/],
  ['smollm3', { no_rope_layers: '101' }, /no_rope_layers must be a list of numbers/],
  ['granite', { logits_scaling: 0 }, /logits_scaling must be a positive number, got 0/],
])('%s with %j is rejected', async (name, overrides, message) => {
  expect(await getSetupErrorMessage(() => createSpec(name, overrides))).toMatch(message);
});
