import { describeCacheGroups } from '../../common/cache-groups.ts';
import type { EvictionPolicyName } from '../../kv-cache/eviction/create-eviction-policy.ts';
import { SIMULATED_TIER_NAMES, type SimulatedTierName, type TierSizes, type TraceReplay } from './replay.ts';

// These types are the format of `reprise simulate --json`, so field names are fixed.

export interface TierResult {
  readonly tokens: number;
  /** Present with a model. */
  readonly bytes?: number;
  /** `loadedTokens` divided by all prompt tokens. */
  readonly hitRate: number;
  readonly loadedTokens: number;
}

export interface SizeResult {
  readonly kvTokens: number;
  /** The pool's memory. Present with a model. */
  readonly kvBytes?: number;
  /** Cached prompt tokens, in the pool or in a tier, divided by all prompt tokens. */
  readonly hitRate: number;
  readonly lruHitRate: number;
  /** The part of `hitRate` that needed no load. This and `tiers` are present if tiers are simulated. */
  readonly poolHitRate?: number;
  readonly tiers?: Partial<Record<SimulatedTierName, TierResult>>;
  /** The number of prompts longer than the pool, which a server would reject. */
  readonly oversizedRequests: number;
}

export interface Simulation {
  readonly eviction: EvictionPolicyName;
  readonly model?: string;
  /** A description of the model's cache groups, if it has any. */
  readonly cacheGroups?: string;
  readonly requests: number;
  readonly promptTokens: number;
  /** With a pool that never evicts. */
  readonly unboundedHitRate: number;
  /** In ascending order of `kvTokens`, and then of the tiers' sizes. */
  readonly sizes: readonly SizeResult[];
}

/** The sizes to combine, in tokens. A tier of size 0 is off. */
export type SimulatedSizes = { readonly pool: readonly number[] } & Partial<
  Record<SimulatedTierName, readonly number[]>
>;

const sortUnique = (counts: readonly number[]) => [...new Set(counts)].sort((a, b) => a - b);

function listTierSizes(sizes: SimulatedSizes): TierSizes[] {
  let combinations: TierSizes[] = [{}];
  for (const name of SIMULATED_TIER_NAMES) {
    const counts = sizes[name] && sortUnique(sizes[name]);
    if (counts) combinations = combinations.flatMap((other) => counts.map((count) => ({ ...other, [name]: count })));
  }
  return combinations;
}

/** Replays a trace for each combination of sizes, under `eviction` and under LRU. Calls `onProgress` after each request. */
export function runSimulation(
  replay: TraceReplay,
  simulatedSizes: SimulatedSizes,
  eviction: EvictionPolicyName,
  onProgress?: (fraction: number) => void,
): Simulation {
  const { requests, promptTokens, model } = replay;
  const [poolSizes, tierSizes] = [sortUnique(simulatedSizes.pool), listTierSizes(simulatedSizes)];
  const totalCount = requests.length * (1 + poolSizes.length * tierSizes.length * (eviction === 'lru' ? 1 : 2));
  let completedCount = 0;
  const countHits = (kvTokens: number, policy: EvictionPolicyName, tiers: TierSizes) =>
    replay.countHitTokens(kvTokens, policy, tiers, () => onProgress?.(++completedCount / totalCount));
  const toBytes = (tokens: number) => model && tokens && replay.countPages(tokens) * model.pageBytes;

  function simulateSize(kvTokens: number, tiers: TierSizes): SizeResult {
    const lruHits = countHits(kvTokens, 'lru', tiers);
    const hits = eviction === 'lru' ? lruHits : countHits(kvTokens, eviction, tiers);
    const maxTokens = replay.getMaxSequenceTokens(kvTokens);
    const tierResults = SIMULATED_TIER_NAMES.flatMap((name) => {
      const [tokens, loadedTokens] = [tiers[name], hits[name]];
      if (tokens === undefined) return [];
      return [[name, { tokens, bytes: toBytes(tokens), hitRate: loadedTokens / promptTokens, loadedTokens }] as const];
    });
    return {
      kvTokens,
      kvBytes: toBytes(kvTokens),
      hitRate: hits.total / promptTokens,
      lruHitRate: lruHits.total / promptTokens,
      ...(tierResults.length > 0 && { poolHitRate: hits.pool / promptTokens, tiers: Object.fromEntries(tierResults) }),
      oversizedRequests: requests.filter((request) => request.promptTokens > maxTokens).length,
    };
  }

  const sizes = poolSizes.flatMap((kvTokens) => tierSizes.map((tiers) => simulateSize(kvTokens, tiers)));
  return {
    eviction,
    model: model?.name,
    cacheGroups: model?.cacheGroups && describeCacheGroups(model.cacheGroups),
    requests: requests.length,
    promptTokens,
    unboundedHitRate: countHits(Infinity, 'lru', {}).total / promptTokens,
    sizes,
  };
}
