import { countFullPages } from '../../common/cache-groups.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { Sequence } from '../sequence.ts';
import { canScheduleBefore } from './admission-policy.ts';

/**
 * A prompt is allocated all its pages at admission. The pages that its prefill has not reached can be reclaimed for a
 * much shorter sequence, which is preempted if it still has them when the prefill needs them. No KV is lost.
 */
export class PageReclaimer {
  private readonly kvCache: KvCacheManager;
  private readonly running: readonly Sequence[];
  private readonly maxBatchTokens: number;

  constructor(kvCache: KvCacheManager, running: readonly Sequence[], maxBatchTokens: number) {
    this.kvCache = kvCache;
    this.running = running;
    this.maxBatchTokens = maxBatchTokens;
  }

  /** The position up to which an admitted sequence needs pages for the step in flight and the next. */
  getMaxStepEnd({ nextPosition, uncomputedTokens, inFlightEntry }: Sequence): number {
    return Math.max(inFlightEntry?.end ?? 0, nextPosition + Math.min(uncomputedTokens, this.maxBatchTokens));
  }

  /** Frees `pageCount` pages for a sequence with `cost`. Returns false, with no side effects, if there are too few. */
  reclaimPages(pageCount: number, cost: number): boolean {
    const sources = this.running
      .filter((sequence) => sequence.status === 'running' && canScheduleBefore(cost, sequence))
      .map((sequence) => ({ allocation: sequence.allocation, unusedCount: this.countUnusedPages(sequence) }));
    if (sources.reduce((sum, { unusedCount }) => sum + unusedCount, 0) < pageCount) return false;
    let missingCount = pageCount;
    // The newest prefill is the last to need its pages.
    for (const { allocation, unusedCount } of sources.toReversed()) {
      const reclaimedCount = Math.min(unusedCount, missingCount);
      this.kvCache.shrinkAllocation(allocation, reclaimedCount);
      missingCount -= reclaimedCount;
    }
    return true;
  }

  private countUnusedPages(sequence: Sequence): number {
    const { kvCache } = this;
    const allocatedCount = countFullPages(kvCache, sequence.allocation.pages.length * kvCache.pageSize);
    return Math.max(0, allocatedCount - countFullPages(kvCache, this.getMaxStepEnd(sequence)));
  }
}
