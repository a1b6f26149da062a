import { getFirstWindowBlock } from '../../common/cache-groups.ts';
import type { BlockPages } from '../../common/page-layout.ts';
import type { KvAllocation } from '../kv-allocation.ts';
import type { ResumePoint } from './checkpoint.ts';
import type { GroupedPrefixCache } from './grouped-prefix-cache.ts';

/**
 * Moves an allocation forward to a checkpoint from a tier. The caller fills the pages of `getBlockPages` and `point`,
 * and then calls `commit`. The allocation owns all of them, so abandoning a load needs no cleanup.
 */
export class CheckpointLoad {
  readonly point: ResumePoint;
  private readonly cache: GroupedPrefixCache;
  private readonly allocation: KvAllocation;

  /** Returns undefined if too few pages are available, or if the load would pass a lease that has no checkpoint. */
  static start(cache: GroupedPrefixCache, allocation: KvAllocation, position: number): CheckpointLoad | undefined {
    const { scope, length, groups } = allocation;
    const { plan, window, state } = groups!;
    const passesLease = plan.leasePositions.some((other) => other > length && other < position);
    if (scope === undefined || position <= length || passesLease) return undefined;
    const stateBlock = state?.prepareLoad();
    if (state && !stateBlock) return undefined;
    const windowBlocks = window ? window.prepareLoad(length, position) : [];
    return windowBlocks && new CheckpointLoad(cache, allocation, { position, windowBlocks, state: stateBlock });
  }

  private constructor(cache: GroupedPrefixCache, allocation: KvAllocation, point: ResumePoint) {
    this.cache = cache;
    this.allocation = allocation;
    this.point = point;
  }

  getBlockPages(index: number): BlockPages {
    return { fullPage: this.allocation.pages[index]!, windowPages: getWindowPages(this.cache, this.point, index) };
  }

  /**
   * The caller has filled the blocks from `firstBlockIndex` on, and the radix tree supplies the pages before them.
   * Returns false, with no side effects, if those are no longer cached.
   */
  commit(tokens: Int32Array, firstBlockIndex: number): boolean {
    const { cache, allocation } = this;
    const { scope, length, groups } = allocation;
    const { plan, window, state } = groups!;
    const { position } = this.point;
    const sharedLength = cache.cacheGroups.hasFullAttention ? firstBlockIndex * cache.pageSize : 0;
    if (scope === undefined) return false;
    const match = sharedLength > length ? cache.matchOwnScope(scope, tokens, sharedLength) : undefined;
    if (sharedLength > length && match?.length !== sharedLength) return false;
    // The references keep these pages from being evicted for the next state, until `cache.commit` shares them.
    const sharedPages = match ? cache.tree.getFullPages(match, Math.floor(length / cache.pageSize)) : [];
    for (const page of sharedPages) cache.pool.retain(page);
    // This takes the checkpoint of a lease that ends where the sequence resumed.
    if (length > 0) cache.commit(allocation, tokens, length);
    // The page in which the allocation ends becomes full. Its window block does so only if it was loaded.
    const lastIndex = Math.floor(length / cache.pageSize);
    if (window && !this.getBlockPages(lastIndex).windowPages)
      cache.store.detachWindowBlock(allocation.pages[lastIndex]!);
    plan.skipTo(position);
    window?.finishLoad(length, position);
    state?.prepareStep(length, position, position, plan);
    cache.commit(allocation, tokens, position);
    state?.finishStep();
    for (const page of sharedPages) cache.pool.release(page);
    return true;
  }
}

/** The sliding-window pages of block `index`, or undefined if it is not in the window of `point`. */
export function getWindowPages(
  { cacheGroups: { slidingWindow }, pageSize }: GroupedPrefixCache,
  { position, windowBlocks }: ResumePoint,
  index: number,
): readonly number[] | undefined {
  return (
    slidingWindow && windowBlocks[index - getFirstWindowBlock(slidingWindow.windowSize, pageSize, position)]?.pages
  );
}
