import { describe, expect, test } from 'vitest';
import { StateTensors, WindowTensors } from '../../../src/runner/cache-group-tensors.ts';

const LIMITS = { pageSize: 4, maxBatchTokens: 16, maxBatchSequences: 3 };
const createSequence = (position, tokenCount, fields) => ({
  tokens: new Int32Array(tokenCount),
  position,
  pages: [99],
  ...fields,
});

describe('WindowTensors', () => {
  const createTensors = () => new WindowTensors(LIMITS, { windowSize: 6, pagesPerBlock: 2 });
  const createWindow = (firstBlockIndex, ...blocks) => ({
    window: { firstBlockIndex, blocks: blocks.map((pages) => ({ pages })) },
  });

  test('has a row for each block that the step uses, and maps padding to its own page', () => {
    const tensors = createTensors();
    const rowCount = tensors.fill([
      createSequence(4001, 4, createWindow(998, [1, 2], [3, 4], [5, 6], [7, 8], [9, 10])),
      createSequence(0, 1),
    ]);
    expect([...tensors.arrays.windowPages.subarray(0, rowCount * 2)]).toEqual([3, 4, 5, 6, 7, 8, 99, 99]);
    expect([...tensors.arrays.windowRowOffsets.subarray(0, 2)]).toEqual([-999, 3]);
  });

  test('has room for a full batch at every alignment', () => {
    const tensors = createTensors();
    const rowCounts = [100, 101, 102, 103].map((position) =>
      tensors.fill([5, 5, 6].map((count) => createSequence(position, count))),
    );
    expect(2 * Math.max(...rowCounts)).toBeLessThanOrEqual(tensors.arrays.windowPages.length);
  });

  test.each([
    [createWindow(2, [1, 2]), '0 pages for block 1'],
    [createWindow(1, [1, 2]), '0 pages for block 2'],
    [createWindow(1, [1, 2], [3]), '1 pages for block 2, expected 2'],
  ])('rejects %j at position 10', (window, message) => {
    expect(() => createTensors().fill([createSequence(10, 1, window)])).toThrow(message);
  });
});

describe('StateTensors', () => {
  const createTensors = () => new StateTensors(LIMITS, { pagesPerState: 2 });
  const createState = (initialPages, ...outputs) => ({
    recurrent: { initialPages, outputs: outputs.map(([position, ...pages]) => ({ position, pages })) },
  });

  test('maps sources and targets to rows, and writes nothing for padding', () => {
    const tensors = createTensors();
    tensors.arrays.stateTargets.fill(7);
    const rowCount = tensors.fill([
      createSequence(10, 3, createState([1, 2], [11, 3, 4], [13, 1, 2])),
      createSequence(0, 2, createState(undefined, [2, 5, 6])),
      createSequence(0, 1),
    ]);
    const { sequenceIndices, stateSources, stateTargets, stateTable } = tensors.arrays;
    expect([...sequenceIndices.subarray(0, 6)]).toEqual([0, 0, 0, 1, 1, 2]);
    expect([...stateSources]).toEqual([0, -1, -1]);
    expect([...stateTargets.subarray(0, 6)]).toEqual([1, -1, 2, -1, 3, -1]);
    expect([...stateTable.subarray(0, rowCount * 2)]).toEqual([1, 2, 3, 4, 1, 2, 5, 6]);
  });

  test.each([
    [createState([1], [13, 1, 2]), 'has 1 pages, expected 2'],
    [createState([1, 2], [10, 1, 2]), 'has position 10, expected one in [11, 13]'],
    [createState([1, 2], [12, 3, 4], [14, 1, 2]), 'has position 14, expected one in [13, 13]'],
  ])('rejects %j for tokens 10 to 12', (state, message) => {
    expect(() => createTensors().fill([createSequence(10, 3, state)])).toThrow(message);
  });
});
