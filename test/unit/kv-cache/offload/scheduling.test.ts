import { afterEach, describe, expect, test, vi } from 'vitest';
import { createPrompt } from '../../../support/engine/harness.ts';
import { createHookedTier, createMemoryTier, createTieredHarness } from '../../../support/tiers/tiered-harness.ts';

const prompt = createPrompt(1, 100);
const HOUR_MS = 3_600_000;

/** Returns a tier that contains the pages of `prompt`. */
async function createWarmTier() {
  const tier = createMemoryTier();
  await createTieredHarness([tier]).generate(prompt);
  return tier;
}

/** Wraps `tier` so that calls to `blockedMethod` wait until `unblock` is called. */
function createGatedTier(tier, blockedMethod) {
  let unblock;
  const gate = new Promise((resolve) => {
    unblock = resolve;
  });
  return { tier: createHookedTier(tier, (method) => method === blockedMethod && gate), unblock };
}

afterEach(() => vi.useRealTimers());

describe('a load', () => {
  test('does not block other requests, and serves concurrent requests for one prefix with one read', async () => {
    const { tier, unblock } = createGatedTier(await createWarmTier(), 'read');
    const harness = createTieredHarness([tier]);
    const burst = [1, 2, 3].map((token) => harness.submit([...prompt, token, token]));
    harness.step();
    harness.assertMatchesReference(await harness.runUntilSettled(harness.submit(createPrompt(2, 10)).done));
    expect(burst.flatMap(({ events }) => events)).toEqual([]);
    harness.step();
    expect(harness.engine.core.hasWork).toBe(false);
    unblock();
    harness.assertMatchesReference(...(await harness.runUntilSettled(Promise.all(burst.map(({ done }) => done)))));
    expect(burst.map(({ cachedTokens }) => cachedTokens)).toEqual([100, 100, 100]);
    expect(harness.getTierStats()[0]).toMatchObject({ hits: 1, loadedTokens: 100 });
  });

  test('from a tier that hangs times out, and the prompt is computed', async () => {
    const { tier } = createGatedTier(await createWarmTier(), 'read');
    vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
    const harness = createTieredHarness([tier]);
    const output = harness.submit(prompt);
    harness.step();
    await vi.advanceTimersByTimeAsync(2500);
    harness.assertMatchesReference(await harness.runUntilSettled(output.done));
    expect(output.cachedTokens).toBe(0);
    expect(harness.getTierStats()[0].failures).toBeGreaterThan(0);
  });

  test.each([
    ['faster', 0.001, 0],
    ['slower', 1000, 99],
  ])('is chosen by estimated latency when prefill is %s than the tier', async (_, msPerToken, cachedTokens) => {
    const [tier, other] = [await createWarmTier(), createPrompt(2, 100)];
    await createTieredHarness([tier]).generate(other);
    vi.useFakeTimers({ toFake: ['performance'] });
    const slowTier = createHookedTier(tier, (method) => method === 'read' && vi.advanceTimersByTime(50));
    const getStepMs = ({ sequences }) => msPerToken * sequences.reduce((sum, { tokens }) => sum + tokens.length, 0);
    const harness = createTieredHarness([slowTier], { getStepMs }, { tierConfig: { loadMarginMs: undefined } });
    // The first request measures the tier's latency, and the second the prefill rate.
    expect((await harness.generate(other)).cachedTokens).toBe(99);
    await harness.generate(createPrompt(3, 100));
    expect((await harness.generate(prompt)).cachedTokens).toBe(cachedTokens);
    expect(harness.getTierStats()[0].declinedLoads).toBe(cachedTokens ? 0 : 1);
  });
});

describe('a save', () => {
  test('never stores a page that has been reallocated to another request', async () => {
    const store = createMemoryTier();
    const { tier, unblock } = createGatedTier(store, 'write');
    const harness = createTieredHarness([tier], { pageCount: 8 });
    const sessions = Array.from({ length: 20 }, (_, seed) => createPrompt(seed, 100));
    for (const session of sessions) await harness.runUntilSettled(harness.submit(session).done);
    unblock();
    await harness.runUntilSettled(harness.engine.flushTiers());
    const restarted = createTieredHarness([store], { pageCount: 8 });
    const cachedTokens = [];
    for (const session of sessions) cachedTokens.push((await restarted.generate(session)).cachedTokens);
    expect([cachedTokens[0], cachedTokens[10], cachedTokens[19]]).toEqual([99, 0, 99]);
  });

  test.each([false, true])(
    'stores blocks that were packed before their copy (isAsynchronous: %s)',
    async (isAsynchronous) => {
      const store = createMemoryTier();
      const { tier, unblock } = createGatedTier(store, 'write');
      const harness = createTieredHarness([tier], { pageCount: 14, isAsynchronous });
      // Each tail crosses a page boundary.
      const prompts = Array.from({ length: 14 }, (_, seed) => [...prompt.slice(0, 45), seed, ...createPrompt(seed, 6)]);
      for (const tokens of prompts) await harness.runUntilSettled(harness.submit(tokens, { maxTokens: 1 }).done);
      const readSpy = vi.spyOn(harness.runner.transfer, 'read');
      const running = harness.submit([31], { maxTokens: 12 });
      harness.step(2);
      unblock();
      await harness.runUntilSettled(Promise.all([running.done, harness.engine.flushTiers()]));
      // Page `pageCount` is the scratch page.
      expect(readSpy).toHaveBeenCalledWith(14, expect.anything());
      for (const tokens of prompts) {
        expect((await createTieredHarness([store]).generate(tokens)).cachedTokens).toBe(tokens.length - 1);
      }
    },
  );

  test("of a prompt's full pages does not wait for the request to finish", async () => {
    const tier = createMemoryTier();
    const harness = createTieredHarness([tier]);
    const output = harness.submit(prompt, { maxTokens: 1000 });
    await harness.runUntilSettled(vi.waitUntil(() => output.tokens[0].length > 0, { interval: 1, timeout: 20_000 }));
    await harness.runUntilSettled(harness.engine.flushTiers());
    expect(output.reasons).toEqual([]);
    expect((await createTieredHarness([tier]).generate(prompt)).cachedTokens).toBe(96);
  });

  test('keeps the start of a prefix that is longer than the tier', async () => {
    const tier = createMemoryTier(8 * 4096);
    await createTieredHarness([tier]).generate(prompt);
    expect((await createTieredHarness([tier]).generate(prompt)).cachedTokens).toBe(64);
  });

  test('is skipped when the prefix cache is disabled', async () => {
    const tier = createMemoryTier();
    await createTieredHarness([tier], {}, { prefixCache: false }).generate(prompt, { choiceCount: 2 });
    expect(tier.usedBytes).toBe(0);
  });
});

describe('deleting', () => {
  const getCachedTokensAfterRestart = async (tiers, tokens, options) =>
    (await createTieredHarness(tiers).generate(tokens, options)).cachedTokens;
  const leases = [{ name: 'doc', tokenCount: 70, ttlMs: HOUR_MS }];

  test("a tenant's cache reaches every tier, and no other tenant", async () => {
    const tiers = [createMemoryTier(), createMemoryTier()];
    const harness = createTieredHarness(tiers);
    for (const tenant of ['a', 'b']) await harness.generate(prompt, { tenant, cacheScope: 'salt' });
    await harness.runUntilSettled(harness.engine.resetCache('a'));
    expect(await getCachedTokensAfterRestart(tiers, prompt, { tenant: 'b', cacheScope: 'salt' })).toBe(99);
    expect(await getCachedTokensAfterRestart(tiers, prompt, { tenant: 'a', cacheScope: 'salt' })).toBe(0);
    await harness.runUntilSettled(harness.engine.resetCache());
    expect(tiers.map(({ usedBytes }) => usedBytes)).toEqual([0, 0]);
  });

  test('a named lease also deletes its extensions, and preserves a prefix shared with other prompts', async () => {
    const tier = createMemoryTier();
    const harness = createTieredHarness([tier]);
    const other = [...prompt.slice(0, 20), (prompt[20] + 1) % 32, ...createPrompt(5, 40)];
    await harness.generate(other);
    await harness.generate(prompt.slice(0, 70), { leases, maxTokens: 0 });
    await harness.generate(prompt);
    expect(await harness.runUntilSettled(harness.engine.deleteLeaseAndPrefix('', 'doc'))).toBe(true);
    expect(harness.engine.kvCache.getMatchLength('["",""]', prompt, 100)).toBe(20);
    expect(await getCachedTokensAfterRestart([tier], other)).toBe(other.length - 1);
    expect(await getCachedTokensAfterRestart([tier], prompt)).toBeLessThanOrEqual(20);
  });

  test('a named lease is not undone by a request that was running on it', async () => {
    const tier = createMemoryTier();
    const harness = createTieredHarness([tier]);
    await harness.generate(prompt.slice(0, 70), { leases, maxTokens: 0 });
    const running = harness.submit(prompt, { maxTokens: 50 });
    harness.step(2);
    await harness.runUntilSettled(harness.engine.deleteLeaseAndPrefix('', 'doc'));
    harness.assertMatchesReference(await harness.runUntilSettled(running.done));
    await harness.runUntilSettled(harness.engine.flushTiers());
    expect(await tier.listKeys('')).toEqual([]);
    expect(harness.engine.getStats().cachedPages).toBe(0);
  });

  test('a named lease also deletes a prompt that differs only in its last tokens', async () => {
    const tier = createMemoryTier();
    const harness = createTieredHarness([tier]);
    await harness.generate(prompt.slice(0, 70), { leases, maxTokens: 0 });
    await harness.generate([...prompt.slice(0, 68), (prompt[68] + 1) % 32, 0]);
    await harness.runUntilSettled(harness.engine.deleteLeaseAndPrefix('', 'doc'));
    expect([harness.engine.getStats().cachedPages, tier.usedBytes]).toEqual([0, 0]);
  });

  test('nested named leases preserves the longer one until it is deleted too', async () => {
    const tier = createMemoryTier();
    const harness = createTieredHarness([tier]);
    await harness.generate(prompt.slice(0, 70), { leases, maxTokens: 0 });
    await harness.generate([...prompt.slice(0, 70), (prompt[70] + 1) % 32, ...createPrompt(6, 30)]);
    await harness.generate(prompt, { leases: [{ ...leases[0], name: 'longer', tokenCount: 100 }], maxTokens: 0 });
    await harness.runUntilSettled(harness.engine.deleteLeaseAndPrefix('', 'doc'));
    await harness.runUntilSettled(harness.engine.flushTiers());
    expect(await getCachedTokensAfterRestart([tier], prompt, { maxTokens: 0 })).toBe(99);
    await harness.runUntilSettled(harness.engine.deleteLeaseAndPrefix('', 'longer'));
    expect([harness.engine.getStats().cachedPages, tier.usedBytes]).toEqual([0, 0]);
  });

  test('removes the pages of a save that was in progress', async () => {
    const store = createMemoryTier();
    const { tier, unblock } = createGatedTier(store, 'write');
    const harness = createTieredHarness([tier]);
    await harness.runUntilSettled(harness.submit(prompt, { leases }).done);
    const deletion = harness.engine.deleteLeaseAndPrefix('', 'doc');
    unblock();
    await harness.runUntilSettled(deletion);
    expect([harness.getTierStats()[0].savedBytes > 0, store.usedBytes]).toEqual([true, 0]);
  });

  test('is retried until an unavailable tier recovers, and the tier serves no reads meanwhile', async () => {
    const store = await createWarmTier();
    let isDown = true;
    vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
    const harness = createTieredHarness([
      createHookedTier(store, (method) => isDown && method === 'listKeys' && Promise.reject()),
    ]);
    // With no data directory, a restart would lose it.
    await harness.runUntilSettled(
      expect(harness.engine.resetCache()).rejects.toMatchObject({ code: 'storage_failed' }),
    );
    expect(harness.getTierStats()[0].pendingDeleteCount).toBe(1);
    expect((await harness.generate(prompt)).cachedTokens).toBe(0);
    isDown = false;
    await vi.advanceTimersByTimeAsync(1000);
    expect([harness.getTierStats()[0].pendingDeleteCount, store.usedBytes]).toEqual([0, 0]);
  });
});

test('a retention limit expires unused prefixes from the pool, and caps lease TTLs', async () => {
  const harness = createTieredHarness([], {}, { maxRetentionMs: HOUR_MS });
  const getMatchLength = (tokens) => harness.engine.kvCache.getMatchLength('["",""]', tokens, tokens.length);
  const pin = { name: 'pin', tokenCount: 100, ttlMs: Infinity };
  expect((await harness.generate(prompt, { leases: [pin] })).grantedLeases[0].expiresAtMs).toBe(HOUR_MS);
  harness.wallMs = HOUR_MS / 2;
  await harness.generate(prompt.slice(0, 40), { maxTokens: 0 });
  expect(getMatchLength(prompt)).toBe(100);
  harness.wallMs = HOUR_MS;
  harness.step();
  expect(getMatchLength(prompt)).toBe(40);
  expect(harness.engine.kvCache.getExpiryDelayMs()).toBe(60_000);
  harness.wallMs = 1.5 * HOUR_MS;
  harness.step();
  expect(harness.engine.getStats()).toMatchObject({ cachedPages: 0, liveLeases: 0 });
});
