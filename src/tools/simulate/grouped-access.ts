import type { AllocationRequest, SequenceSummary } from '../../kv-cache/kv-allocation.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';

/**
 * Runs one request through a cache with groups, as the engine does: the prompt of `request.tokenCount` tokens, and then
 * the rest of `request.tokens`, in steps of `stepLength`. The sequence must fit. Returns the cached token count.
 */
export function simulateGroupedAccess(
  cache: KvCacheManager,
  request: AllocationRequest,
  stepLength: number,
  summary?: SequenceSummary,
): number {
  const { tokens } = request;
  const allocation = cache.allocate(request)!;
  const cachedTokens = allocation.length;
  while (allocation.length < tokens.length) {
    // A step shortens itself if pages are missing, so only its first token must fit.
    const maxEnd = Math.min(tokens.length, allocation.length + stepLength);
    const end = cache.growAllocation(allocation, maxEnd) ? maxEnd : allocation.length + 1;
    if (!cache.growAllocation(allocation, end)) break;
    const stepEnd = cache.prepareStep(allocation, end);
    cache.takePageCopies();
    cache.commit(allocation, tokens, stepEnd);
    cache.finishStep(allocation);
  }
  cache.takePageCopies();
  cache.free(allocation, tokens, summary);
  return cachedTokens;
}
