import type { EndReason } from '../kv-allocation.ts';
import type { RadixNode } from '../radix-node.ts';

/** The role of a token range in the request that last accessed it. */
export const SEGMENT_KINDS = {
  /** New prompt tokens that are most of the first request of a session. */
  firstPrompt: 0,
  /** New prompt tokens after a session's history, or after a longer reused prefix. */
  appendedPrompt: 1,
  /** A session's earlier turns, or another reused prefix that is most of the prompt. */
  history: 2,
  /** Any other reused prefix, such as a system prompt. */
  sharedPrefix: 3,
  output: 4,
} as const;
export type SegmentKind = (typeof SEGMENT_KINDS)[keyof typeof SEGMENT_KINDS];

/** One finished request in the ghost cache. Logarithms are to base 2, of blocks for a prompt and of tokens for output. */
export interface AccessRecord {
  /** The number of earlier records. */
  readonly index: number;
  readonly requestId: number | undefined;
  /** On the policy's clock. */
  readonly timeMs: number;
  /** On the tree's clock, for `--max-retention`. */
  readonly finishedMs: number;
  readonly blockCount: number;
  /** The number of earlier requests in its session. */
  readonly turn: number;
  readonly logPromptLength: number;
  readonly logNewLength: number;
  readonly logOutputLength: number;
  /** An exponential moving average over its session. */
  readonly logMeanOutputLength: number;
  endReason: EndReason;
  /** In path order. */
  readonly segments: Segment[];
  /** The deepest ghost node that no later request has accessed. */
  lastNode: RadixNode | undefined;
}

/** Consecutive blocks of one request with the same features. It is one observation for `ReuseModel`. */
export interface Segment {
  readonly record: AccessRecord;
  readonly kind: SegmentKind;
  /** In blocks. It starts at the previous segment's `end`. */
  end: number;
  /** The number of earlier accesses, or the turn if that is greater. */
  accessCount: number;
  /** The age bucket of the interval before this access, and a moving average of those. -1 if there is none. */
  readonly gapBucket: number;
  meanGapBucket: number;
  /** The blocks that no later request has accessed. */
  idleBlockCount: number;
  /** The weight of each block in the model's updates. */
  blockWeight: number;
}

export function isReusedSegment({ kind }: Segment): boolean {
  return kind === SEGMENT_KINDS.history || kind === SEGMENT_KINDS.sharedPrefix;
}
