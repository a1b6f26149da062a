import type { CheckpointPlan } from './checkpoints/checkpoint-plan.ts';
import type { SequenceState } from './checkpoints/sequence-state.ts';
import type { SequenceWindow } from './checkpoints/sequence-window.ts';

/** The pages of one running sequence. They cannot be evicted until the allocation is freed. */
export interface KvAllocation {
  /** Undefined if the allocation neither reuses nor inserts prefixes. */
  scope: string | undefined;
  /** The page table. `commit` may replace a page with the tree's copy of it. */
  readonly pages: number[];
  /** The number of tokens whose KV is in `pages`. */
  length: number;
  /** Undefined unless the model has cache groups. */
  groups: GroupAllocation | undefined;
  /** The sequence's tokens, while a leaf defers copying the committed ones. See `RadixNode.deferAppends`. */
  deferredTokens: Int32Array | undefined;
  /** Called by each `commit` that reaches the end of a page. */
  onPageFilled: (() => void) | undefined;
}

/** The part of an allocation for the sliding-window and recurrent layers. */
export interface GroupAllocation {
  /** The number of tokens that were reused from the pool. */
  readonly resumePosition: number;
  /** The number of tokens that matched the radix tree, of which those after `resumePosition` had no checkpoint. */
  readonly matchLength: number;
  readonly plan: CheckpointPlan;
  readonly window: SequenceWindow | undefined;
  readonly state: SequenceState | undefined;
}

/** What the eviction policy is told about a sequence whose allocation is freed. */
export interface SequenceSummary {
  /** Identifies the sequence to `recordToolCall`. */
  readonly requestId?: number;
  /** The position of the first output token. */
  readonly promptLength: number;
  /** Includes the output tokens that have no KV. */
  readonly outputTokenCount: number;
  readonly endReason: EndReason;
}

/** The engine does not parse output, so for it a stop string is `cancelled`, and a tool call is reported afterwards. */
export type EndReason = 'finished' | 'toolCall' | 'cancelled' | 'preempted';

/** The last pages of a cached prefix of `length` tokens. They are not referenced. */
export interface CachedPages {
  readonly pages: readonly number[];
  readonly length: number;
}

export interface AllocationRequest {
  readonly scope: string | undefined;
  readonly tokens: Int32Array;
  /** The number of tokens to allocate pages for, including the matched prefix. */
  readonly tokenCount: number;
  /** The maximum number of tokens to reuse from the cache. */
  readonly maxMatchLength: number;
  /** With cache groups, where to take checkpoints if memory allows. */
  readonly checkpointPositions?: readonly number[];
  /** With cache groups, where leases need checkpoints. */
  readonly leasePositions?: readonly number[];
  /** In a trace replay, the tokens that each entry of `tokens` stands for. It scales the checkpoint intervals. */
  readonly tokensPerSymbol?: number;
}
