import { StateTensors, WindowTensors } from './cache-group-tensors.ts';
import type { RunnerLimits, ScheduledSequence } from './runner.ts';

export type StepLimits = Omit<RunnerLimits, 'pageCount' | 'isAsynchronous' | 'maxModelDraftLength' | 'costModel'>;

/** The values of the graph's symbolic dimensions for one step. */
export interface StepShape {
  readonly tokenCount: number;
  readonly sequenceCount: number;
  /** Entries in each row of the page table. */
  readonly pageTableWidth: number;
  readonly logitsRowCount: number;
  /** The shape of `windowPages`. Kernels must not depend on its row count, which a CUDA graph does not update. */
  readonly windowRowCount: number;
  readonly pagesPerBlock: number;
  /** The shape of `stateTable`, with the same restriction. */
  readonly stateRowCount: number;
  readonly pagesPerState: number;
}

/** Resolves the symbolic dimensions in the shape of a graph input or output. */
export function resolveShape(shape: readonly (number | string)[], stepShape: StepShape): number[] {
  return shape.map((size) => {
    if (typeof size === 'number') return size;
    return size === 'sequenceCount+1' ? stepShape.sequenceCount + 1 : stepShape[size as keyof StepShape];
  });
}

/** Sorts sequence indices by page table, because the kernels read a page once for adjacent sequences that share it. */
export function orderBySharedPages(sequences: readonly ScheduledSequence[]): number[] {
  const order: number[] = [];
  const nextPages = new Int32Array(sequences.length);
  // A radix sort reads a shared prefix once for each sequence, and a comparison sort once for each comparison.
  const appendSorted = (indices: number[], start: number) => {
    const firstPages = sequences[indices[0]!]!.pages;
    let sharedCount = firstPages.length;
    for (let rank = 1; rank < indices.length; rank++) {
      const { pages } = sequences[indices[rank]!]!;
      let count = start;
      while (count < sharedCount && pages[count] === firstPages[count]) count++;
      sharedCount = count;
    }
    for (const index of indices) nextPages[index] = sequences[index]!.pages[sharedCount] ?? -1;
    indices.sort((first, second) => nextPages[first]! - nextPages[second]!);
    for (let first = 0, end = 1; first < indices.length; first = end++) {
      const page = nextPages[indices[first]!]!;
      while (page >= 0 && end < indices.length && nextPages[indices[end]!] === page) end++;
      if (end - first > 1) appendSorted(indices.slice(first, end), sharedCount + 1);
      else order.push(indices[first]!);
    }
  };
  if (sequences.length > 0) appendSorted([...sequences.keys()], 0);
  return order;
}

function getMaxPageCount(sequences: readonly ScheduledSequence[]): number {
  return sequences.reduce((max, sequence) => Math.max(max, sequence.pages.length), 1);
}

/** A step's input tensors, in host arrays that are reused from step to step. */
export class StepTensors {
  private readonly windowTensors?: WindowTensors;
  private readonly stateTensors?: StateTensors;
  readonly arrays;

  constructor(limits: StepLimits) {
    const { slidingWindow, recurrent } = limits.cacheGroups ?? {};
    this.windowTensors = slidingWindow && new WindowTensors(limits, slidingWindow);
    this.stateTensors = recurrent && new StateTensors(limits, recurrent);
    this.arrays = {
      ...this.windowTensors?.arrays,
      ...this.stateTensors?.arrays,
      tokens: new Int32Array(limits.maxBatchTokens),
      tokenIndices: new Int32Array(limits.maxBatchTokens),
      positions: new Int32Array(limits.maxBatchTokens),
      cuSeqlensQ: new Int32Array(limits.maxBatchSequences + 1),
      pastLengths: new Int32Array(limits.maxBatchSequences),
      pageTable: new Int32Array(limits.maxBatchSequences * Math.ceil(limits.maxModelLength / limits.pageSize)),
      logitsIndices: new Int32Array(limits.maxLogitsRows),
      temperatures: new Float32Array(limits.maxLogitsRows),
    };
  }

  /**
   * Packs `sequences` in `order`, a permutation of their indices. Logits rows keep the order of `sequences`, and are
   * padded to `minLogitsRowCount`. `pageTableWidth` must cover the pages that the step uses.
   */
  fill(
    sequences: readonly ScheduledSequence[],
    order: readonly number[],
    { pageTableWidth = getMaxPageCount(sequences), minLogitsRowCount = 1 } = {},
  ): StepShape {
    const { tokens, positions, cuSeqlensQ, pastLengths, pageTable, logitsIndices, temperatures } = this.arrays;
    const endRows = new Int32Array(sequences.length);
    let row = 0;
    for (let batchIndex = 0; batchIndex < order.length; batchIndex++) {
      const index = order[batchIndex]!;
      const { tokens: inputTokens, pages, position, sampledInputs } = sequences[index]!;
      const sampledCount = sampledInputs?.count ?? 0;
      for (let i = 0; i < inputTokens.length; i++) {
        // See `GpuSampler.resolveTokens`.
        tokens[row] = i < sampledCount ? -1 - sampledInputs!.firstSample - i : inputTokens[i]!;
        positions[row++] = position + i;
      }
      endRows[index] = cuSeqlensQ[batchIndex + 1] = row;
      pastLengths[batchIndex] = position;
      pageTable.set(
        pages.length > pageTableWidth ? pages.slice(0, pageTableWidth) : pages,
        batchIndex * pageTableWidth,
      );
    }
    let logitsRow = 0;
    for (let index = 0; index < sequences.length; index++) {
      const { logitsRowCount, temperature } = sequences[index]!;
      for (let offset = logitsRowCount; offset > 0; offset--) {
        logitsIndices[logitsRow] = endRows[index]! - offset;
        temperatures[logitsRow++] = temperature;
      }
    }
    logitsIndices.fill(0, logitsRow, minLogitsRowCount);
    temperatures.fill(1, logitsRow, minLogitsRowCount);
    const batch = order.map((index) => sequences[index]!);
    return {
      tokenCount: row,
      sequenceCount: sequences.length,
      pageTableWidth,
      logitsRowCount: Math.max(logitsRow, minLogitsRowCount),
      windowRowCount: this.windowTensors?.fill(batch) ?? 0,
      pagesPerBlock: this.windowTensors?.pagesPerBlock ?? 0,
      stateRowCount: this.stateTensors?.fill(batch) ?? 0,
      pagesPerState: this.stateTensors?.pagesPerState ?? 0,
    };
  }
}
