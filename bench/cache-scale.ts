// How the prefix cache's cost per request scales with its size, and its overhead at a 0% hit rate:
// node bench/cache-scale.ts [learned|lru]
import { EngineCore } from '../src/engine/engine-core.ts';
import { createEvictionPolicy, type EvictionPolicyName } from '../src/kv-cache/eviction/create-eviction-policy.ts';
import { KvCacheManager } from '../src/kv-cache/kv-cache-manager.ts';
import { PrefixCache } from '../src/kv-cache/prefix-cache.ts';
import { createArray } from './support/arrays.ts';
import { createEngineRequest, createRandomTokens } from './support/engine-requests.ts';
import { loadRunner } from './support/null-runner.ts';
import { roundTo } from './support/tables.ts';
import { computeMedian } from './support/timing.ts';

/** Runs one round, and returns microseconds per operation by operation name. */
type Benchmark = () => Record<string, number>;

const PAGE_SIZE = 64;
const PREFIX_TOKENS = 512;
const SUFFIX_TOKENS = 128;
const ROUND_COUNT = 9;
const BATCH_SIZE = 500;

const policyName = process.argv[2] as EvictionPolicyName | undefined;
const prefixes = createArray(4, () => createRandomTokens(PREFIX_TOKENS));
const cpuCacheFlushBuffer = new Int32Array(2 ** 24);

function measureMeanUs<Item>(items: readonly Item[], action: (item: Item) => void): number {
  const startMs = performance.now();
  for (const item of items) action(item);
  return (1000 * (performance.now() - startMs)) / items.length;
}

function flushCpuCaches(): void {
  for (let index = 0; index < cpuCacheFlushBuffer.length; index += 16) cpuCacheFlushBuffer[index]!++;
}

/** Flushes the CPU caches before each item, as a forward pass does between requests in a server. */
function measureColdMedianUs<Item>(items: readonly Item[], action: (item: Item) => void): number {
  const measureItem = (item: Item) => {
    flushCpuCaches();
    return measureMeanUs([item], action);
  };
  return computeMedian(items.slice(0, 15).map(measureItem));
}

function createPrompt(index: number): Int32Array {
  const tokens = new Int32Array(PREFIX_TOKENS + SUFFIX_TOKENS);
  tokens.set(prefixes[index % prefixes.length]!);
  tokens.set(createRandomTokens(SUFFIX_TOKENS), PREFIX_TOKENS);
  return tokens;
}

/** Times matches and insertions on a full cache of about `promptCount` prompts. */
function createCacheBenchmark(promptCount: number): Benchmark {
  const pageCount = (promptCount * SUFFIX_TOKENS + prefixes.length * PREFIX_TOKENS) / PAGE_SIZE;
  const cache = new PrefixCache(pageCount, PAGE_SIZE, createEvictionPolicy(pageCount, PAGE_SIZE, policyName));
  cache.enablePacking();
  const insertPrompt = (tokens: Int32Array) => {
    const { length } = tokens;
    const allocation = cache.allocate({
      scope: '',
      tokens,
      maxMatchLength: length - 1,
      tokenCount: length,
    })!;
    cache.takePageCopies();
    cache.commit(allocation, tokens, length);
    cache.free(allocation, tokens);
  };
  const olderPrompts: Int32Array[] = [];
  for (let index = 0; index < promptCount; index++) {
    const prompt = createPrompt(index);
    insertPrompt(prompt);
    if (index >= promptCount - BATCH_SIZE * ROUND_COUNT) olderPrompts.push(prompt);
  }
  const isCached = (tokens: Int32Array) => cache.getMatchLength('', tokens, tokens.length) === tokens.length;
  return () => {
    const newPrompts = createArray(BATCH_SIZE, createPrompt);
    const insertUs = measureMeanUs(newPrompts, insertPrompt);
    // The large cache is probed with prompts that were inserted long before. The small one has evicted those.
    const candidates = promptCount > 2 * BATCH_SIZE * ROUND_COUNT ? olderPrompts.splice(0, BATCH_SIZE) : newPrompts;
    const probes = candidates.filter(isCached);
    if (probes.length === 0) throw new Error(`All ${candidates.length} probes were evicted.`);
    flushCpuCaches();
    return {
      'match, back to back': measureMeanUs(probes, isCached),
      'evict and insert, back to back': insertUs,
      'match, between steps': measureColdMedianUs(probes, isCached),
      'evict and insert, between steps': measureColdMedianUs(createArray(BATCH_SIZE, createPrompt), insertPrompt),
    };
  };
}

/** Times batches of eight requests with 256 input and 64 output tokens and no shared prefix. */
function createCacheMissBenchmark(prefixCache: boolean): Benchmark {
  const { runner } = loadRunner();
  const core = new EngineCore(runner, new KvCacheManager(runner.limits, { prefixCache }), { speculation: false });
  let id = 0;
  const runBatch = (prompts: readonly Int32Array[]) => {
    for (const prompt of prompts)
      core.handleCommand({ type: 'submit', id: id++, request: createEngineRequest(prompt, 64) });
    while (core.hasWork) {
      core.step();
      core.takeOutputs();
    }
  };
  const createBatch = () => createArray(8, () => createRandomTokens(256));
  return () => ({ request: measureMeanUs(createArray(100, createBatch), runBatch) / 8 });
}

function computeMedians(rounds: readonly Record<string, number>[]): Record<string, number> {
  const names = Object.keys(rounds[0]!);
  return Object.fromEntries(names.map((name) => [name, computeMedian(rounds.map((round) => round[name]!))]));
}

/** Alternates two benchmarks, so that drift in machine speed affects both equally. Returns the medians of each. */
function runInterleaved(runFirst: Benchmark, runSecond: Benchmark) {
  const rounds = createArray(ROUND_COUNT, () => ({ first: runFirst(), second: runSecond() }));
  return [
    computeMedians(rounds.map(({ first }) => first)),
    computeMedians(rounds.map(({ second }) => second)),
  ] as const;
}

const [withoutCache, withCache] = runInterleaved(createCacheMissBenchmark(false), createCacheMissBenchmark(true));
const [smallCache, largeCache] = runInterleaved(createCacheBenchmark(1000), createCacheBenchmark(100_000));
const rows = Object.entries(smallCache).map(([name, smallUs]) => [
  name,
  {
    'us at 1,000 prompts': roundTo(smallUs, 2),
    'us at 100,000': roundTo(largeCache[name]!, 2),
    ratio: roundTo(largeCache[name]! / smallUs, 2),
  },
]);
console.table(Object.fromEntries(rows));
const [withUs, withoutUs] = [withCache.request!, withoutCache.request!];
console.log(
  `At 0% hits a request of 256 + 64 tokens takes ${roundTo(withUs, 2)} us of host time with the cache and ` +
    `${roundTo(withoutUs, 2)} us without. The difference is under 1% of any request that takes over ` +
    `${roundTo((withUs - withoutUs) / 10, 2)} ms.`,
);
