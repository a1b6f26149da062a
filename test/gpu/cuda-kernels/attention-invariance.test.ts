// A token's attention output has the same bits in any step, for seeded schedules on emulated kernels.
import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { AttentionModule } from '../../../src/runner/gpu/cuda/attention-module.ts';
import { InvarianceContext } from '../../../src/runner/gpu/self-test/attention-invariance-check.ts';
import { createEmulatedExecutor, createSmallAttentionModule } from '../../support/cuda-kernels/emulator.ts';

/** Each schedule computes some of these positions. A partition or a segment ends among them. */
const [EARLY_POSITIONS, LATE_POSITIONS] = [
  [1019, 1029],
  [3067, 3077],
];

/** Steps whose sequences overlap `positions`, on GPUs and workspaces of several sizes. */
function sampleSteps([first, last], count, seed) {
  const query = fc.record({
    position: fc.integer({ min: first, max: last }),
    tokenCount: fc.constantFrom(1, 1, 3, 9, 20),
    sharedLength: fc.constantFrom(0, 300, 1400, 2900, 4096, 4096),
  });
  const step = fc.record({
    queries: fc.array(query, { minLength: 1, maxLength: 3 }),
    // A prefill that is this long enables the M128 kernel.
    prefillLength: fc.constantFrom(1, 129),
    multiprocessors: fc.constantFrom(1, 2, 7, 24),
    maxSplitCount: fc.constantFrom(0, 30, 8192, 8192),
  });
  return fc.sample(step, { numRuns: count, seed, unbiased: true });
}

/** Returns the number of differing tokens in each step. */
async function runSchedules({ heads, format, features, pageSizes = [64], positions = LATE_POSITIONS, stepCount = 4 }) {
  const context = new InvarianceContext(features);
  const kernels = pageSizes.map((pageSize) => {
    const module = createSmallAttentionModule(heads, { variant: 'wgmma', ...format, pageSize });
    return { spec: module.spec, execute: createEmulatedExecutor(module) };
  });
  const [first, last] = positions;
  const referenceStep = {
    queries: [{ position: first, tokenCount: last - first + 20 }],
    prefillLength: 1,
    multiprocessors: 1,
    maxSplitCount: 0,
  };
  return [referenceStep, ...(await sampleSteps(positions, stepCount, heads.headSize))].map((step, index) => {
    const { spec, execute } = kernels[index % kernels.length];
    const module = new AttentionModule({ ...spec, gpu: { ...spec.gpu, multiprocessors: step.multiprocessors } });
    module.maxSplitCount = step.maxSplitCount;
    return context.countDifferences(module, execute, [
      ...step.queries,
      { position: 0, tokenCount: step.prefillLength },
    ]);
  });
}

// The shapes are those of other tests, whose emulators are therefore built once.
test.each([
  { heads: { headCount: 4, kvHeadCount: 1, headSize: 128 } },
  {
    heads: { headCount: 7, kvHeadCount: 1, headSize: 64 },
    format: { type: 'f16' },
    pageSizes: [256, 64],
    features: { windowSize: 2000 },
  },
  {
    heads: { headCount: 8, kvHeadCount: 1, headSize: 64, hasSinks: true },
    format: { kvDtype: 'fp8' },
    features: { windowSize: 290 },
  },
  {
    heads: { headCount: 3, kvHeadCount: 3, headSize: 16, hasSinks: true },
    format: { variant: 'mma' },
    features: { hasOutputGate: true },
  },
  { heads: { headCount: 2, kvHeadCount: 1, headSize: 512 }, positions: EARLY_POSITIONS, stepCount: 3 },
])('no bit depends on the step, for %j', async (options) => {
  expect((await runSchedules(options)).filter((count) => count > 0)).toEqual([]);
});

test('without batch invariance, the same steps give different bits', async () => {
  const heads = { headCount: 4, kvHeadCount: 1, headSize: 32, hasSinks: true };
  expect(
    Math.max(...(await runSchedules({ heads, format: { variant: 'mma', batchInvariance: false }, stepCount: 3 }))),
  ).toBeGreaterThan(0);
});
