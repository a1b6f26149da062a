import type { EngineEvent, LeaseRequest } from '../../engine/engine.ts';
import type { Usage } from '../generation.ts';

export type CacheUsage = Pick<Usage, 'cachedTokens' | 'cacheWriteTokens' | 'cacheWriteTokensByTtlMs'>;

/** Computes one prompt's cache reads and writes from its `started` event. */
export type CacheUsageCounter = (started: Extract<EngineEvent, { type: 'started' }>) => CacheUsage;

export const EMPTY_CACHE_USAGE: CacheUsage = { cachedTokens: 0, cacheWriteTokens: 0, cacheWriteTokensByTtlMs: {} };

/** Counts the tokens that were actually reused, and those that were leased beyond them. */
export const countActualUsage: CacheUsageCounter = ({ cachedTokens, leasedTokens, grantedLeases }) => ({
  cachedTokens,
  // A prompt's last token is always computed, but is not a new write if a lease already covered it.
  ...countCacheWrites(
    Math.max(cachedTokens, leasedTokens),
    grantedLeases.filter((lease) => lease !== undefined),
  ),
});

/** Each token after `alreadyCachedTokens` counts under the longest TTL that covers it. */
export function countCacheWrites(
  alreadyCachedTokens: number,
  leases: readonly LeaseRequest[],
): Omit<CacheUsage, 'cachedTokens'> {
  const cacheWriteTokensByTtlMs: Record<number, number> = {};
  let end = alreadyCachedTokens;
  for (const { tokenCount, ttlMs } of leases.toSorted((first, second) => second.ttlMs - first.ttlMs)) {
    if (tokenCount <= end) continue;
    cacheWriteTokensByTtlMs[ttlMs] = (cacheWriteTokensByTtlMs[ttlMs] ?? 0) + tokenCount - end;
    end = tokenCount;
  }
  return { cacheWriteTokens: end - alreadyCachedTokens, cacheWriteTokensByTtlMs };
}

export function addCacheUsage(total: CacheUsage, addend: CacheUsage): CacheUsage {
  const cacheWriteTokensByTtlMs: Record<string, number> = { ...total.cacheWriteTokensByTtlMs };
  for (const [ttlMs, tokenCount] of Object.entries(addend.cacheWriteTokensByTtlMs)) {
    cacheWriteTokensByTtlMs[ttlMs] = (cacheWriteTokensByTtlMs[ttlMs] ?? 0) + tokenCount;
  }
  return {
    cachedTokens: total.cachedTokens + addend.cachedTokens,
    cacheWriteTokens: total.cacheWriteTokens + addend.cacheWriteTokens,
    cacheWriteTokensByTtlMs,
  };
}
