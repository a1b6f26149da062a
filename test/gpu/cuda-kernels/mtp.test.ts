// MTP heads on the CUDA runner, with emulated kernels.
import { expect, test } from 'vitest';
import { computeLogits, createPageAllocator } from '../../../bench/support/drive-runner.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { toFloat32 } from '../../../src/model/weights/float-types.ts';
import { MtpModule } from '../../../src/runner/gpu/cuda/mtp-module.ts';
import { findWeightKernelFeature } from '../../../src/runner/gpu/cuda/weight-kernel-features.ts';
import { findKernelError } from '../../../src/runner/gpu/self-test/check-kernels.ts';
import { NAN_BYTE } from '../../../src/runner/gpu/self-test/tensors.ts';
import { omitMtpHead, withDraftLmHead } from '../../../src/runner/mtp-head.ts';
import { createEmulatedRunner } from '../../support/cuda-kernels/emulated-runner.ts';
import { createEmulatedExecutor, SMALL_GPUS } from '../../support/cuda-kernels/emulator.ts';
import { INJECTED_MTP_FAULTS } from '../../support/cuda-kernels/injected-faults.ts';
import { expectRecordedDrafts, MTP_MODEL_NAMES } from '../../support/mtp.ts';
import { toBytes } from '../../support/simulated-stream.ts';
import { selectSweep } from '../../support/sweep.ts';
import { writeMtpCheckpoint } from '../../support/tiny-models.ts';

const OPTIONS = { dtype: 'f16', kvTokens: 4096, maxBatchTokens: 160 };
const HIDDEN_STATE_BOUND = 0.04;
const MODULE = new MtpModule({ kind: 'mtp', type: 'f16', gpu: SMALL_GPUS.wgmma });

test.each(selectSweep(['qwen3_5'], MTP_MODEL_NAMES))("%s drafts transformers' tokens", (name) => {
  const spec = readModelSpec(writeMtpCheckpoint(name));
  const { runner, poolTensors } = createEmulatedRunner(
    findWeightKernelFeature(spec) ? withDraftLmHead(spec) : spec,
    OPTIONS,
  );
  poolTensors[0].fill(NAN_BYTE);
  const { drafter } = runner.forwardPass;
  expectRecordedDrafts(runner, name, () => toFloat32('f16', toBytes(drafter.hiddenStates)), HIDDEN_STATE_BOUND);
  // It shares the embedding table and the 16-bit LM head.
  expect(drafter.options.graph.graph.constants.map(({ shape }) => shape[0])).not.toContain(spec.vocabularySize);
  // The last step has passes of 5, 4, 3 and 2 rows.
  expect(drafter.options.session.graphIds.slice(-4)).toEqual([8, 4, 4, 2]);
});

test('a head changes no logit', () => {
  const spec = readModelSpec(writeMtpCheckpoint('qwen3_5'));
  const tokens = Int32Array.of(3, 1, 4, 1, 5, 9, 2);
  const [expected, actual] = [omitMtpHead(spec), spec].map((modelSpec) => {
    const { runner } = createEmulatedRunner(modelSpec, OPTIONS);
    return computeLogits(runner, tokens, createPageAllocator(runner)(tokens.length), { chunkTokens: 4 });
  });
  expect(actual).toEqual(expected);
});

test('the self-test passes the MTP kernels', () => {
  expect(findKernelError(MODULE.spec, createEmulatedExecutor(MODULE))).toBeUndefined();
});

test.each(Object.entries(INJECTED_MTP_FAULTS))('the self-test detects %s', (_, edit) => {
  expect(findKernelError(MODULE.spec, createEmulatedExecutor(MODULE, edit))).toMatch(/^\w+ error .*, tolerance/);
});
