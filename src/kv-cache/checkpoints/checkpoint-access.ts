import type { BlockPages } from '../../common/page-layout.ts';
import type { KvAllocation } from '../kv-allocation.ts';
import type { Prefix } from '../offload/protocol.ts';
import { CheckpointLoad, getWindowPages } from './checkpoint-load.ts';
import { FORK_PROBABILITY } from './checkpoint-plan.ts';
import type { GroupedPrefixCache } from './grouped-prefix-cache.ts';

export interface CheckpointInfo {
  readonly position: number;
  readonly isLeased: boolean;
  /** False if it only bounds the tokens that a prompt with an unknown fork recomputes. */
  readonly isFork: boolean;
}

/** The pages of a checkpoint. They are not referenced, so they are valid only until the cache next changes. */
export interface CheckpointPages {
  getBlockPages(index: number): BlockPages;
  readonly statePages: readonly number[];
}

/** The operations on checkpoints that the tiers need. */
export class CheckpointAccess {
  private readonly cache: GroupedPrefixCache;

  constructor(cache: GroupedPrefixCache) {
    this.cache = cache;
  }

  /** The checkpoints on `prefix`, by position. */
  listCheckpoints({ scope, tokens }: Prefix): CheckpointInfo[] {
    const match = this.cache.matchOwnScope(scope, tokens, tokens.length);
    const checkpoints: CheckpointInfo[] = [];
    for (let node = match?.node; node; node = node.parent) {
      for (const { position, pinCount, reuseProbability } of node.checkpoints?.toReversed() ?? []) {
        if (position > match!.length) continue;
        checkpoints.push({ position, isLeased: pinCount > 0, isFork: reuseProbability === FORK_PROBABILITY });
      }
    }
    return checkpoints.reverse();
  }

  /** Undefined unless a sequence can resume at the end of `prefix`. */
  findPages({ scope, tokens }: Prefix): CheckpointPages | undefined {
    const { cache } = this;
    const point = cache.findResumePoint(scope, tokens, tokens.length);
    const { pages, length } = cache.findPages(scope, tokens, 0, tokens.length);
    if (point.position < tokens.length || length < tokens.length) return undefined;
    const getBlockPages = (index: number) => ({
      fullPage: pages[index]!,
      windowPages: getWindowPages(cache, point, index),
    });
    return { getBlockPages, statePages: point.state?.pages ?? [] };
  }

  /** The number of leading tokens of `prefix` that have full-attention pages, with or without a checkpoint. */
  getMatchLength({ scope, tokens }: Prefix): number {
    return this.cache.matchOwnScope(scope, tokens, tokens.length)?.length ?? 0;
  }

  /** See `CheckpointLoad.start`. */
  startLoad(allocation: KvAllocation, position: number): CheckpointLoad | undefined {
    return CheckpointLoad.start(this.cache, allocation, position);
  }
}
