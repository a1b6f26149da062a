// Whole models on the CUDA runner, against transformers. The fused kernels are emulated, and the provider's operators are
// computed on the host.
import { expect, onTestFinished, test, vi } from 'vitest';
import {
  computeMaxAbsDifference,
  computeMeanKl,
  createPageAllocator,
  getPageListLayout,
  runStep,
  scheduleSequence,
} from '../../../bench/support/drive-runner.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { NAN_BYTE } from '../../../src/runner/gpu/self-test/tensors.ts';
import { createEmulatedRunner } from '../../support/cuda-kernels/emulated-runner.ts';
import { selectSweep } from '../../support/sweep.ts';
import { MOE_TINY_MODELS, readRecordedLogits, writeTinyCheckpoint } from '../../support/tiny-models.ts';

// Rounding to f16 gives a mean KL of up to 3e-6, and logit errors of up to 0.013.
const KL_BOUND = 2e-5;
const LOGIT_BOUND = 0.04;
/** Rounding can break a router's near tie the other way. One position may do so, in both sequences. */
const REROUTED_ROW_COUNT = 2;
/** Each step of the first sequence, as its end and its logits row count. They pass every fixture's window. */
const STEPS = [
  [2, 2],
  [17, 2],
  [65, 2],
  [97, 1],
  [98, 1],
  [100, 0],
  [256, 1],
  [257, 1],
  [258, 1],
  [320, 1],
];
/** A second sequence forks at this position, which is inside a page, and runs in the same steps. */
const FORK_POSITION = 257;

const DENSE_MODEL_NAMES = [
  'gpt2',
  'gemma3',
  'gemma4',
  'gemma4-unified',
  'muse_glimmer',
  'phi3',
  'smollm3',
  'granite',
  'qwen3_5',
];
const MODEL_NAMES = selectSweep(
  ['gpt2', 'gemma4', 'qwen3_5', 'qwen4_moe', 'gemma4-moe'],
  [...new Set([...DENSE_MODEL_NAMES, 'qwen4_moe', ...Object.keys(MOE_TINY_MODELS)])],
);

function checkAgainstTransformers(name) {
  const { tokens, positions, logits: recorded } = readRecordedLogits(name);
  const options = { dtype: 'f16', kvTokens: 1024, maxBatchTokens: 160 };
  const { runner, notes, session, poolTensors } = createEmulatedRunner(
    readModelSpec(writeTinyCheckpoint(name)),
    options,
  );
  const { limits } = runner;
  const { statePageCount, fullPageCount, blockPageCount, countPages } = getPageListLayout(limits);
  const fillWithNan = (page) => {
    for (const bytes of poolTensors) {
      const pageBytes = bytes.length / (limits.pageCount + 1);
      bytes.fill(NAN_BYTE, page * pageBytes, (page + 1) * pageBytes);
    }
  };
  for (let page = 0; page < limits.pageCount; page++) fillWithNan(page);
  const allocatePages = createPageAllocator(runner);
  const pageLists = [allocatePages(STEPS.at(-1)[0])];
  const [expected, actual] = [[], []];

  let position = 0;
  for (const [end, logitsRowCount] of STEPS) {
    const [pages] = pageLists;
    let pageCopies = [];
    if (position === FORK_POSITION) {
      const sharedEnd = countPages(position - (position % limits.pageSize));
      const isShared = (index) => index >= statePageCount && index < sharedEnd;
      pageLists.push(allocatePages(STEPS.at(-1)[0]).map((page, index) => (isShared(index) ? pages[index] : page)));
      pageCopies = pages
        .map((from, index) => ({ from, to: pageLists[1][index] }))
        .filter(({ from, to }) => from !== to);
    }
    const sequences = pageLists.map((pageList) =>
      scheduleSequence(limits, pageList, tokens.subarray(position, end), position, logitsRowCount),
    );
    // A read of a block that has left the window then makes the logits NaN.
    for (let block = 0; block < (sequences[0].window?.firstBlockIndex ?? 0); block++) {
      const firstIndex = statePageCount + block * blockPageCount;
      pages.slice(firstIndex + fullPageCount, firstIndex + blockPageCount).forEach(fillWithNan);
    }
    runStep(runner, { pageCopies, sequences });
    for (let row = 0; row < sequences.length * logitsRowCount; row++) {
      expected.push(recorded[positions.indexOf(end - logitsRowCount + (row % logitsRowCount))]);
      actual.push(runner.readLogits(row).slice());
    }
    position = end;
  }

  expect(session.graphIds.filter((graphId) => graphId > 0)).toHaveLength(STEPS.length);
  expect(computeMeanKl(expected, actual)).toBeLessThan(KL_BOUND);
  const outliers = actual
    .map((row, i) => computeMaxAbsDifference(row, expected[i]))
    .filter((error) => !(error < LOGIT_BOUND));
  expect(outliers.length, `logit errors ${outliers}`).toBeLessThanOrEqual(
    name in MOE_TINY_MODELS ? REROUTED_ROW_COUNT : 0,
  );
  return notes;
}

test.each(MODEL_NAMES)('%s matches transformers', (name) => {
  checkAgainstTransformers(name);
});

test('the GEMM kernels that replace a failed cuBLAS match transformers, on transposed and tied weights', () => {
  vi.stubEnv('CUDA_STUB_CUBLAS_FAULT', 'one-row');
  onTestFinished(() => vi.unstubAllEnvs());
  expect(checkAgainstTransformers('gpt2').join(' ')).toContain('The GEMM kernels replace it.');
});
