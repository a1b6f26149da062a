// The step inputs of the sliding-window and recurrent groups. A sequence that has no `window` or `recurrent` is padding.
import { type CacheGroups, getFirstWindowBlock, getWindowBlockCount } from '../common/cache-groups.ts';
import type { RunnerLimits, ScheduledSequence } from './runner.ts';

type BatchLimits = Pick<RunnerLimits, 'pageSize' | 'maxBatchTokens' | 'maxBatchSequences'>;

/** In `stateSources`, a state of zeros. In `stateTargets`, no write. */
const NO_STATE_ROW = -1;

/**
 * `windowPages` has one row for each block that the step reads or writes. Block `b` of sequence `s` is in row
 * `windowRowOffsets[s] + b`. Blocks before the window of the sequence's first token have no row.
 */
export class WindowTensors {
  private readonly pageSize: number;
  private readonly windowSize: number;
  readonly pagesPerBlock: number;
  readonly arrays;

  constructor(limits: BatchLimits, { windowSize, pagesPerBlock }: NonNullable<CacheGroups['slidingWindow']>) {
    const { pageSize, maxBatchTokens, maxBatchSequences } = limits;
    this.pageSize = pageSize;
    this.windowSize = windowSize;
    this.pagesPerBlock = pagesPerBlock;
    const maxRowCount =
      maxBatchSequences * (getWindowBlockCount(windowSize, pageSize) + 1) + Math.ceil(maxBatchTokens / pageSize);
    this.arrays = {
      windowPages: new Int32Array(maxRowCount * pagesPerBlock),
      windowRowOffsets: new Int32Array(maxBatchSequences),
    };
  }

  /** `sequences` are in batch order. Padding uses its first page for every block. Returns the row count. */
  fill(sequences: readonly ScheduledSequence[]): number {
    const { pageSize, windowSize, pagesPerBlock } = this;
    const { windowPages, windowRowOffsets } = this.arrays;
    let row = 0;
    for (const [batchIndex, { tokens, position, pages, window }] of sequences.entries()) {
      const firstBlockIndex = getFirstWindowBlock(windowSize, pageSize, position);
      const endBlockIndex = Math.ceil((position + tokens.length) / pageSize);
      windowRowOffsets[batchIndex] = row - firstBlockIndex;
      for (let blockIndex = firstBlockIndex; blockIndex < endBlockIndex; blockIndex++, row++) {
        if (!window) {
          windowPages.fill(pages[0]!, row * pagesPerBlock, (row + 1) * pagesPerBlock);
          continue;
        }
        const blockPages = window.blocks[blockIndex - window.firstBlockIndex]?.pages;
        if (blockPages?.length !== pagesPerBlock) {
          const counts = `${blockPages?.length ?? 0} pages for block ${blockIndex}, expected ${pagesPerBlock}`;
          throw new RangeError(`The window of the sequence at position ${position} has ${counts}`);
        }
        for (let i = 0; i < pagesPerBlock; i++) windowPages[row * pagesPerBlock + i] = blockPages[i]!;
      }
    }
    return row;
  }
}

/**
 * `stateTable` has the pages of one state in each row. `stateSources` has the row that each sequence starts from, and
 * `stateTargets` the row to write after each token. `sequenceIndices` has each token's index in `stateSources`, and
 * `previousRows` the index of the token before it, or -1 for a sequence's first.
 */
export class StateTensors {
  readonly pagesPerState: number;
  readonly arrays;

  constructor(limits: BatchLimits, { pagesPerState }: NonNullable<CacheGroups['recurrent']>) {
    const { maxBatchTokens, maxBatchSequences } = limits;
    this.pagesPerState = pagesPerState;
    this.arrays = {
      sequenceIndices: new Int32Array(maxBatchTokens),
      previousRows: new Int32Array(maxBatchTokens),
      stateSources: new Int32Array(maxBatchSequences),
      stateTargets: new Int32Array(maxBatchTokens),
      stateTable: new Int32Array((maxBatchSequences + maxBatchTokens) * pagesPerState),
    };
  }

  /** `sequences` are in batch order. Returns the row count, which is at least 1, so that the tensor is never empty. */
  fill(sequences: readonly ScheduledSequence[]): number {
    const { pagesPerState } = this;
    const { sequenceIndices, previousRows, stateSources, stateTargets, stateTable } = this.arrays;
    let rowCount = 0;
    const addRow = (pages: readonly number[]): number => {
      if (pages.length !== pagesPerState) {
        throw new RangeError(`A recurrent state has ${pages.length} pages, expected ${pagesPerState}`);
      }
      stateTable.set(pages, rowCount * pagesPerState);
      return rowCount++;
    };
    let firstToken = 0;
    for (const [batchIndex, { tokens, position, recurrent }] of sequences.entries()) {
      stateSources[batchIndex] = recurrent?.initialPages ? addRow(recurrent.initialPages) : NO_STATE_ROW;
      sequenceIndices.fill(batchIndex, firstToken, firstToken + tokens.length);
      for (let i = 0; i < tokens.length; i++) previousRows[firstToken + i] = i > 0 ? firstToken + i - 1 : -1;
      stateTargets.fill(NO_STATE_ROW, firstToken, firstToken + tokens.length);
      let previousPosition = position;
      for (const output of recurrent?.outputs ?? []) {
        if (output.position <= previousPosition || output.position > position + tokens.length) {
          const range = `[${previousPosition + 1}, ${position + tokens.length}]`;
          throw new RangeError(`A recurrent state output has position ${output.position}, expected one in ${range}`);
        }
        stateTargets[firstToken + output.position - position - 1] = addRow(output.pages);
        previousPosition = output.position;
      }
      firstToken += tokens.length;
    }
    return Math.max(rowCount, 1);
  }
}
