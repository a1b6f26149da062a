import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { writeSafetensors } from '../../../bench/support/model/random-checkpoint.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { haveEqualValues } from '../../../src/model/weights/compare-tensors.ts';
import { fromFloat32, toFloat32 } from '../../../src/model/weights/float-types.ts';
import { openSafetensors } from '../../../src/model/weights/safetensors.ts';
import { createTempDirectory, TINY_MODELS, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const createTensor = (name, type, shape, values) => ({ name, type, shape, read: () => fromFloat32(type, values) });

/** Reads a tiny model under `config`. `createHead` maps its embedding tensor to the stored lm_head, if any. */
function readWithHead(modelName, config, createHead) {
  const source = writeTinyCheckpoint(modelName);
  const tensors = [...openSafetensors(source).values()].filter(({ name }) => name !== 'lm_head.weight');
  if (createHead) tensors.push({ name: 'lm_head.weight', ...createHead(readModelSpec(source).tokenEmbedding) });
  const directory = createTempDirectory();
  writeSafetensors(join(directory, 'model.safetensors'), tensors);
  writeFileSync(join(directory, 'config.json'), JSON.stringify(config));
  return readModelSpec(directory);
}

const copyTensor = ({ type, shape, read }) => ({ type, shape, read });
const upcastTensor = ({ type, shape, read }) => createTensor('lm_head.weight', 'f32', shape, toFloat32(type, read()));

function changeLastElement({ type, shape, read }) {
  const values = toFloat32(type, read());
  return createTensor('lm_head.weight', type, shape, values.with(-1, values.at(-1) + 1));
}

describe.each(Object.keys(TINY_MODELS))('%s with tie_word_embeddings', (modelName) => {
  const config = { ...TINY_MODELS[modelName], tie_word_embeddings: true };

  test('uses a stored lm_head that differs from the embeddings', () => {
    const { tokenEmbedding, lmHead } = readWithHead(modelName, config, changeLastElement);
    expect(lmHead.name).toBe('lm_head.weight');
    expect(lmHead.read()).toEqual(changeLastElement(tokenEmbedding).read());
  });

  test.each([copyTensor, upcastTensor])('stays tied, with the same ModelSpec, if lm_head is equal (%#)', (copy) => {
    const spec = readWithHead(modelName, config, copy);
    expect(spec.lmHead).toBe(spec.tokenEmbedding);
    // The page fingerprint is derived from these fields.
    expect(JSON.stringify(spec)).toBe(JSON.stringify(readWithHead(modelName, config)));
  });
});

test('a stored lm_head of another shape is an error', () => {
  const transpose = (tensor) => ({ ...copyTensor(tensor), shape: tensor.shape.toReversed() });
  expect(() => readWithHead('llama', TINY_MODELS.llama, transpose)).toThrow('lm_head.weight has shape [192,331]');
});

test.each([
  [true, false, true],
  [undefined, false, true],
  [false, true, false],
  [false, undefined, false],
])('Gemma 3 with tie_word_embeddings %s outside and %s in text_config is tied: %s', (outer, inner, expected) => {
  const textConfig = { ...TINY_MODELS.gemma3, tie_word_embeddings: inner };
  const config = { model_type: 'gemma3', tie_word_embeddings: outer, text_config: textConfig };
  const { tokenEmbedding, lmHead } = readWithHead('gemma3', config, copyTensor);
  expect(lmHead === tokenEmbedding).toBe(expected);
});

test.each([0, 2 ** 18 - 1, 2 ** 18, 600_000 - 1])('tensors that differ only at index %i are not equal', (index) => {
  const values = Float32Array.from({ length: 600_000 }, (_, position) => position % 251);
  const directory = createTempDirectory();
  writeSafetensors(join(directory, 'model.safetensors'), [
    createTensor('original', 'bf16', [1000, 600], values),
    createTensor('widened', 'f32', [1000, 600], values),
    createTensor('changed', 'bf16', [1000, 600], values.with(index, -1)),
  ]);
  const { original, widened, changed } = Object.fromEntries(openSafetensors(directory));
  expect([haveEqualValues(original, widened), haveEqualValues(original, changed)]).toEqual([true, false]);
});
