import { describe, onTestFinished, test } from 'vitest';
import { loadAddon } from '../../../../src/native/addon.ts';
import { loadRunner } from '../../../../src/runner/load-runner.ts';
import { checkBatchInvariance } from '../../../support/check-batch-invariance.ts';
import { sampleSweep } from '../../../support/sweep.ts';
import { readRecordedLogits, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const { kernelSets, pageSize } = loadAddon();
const VARIANTS = [
  ['llama', {}],
  ['gemma3', {}],
  ['gpt2', { dtype: 'f32' }],
  ['qwen3', { quantize: 'int8', kvDtype: 'int8' }],
  ['llama', { kvDtype: 'fp8' }],
  ['mistral', { quantize: 'int4' }],
  ['qwen3_5', {}],
  ['qwen4_moe', {}],
  ['qwen3_5_moe', {}],
  ['gemma4-moe', { quantize: 'int4' }],
  ['gemma4', { kvDtype: 'int8' }],
];
const FORK_POSITIONS = [0, 1, 2, 38, 63, 64, 100, pageSize - 1, pageSize, 2 * pageSize + 1, 334, 4 * pageSize, 556];

describe.each(kernelSets.map(({ name }) => name))('the %s kernels', (kernels) => {
  const variants = sampleSweep(VARIANTS, kernels === kernelSets[0].name ? 2 : 5);
  test.each(variants)('are bitwise invariant to batching and thread count for %s %j', async (name, options) => {
    const directory = writeTinyCheckpoint(name);
    const openRunner = (threads) => {
      const { runner } = loadRunner({ directory, device: 'cpu', kvTokens: 25_600, kernels, threads, ...options });
      onTestFinished(() => runner.close());
      return runner;
    };
    const [referenceRunner, batchedRunner] = [openRunner(1), openRunner(3)];
    // A page that another cache group has used holds arbitrary bits. These are NaNs in every format.
    for (const cache of batchedRunner.model.caches) cache.fill(0xff);
    const recorded = readRecordedLogits(name).tokens;
    const tokens = Int32Array.from([...recorded, ...recorded.subarray(0, 100)]);
    const sizes = { forkPositions: FORK_POSITIONS, stepCount: 12, maxOtherTokenCount: 250 };
    await checkBatchInvariance(referenceRunner, batchedRunner, { tokens, ...sizes });
  });
});
