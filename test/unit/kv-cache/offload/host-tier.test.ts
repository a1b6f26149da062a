import { describe, expect, test, vi } from 'vitest';
import { RemoteDeletionHandler } from '../../../../src/engine/kv-connector/remote-deletion-handler.ts';
import { HostSave } from '../../../../src/kv-cache/host-tier/host-save.ts';
import { hashTokens } from '../../../../src/kv-cache/offload/page-keys.ts';
import { createHarness, createPrompt } from '../../../support/engine/harness.ts';
import { checkHostTier } from '../../../support/tiers/host-tier-checks.ts';
import { createMemoryTier, createTieredHarness } from '../../../support/tiers/tiered-harness.ts';

const PAGE_BYTES = 128;
const HOUR_MS = 3_600_000;
const prompt = createPrompt(1, 100);

/** A pool of 16 pages of 16 tokens, and a host tier of 64. */
function startHarness(runnerOptions, engineOptions) {
  const options = { hostCacheBytes: 64 * PAGE_BYTES, ...engineOptions };
  const harness = createHarness({ pageCount: 16, ...runnerOptions }, options);
  const { engine } = harness;
  let nextSeed = 10;
  function runUntilIdle() {
    do harness.step();
    while (engine.core.hasWork || engine.hostTier.isBusy || engine.getStats().runningSequences > 0);
  }
  function generate(tokens, requestOptions) {
    const output = harness.submit(tokens, requestOptions);
    runUntilIdle();
    harness.assertMatchesReference(output);
    return output.started;
  }
  return Object.assign(harness, {
    hostPool: engine.hostPool,
    runUntilIdle,
    generate,
    evictPool: () => generate(createPrompt(nextSeed++, 240), { tenant: 'other' }),
    listPrefixes: () => checkHostTier(engine).filter(({ scope }) => !scope.includes('other')),
  });
}

describe('a load', () => {
  test('is token-exact, and stays within its tenant and salt', () => {
    const harness = startHarness();
    harness.generate(prompt);
    harness.evictPool();
    expect(harness.generate(prompt, { cacheScope: 'salt' }).cachedTokens).toBe(0);
    expect(harness.generate(prompt, { tenant: 'b' }).cachedTokens).toBe(0);
    const branch = [...prompt.slice(0, 75), (prompt[75] + 1) % 32, 0];
    expect(harness.generate(branch).loadedTokens).toEqual({ host: 75 });
    expect(harness.engine.getStats().tiers).toMatchObject([{ name: 'host', hits: 1, loadedTokens: 75 }]);
  });

  test('evicts nothing from a tier that is still growing', () => {
    const harness = startHarness({ maxBatchTokens: 8 });
    const prompts = [1, 2].map((seed) => createPrompt(seed, 240));
    for (const tokens of prompts) harness.generate(tokens, { maxTokens: 0 });
    expect(prompts.map((tokens) => harness.generate([...tokens, 0], { maxTokens: 0 }).cachedTokens)).toEqual([
      240, 240,
    ]);
  });

  test('is not awaited by a request that the tier cannot help', () => {
    const harness = startHarness();
    harness.hostPool.getPollCount = () => 1000;
    harness.submit(prompt);
    harness.step();
    expect(harness.batches).toMatchObject([{ sequences: [{ position: 0, tokens: { length: 100 } }] }]);
  });

  test('leaves the other requests running, and reads a prefix once for a burst', () => {
    const harness = startHarness({ isAsynchronous: true });
    harness.generate(prompt);
    harness.evictPool();
    const running = harness.submit([3, 4], { maxTokens: 30 });
    harness.step(2);
    harness.hostPool.getPollCount = () => 10;
    const burst = [1, 2].map((token) => harness.submit([...prompt, token]));
    const initialTokenCount = running.tokens[0].length;
    harness.step(8);
    expect([running.tokens[0].length - initialTokenCount, ...burst.flatMap(({ events }) => events)]).toEqual([8]);
    harness.runUntilIdle();
    harness.assertMatchesReference(running, ...burst);
    expect(burst.map(({ cachedTokens }) => cachedTokens >= 100)).toEqual([true, true]);
    expect(harness.hostPool.calls.filter(({ direction }) => direction === 'load')).toMatchObject([{ pageCount: 7 }]);
  });

  test('whose remaining pages are deleted between two batches does not stall the engine', () => {
    const harness = startHarness();
    harness.generate(prompt);
    harness.evictPool();
    harness.engine.core.connector.getMaxPendingPages = () => 2;
    const loading = harness.submit(prompt);
    harness.step();
    harness.engine.resetCache();
    harness.step();
    expect([loading.started.loadedTokens, harness.engine.core.hasWork]).toEqual([{ host: 32 }, true]);
    harness.runUntilIdle();
    harness.assertMatchesReference(loading);
  });

  test('is interrupted by a preemption only once', () => {
    const harness = startHarness();
    harness.generate(prompt);
    harness.evictPool();
    harness.hostPool.getPollCount = () => 20;
    const { scheduler } = harness.engine.core;
    const loading = harness.submit(prompt);
    harness.step(2);
    const sequence = scheduler.running.at(-1);
    expect([sequence.status, scheduler.tryPreempt(sequence)]).toEqual(['loadingKv', true]);
    harness.step();
    expect([sequence.status, scheduler.tryPreempt(sequence)]).toEqual(['loadingKv', false]);
    harness.runUntilIdle();
    harness.assertMatchesReference(loading);
  });
});

describe('a save', () => {
  const countPages = (harness, name) => harness.engine.getStats().tiers[0][name] / PAGE_BYTES;

  test('takes no copy and no memory while the pool has room, and none for a page that the tier has', () => {
    const harness = startHarness(
      { maxBatchTokens: 80, pageCount: 48 },
      { hostCacheBytes: 128 * PAGE_BYTES, eviction: 'lru' },
    );
    harness.generate(prompt, { choiceCount: 2 });
    harness.generate([...prompt, ...createPrompt(2, 200)]);
    expect([harness.hostPool.calls, harness.hostPool.committedPages.size]).toEqual([[], 0]);
    const prompts = [3, 4, 5, 6].map((seed) => createPrompt(seed, 256));
    const generateAll = () => prompts.map((tokens) => harness.generate([...tokens, 0], { maxTokens: 0 }).cachedTokens);
    generateAll();
    generateAll();
    const savedCount = countPages(harness, 'savedBytes');
    expect(Math.min(...generateAll())).toBeGreaterThan(255);
    expect(countPages(harness, 'savedBytes') - savedCount).toBeLessThanOrEqual(prompts.length);
  });

  test.each([
    ['full attention', undefined, 6],
    ['a recurrent state', { hasFullAttention: true, recurrent: { pagesPerState: 1 } }, 4],
  ])('with %s adds the capacity of a tier that is smaller than the pool', (_, cacheGroups, promptCount) => {
    const harness = startHarness({ pageCount: 32, cacheGroups }, { hostCacheBytes: 24 * PAGE_BYTES, eviction: 'lru' });
    harness.engine.core.connector.getMaxPendingPages = () => 2;
    const prompts = Array.from({ length: promptCount }, (_, seed) => createPrompt(seed, 127));
    for (const tokens of prompts) harness.generate(tokens, { maxTokens: 0 });
    const cachedTokenCounts = prompts.map((tokens) => harness.generate([...tokens, 0], { maxTokens: 0 }).cachedTokens);
    expect(cachedTokenCounts).toEqual(prompts.map(() => 127));
    harness.listPrefixes();
  });

  test('precedes the extension in place of a page whose last tokens were evicted', () => {
    const harness = startHarness();
    const leases = [{ name: 'doc', tokenCount: 68, ttlMs: HOUR_MS }];
    harness.generate(prompt.slice(0, 78), { leases, maxTokens: 0 });
    harness.engine.kvCache.pages.tryEvict();
    harness.generate([...prompt.slice(0, 68), (prompt[68] + 1) % 32, 0], { maxTokens: 0 });
    expect(harness.listPrefixes().map(({ tokens }) => tokens.length)).toEqual([78, 70]);
  });

  test('precedes a load from the disk tier into its page', async () => {
    const [diskTier, limits] = [createMemoryTier(), { pageCount: 16 }];
    await createTieredHarness([diskTier], limits).generate(prompt);
    const harness = createTieredHarness([diskTier], limits, { hostCacheBytes: 64 * PAGE_BYTES });
    // Leaves every save until just before its page is written.
    harness.engine.hostTier.store.takeSaves = () => [];
    const evicted = createPrompt(2, 240);
    await harness.generate(evicted);
    expect((await harness.generate(prompt)).loadedTokens.disk).toBeGreaterThan(90);
    checkHostTier(harness.engine);
    expect((await harness.generate(evicted)).loadedTokens.host).toBeGreaterThan(64);
  });

  test('of a decoding sequence is updated once per page, without a match from the root', () => {
    const harness = startHarness();
    const { hostTier, kvCache } = harness.engine;
    harness.submit(prompt, { maxTokens: 80 });
    harness.step(2);
    const update = vi.spyOn(HostSave.prototype, 'update');
    const getRootSpies = [kvCache, hostTier.cache].map(({ cache }) => vi.spyOn(cache.tree, 'getRoot'));
    const getMatchLength = vi.spyOn(hostTier.cache, 'getMatchLength');
    harness.step(48);
    expect([update, getMatchLength, ...getRootSpies].map(({ mock }) => mock.calls.length)).toEqual([3, 0, 0, 0]);
    const [{ allocation, tokens }] = harness.engine.core.scheduler.running;
    expect(hostTier.cache.getMatchLength(allocation.scope, tokens, allocation.length)).toBe(144);
    update.mockRestore();
  });

  test('starts at least a step before its page is overwritten, also for a prompt of several steps', () => {
    const limits = { pageCount: 128, maxBatchTokens: 32, isAsynchronous: true };
    const harness = startHarness(limits, { hostCacheBytes: 512 * PAGE_BYTES });
    const savePages = vi.spyOn(harness.engine.hostTier.store, 'takeRequiredSaves');
    for (let seed = 0; seed < 12; seed++) harness.generate(createPrompt(seed, 240), { maxTokens: 10 });
    expect(countPages(harness, 'savedBytes')).toBeGreaterThan(60);
    expect(savePages.mock.results.flatMap(({ value }) => value)).toEqual([]);
  });
});

test('a checkpoint never gets the window block of an earlier one that ended inside that block', () => {
  const slidingWindow = { windowSize: 20, pagesPerBlock: 1 };
  const cacheGroups = { hasFullAttention: true, slidingWindow, recurrent: { pagesPerState: 1 } };
  const harness = startHarness({ cacheGroups, pageCount: 40 });
  // The tier misses this checkpoint, so the next request saves it too.
  vi.spyOn(harness.engine.core.connector, 'savePrefix').mockImplementationOnce(() => {});
  harness.generate(prompt.slice(0, 19), { maxTokens: 0 });
  harness.generate(prompt, { checkpointPositions: [19] });
  harness.generate(prompt.slice(0, 36), { maxTokens: 0 });
  expect(harness.listPrefixes()).toHaveLength(1);
});

describe('memory', () => {
  test('is committed only for cached pages, and reused after a reset', () => {
    const harness = startHarness();
    harness.runUntilIdle();
    expect(harness.hostPool.committedPages.size).toBe(0);
    harness.generate(prompt);
    expect(harness.hostPool.committedPages.size).toBe(7);
    harness.callEngine('resetCache');
    expect(harness.engine.getStats().tiers[0].usedBytes).toBe(0);
    harness.generate(createPrompt(2, 100));
    expect(harness.hostPool.committedPages.size).toBe(7);
  });

  test('is shared by servers that grow together, and released when another process takes it', () => {
    let machinePageCount = 100;
    const countCommittedPages = () => harnesses.reduce((sum, { hostPool }) => sum + hostPool.committedPages.size, 0);
    const getSpareBytes = () => (machinePageCount - countCommittedPages()) * PAGE_BYTES;
    const harnesses = Array.from({ length: 4 }, () => startHarness({}, { getSpareBytes }));
    function stepAll(count) {
      for (let step = 0; step < count; step++) {
        for (const harness of harnesses) {
          harness.wallMs += 100;
          harness.step();
        }
      }
    }
    for (let seed = 0; seed < 6; seed++) {
      for (const harness of harnesses) harness.submit(createPrompt(seed, 100));
      stepAll(10);
    }
    expect(countCommittedPages()).toBeGreaterThan(90);
    expect(countCommittedPages()).toBeLessThan(100 + harnesses.length);
    expect(harnesses[0].engine.core.connector.getPollDelayMs()).toBe(250);
    machinePageCount = 30;
    stepAll(6);
    expect(countCommittedPages()).toBeLessThanOrEqual(30);
    for (const harness of harnesses) harness.generate(createPrompt(0, 100));
  });

  test.each([0, 4])('of which only %i pages can be pinned leaves a smaller tier', (pageCount) => {
    const harness = startHarness();
    harness.hostPool.maxCommittedCount = pageCount;
    harness.generate(prompt);
    harness.generate(createPrompt(2, 250), { tenant: 'other' });
    expect(harness.listPrefixes().flatMap(({ tokens }) => tokens)).toEqual(prompt.slice(0, 16 * pageCount));
    const { failures, capacityBytes } = harness.engine.getStats().tiers[0];
    expect([failures > 0, capacityBytes]).toEqual([true, pageCount * PAGE_BYTES]);
  });
});

describe('deleting', () => {
  const leases = [{ name: 'doc', tokenCount: 70, ttlMs: HOUR_MS }];

  test("a tenant's cache spares other tenants, and is not undone by a running request", () => {
    const harness = startHarness();
    harness.generate(prompt, { tenant: 'b' });
    harness.generate(prompt, { tenant: 'a' });
    harness.evictPool();
    harness.submit(prompt, { tenant: 'a', maxTokens: 50 });
    harness.step(20);
    harness.engine.resetCache('a');
    harness.runUntilIdle();
    expect(harness.listPrefixes()).toMatchObject([{ scope: '["b",""]' }]);
  });

  test('a named lease removes its extensions, running or not, and spares a prompt that shares its start', () => {
    const harness = startHarness();
    const other = [...prompt.slice(0, 20), (prompt[20] + 1) % 32, ...createPrompt(5, 40)];
    harness.generate(other, { maxTokens: 1 });
    harness.generate(prompt.slice(0, 70), { leases, maxTokens: 0 });
    harness.generate([...prompt.slice(0, 70), ...createPrompt(6, 30)]);
    harness.submit(prompt, { maxTokens: 50 });
    harness.step(20);
    harness.engine.deleteLeaseAndPrefix('', 'doc');
    harness.runUntilIdle();
    expect(harness.listPrefixes()).toMatchObject([{ tokens: other }]);
  });

  test('by another replica drops a pending save of pages that a running request keeps in the pool', () => {
    const harness = startHarness();
    const { engine, hostPool } = harness;
    hostPool.getPollCount = () => 10;
    harness.submit(prompt, { maxTokens: 1 });
    harness.submit(prompt, { maxTokens: 50 });
    harness.step(4);
    const deleted = { scope: '["",""]', tokenCount: 16, digest: hashTokens(Int32Array.from(prompt.slice(0, 16))) };
    const deletion = { prefix: deleted, createdAtMs: 0 };
    new RemoteDeletionHandler(engine.kvCache).applyDeletion(
      { deletion },
      engine.core.outputProcessor.requests.values(),
    );
    engine.hostTier.applyRemoteDeletion(deletion);
    harness.runUntilIdle();
    expect(harness.listPrefixes()).toEqual([]);
  });

  test('by the retention limit happens while the engine is idle', () => {
    const harness = startHarness({}, { maxRetentionMs: HOUR_MS });
    harness.generate(prompt);
    harness.evictPool();
    expect(harness.engine.core.connector.getPollDelayMs()).toBe(60_000);
    expect(harness.listPrefixes()).toHaveLength(1);
    harness.wallMs = HOUR_MS;
    harness.step();
    expect([harness.listPrefixes(), harness.engine.getStats().tiers[0].usedBytes]).toEqual([[], 0]);
  });
});

test("the tier's eviction policy is told of a tool call, also before the sequence has been saved", () => {
  const harness = startHarness();
  const { policy } = harness.engine.hostTier.cache.getInternalsForTesting();
  const [onRequestFinished, recordToolCall] = ['onRequestFinished', 'recordToolCall'].map((name) =>
    vi.spyOn(policy, name),
  );
  const { handle } = harness.submit(prompt, { maxTokens: 50 });
  harness.step(5);
  handle.cancel();
  handle.reportToolCall(0);
  harness.runUntilIdle();
  expect(recordToolCall).toHaveBeenCalledOnce();
  expect(onRequestFinished.mock.calls).toMatchObject([[{ endReason: 'toolCall' }]]);
});

test('nothing is saved without prefix caching', () => {
  const harness = startHarness({}, { prefixCache: false });
  harness.generate(prompt, { choiceCount: 2 });
  expect(harness.hostPool.committedPages.size).toBe(0);
});
