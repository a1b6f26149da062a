import type { SequenceSummary } from '../../kv-cache/kv-allocation.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';

/** Runs `tokens`, which must fit, through a cache that has no KV storage. Returns the cached token count. */
export function simulateAccess(
  cache: Pick<KvCacheManager, 'allocate' | 'takePageCopies' | 'commit' | 'free'>,
  scope: string,
  tokens: Int32Array,
  summary?: SequenceSummary,
): number {
  const { length } = tokens;
  const allocation = cache.allocate({ scope, tokens, tokenCount: length, maxMatchLength: length })!;
  const cachedTokens = allocation.length;
  cache.takePageCopies();
  cache.commit(allocation, tokens, length);
  cache.free(allocation, tokens, summary);
  return cachedTokens;
}
