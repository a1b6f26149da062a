// The start-up self-test on emulated kernels: it must pass correct ones and detect each injected fault.
import { expect, test } from 'vitest';
import { RowModule } from '../../../src/runner/gpu/cuda/row-module.ts';
import { findKernelError } from '../../../src/runner/gpu/self-test/check-kernels.ts';
import { createEmulatedExecutor, createSmallAttentionModule, SMALL_GPUS } from '../../support/cuda-kernels/emulator.ts';
import {
  INJECTED_FAULTS,
  INJECTED_FP8_AND_SINK_FAULTS,
  INJECTED_INVARIANCE_FAULTS,
  INJECTED_ROW_FAULTS,
} from '../../support/cuda-kernels/injected-faults.ts';
import { sampleSweep } from '../../support/sweep.ts';

test.each(
  sampleSweep(
    [
      [{ headCount: 9, kvHeadCount: 3, headSize: 64 }, { pageSize: 256 }],
      [{ headCount: 2, kvHeadCount: 1, headSize: 256, attentionScale: 1 }, {}],
      [
        { headCount: 64, kvHeadCount: 1, headSize: 16 },
        { type: 'f16', variant: 'mma' },
      ],
      [{ headCount: 2, kvHeadCount: 1, headSize: 64, hasSinks: true }, { kvDtype: 'fp8' }],
    ],
    3,
  ),
)('it passes correct kernels for %j and %j', (heads, format) => {
  const module = createSmallAttentionModule(heads, { variant: 'wgmma', ...format });
  expect(findKernelError(module.spec, createEmulatedExecutor(module))).toBeUndefined();
});

test.each(sampleSweep(Object.entries(INJECTED_FAULTS), 4))('it detects %s', (_, edit) => {
  // This scale would flatten the softmax and hide wrong scores, unless the self-test scales its queries to compensate.
  const heads = { headCount: 2, kvHeadCount: 1, headSize: 64, attentionScale: 1 / 128 };
  const module = createSmallAttentionModule(heads, { variant: 'wgmma' });
  expect(findKernelError(module.spec, createEmulatedExecutor(module, edit))).toMatch(/^\w+ error .*, tolerance/);
});

test.each(sampleSweep(Object.entries(INJECTED_INVARIANCE_FAULTS), 4))('it detects %s', (_, edit) => {
  const module = createSmallAttentionModule({ headCount: 2, kvHeadCount: 1, headSize: 64 }, { variant: 'wgmma' });
  expect(findKernelError(module.spec, createEmulatedExecutor(module, edit))).toMatch(/^attentionInvariance error/);
});

test.each(sampleSweep(Object.entries(INJECTED_FP8_AND_SINK_FAULTS), 4))('it detects %s', (_, edit) => {
  const heads = { headCount: 2, kvHeadCount: 1, headSize: 64, hasSinks: true };
  const module = createSmallAttentionModule(heads, { variant: 'wgmma', kvDtype: 'fp8' });
  expect(findKernelError(module.spec, createEmulatedExecutor(module, edit))).toMatch(/^\w+ error .*, tolerance/);
});

test.each(sampleSweep(Object.entries(INJECTED_ROW_FAULTS), 4))('it detects %s', (_, edit) => {
  const module = new RowModule({ kind: 'row', type: 'bf16', gpu: SMALL_GPUS.mma });
  expect(findKernelError(module.spec, createEmulatedExecutor(module, edit))).toMatch(/^\w+ error .*, tolerance/);
});
