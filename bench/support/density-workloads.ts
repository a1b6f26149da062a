// Seeded traffic in which every request adds a short branch to the radix tree.
import type { EvictionPolicyName } from '../../src/kv-cache/eviction/create-eviction-policy.ts';
import { KvCacheManager } from '../../src/kv-cache/kv-cache-manager.ts';
import { createScopeKey } from '../../src/kv-cache/scope.ts';

export interface DensityWorkload {
  readonly systemTokenCount: number;
  /** The length of each tail is uniform in this range. */
  readonly tailTokenCounts: readonly [min: number, max: number];
  /** The fraction of requests that repeat a recent one, so that branches are not evicted in their order of arrival. */
  readonly repeatFraction?: number;
}

export const DENSITY_WORKLOADS: Record<string, DensityWorkload> = {
  'unrelated prompts of 20': { systemTokenCount: 0, tailTokenCounts: [20, 20] },
  'system 300, tails of 20': { systemTokenCount: 300, tailTokenCounts: [20, 20] },
  'system 250, tails of 20': { systemTokenCount: 250, tailTokenCounts: [20, 20] },
  'system 255, tails of 130': { systemTokenCount: 255, tailTokenCounts: [130, 130] },
  'system 1000, tails of 1 to 60, repeats': { systemTokenCount: 1000, tailTokenCounts: [1, 60], repeatFraction: 0.5 },
  'system 100, tails of 1 to 300, repeats': { systemTokenCount: 100, tailTokenCounts: [1, 300], repeatFraction: 0.5 },
};

/** Small, so that tails often share their first tokens, as texts do. */
const VOCABULARY_SIZE = 50;
const SAMPLE_COUNT = 20;

type PoolLimits = ConstructorParameters<typeof KvCacheManager>[0];

/** Yields prompts until their new tails add up to `totalTokenCount`. */
function* generatePrompts(workload: DensityWorkload, totalTokenCount: number, recentCount: number) {
  const { systemTokenCount, tailTokenCounts, repeatFraction = 0 } = workload;
  let state = 1;
  const sampleInteger = (limit: number) => {
    state = (state * 48_271) % (2 ** 31 - 1);
    return Math.floor((limit * state) / 2 ** 31);
  };
  const prompts: Int32Array[] = [];
  for (let tokenCount = 0; tokenCount < totalTokenCount;) {
    const tailLength = tailTokenCounts[0] + sampleInteger(tailTokenCounts[1] - tailTokenCounts[0] + 1);
    const tokens = new Int32Array(systemTokenCount + tailLength);
    for (let index = systemTokenCount; index < tokens.length; index++) tokens[index] = sampleInteger(VOCABULARY_SIZE);
    tokenCount += tailLength;
    prompts.push(tokens);
    yield { tokens, progress: tokenCount / totalTokenCount };
    while (sampleInteger(100) < 100 * repeatFraction) {
      yield { tokens: prompts.at(-1 - sampleInteger(Math.min(prompts.length, recentCount)))!, progress: 0 };
    }
  }
}

/**
 * Sends `churnFactor` pools of new tokens through a cache. Density is the cached tokens, of which the tree has each
 * once, divided by the pool's slots. The results cover the second half of the run.
 */
export function measureDensity(
  limits: PoolLimits,
  workload: DensityWorkload,
  churnFactor: number,
  eviction?: EvictionPolicyName,
) {
  const cache = new KvCacheManager(limits, { prefixCache: true, eviction });
  const scope = createScopeKey('', '');
  const slotCount = limits.pageCount * limits.pageSize;
  const recentCount = Math.ceil(slotCount / workload.tailTokenCounts[1]);
  let [minDensity, sampleProgress, requestCount, copyCount, copiedSlotCount] = [1, 0.5, 0, 0, 0];
  for (const { tokens, progress } of generatePrompts(workload, churnFactor * slotCount, recentCount)) {
    const { length } = tokens;
    const allocation = cache.allocate({ scope, tokens, tokenCount: length, maxMatchLength: length - 1 })!;
    const pageCopies = cache.takePageCopies();
    cache.commit(allocation, tokens, length);
    cache.free(allocation, tokens);
    if (progress >= sampleProgress) {
      sampleProgress += 0.5 / SAMPLE_COUNT;
      minDensity = Math.min(minDensity, cache.listScopes()[0]!.cachedTokens / slotCount);
    }
    if (sampleProgress === 0.5) continue;
    requestCount++;
    copyCount += pageCopies.length;
    for (const { slots } of pageCopies) copiedSlotCount += slots?.count ?? limits.pageSize;
  }
  return { minDensity, copiesPerRequest: copyCount / requestCount, slotsPerRequest: copiedSlotCount / requestCount };
}
