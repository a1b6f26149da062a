import { afterEach, describe, expect, test, vi } from 'vitest';
import { countSequencePages } from '../../../../src/common/cache-groups.ts';
import { KvTransferWorker } from '../../../../src/kv-cache/offload/transfer-worker.ts';
import { createPrompt } from '../../../support/engine/harness.ts';
import { createHookedTier, createMemoryTier, createTieredHarness } from '../../../support/tiers/tiered-harness.ts';

const HOUR_MS = 3_600_000;
const PAGE_SIZE = 16;
const slidingWindow = { windowSize: 20, pagesPerBlock: 2 };
const recurrent = { pagesPerState: 3 };
const RECURRENT = { hasFullAttention: true, recurrent };
const GROUPS = [
  ['recurrent', RECURRENT],
  ['sliding-window', { hasFullAttention: true, slidingWindow }],
  ['only sliding-window', { hasFullAttention: false, slidingWindow }],
  ['sliding-window and recurrent', { hasFullAttention: true, slidingWindow, recurrent }],
];

const prompt = createPrompt(1, 200);
/** A prompt that shares exactly `length` tokens with `prompt`. */
const forkPrompt = (length, seed = 2) => [
  ...prompt.slice(0, length),
  (prompt[length] + 1) % 32,
  ...createPrompt(seed, 40),
];
const createLease = (name, tokenCount) => ({ name, tokenCount, ttlMs: HOUR_MS });
const listKeys = async (tier, pattern) => (await tier.listKeys('')).filter((key) => pattern.test(key));

afterEach(() => vi.useRealTimers());

describe.each(GROUPS)('with %s layers', (_, cacheGroups) => {
  const startHarness = (tier, limits) => createTieredHarness([tier], { cacheGroups, ...limits });
  const getCachedTokensAfterRestart = async (tier, tokens, options) =>
    (await startHarness(tier).generate(tokens, { maxTokens: 0, ...options })).cachedTokens;

  test('a repeated prompt, its next turn and a fork at a checkpoint hit, for their own tenant only', async () => {
    const tier = createMemoryTier();
    const harness = startHarness(tier);
    const { tokens } = await harness.runUntilSettled(harness.submit(prompt, { checkpointPositions: [64, 103] }).done);
    await harness.runUntilSettled(harness.engine.flushTiers());
    expect(await getCachedTokensAfterRestart(tier, prompt)).toBe(199);
    expect(await getCachedTokensAfterRestart(tier, [...prompt, ...tokens[0], 1])).toBe(199 + tokens[0].length);
    for (const length of [64, 103]) expect(await getCachedTokensAfterRestart(tier, forkPrompt(length))).toBe(length);
    expect(await getCachedTokensAfterRestart(tier, prompt, { tenant: 'other' })).toBe(0);
  });

  test("a load continues from the pool's checkpoint, and fits in the smallest pool", async () => {
    const tier = createMemoryTier();
    await startHarness(tier).generate(prompt);
    const harness = startHarness(tier);
    await harness.generate(prompt.slice(0, 10), { maxTokens: 0 });
    expect(await harness.generate(prompt)).toMatchObject({ cachedTokens: 199, loadedTokens: { disk: 189 } });
    const pageCount = countSequencePages({ pageSize: PAGE_SIZE, cacheGroups }, 208);
    expect((await startHarness(tier, { pageCount }).generate(prompt)).cachedTokens).toBe(199);
  });

  test("a load takes each lease's checkpoint on its way, so that the lease is pinned", async () => {
    const tier = createMemoryTier();
    const leases = [createLease('short', 7), createLease('long', 103)];
    await startHarness(tier).generate(prompt, { leases });
    const harness = startHarness(tier);
    expect((await harness.generate(prompt, { leases })).cachedTokens).toBe(199);
    const { leases: registry } = harness.engine.kvCache.getInternalsForTesting();
    expect(registry.list().map(({ node }) => node.end)).toEqual([7, 103]);
  });

  test.each([
    ['at the start of the prompt', 0],
    ['inside the page in which a retained checkpoint ends', 37],
  ])('deleting a named lease that forks %s leaves no entry of it', async (_position, sharedLength) => {
    const tier = createMemoryTier();
    const harness = startHarness(tier);
    const other = forkPrompt(sharedLength);
    await harness.generate(other, {
      checkpointPositions: [sharedLength],
      leases: [createLease('other', sharedLength + 5)],
    });
    const otherKeys = await listKeys(tier, /(?<!branches)$/);
    const checkpointPositions = [sharedLength + 3, 64, 180];
    await harness.generate(prompt, { checkpointPositions, leases: [createLease('doc', 103)] });
    await harness.runUntilSettled(harness.engine.deleteLeaseAndPrefix('', 'doc'));
    await harness.runUntilSettled(harness.engine.flushTiers());
    expect((await listKeys(tier, /(?<!branches)$/)).toSorted()).toEqual(otherKeys.toSorted());
    expect(await getCachedTokensAfterRestart(tier, other)).toBe(other.length - 1);
    expect(await getCachedTokensAfterRestart(tier, prompt)).toBeLessThanOrEqual(sharedLength);
  });

  test('a reset in the same step as a cancellation leaves no entry of the canceled request', async () => {
    const tier = createMemoryTier();
    const harness = startHarness(tier);
    const { handle, tokens } = harness.submit(prompt, { maxTokens: 100 });
    while (!tokens[0]?.length) await harness.runUntilSettled(harness.engine.flushTiers());
    handle.cancel();
    await harness.runUntilSettled(harness.engine.resetCache());
    await harness.runUntilSettled(harness.engine.flushTiers());
    expect(await tier.listKeys('')).toEqual([]);
  });

  test.each([10, 103])('deleting the only named lease, of %i tokens, empties the tier', async (tokenCount) => {
    const tier = createMemoryTier();
    const harness = startHarness(tier);
    await harness.generate(prompt, { checkpointPositions: [5, 180], leases: [createLease('doc', tokenCount)] });
    await harness.runUntilSettled(harness.engine.deleteLeaseAndPrefix('', 'doc'));
    expect(await tier.listKeys('')).toEqual([]);
  });
});

describe('a recurrent state', () => {
  const startHarness = (tier, limits, options) =>
    createTieredHarness([tier], { cacheGroups: RECURRENT, ...limits }, options);

  async function createWarmTier() {
    const tier = createMemoryTier();
    await startHarness(tier).generate(prompt, { checkpointPositions: [103], maxTokens: 0 });
    return tier;
  }

  /** Returns the tier, and the keys of the pages and states that are read from it. */
  function recordReads(store) {
    const readKeys = [];
    const isRecorded = (method, key) => method === 'read' && !key.endsWith('branches');
    return { readKeys, tier: createHookedTier(store, (...call) => isRecorded(...call) && readKeys.push(call[1])) };
  }

  test('bounds the load: no page after it is read', async () => {
    const { tier, readKeys } = recordReads(await createWarmTier());
    expect((await startHarness(tier).generate(forkPrompt(180))).cachedTokens).toBe(103);
    expect(readKeys).toHaveLength(Math.ceil(103 / PAGE_SIZE) + recurrent.pagesPerState);
  });

  test('is loaded without the pages that the pool still has', async () => {
    const store = await createWarmTier();
    let isDown = true;
    const { tier, readKeys } = recordReads(createHookedTier(store, () => isDown && Promise.reject()));
    const harness = startHarness(tier);
    await harness.generate(forkPrompt(180));
    isDown = false;
    expect((await harness.generate(prompt)).cachedTokens).toBe(199);
    expect(readKeys).toHaveLength(Math.ceil(199 / PAGE_SIZE) - Math.floor(180 / PAGE_SIZE) + recurrent.pagesPerState);
  });

  test.each([19, 22])(
    'is loaded correctly in a pool of %i pages, which must not evict the shared pages for the next state',
    async (pageCount) => {
      const store = await createWarmTier();
      let isDown = true;
      const harness = startHarness(
        createHookedTier(store, () => isDown && Promise.reject()),
        { pageCount },
      );
      await harness.generate(forkPrompt(100), { maxTokens: 0 });
      isDown = false;
      expect((await harness.generate(prompt)).cachedTokens).toBe(199);
    },
  );

  test('that is missing at a lease ends the load before that lease', async () => {
    const harness = startHarness(await createWarmTier());
    expect((await harness.generate(prompt, { leases: [createLease('doc', 150)] })).cachedTokens).toBe(103);
  });

  test.each([
    ['corrupt', (tier, key) => tier.index.peek(key).fill(1, 70, 71), 1],
    ['evicted', (tier, key) => tier.remove([key]), 0],
  ])('with one %s page falls back to the previous state, and is saved again', async (_, damage, corruptEntries) => {
    const tier = await createWarmTier();
    await damage(tier, (await listKeys(tier, new RegExp(`-${199 % PAGE_SIZE}-state2$`))).at(0) ?? '');
    const harness = startHarness(tier);
    expect((await harness.generate(prompt)).cachedTokens).toBe(103);
    expect(harness.getTierStats()[0]).toMatchObject({ corruptEntries, hits: 1, loadedTokens: 103 });
    expect((await startHarness(tier).generate(prompt)).cachedTokens).toBe(199);
  });

  test('is saved in one job with the others of its sequence, so that the backlog counts their tokens once', async () => {
    const receive = vi.spyOn(KvTransferWorker.prototype, 'receive');
    const leases = [createLease('first', 50), createLease('second', 100)];
    await startHarness(createMemoryTier()).generate(prompt, { leases, maxTokens: 0 });
    const saves = receive.mock.calls.flat().filter(({ type }) => type === 'save');
    receive.mockRestore();
    expect(saves.map(({ checkpointPositions }) => checkpointPositions)).toEqual([[50, 100, 199, 200]]);
  });

  test('is not written to a tier that cannot hold it with its pages', async () => {
    const tier = createMemoryTier(30 * 4096);
    await startHarness(tier).generate(prompt, { checkpointPositions: [103] });
    expect((await startHarness(tier).generate(prompt)).cachedTokens).toBe(103);
  });

  test.each([
    [0, 199],
    [1000, 0],
  ])('that takes %i ms per page to read counts in the choice between loading and prefill', async (readMs, expected) => {
    const [store, other] = [await createWarmTier(), createPrompt(2, 200)];
    await startHarness(store).generate(other);
    vi.useFakeTimers({ toFake: ['performance'] });
    const isStateRead = (method, key) => method === 'read' && key.includes('state');
    const tier = createHookedTier(store, (...call) => isStateRead(...call) && vi.advanceTimersByTime(readMs));
    const getStepMs = ({ sequences }) => sequences.reduce((sum, { tokens }) => sum + tokens.length, 0);
    const harness = startHarness(tier, { getStepMs }, { tierConfig: { loadMarginMs: undefined } });
    // The first request measures the tier's latency, and the second the prefill rate.
    expect((await harness.generate(other)).cachedTokens).toBe(199);
    await harness.generate(createPrompt(3, 100));
    expect((await harness.generate(prompt)).cachedTokens).toBe(expected);
  });
});
