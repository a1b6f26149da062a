import { expect, test } from 'vitest';
import { runStep } from '../../../bench/support/drive-runner.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { createEmulatedRunner } from '../../support/cuda-kernels/emulated-runner.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const createSequence = (page, position, tokens, sampledInputs) => ({
  tokens: Int32Array.from(tokens),
  sampledInputs,
  position,
  pages: [page],
  logitsRowCount: 1,
  temperature: 1,
});

test("a step reads the previous step's samples on the device, in packed order", () => {
  const options = { dtype: 'f16', kvTokens: 1024, maxBatchTokens: 160 };
  const { runner } = createEmulatedRunner(readModelSpec(writeTinyCheckpoint('gpt2')), options);
  const readRows = () => [0, 1].map((row) => runner.readLogits(row).slice());
  // The runner packs these sequences in reverse, by page.
  runner.submit({ pageCopies: [], sequences: [createSequence(1, 0, [3]), createSequence(0, 0, [4])] });
  // Without `params`, the sample is the request's own token.
  runner.sample([11, 12, 13].map((token) => ({ firstRow: 0, rowCount: 1, tokens: Int32Array.of(token), position: 0 })));
  const overlapped = [
    createSequence(1, 1, [0], { firstSample: 0, count: 1 }),
    createSequence(0, 1, [0, 0, 7], { firstSample: 1, count: 2 }),
  ];
  runner.submit({ pageCopies: [], sequences: overlapped });
  expect([...runner.collect().tokens]).toEqual([11, 12, 13]);
  const actual = readRows();
  runStep(runner, { pageCopies: [], sequences: [createSequence(1, 1, [11]), createSequence(0, 1, [12, 13, 7])] });
  expect(actual).toEqual(readRows());
});
