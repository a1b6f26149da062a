// Checks of a runner's MTP head, for the CPU and the emulated GPU.
import { join } from 'node:path';
import { expect } from 'vitest';
import {
  computeMaxAbsDifference,
  createPageAllocator,
  getPageListLayout,
  runStep,
  scheduleSequence,
} from '../../bench/support/drive-runner.ts';
import { writeSafetensors } from '../../bench/support/model/random-checkpoint.ts';
import { fromFloat32, toFloat32 } from '../../src/model/weights/float-types.ts';
import { openSafetensors, WEIGHTS_FILE } from '../../src/model/weights/safetensors.ts';
import { readFixture } from './tiny-models.ts';

/** test/support/oracles/record_drafts.py records these. */
export const MTP_MODEL_NAMES = ['qwen3_5', 'qwen3_5_moe', 'qwen4', 'qwen4_moe'];

/** A step of one token and `draftLength` placeholders. */
export function scheduleDraft(limits, pageList, token, position, draftLength) {
  const tokens = new Int32Array(1 + draftLength).fill(token, 0, 1);
  return { ...scheduleSequence(limits, pageList, tokens, position), modelDraftLength: draftLength };
}

/**
 * Compares drafts with transformers'. One sequence is prefilled in chunks, and has a draft rejected at each recorded
 * position. Its forks there then draft together. `readHiddenStates` returns the output of the last draft pass.
 */
export function expectRecordedDrafts(runner, name, readHiddenStates, tolerance) {
  const { limits } = runner;
  const { tokens: tokenList, drafts } = readFixture('logits/mtp-drafts')[name];
  const tokens = Int32Array.from(tokenList);
  const maxLength = drafts[0].tokens.length;
  const { statePageCount, countPages } = getPageListLayout(limits);
  const allocatePages = createPageAllocator(runner);
  const pageList = allocatePages(tokens.length + maxLength);
  const expectHiddenState = ({ lastHiddenState, position }, rowCount) => {
    const expected = toFloat32('f32', new Uint8Array(Buffer.from(lastHiddenState, 'base64')));
    const actual = readHiddenStates();
    const errors = Array.from({ length: rowCount }, (_, row) =>
      computeMaxAbsDifference(expected, actual.subarray(row * expected.length)),
    );
    expect(Math.min(...errors), `the hidden state at position ${position}`).toBeLessThan(tolerance);
  };

  const forks = [];
  let start = 0;
  for (const draft of drafts) {
    const { position } = draft;
    for (let end; start < position; start = end) {
      end = Math.min(position, start + 100);
      runStep(runner, {
        pageCopies: [],
        sequences: [scheduleSequence(limits, pageList, tokens.subarray(start, end), start, 0)],
      });
    }
    const sharedEnd = countPages(position - (position % limits.pageSize));
    const forkPages = allocatePages(position + 1 + maxLength).map((page, index) =>
      index >= statePageCount && index < sharedEnd ? pageList[index] : page,
    );
    forks.push(forkPages);
    const pageCopies = forkPages
      .map((to, index) => ({ from: pageList[index], to }))
      .filter(({ from, to }) => from !== to);
    const sequence = scheduleDraft(limits, pageList, tokens[position], position, maxLength);
    const rollbackPages = allocatePages(0);
    sequence.recurrent.outputs.unshift({ position: position + 1, pages: rollbackPages });
    runStep(runner, { pageCopies, sequences: [sequence] });
    pageList.splice(0, statePageCount, ...rollbackPages);
    expect([...runner.readDraftTokens()], `the draft at position ${position}`).toEqual(draft.tokens);
    expectHiddenState(draft, 1);
    start = position + 1;
  }

  const lengths = [2, maxLength, 1, 3, maxLength];
  const sequences = drafts.map(({ position }, index) =>
    scheduleDraft(limits, forks[index], tokens[position], position, lengths[index]),
  );
  sequences.splice(2, 0, scheduleSequence(limits, allocatePages(3), tokens.subarray(0, 3), 0));
  runStep(runner, { pageCopies: [], sequences });
  expect([...runner.readDraftTokens()]).toEqual(
    drafts.flatMap((draft, index) => draft.tokens.slice(0, lengths[index])),
  );
  for (const draft of drafts.filter((_, index) => lengths[index] === maxLength)) expectHiddenState(draft, 2);
}

/** Rewrites a checkpoint's weights. `edit(name, values)` changes f32 values in place, or returns null to drop a tensor. */
export function editWeights(directory, edit) {
  const tensors = [...openSafetensors(directory).values()].flatMap((tensor) => {
    const values = toFloat32(tensor.type, tensor.read());
    return edit(tensor.name, values, tensor.shape) === null
      ? []
      : { ...tensor, read: () => fromFloat32(tensor.type, values) };
  });
  writeSafetensors(join(directory, WEIGHTS_FILE), tensors);
}
