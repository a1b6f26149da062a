// Quantized checkpoints on the CUDA runner with emulated kernels, against transformers with the dequantized weights.
import { expect, test } from 'vitest';
import {
  computeLogits,
  computeMaxAbsDifference,
  computeMeanKl,
  createPageAllocator,
} from '../../../bench/support/drive-runner.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { createEmulatedRunner } from '../../support/cuda-kernels/emulated-runner.ts';
import { getQuantizedDirectory, QUANTIZED_MODELS, readQuantizedLogits } from '../../support/quantized-models.ts';
import { selectSweep } from '../../support/sweep.ts';

const KL_BOUND = 2e-5;
const LOGIT_BOUND = 0.04;

/** Between them they have biased experts with a clamped activation, and input orders in dense layers and in experts. */
const DEFAULT_MODELS = ['gpt_oss.mxfp4', 'qwen3_moe.gptq-desc-act'];

test.each(selectSweep(DEFAULT_MODELS, QUANTIZED_MODELS))('%s matches transformers', (name) => {
  const { tokens, logits: expected } = readQuantizedLogits(name);
  const spec = readModelSpec(getQuantizedDirectory(name), 256);
  const { runner } = createEmulatedRunner(spec, { dtype: 'f16', kvTokens: 256, maxBatchTokens: 32 });
  // A prefill, and then a decode step.
  const pages = createPageAllocator(runner)(tokens.length);
  const actual = computeLogits(runner, tokens, pages, { chunkTokens: tokens.length - 1 });
  expect(computeMeanKl(expected, actual)).toBeLessThan(KL_BOUND);
  expect(Math.max(...actual.map((row, i) => computeMaxAbsDifference(row, expected[i])))).toBeLessThan(LOGIT_BOUND);
});
