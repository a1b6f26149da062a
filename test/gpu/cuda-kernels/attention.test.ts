// The attention planner and kernels, emulated on the CPU, against an f64 reference.
import { describe, expect, test } from 'vitest';
import { getKernelVariants } from '../../../src/runner/gpu/cuda/attention-module.ts';
import { createSequence, measureAttentionError } from '../../../src/runner/gpu/self-test/attention-check.ts';
import { createEmulatedExecutor, createSmallAttentionModule } from '../../support/cuda-kernels/emulator.ts';

const MODELS = [
  { headCount: 4, kvHeadCount: 1, headSize: 128, rotarySize: 128 },
  { headCount: 6, kvHeadCount: 2, headSize: 64, rotarySize: 64, hasHeadNorms: true, windowSize: 97 },
  { headCount: 7, kvHeadCount: 1, headSize: 64, rotarySize: 48, type: 'f16', pageSize: 256 },
  { headCount: 4, kvHeadCount: 2, headSize: 32, type: 'f16', writesKv: false, hasOutputGate: true, windowSize: 290 },
  { headCount: 3, kvHeadCount: 3, headSize: 16, hasSinks: true },
  { headCount: 4, kvHeadCount: 1, headSize: 32, hasSinks: true, hasOutputGate: true, batchInvariance: false },
  { headCount: 2, kvHeadCount: 2, headSize: 96, rotarySize: 96, hasHeadNorms: true },
  { headCount: 2, kvHeadCount: 1, headSize: 256, rotarySize: 64, hasHeadNorms: true, hasOutputGate: true },
  { headCount: 2, kvHeadCount: 1, headSize: 512, rotarySize: 512, ropeTableWidth: 64, hasHeadNorms: true },
  { headCount: 8, kvHeadCount: 1, headSize: 64, rotarySize: 64, hasSinks: true, kvDtype: 'fp8', windowSize: 290 },
  {
    headCount: 2,
    kvHeadCount: 2,
    headSize: 96,
    rotarySize: 64,
    hasHeadNorms: true,
    kvDtype: 'fp8',
    type: 'f16',
    pageSize: 128,
  },
];

const createRange = (first, count) => Array.from({ length: count }, (_, index) => first + index);

/** `getPrefixPages(n)` returns the pages of the first `n` tokens of a shared prefix. */
const BATCHES = {
  'a first token': () => [createSequence([5], 0)],
  'one long decode': () => [createSequence(createRange(3, 12).reverse(), 703)],
  'decodes that share a tree of prefixes': (getPrefixPages) => [
    ...createRange(0, 18).map((index) => createSequence([...getPrefixPages(256), 20 + index], 256 + 3 * index)),
    createSequence([...getPrefixPages(512), 40], 512),
    createSequence([41], 63),
    createSequence([...getPrefixPages(512), 42], 530, 3),
  ],
  'prefills mixed with a decode': () => [
    createSequence([9], 7),
    createSequence([0, 1, 2], 40, 131),
    createSequence([3, 4, 5], 120, 9),
  ],
};

describe.each(MODELS)(
  '$headCount query heads, $kvHeadCount KV heads, head size $headSize, kvDtype $kvDtype',
  (model) => {
    describe.each(getKernelVariants(model, { capability: 90 }))('%s', (variant) => {
      const {
        headCount,
        kvHeadCount,
        headSize,
        hasSinks,
        type = 'bf16',
        pageSize = 64,
        kvDtype,
        batchInvariance,
        ...features
      } = model;
      const module = createSmallAttentionModule(
        { headCount, kvHeadCount, headSize, hasSinks },
        { variant, type, pageSize, kvDtype, batchInvariance },
      );
      const execute = createEmulatedExecutor(module);

      test.each(Object.entries(BATCHES))('%s', (_, createBatch) => {
        const sequences = createBatch((tokenCount) => createRange(0, tokenCount / module.spec.pageSize));
        // Values reach 2, where the bf16 ULP is 1/128.
        expect(measureAttentionError(module, execute, { sequences, ...features })).toBeLessThan(0.012);
      });
    });
  },
);
