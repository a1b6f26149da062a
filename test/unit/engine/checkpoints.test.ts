import { describe, expect, it } from 'vitest';
import { countCheckpointPages, countFullPages, countSequencePages } from '../../../src/common/cache-groups.ts';
import { KvCacheManager } from '../../../src/kv-cache/kv-cache-manager.ts';
import { createHarness, createPrompt } from '../../support/engine/harness.ts';

const RECURRENT = { hasFullAttention: true, recurrent: { pagesPerState: 3 } };
const WINDOWED = { hasFullAttention: true, slidingWindow: { windowSize: 40, pagesPerBlock: 5 } };
const WINDOW_ONLY = { hasFullAttention: false, slidingWindow: { windowSize: 40, pagesPerBlock: 1 } };
const ONE_TOKEN = { maxTokens: 1 };

/** Runs one sequence without a runner, and returns its reused tokens and the most pages that it held. */
function prefill(kvCache, prompt, checkpointPositions = []) {
  const tokens = Int32Array.from(prompt);
  const tokenCount = tokens.length;
  const allocation = kvCache.allocate({
    scope: 'a',
    tokens,
    tokenCount,
    maxMatchLength: tokenCount - 1,
    checkpointPositions,
  });
  const cachedTokens = allocation.length;
  let maxActivePages = 0;
  while (allocation.length < tokenCount) {
    expect(kvCache.growAllocation(allocation, tokenCount)).toBe(true);
    const end = kvCache.prepareStep(allocation, Math.min(tokenCount, allocation.length + 1024));
    maxActivePages = Math.max(maxActivePages, kvCache.getStats().activePages);
    kvCache.commit(allocation, tokens, end);
    kvCache.finishStep(allocation);
  }
  kvCache.free(allocation, tokens);
  kvCache.takePageCopies();
  return { cachedTokens, maxActivePages };
}

describe.each([
  ['recurrent', RECURRENT],
  ['sliding-window', WINDOWED],
  ['window-only', WINDOW_ONLY],
])('a %s model', (_, cacheGroups) => {
  const start = (limits, options) => createHarness({ cacheGroups, ...limits }, options);
  /** Fills the pool with other prompts, which evicts all that is not leased. */
  const flushPool = (harness) => {
    for (let seed = 10; seed < 26; seed++) harness.runRequest(createPrompt(seed, 130), ONE_TOKEN);
  };

  it('reuses a checkpoint position on the second request', () => {
    const harness = start();
    const system = createPrompt(1, 101);
    const results = [2, 3].map((seed) =>
      harness.runRequest([...system, ...createPrompt(seed, 70)], { checkpointPositions: [101] }),
    );
    expect(results.map(({ cachedTokens }) => cachedTokens)).toEqual([0, 101]);
    harness.assertMatchesReference(...results);
  });

  it('reuses the response, the prompt, and all but the last token of a repeat', () => {
    const harness = start({}, { speculation: true });
    const prompt = createPrompt(1, 75);
    const [response] = harness.runRequest(prompt, { maxTokens: 60 }).tokens;
    const otherToken = (response[0] + 1) % 32;
    const results = [[...prompt, ...response, 1, 2], [...prompt, otherToken, 1], prompt].map((tokens) =>
      harness.runRequest(tokens),
    );
    expect(results.map(({ cachedTokens }) => cachedTokens)).toEqual([134, 75, 74]);
    harness.assertMatchesReference(...results);
  });

  it.each([50, 300])('prefills a cold burst on %i shared tokens once', (sharedLength) => {
    const harness = start();
    const results = [2, 3, 4, 5].map((seed) =>
      harness.submit([...createPrompt(1, sharedLength), ...createPrompt(seed, 30)]),
    );
    harness.drain();
    expect(harness.engine.getStats().computedTokens).toBe(sharedLength + 4 * 30);
    harness.assertMatchesReference(...results);
  });

  it.each([true, false])('prefills once for all choices, with prefixCache %s', (prefixCache) => {
    const harness = start({}, { prefixCache });
    const result = harness.runRequest(createPrompt(1, 90), { choiceCount: 3, sampling: { temperature: 1 } });
    expect(harness.engine.getStats().computedTokens).toBe(90);
    harness.assertMatchesReference(result);
  });

  it('keeps the checkpoints of a lease until it expires', () => {
    const harness = start({ pageCount: cacheGroups === WINDOW_ONLY ? 30 : 130 }, { eviction: 'lru' });
    const prompt = createPrompt(1, 90);
    harness.runRequest(prompt, {
      ...ONE_TOKEN,
      leases: [37, 90].map((tokenCount) => ({ tokenCount, ttlMs: 10, checkpointPositions: [tokenCount - 1] })),
    });
    flushPool(harness);
    const results = [[...prompt.slice(0, 37), (prompt[37] + 1) % 32], [...prompt, 1], prompt].map((tokens) =>
      harness.runRequest(tokens, ONE_TOKEN),
    );
    expect(results.map(({ cachedTokens }) => cachedTokens)).toEqual([37, 90, 89]);
    harness.assertMatchesReference(...results);
    harness.wallMs = 10;
    flushPool(harness);
    expect(harness.engine.getStats().leasedPages).toBe(0);
    expect(harness.runRequest(prompt, ONE_TOKEN).cachedTokens).toBe(0);
  });

  it.each([
    ['an earlier request took its last checkpoint', true],
    ['the unpinned ones are evicted during its prefill', false],
  ])('pins the earlier checkpoints of a lease if %s', (_case, isCached) => {
    const pageCount = cacheGroups === WINDOW_ONLY ? 30 : 130;
    const harness = start({ pageCount, maxBatchTokens: 16 }, { eviction: 'lru' });
    const prompt = createPrompt(1, 300);
    if (isCached) harness.runRequest(prompt, ONE_TOKEN);
    const { checkpoints } = harness.engine.kvCache.getInternalsForTesting().tree;
    while (checkpoints.evictLooseBlock());
    harness.submit(prompt, { ...ONE_TOKEN, leases: [{ tokenCount: 300, ttlMs: 10, checkpointPositions: [21] }] });
    harness.step(4);
    for (const checkpoint of [...checkpoints.evictable]) checkpoints.delete(checkpoint);
    harness.drain();
    flushPool(harness);
    expect(harness.runRequest([...prompt.slice(0, 21), (prompt[21] + 1) % 32], ONE_TOKEN).cachedTokens).toBe(21);
  });

  it('grants a lease on a pinned checkpoint although the quota is exhausted', () => {
    const leasedPageCount =
      countFullPages({ pageSize: 16, cacheGroups }, 90) + countCheckpointPages({ pageSize: 16, cacheGroups }, 90);
    const harness = start({ pageCount: 128 }, { leaseShare: (leasedPageCount + 1) / 128 });
    const results = ['first', 'first', 'second'].map((name) =>
      harness.runRequest(createPrompt(1, 90), { maxTokens: 0, leases: [{ name, tokenCount: 90, ttlMs: 10 }] }),
    );
    expect(results.map(({ failure }) => failure)).toEqual([undefined, undefined, undefined]);
    expect(harness.engine.getStats().liveLeases).toBe(2);
  });

  it('skips checkpoints in a pool that only fits the request', () => {
    const harness = start({ pageCount: countSequencePages({ pageSize: 16, cacheGroups }, 208) });
    const result = harness.runRequest(createPrompt(1, 200), { maxTokens: 8, checkpointPositions: [20, 50, 90, 150] });
    expect(result.tokens[0]).toHaveLength(8);
    expect(harness.engine.getStats().preemptions).toBe(0);
    harness.assertMatchesReference(result);
  });

  it.each([700, 5119, 5687, 20_000, 32_700])(
    'loses at most 10% or 512 of %i shared tokens, and none on the third request',
    (sharedLength) => {
      const kvCache = new KvCacheManager({ pageSize: 128, pageCount: 4096, cacheGroups }, { prefixCache: true });
      const runWithTail = (seed, length) =>
        prefill(kvCache, [...createPrompt(1, sharedLength), ...createPrompt(seed, length)]).cachedTokens;
      runWithTail(2, 32_768 - sharedLength);
      const { checkpoints } = kvCache.getInternalsForTesting().tree;
      while (checkpoints.evictLooseBlock());
      expect(sharedLength - runWithTail(3, 50)).toBeLessThanOrEqual(Math.max(512, sharedLength / 10));
      expect(runWithTail(4, 50)).toBe(sharedLength);
    },
  );

  it('keeps a shared checkpoint and the newest ones in a full pool', () => {
    const kvCache = new KvCacheManager(
      { pageSize: 128, pageCount: cacheGroups === WINDOW_ONLY ? 40 : 200, cacheGroups },
      { prefixCache: true },
    );
    for (let seed = 2; seed < 100; seed++) {
      const document = [...createPrompt(1, 1000), seed, ...createPrompt(seed, 2000)];
      expect(prefill(kvCache, [...document, 1, 1, 1], [1000]).cachedTokens).toBe(seed === 2 ? 0 : 1000);
      expect(prefill(kvCache, [...document, 2, 2, 2], [1000]).cachedTokens).toBeGreaterThan(document.length - 512);
    }
    expect(kvCache.getStats().evictedCheckpoints).toBeGreaterThan(100);
  });
});

it('reports the matching tokens that have no checkpoint', () => {
  const harness = createHarness({ cacheGroups: RECURRENT });
  const results = [2, 3].map((seed) =>
    harness.runRequest([...createPrompt(1, 60), ...createPrompt(seed, 20)], { checkpointPositions: [25] }),
  );
  expect(results.map(({ started }) => [started.cachedTokens, started.missingCheckpointTokens])).toEqual([
    [0, undefined],
    [25, 35],
  ]);
});

it('does not flush the pool for the checkpoints of a burst of short prompts', () => {
  const harness = createHarness({ cacheGroups: RECURRENT, pageCount: 200, maxBatchTokens: 512 }, { eviction: 'lru' });
  const document = createPrompt(1, 600);
  harness.runRequest(document, ONE_TOKEN);
  for (let seed = 2; seed < 22; seed++)
    harness.submit(createPrompt(seed, 12), { ...ONE_TOKEN, checkpointPositions: [3, 8] });
  harness.drain();
  expect(harness.runRequest([...document, 1], ONE_TOKEN).cachedTokens).toBeGreaterThanOrEqual(512);
});

it('evicts the interval checkpoints of a long prefill before other conversations', () => {
  const cacheGroups = { hasFullAttention: true, slidingWindow: { windowSize: 1024, pagesPerBlock: 10 } };
  const kvCache = new KvCacheManager({ pageSize: 128, pageCount: 2048, cacheGroups }, { prefixCache: true });
  const conversations = [1, 2, 3].map((seed) => createPrompt(seed, 20_000));
  for (const prompt of [...conversations, createPrompt(4, 40_000)]) prefill(kvCache, prompt);
  for (const prompt of conversations) expect(prefill(kvCache, [...prompt, 1]).cachedTokens).toBeGreaterThan(18_000);
});

it('keeps the fixed breakpoint and the latest moving ones of a recurrent model', () => {
  const harness = createHarness({ cacheGroups: RECURRENT });
  for (let turn = 1; turn <= 12; turn++) {
    const leases = [5, 10 * turn].map((tokenCount) => ({ tokenCount, ttlMs: 1000 }));
    harness.runRequest(createPrompt(1, 10 * turn + 3), { ...ONE_TOKEN, leases });
  }
  const tokenCounts = harness.engine.kvCache.leases.listLeases().map(({ tokenCount }) => tokenCount);
  expect(tokenCounts).toEqual([5, 60, 70, 80, 90, 100, 110, 120]);
});

it('resumes a sliding-window model at any token while its blocks are cached', () => {
  const harness = createHarness({ cacheGroups: WINDOWED });
  const results = [2, 3].map((seed) => harness.runRequest([...createPrompt(1, 123), ...createPrompt(seed, 200)]));
  expect(results[1].cachedTokens).toBe(123);
  harness.assertMatchesReference(...results);
});

it('serves a window-only sequence that is longer than the pool', () => {
  const harness = createHarness({ cacheGroups: WINDOW_ONLY, pageCount: 5 });
  const result = harness.runRequest(createPrompt(1, 600), { maxTokens: 40 });
  expect(result.tokens[0]).toHaveLength(40);
  harness.assertMatchesReference(result);
});

it('bounds the radix tree of a window-only model', () => {
  const kvCache = new KvCacheManager({ pageSize: 16, pageCount: 80, cacheGroups: WINDOW_ONLY }, { prefixCache: true });
  for (let seed = 0; seed < 12; seed++) prefill(kvCache, createPrompt(seed, 16_000));
  expect(kvCache.getInternalsForTesting().pool.placeholderCount).toBe(2 ** 13);
});

it.each([
  ['Gemma 3 1B', { windowSize: 512, pagesPerBlock: 6 }, 22 / 4],
  ['Gemma 4 31B', { windowSize: 1024, pagesPerBlock: 10 }, 10],
])('holds at most 1.3 times the KV that 32,768 tokens of %s need', (_, slidingWindow, windowToFullRatio) => {
  const cacheGroups = { hasFullAttention: true, slidingWindow };
  const kvCache = new KvCacheManager({ pageSize: 128, pageCount: 4096, cacheGroups }, { prefixCache: true });
  const neededPages = (32_768 + slidingWindow.windowSize * windowToFullRatio) / 128;
  expect(prefill(kvCache, createPrompt(1, 32_768)).maxActivePages).toBeLessThanOrEqual(1.3 * neededPages);
});
