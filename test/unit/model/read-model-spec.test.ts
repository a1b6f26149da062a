import { createHash } from 'node:crypto';
import { cpSync, readdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { writeSafetensors } from '../../../bench/support/model/random-checkpoint.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { openSafetensors } from '../../../src/model/weights/safetensors.ts';
import { getSetupErrorMessage } from '../../support/setup-error.ts';
import {
  createTempDirectory,
  EXTENDED_TINY_MODELS,
  MOE_TINY_MODELS,
  QWEN4_TINY_MODELS,
  readFixture,
  readRecordedLogits,
  TINY_MODELS,
  writeTinyCheckpoint,
} from '../../support/tiny-models.ts';

const CONFIGS = { ...TINY_MODELS, ...EXTENDED_TINY_MODELS, ...MOE_TINY_MODELS, ...QWEN4_TINY_MODELS };

/** Reads a tiny checkpoint under another config, with each tensor passed through `mapTensor`. */
function readWithConfig(name, config, mapTensor) {
  const original = writeTinyCheckpoint(name);
  const directory = mapTensor ? createTempDirectory() : original;
  if (mapTensor)
    writeSafetensors(join(directory, 'model.safetensors'), [...openSafetensors(original).values()].map(mapTensor));
  const isJson = typeof config === 'object' && !Buffer.isBuffer(config);
  writeFileSync(join(directory, 'config.json'), isJson ? JSON.stringify(config) : config);
  return readModelSpec(directory);
}

const readWithOverrides = (name, overrides) => readWithConfig(name, { ...CONFIGS[name], ...overrides });
const createTensorRenamer = (from, to) => (tensor) => ({ ...tensor, name: tensor.name.replace(from, to) });
const getSlidingWindows = ({ layers }) => layers.map((layer) => layer.mixer.slidingWindow);

/** A `ModelSpec` as JSON, with each tensor replaced by a hash of its bytes. */
const serializeSpec = (spec) =>
  JSON.stringify(spec, (_, value) => {
    if (typeof value === 'bigint') return String(value);
    return value?.read ? createHash('sha1').update(value.read()).digest('hex') : value;
  });
const serializeTinyModel = (name) => serializeSpec(readModelSpec(writeTinyCheckpoint(name)));

describe.each(Object.keys(CONFIGS))('%s', (name) => {
  const { savedConfig, weightsSha256 } = readFixture(`logits/${name}`);

  test('has the weights that its logits were recorded from', () => {
    const directory = writeTinyCheckpoint(name);
    const hash = createHash('sha256');
    for (const file of readdirSync(directory).sort()) {
      if (file.endsWith('.safetensors')) hash.update(readFileSync(join(directory, file)));
    }
    expect(hash.digest('hex')).toBe(weightsSha256);
    const { positions, logits } = readRecordedLogits(name);
    expect(logits.map((row) => row.length)).toEqual(
      positions.map(() => (CONFIGS[name].text_config ?? CONFIGS[name]).vocab_size),
    );
  });

  test('gives the same spec for the config that transformers saves, with explicit defaults', () => {
    expect(serializeSpec(readWithConfig(name, savedConfig))).toBe(serializeTinyModel(name));
  });

  test('reports no unused tensors', () => {
    expect(readModelSpec(writeTinyCheckpoint(name)).unusedTensorNames).toBeUndefined();
  });

  test('gives the same spec without prefixes on tensor names', () => {
    expect(
      serializeSpec(
        readWithConfig(name, CONFIGS[name], createTensorRenamer(/^(model\.language_model|model|transformer)\./, '')),
      ),
    ).toBe(serializeTinyModel(name));
  });
});

test.each([
  'language_model.',
  'language_model.model.',
  'model.language_model.',
  'model.language_model.model.',
  `model.${'language_model.'.repeat(3)}`,
])('Gemma 3 is found under %s', (prefix) => {
  const config = { model_type: 'gemma3', text_config: TINY_MODELS.gemma3, vision_config: {} };
  expect(serializeSpec(readWithConfig('gemma3', config, createTensorRenamer('model.', prefix)))).toBe(
    serializeTinyModel('gemma3'),
  );
});

test.each([
  [/^/, '_orig_mod.'],
  [/^/, 'module._orig_mod.'],
  [/^/, 'base_model.model.'],
  [/^/, 'pretrained_model.'],
  [/^/, 'model.'],
  [/layers\.\d+\./, '$&_fsdp_wrapped_module._checkpoint_wrapped_module.'],
  [/mlp\./, '$&_orig_mod.'],
])('tensor names in which a wrapper replaced %s with %s give the same spec', (from, to) => {
  expect(serializeSpec(readWithConfig('qwen2', TINY_MODELS.qwen2, createTensorRenamer(from, to)))).toBe(
    serializeTinyModel('qwen2'),
  );
});

test('a quantized weight keeps its stored prefix, which is part of the fingerprint', () => {
  const directory = createTempDirectory();
  cpSync(new URL('../../fixtures/quantized/qwen3.fp8-block', import.meta.url), directory, { recursive: true });
  const path = join(directory, 'model.safetensors');
  const tensors = [...openSafetensors(directory).values()].map(createTensorRenamer('model.', 'model.language_model.'));
  writeSafetensors(`${path}.new`, tensors);
  renameSync(`${path}.new`, path);
  const { weight } = readModelSpec(directory).layers[0].mixer.output;
  expect([weight.name, weight.encoding.valueType]).toEqual([
    'model.language_model.layers.0.self_attn.o_proj.weight',
    'fp8',
  ]);
});

function readWithExtraTensors(extraNames, overrides = {}) {
  const directory = createTempDirectory();
  writeFileSync(join(directory, 'config.json'), JSON.stringify({ ...CONFIGS.qwen2, ...overrides }));
  const tensors = [...openSafetensors(writeTinyCheckpoint('qwen2')).values()];
  writeSafetensors(join(directory, 'model.safetensors'), [
    ...tensors,
    ...extraNames.map((name) => ({ ...tensors[0], name })),
  ]);
  return readModelSpec(directory);
}

test('ignores the tensors that the model does not use', () => {
  const spec = readWithExtraTensors([
    'v_head.summary.weight',
    'model.layers.0.self_attn.rotary_emb.inv_freq',
    'module.lm_head.weight',
    'norm.weight',
  ]);
  expect(serializeSpec(spec)).toBe(serializeTinyModel('qwen2'));
});

test("reports the unused weights and biases of a custom class's decoder layers", () => {
  const names = ['model.layers.0.self_attn.inner_attn_ln.weight', 'model.layers.1.mlp.up_proj.bias'];
  const { unusedTensorNames } = readWithExtraTensors(names, { architectures: ['CustomForCausalLM'] });
  expect(unusedTensorNames.toSorted()).toEqual(names);
});

test.each(['q_proj.base_layer.bias', 'q_proj.lora_A.default.weight'])(
  'rejects an unmerged adapter with %s',
  async (name) => {
    const readSpec = () => readWithConfig('qwen2', TINY_MODELS.qwen2, createTensorRenamer('q_proj.bias', name));
    expect(await getSetupErrorMessage(readSpec)).toMatch(/is part of a PEFT adapter\. Merge it .* merge_and_unload/);
  },
);

test.each([[null], [[]], [['LLaMAForCausalLM']], [['LlamaModel']], [['FSDPLlamaForCausalLM']], ['LlamaForCausalLM']])(
  'model_type selects the architecture if architectures is %j',
  (architectures) => {
    expect(readWithOverrides('llama', { architectures }).architecture).toBe('llama');
  },
);

test('tied embeddings are one object, under either name', () => {
  const tied = readWithConfig('qwen3', TINY_MODELS.qwen3, createTensorRenamer('model.embed_tokens', 'lm_head'));
  expect(tied.lmHead).toBe(tied.tokenEmbedding);
  expect(readWithOverrides('qwen2').lmHead.name).toBe('lm_head.weight');
});

test('sliding windows follow the config, and layers with equal RoPE parameters share one object', () => {
  expect(getSlidingWindows(readWithOverrides('mistral'))).toEqual([100, 100]);
  expect(getSlidingWindows(readWithOverrides('mistral', { sliding_window: null }))).toEqual([undefined, undefined]);
  expect(getSlidingWindows(readWithOverrides('qwen2', { max_window_layers: 0 }))).toEqual([undefined, undefined]);
  expect(getSlidingWindows(readWithOverrides('qwen2', { use_sliding_window: true, max_window_layers: 1 }))).toEqual([
    undefined,
    50,
  ]);
  const layerTypes = ['full_attention', 'sliding_attention', 'full_attention'];
  expect(getSlidingWindows(readWithOverrides('gemma3', { layer_types: layerTypes }))).toEqual([
    undefined,
    97,
    undefined,
  ]);
  const [first, second, third] = readWithOverrides('gemma3').layers.map((layer) => layer.mixer);
  expect(third.rope).toBe(first.rope);
  expect([first, second].map(({ rope }) => rope.inverseFrequencies[0])).toEqual([1, 0.25]);
});

test.each([
  ['llama', { model_type: 'mixtral', architectures: ['MixtralForCausalLM'] }, /model_type "mixtral" is not supported/],
  ['llama', { architectures: ['LlamaForSequenceClassification'] }, /"LlamaForSequenceClassification", whose head/],
  ['llama', { model_type: undefined }, /model_type is missing/],
  ['llama', { is_causal: false }, /bidirectional attention/],
  ['qwen3', { rope_parameters: { rope_type: 'axial' } }, /RoPE type "axial" is not supported/],
  ['llama', { rope_scaling: { rope_type: 'linear' } }, /rope_scaling: factor is missing/],
  ['llama', { partial_rotary_factor: 0.5 }, /partial_rotary_factor is not supported/],
  ['llama', { hidden_act: 'gelu' }, /activation "gelu" is not supported/],
  ['gpt2', { activation_function: 'relu' }, /activation "relu" is not supported/],
  ['llama', { final_logit_softcapping: 30 }, /soft-capping \(final_logit_softcapping\)/],
  ['gemma3', { use_bidirectional_attention: true }, /use_bidirectional_attention is not supported/],
  ['gemma3', { layer_types: ['linear_attention'] }, /layer type "linear_attention" is not supported/],
  ['gemma3', { layer_types: ['full_attention'] }, /must have num_hidden_layers \(3\) entries, got 1/],
  ['qwen2', { quantization_config: { quant_method: 'hqq' } }, /quant_method "hqq" is not supported/],
  ['qwen2', { quantization: { bits: 4 } }, /MLX quantization/],
  ['qwen2', { num_key_value_heads: 4 }, /num_attention_heads \(\d+\) must be a multiple of num_key_value_heads \(4\)/],
  ['qwen2', { hidden_size: '96' }, /hidden_size must be a positive integer, got "96"/],
  ['qwen2', { num_hidden_layers: 1e9 }, /num_hidden_layers must be at most/],
  ['qwen3', { head_dim: 33 }, /head size must be even/],
  ['qwen2', { num_hidden_layers: 3 }, /has no tensor model\.layers\.2\./],
  ['qwen3', { tie_word_embeddings: false }, /has no tensor lm_head\.weight/],
  ['qwen2', { vocab_size: 400 }, /embed_tokens\.weight has shape \[331,96\], but config\.json requires \[400,96\]/],
])('%s with %j is rejected', async (name, overrides, message) => {
  expect(await getSetupErrorMessage(() => readWithOverrides(name, overrides))).toMatch(message);
});

test('integer weights are rejected', async () => {
  const directory = writeTinyCheckpoint('gpt2');
  const path = join(directory, 'model.safetensors');
  writeFileSync(path, readFileSync(path, 'latin1').replace('"F32"', '"I32"'), 'latin1');
  expect(await getSetupErrorMessage(() => readModelSpec(directory))).toContain('is I32. Only BF16, F16 and F32');
});

describe('config.json', () => {
  const text = JSON.stringify(TINY_MODELS.gpt2, null, 2);

  test('gives the same spec with a BOM and CRLF', () => {
    expect(serializeSpec(readWithConfig('gpt2', `\ufeff${text.replaceAll('\n', '\r\n')}`))).toBe(
      serializeTinyModel('gpt2'),
    );
  });

  test.each([
    ['in UTF-16', Buffer.from(`\ufeff${text}`, 'utf16le'), /not UTF-8/],
    ['that is truncated', text.slice(0, 40), /not valid JSON/],
    ['that contains null', 'null', /must hold a JSON object/],
  ])('%s is rejected', async (_, content, message) => {
    expect(await getSetupErrorMessage(() => readWithConfig('gpt2', content))).toMatch(message);
  });
});
