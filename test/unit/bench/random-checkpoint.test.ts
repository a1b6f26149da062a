import { readdirSync } from 'node:fs';
import { expect, test } from 'vitest';
import { writeRandomCheckpoint } from '../../../bench/support/model/random-checkpoint.ts';
import { MODEL_SHAPES } from '../../../bench/support/model/shapes.ts';
import { ConfigReader } from '../../../src/model/config-reader.ts';
import { createModelSpec, readModelSpec } from '../../../src/model/read-model-spec.ts';
import { toFloat32 } from '../../../src/model/weights/float-types.ts';
import { createTempDirectory, TINY_MODELS } from '../../support/tiny-models.ts';

const readValues = (tensor) => toFloat32(tensor.type, tensor.read());
const computeMeanSquare = (values) => values.reduce((sum, value) => sum + value * value, 0) / values.length;

function writeAndReadCheckpoint(config, options) {
  const directory = createTempDirectory();
  writeRandomCheckpoint(directory, config, options);
  return { files: readdirSync(directory), ...readModelSpec(directory) };
}

test('the values depend on the seed, and not on sharding', () => {
  const [single, sharded, reseeded] = [{ seed: 1 }, { seed: 1, shardBytes: 30_000 }, { seed: 2 }].map((options) =>
    writeAndReadCheckpoint(TINY_MODELS.qwen2, options),
  );
  expect(single.files).toContain('model.safetensors');
  expect(sharded.files.filter((file) => file.endsWith('.safetensors')).length).toBeGreaterThan(2);
  expect(sharded.lmHead.read()).toEqual(single.lmHead.read());
  expect(reseeded.lmHead.read()).not.toEqual(single.lmHead.read());
  expect(single.tokenEmbedding.read()).not.toEqual(single.lmHead.read());
});

test('hasVariedOutput scales the embedding and the LM head, unless they are tied', () => {
  const readDeviations = (isTied) => {
    const config = { ...TINY_MODELS.qwen2, tie_word_embeddings: isTied };
    const { tokenEmbedding, lmHead, hiddenSize } = writeAndReadCheckpoint(config, { hasVariedOutput: true });
    const computeDeviation = (tensor) => computeMeanSquare(readValues(tensor)) ** 0.5;
    return [computeDeviation(tokenEmbedding), computeDeviation(lmHead) * hiddenSize ** 0.5];
  };
  expect(readDeviations(false)).toEqual([expect.closeTo(1, 1), expect.closeTo(8, 0)]);
  expect(readDeviations(true)[1]).toBeCloseTo(1, 1);
});

test.each([
  ['llama', 'bf16'],
  ['gemma3', 'f16'],
  ['gpt2', 'f32'],
])('%s in %s keeps activations near unit variance', (name, type) => {
  const { layers, finalNorm } = writeAndReadCheckpoint(TINY_MODELS[name], { type });
  const { weight, transposed } = layers[0].feedForward.output;
  expect(weight.type).toBe(type);
  expect(computeMeanSquare(readValues(weight)) * weight.shape[transposed ? 0 : 1]).toBeCloseTo(1, 1);
  const scales = readValues(finalNorm.weight).map((value) => value + (finalNorm.weightOffset ?? 0));
  expect(computeMeanSquare(scales)).toBeCloseTo(1, 0);
  expect(Math.max(...scales) - Math.min(...scales)).toBeGreaterThan(0.4);
});

test.each([
  ['SmolLM2-135M', 134_515_008],
  ['Qwen3-0.6B', 596_049_920],
  ['Llama-3.1-8B', 8_030_261_248],
  ['Qwen3.5-0.8B', 752_393_024],
  ['Qwen3.5-27B', 26_895_998_464],
  ['Gemma-4-E2B', 4_628_569_379],
  ['Gemma-4-12B', 11_907_350_320],
])('the %s shape has the parameter count of the real model', (name, expected) => {
  let parameterCount = 0;
  createModelSpec(new ConfigReader(MODEL_SHAPES[name], name), (_, shape) => {
    parameterCount += shape.reduce((product, size) => product * size);
    return { type: 'f32', shape };
  });
  expect(parameterCount).toBe(expected);
});
