import type { RadixNode } from '../radix-node.ts';

/** The pages of one recurrent state, or of one block of the sliding-window layers. */
export interface StateBlock {
  readonly pages: readonly number[];
  /** The number of references from running sequences. */
  refCount: number;
  /** The number of checkpoints that contain it. */
  checkpointCount: number;
  /** For a window block: the radix tree's page with the same tokens, through which a prefix match finds it. */
  treePage: number | undefined;
  /** The number of pinned checkpoints that contain it, by scope. Undefined if there are none. */
  pinCounts: Map<string, number> | undefined;
}

/** What the sliding-window and recurrent layers need in order to continue after `position` tokens. */
export interface ResumePoint {
  readonly position: number;
  /** The blocks that overlap the window of the token at `position`. Slots from `position` on are unspecified. */
  readonly windowBlocks: readonly StateBlock[];
  /** Undefined at position 0, and in a model without recurrent layers. */
  readonly state: StateBlock | undefined;
}

export const SEQUENCE_START: ResumePoint = { position: 0, windowBlocks: [], state: undefined };

/** A `ResumePoint` that the cache retains as a unit. */
export interface Checkpoint extends ResumePoint {
  /** The node that contains the token before `position`. */
  node: RadixNode;
  /** The relative probability that a later prompt resumes here, at most 1. */
  reuseProbability: number;
  /** `CheckpointStore.tick` when it was last taken or hit. */
  lastAccessTick: number;
  /** `CheckpointStore.addedPageCount` when it was taken, or -Infinity once a prompt has resumed beyond it. */
  creationPageCount: number;
  pinCount: number;
  /** Its index in `CheckpointStore.evictable`, or -1 while it is pinned. */
  evictableIndex: number;
}

export function listBlocks({ windowBlocks, state }: ResumePoint): readonly StateBlock[] {
  return state ? [...windowBlocks, state] : windowBlocks;
}

/** The last checkpoint at or before `maxPosition` on the path from the root to `lastNode`. */
export function findLastCheckpoint(
  lastNode: RadixNode,
  maxPosition: number,
  isEligible: (checkpoint: Checkpoint) => boolean = () => true,
): Checkpoint | undefined {
  for (let node: RadixNode | undefined = lastNode; node; node = node.parent) {
    const checkpoint = node.checkpoints?.findLast((other) => other.position <= maxPosition && isEligible(other));
    if (checkpoint) return checkpoint;
  }
  return undefined;
}

/** A prompt that continues past a checkpoint, such as a conversation's next turn, makes a later hit on it less likely. */
const PASSED_DISCOUNT = 1 / 16;
const MIN_REUSE_PROBABILITY = 1 / 256;

/** Lowers the `reuseProbability` of the checkpoints before `position` on the path from the root to `lastNode`. */
export function discountCheckpoints(lastNode: RadixNode, position: number): void {
  for (let node: RadixNode | undefined = lastNode; node; node = node.parent) {
    for (const checkpoint of node.checkpoints ?? []) {
      if (checkpoint.position >= position) break;
      checkpoint.reuseProbability = Math.max(MIN_REUSE_PROBABILITY, checkpoint.reuseProbability * PASSED_DISCOUNT);
      checkpoint.creationPageCount = -Infinity;
    }
  }
}
