import { getFirstWindowBlock } from '../../common/cache-groups.ts';
import type { PageCopy } from '../../common/page-layout.ts';
import type { CheckpointLoad } from '../checkpoints/checkpoint-load.ts';
import type { KvAllocation } from '../kv-allocation.ts';
import type { KvCacheManager } from '../kv-cache-manager.ts';
import type { Prefix } from '../offload/protocol.ts';

export interface CopyBatch {
  readonly copies: readonly PageCopy[];
  /** Advances the allocation over the copied pages, in the order of the batches. Returns false if it cannot. */
  commit(): boolean;
}

/**
 * Extends an allocation in one cache to a prefix that another cache has. It references no page of the source: each batch
 * looks its pages up, and must be started before the source changes.
 */
export interface PrefixCopy {
  /** Whether the last batch has been taken. */
  readonly isExhausted: boolean;
  /** Undefined if the source has evicted the pages, or if the target has no room for them. */
  takeBatch(maxPageCount: number): CopyBatch | undefined;
}

interface CopyEndpoints {
  readonly source: KvCacheManager;
  readonly target: KvCacheManager;
  /** In `target`. */
  readonly allocation: KvAllocation;
  /** A live allocation of the same tokens in `source`, if there is one. */
  readonly sourceAllocation?: KvAllocation;
  /** With cache groups, it ends at a checkpoint. */
  readonly prefix: Prefix;
}

export function createPrefixCopy(endpoints: CopyEndpoints): PrefixCopy {
  return endpoints.target.cacheGroups ? new CheckpointCopy(endpoints) : new PageRangeCopy(endpoints);
}

/** Each batch advances the allocation. */
class PageRangeCopy implements PrefixCopy {
  private readonly endpoints: CopyEndpoints;
  private copiedLength: number;

  constructor(endpoints: CopyEndpoints) {
    this.endpoints = endpoints;
    this.copiedLength = endpoints.allocation.length;
  }

  get isExhausted(): boolean {
    return this.copiedLength >= this.endpoints.prefix.tokens.length;
  }

  takeBatch(maxPageCount: number): CopyBatch | undefined {
    const { source, target, allocation, sourceAllocation, prefix } = this.endpoints;
    const { scope, tokens } = prefix;
    const firstIndex = Math.floor(this.copiedLength / target.pageSize);
    const endIndex = Math.min(firstIndex + maxPageCount, allocation.pages.length + target.availablePageCount);
    const maxLength = Math.min(tokens.length, endIndex * target.pageSize);
    const { pages, length } = source.findPages(scope, tokens, firstIndex, maxLength, sourceAllocation);
    if (length <= this.copiedLength || !target.growAllocation(allocation, length)) return undefined;
    this.copiedLength = length;
    return {
      copies: pages.map((from, offset) => ({ from, to: allocation.pages[firstIndex + offset]! })),
      commit() {
        target.commit(allocation, tokens, length);
        return true;
      },
    };
  }
}

/** Only the last batch advances the allocation. */
class CheckpointCopy implements PrefixCopy {
  isExhausted = false;
  private readonly endpoints: CopyEndpoints;
  private load: CheckpointLoad | undefined;
  private firstBlockIndex = 0;
  private copiedCount = 0;

  constructor(endpoints: CopyEndpoints) {
    this.endpoints = endpoints;
  }

  takeBatch(maxPageCount: number): CopyBatch | undefined {
    const { source, target, prefix } = this.endpoints;
    const sourcePages = source.checkpoints!.findPages(prefix);
    const load = sourcePages && (this.load ?? this.startLoad());
    if (!load) return undefined;
    const allCopies: PageCopy[] = [];
    const addCopies = (sources: readonly number[] = [], targets: readonly number[] = []) => {
      for (const [index, from] of sources.entries()) allCopies.push({ from, to: targets[index]! });
    };
    for (let index = this.firstBlockIndex; index * target.pageSize < prefix.tokens.length; index++) {
      const [from, to] = [sourcePages.getBlockPages(index), load.getBlockPages(index)];
      if (target.cacheGroups!.hasFullAttention) allCopies.push({ from: from.fullPage, to: to.fullPage });
      addCopies(from.windowPages, to.windowPages);
    }
    addCopies(sourcePages.statePages, load.point.state?.pages);
    const copies = allCopies.slice(this.copiedCount, this.copiedCount + maxPageCount);
    this.copiedCount += copies.length;
    const isLast = this.copiedCount === allCopies.length;
    this.isExhausted = isLast;
    return { copies, commit: () => !isLast || load.commit(prefix.tokens, this.firstBlockIndex) };
  }

  private startLoad(): CheckpointLoad | undefined {
    const { target, allocation, prefix } = this.endpoints;
    const { pageSize, cacheGroups } = target;
    const position = prefix.tokens.length;
    if (!target.growAllocation(allocation, position)) return undefined;
    this.load = target.checkpoints!.startLoad(allocation, position);
    // The target may have full-attention pages beyond its last checkpoint. Those before the window are not copied.
    const sharedBlockCount = Math.min(
      Math.floor(target.checkpoints!.getMatchLength(prefix) / pageSize),
      getFirstWindowBlock(cacheGroups!.slidingWindow?.windowSize ?? 1, pageSize, position),
    );
    this.firstBlockIndex = Math.max(sharedBlockCount, Math.floor(allocation.length / pageSize));
    return this.load;
  }
}
