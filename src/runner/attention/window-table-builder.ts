import type { ScheduledSequence } from '../runner.ts';
import type { StepLimits } from '../step-tensors.ts';
import type { AttentionMetadataBuilder, MetadataInput, PackedStep } from './attention-backend.ts';

export const getWindowTableName = (windowPageIndex: number) => `windowPageTable.${windowPageIndex}`;

/**
 * ONNX Runtime's attention takes a page table that starts at block 0, so each page of a window block has a table with
 * the shape of `pageTable`. A block that has left the window maps to the first live block, whose scores are then masked.
 */
export class WindowTableBuilder implements AttentionMetadataBuilder {
  private readonly pageSize: number;
  readonly inputs: readonly MetadataInput[];

  constructor({ pageSize, maxModelLength, maxBatchSequences, cacheGroups }: StepLimits) {
    this.pageSize = pageSize;
    this.inputs = Array.from({ length: cacheGroups?.slidingWindow?.pagesPerBlock ?? 0 }, (_, index) => ({
      name: getWindowTableName(index),
      array: new Int32Array(maxBatchSequences * Math.ceil(maxModelLength / pageSize)),
      shape: [0, 0],
    }));
  }

  /** The operator's speed does not depend on the order. */
  orderSequences(sequences: readonly ScheduledSequence[]): number[] {
    return [...sequences.keys()];
  }

  buildMetadata({ sequences, shape: { pageTableWidth } }: PackedStep): void {
    for (const [pageIndex, input] of this.inputs.entries()) {
      input.shape = [sequences.length, pageTableWidth];
      for (const [row, { position, tokens, pages, window }] of sequences.entries()) {
        const [start, blockCount] = [row * pageTableWidth, Math.ceil((position + tokens.length) / this.pageSize)];
        // A padding sequence has no window, and uses one page for every block.
        const { firstBlockIndex = blockCount, blocks = [] } = window ?? {};
        input.array.fill(blocks[0]?.pages[pageIndex] ?? pages[0]!, start, start + firstBlockIndex);
        for (let blockIndex = firstBlockIndex; blockIndex < blockCount; blockIndex++) {
          input.array[start + blockIndex] = blocks[blockIndex - firstBlockIndex]!.pages[pageIndex]!;
        }
      }
    }
  }
}
