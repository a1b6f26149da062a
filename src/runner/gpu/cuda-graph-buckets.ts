import type { ScheduledSequence } from '../runner.ts';
import type { StepLimits } from '../step-tensors.ts';

/** Bounds on a step's sequence lengths. A CUDA graph keeps the values that it was captured with. */
export interface AttentionBounds {
  readonly maxQueryLength: number;
  /** The KV length of the step's longest sequence is between `minKvLength` and `maxKvLength`, inclusive. */
  readonly maxKvLength: number;
  readonly minKvLength: number;
}

/** The batch shape of one captured CUDA graph. */
export interface CudaGraphBucket extends AttentionBounds {
  readonly graphId: number;
  /** A step is padded to `tokenCount` tokens and `logitsRowCount` logits rows. */
  readonly tokenCount: number;
  readonly logitsRowCount: number;
  /** Absent if the graph does not depend on the page table's width. */
  readonly pageTableWidth?: number;
}

/** As `gpu_graph_id`, it runs a session eagerly. */
export const NO_CUDA_GRAPH_ID = -1;

const CAPTURE_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512];

/** The token counts to capture, in ascending order. */
export function getCaptureSizes(limits: StepLimits): number[] {
  const maxSize = Math.min(limits.maxBatchSequences, limits.maxLogitsRows, limits.maxBatchTokens);
  return [...CAPTURE_SIZES.filter((size) => size < maxSize), maxSize];
}

export function getAttentionBounds(sequences: readonly ScheduledSequence[]): AttentionBounds {
  let [maxQueryLength, maxKvLength] = [0, 0];
  for (const { tokens, position } of sequences) {
    maxQueryLength = Math.max(maxQueryLength, tokens.length);
    maxKvLength = Math.max(maxKvLength, position + tokens.length);
  }
  return { maxQueryLength, maxKvLength, minKvLength: maxKvLength };
}

export const countTokens = (sequences: readonly ScheduledSequence[]) =>
  sequences.reduce((sum, { tokens }) => sum + tokens.length, 0);

export const countLogitsRows = (sequences: readonly ScheduledSequence[]) =>
  sequences.reduce((sum, { logitsRowCount }) => sum + logitsRowCount, 0);

/** The smallest bucket that fits `sequences`, or undefined if the step must run eagerly. */
export function findBucket(buckets: readonly CudaGraphBucket[], sequences: readonly ScheduledSequence[]) {
  const { maxQueryLength, maxKvLength } = getAttentionBounds(sequences);
  const [tokenCount, logitsRowCount] = [countTokens(sequences), countLogitsRows(sequences)];
  return buckets.find(
    (bucket) =>
      bucket.tokenCount >= tokenCount &&
      bucket.logitsRowCount >= logitsRowCount &&
      bucket.maxQueryLength >= maxQueryLength &&
      bucket.maxKvLength >= maxKvLength,
  );
}
