// Checks that a runner's logits are bitwise independent of chunking, batch-mates, shared prefixes and logits rows.
import * as fc from 'fast-check';
import { expect } from 'vitest';
import {
  computeLogits,
  createPageAllocator,
  getPageListLayout,
  runStep,
  scheduleSequence,
} from '../../bench/support/drive-runner.ts';

const [MAX_BRANCH_COUNT, MAX_BRANCH_TOKENS] = [8, 30];

const isBitwiseEqual = (a, b) => Buffer.from(a.buffer, a.byteOffset, a.byteLength).equals(Buffer.from(b.buffer));

/** Runs `tokens` in chunks of 37. Returns the recurrent state's pages at each fork position, if the model has one. */
function prefillWithSnapshots(runner, tokens, forkPositions, pageList, allocatePages) {
  const snapshots = new Map();
  for (let start = 0; start < tokens.length; start += 37) {
    const sequence = scheduleSequence(runner.limits, pageList, tokens.subarray(start, start + 37), start, 0);
    if (sequence.recurrent) {
      const end = start + sequence.tokens.length;
      const outputs = forkPositions
        .filter((position) => position > start && position < end)
        .map((position) => ({ position, pages: snapshots.getOrInsertComputed(position, () => allocatePages(0)) }));
      sequence.recurrent.outputs.unshift(...outputs);
    }
    runStep(runner, { pageCopies: [], sequences: [sequence] });
  }
  return snapshots;
}

/** Copies the first `slotCount` slots in two ranges, through other slots of the scratch page, as packing does. */
function splitIntoSlotCopies({ pageCount: scratchPage, pageSize }, { from, to }, slotCount, shift) {
  const middle = Math.floor(slotCount / 3);
  const ranges = [
    [middle, slotCount - middle],
    [0, middle],
  ].filter(([, count]) => count > 0);
  return ranges.flatMap(([slot, count]) => {
    const scratchSlot = Math.min(pageSize - count, shift + 1);
    return [
      { from, to: scratchPage, slots: { from: slot, to: scratchSlot, count } },
      { from: scratchPage, to, slots: { from: scratchSlot, to: slot, count } },
    ];
  });
}

/**
 * Compares the logits of `batchedRunner` in `stepCount` random steps with those of `referenceRunner` for `tokens` alone.
 * A recurrent model forks only at `forkPositions`, none of which may be a positive multiple of 37.
 */
export async function checkBatchInvariance(referenceRunner, batchedRunner, options) {
  const { tokens, forkPositions, stepCount, maxOtherTokenCount } = options;
  const { limits } = batchedRunner;
  const { pageSize } = limits;
  const expected = computeLogits(referenceRunner, tokens, createPageAllocator(referenceRunner)(tokens.length));
  expect(expected.at(-1).every(Number.isFinite)).toBe(true);

  const allocatePages = createPageAllocator(batchedRunner);
  const basePages = allocatePages(tokens.length);
  const snapshots = prefillWithSnapshots(batchedRunner, tokens, forkPositions, basePages, allocatePages);
  const otherPages = allocatePages(tokens.length);
  // Steps of a few rows use different kernels.
  for (const chunkTokens of [1, 2, 3, 4, 5]) {
    const rows = computeLogits(batchedRunner, tokens.subarray(0, 10), otherPages, { chunkTokens });
    expect(rows.map((row, position) => isBitwiseEqual(row, expected[position]))).toEqual(Array(10).fill(true));
  }
  const ownPages = Array.from({ length: MAX_BRANCH_COUNT }, () => allocatePages(2 * pageSize));
  const { statePageCount, blockPageCount } = getPageListLayout(limits);

  // Each branch continues the base sequence from some position, in a copy of the block that holds that position. One
  // with all its logits is a draft's verification.
  const forkPosition = fc.constantFrom(...forkPositions);
  const branch = fc.record({
    position: statePageCount > 0 ? forkPosition : fc.oneof(fc.nat(tokens.length - MAX_BRANCH_TOKENS - 1), forkPosition),
    count: fc.oneof(fc.constant(1), fc.integer({ min: 1, max: MAX_BRANCH_TOKENS })),
    hasAllLogits: fc.boolean(),
  });
  const step = fc.tuple(
    fc.array(branch, { minLength: 1, maxLength: MAX_BRANCH_COUNT }),
    fc.integer({ min: 1, max: maxOtherTokenCount }),
  );
  const property = fc.property(step, ([branches, otherTokenCount]) => {
    const pageCopies = [];
    const sequences = branches.map(({ position, count, hasAllLogits }, i) => {
      const sharedPages = basePages.slice(
        statePageCount,
        statePageCount + Math.floor(position / pageSize) * blockPageCount,
      );
      const pageList = ownPages[i].toSpliced(statePageCount, 0, ...sharedPages);
      for (let offset = 0; offset < blockPageCount; offset++) {
        const index = statePageCount + sharedPages.length + offset;
        const pageCopy = { from: basePages[index], to: pageList[index] };
        const isPacked = limits.canCopySlots && i % 2 === 0;
        pageCopies.push(...(isPacked ? splitIntoSlotCopies(limits, pageCopy, position % pageSize, i / 2) : [pageCopy]));
      }
      const chunk = tokens.subarray(position, position + count);
      const sequence = scheduleSequence(limits, pageList, chunk, position, hasAllLogits ? chunk.length : 1);
      if (sequence.recurrent) sequence.recurrent.initialPages = snapshots.get(position);
      return sequence;
    });
    const other = scheduleSequence(limits, otherPages, tokens.toReversed().subarray(0, otherTokenCount), 0, 0);
    runStep(batchedRunner, { pageCopies, sequences: [other, ...sequences] });
    const positions = sequences.flatMap(({ position, tokens: { length }, logitsRowCount }) =>
      Array.from({ length: logitsRowCount }, (_, i) => position + length - logitsRowCount + i),
    );
    expect(
      positions.filter((position, row) => !isBitwiseEqual(batchedRunner.readLogits(row), expected[position])),
    ).toEqual([]);
  });
  // Decodes and drafts that share the longest prefix.
  const sharingBranches = [1, 1, 4, 4].map((count) => ({ position: forkPositions.at(-1), count, hasAllLogits: true }));
  await fc.assert(property, {
    seed: 7,
    numRuns: stepCount + 1,
    examples: [[[sharingBranches, 1]]],
    endOnFailure: true,
  });
}
