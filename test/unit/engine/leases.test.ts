import { describe, expect, it } from 'vitest';
import { createHarness, createPrompt } from '../../support/engine/harness.ts';

const MINUTE_MS = 60_000;
/** 32 pages of 16 tokens, of which leases may pin 16. */
const createSmallHarness = (options) => createHarness({ pageCount: 32 }, options);
const createLeaseOptions = (tokenCount, overrides) => ({
  maxTokens: 1,
  leases: [{ tokenCount, ttlMs: 5 * MINUTE_MS, ...overrides }],
});
const evictUnpinnedPages = (harness) => {
  for (let seed = 20; seed < 26; seed++) harness.runRequest(createPrompt(seed, 200));
};

describe('a lease', () => {
  it('protects exactly its prefix from eviction until it expires', () => {
    const harness = createSmallHarness();
    const first = harness.runRequest(createPrompt(1, 120), createLeaseOptions(101));
    expect(first.started).toMatchObject({
      leasedTokens: 0,
      grantedLeases: [{ tokenCount: 101, expiresAtMs: 5 * MINUTE_MS }],
    });
    evictUnpinnedPages(harness);
    const second = harness.runRequest(createPrompt(1, 120));
    expect(second.started).toMatchObject({ cachedTokens: 101, leasedTokens: 101, hitLeaseTokens: 101 });
    harness.assertMatchesReference(second);
    harness.wallMs = 5 * MINUTE_MS;
    harness.step();
    expect(harness.engine.getStats()).toMatchObject({ leasedPages: 0, liveLeases: 0 });
    evictUnpinnedPages(harness);
    expect(harness.runRequest(createPrompt(1, 120)).cachedTokens).toBe(0);
  });

  it.each([
    ['a full hit on an unnamed lease', undefined, 120, 9],
    ['a partial hit', undefined, 90, 5],
    ['a hit on a named lease', 'doc', 120, 5],
  ])('has the expected expiry after %s', async (_, name, hitTokens, expiryMinutes) => {
    const harness = createSmallHarness();
    harness.runRequest(createPrompt(1, 120), createLeaseOptions(100, { name }));
    harness.wallMs = 4 * MINUTE_MS;
    harness.runRequest(createPrompt(1, hitTokens));
    expect(await harness.callEngine('listLeases')).toMatchObject([{ expiresAtMs: expiryMinutes * MINUTE_MS }]);
  });

  it('is denied beyond the quota, which includes the pages reserved for pending leases', () => {
    const harness = createSmallHarness();
    const results = [1, 2].map((seed) => harness.submit(createPrompt(seed, 160), createLeaseOptions(160)));
    harness.drain();
    expect(results.map(({ started }) => started.grantedLeases[0]?.tokenCount)).toEqual([160, undefined]);
    harness.assertMatchesReference(...results);
    const named = harness.runRequest(createPrompt(3, 160), createLeaseOptions(160, { name: 'doc' }));
    expect(named.events).toEqual([
      { type: 'failed', code: 'invalid_request', message: expect.stringContaining('at most 96 tokens') },
    ]);
  });

  it('is limited by a separate quota for each tenant', () => {
    const harness = createSmallHarness();
    const isGranted = (tenant, seed) =>
      !!harness.runRequest(createPrompt(seed, 128), { tenant, ...createLeaseOptions(128) }).started.grantedLeases[0];
    expect([isGranted('a', 1), isGranted('a', 2), isGranted('b', 2), isGranted('c', 3)]).toEqual([
      true,
      false,
      true,
      false,
    ]);
  });

  it('is truncated to the computed tokens when its prefill is canceled', async () => {
    const harness = createSmallHarness();
    const result = harness.submit(createPrompt(1, 250), createLeaseOptions(250));
    harness.step();
    result.handle.cancel();
    expect(await harness.callEngine('listLeases')).toMatchObject([{ tokenCount: 128 }]);
    expect(harness.engine.getStats().leasedPages).toBe(8);
  });

  it('counts the pages of a moving breakpoint once, and limits the leases on its path', async () => {
    const harness = createHarness();
    for (let length = 103; length <= 1000; length += 3) {
      const leases = [100, length].map((tokenCount) => ({ tokenCount, ttlMs: MINUTE_MS }));
      expect(harness.runRequest(createPrompt(1, length), { maxTokens: 0, leases }).started.grantedLeases).not.toContain(
        undefined,
      );
      harness.wallMs += 1000;
    }
    expect(harness.engine.getStats()).toMatchObject({ leasedPages: 63, liveLeases: 24 });
    expect((await harness.callEngine('listLeases'))[0]).toMatchObject({ tokenCount: 100, createdAtMs: 0 });
  });

  it('rejects a prompt that exceeds the unleased pages, and ends such an output with reason length', () => {
    const harness = createSmallHarness();
    harness.runRequest(createPrompt(1, 256), createLeaseOptions(256));
    const growing = harness.submit(createPrompt(2, 200), { maxTokens: 1000 });
    const rejected = harness.submit(createPrompt(3, 257));
    harness.step();
    expect(rejected).toMatchObject({
      failureCode: 'context_length_exceeded',
      failure: expect.stringContaining('leases'),
    });
    harness.drain();
    expect([growing.reasons, growing.tokens[0].length]).toEqual([['length'], 57]);
    expect(harness.runRequest(createPrompt(1, 500)).cachedTokens).toBe(256);
  });

  it('is renewed, listed and released by its own tenant only', async () => {
    const harness = createSmallHarness();
    for (const tenant of ['a', 'b'])
      harness.runRequest(createPrompt(1, 50), { tenant, ...createLeaseOptions(40, { name: tenant }) });
    expect(await harness.callEngine('renewLease', 'b', 'a', 1)).toBeUndefined();
    expect(await harness.callEngine('releaseLease', 'b', 'a')).toBe(false);
    expect(await harness.callEngine('renewLease', 'a', 'a', Infinity)).toMatchObject({ expiresAtMs: Infinity });
    expect(await harness.callEngine('listScopes', 'a')).toEqual([
      { tenant: 'a', cacheScope: '', cachedTokens: 50, leasedTokens: 40 },
    ]);
    await harness.callEngine('resetCache', 'b');
    expect(await harness.callEngine('listLeases')).toMatchObject([{ id: 'a' }]);
    expect(await harness.callEngine('listScopes', 'b')).toEqual([]);
    expect(await harness.callEngine('releaseLease', 'a', 'a')).toBe(true);
    expect(harness.engine.getStats().leasedPages).toBe(0);
  });

  it.each([{ tokenCount: 11 }, { tokenCount: 1.5 }, { ttlMs: 0 }, { ttlMs: Number.NaN }])(
    'is invalid with %o',
    (overrides) => {
      expect(() => createSmallHarness().submit(createPrompt(1, 10), createLeaseOptions(5, overrides))).toThrow(
        expect.objectContaining({ code: 'invalid_request' }),
      );
    },
  );
});

it('snapshotTree returns the largest nodes, with totals over all nodes', async () => {
  const harness = createSmallHarness();
  harness.runRequest([...createPrompt(1, 40), ...createPrompt(2, 30)], createLeaseOptions(40));
  harness.runRequest([...createPrompt(1, 40), ...createPrompt(3, 5)], { maxTokens: 1 });
  const { nodes, ...totals } = await harness.callEngine('snapshotTree', 2);
  const counts = { nodeCount: 3, topLevelCount: 1, segmentCount: 3, leaseCount: 1 };
  expect(totals).toEqual({ ...counts, cachedTokens: 75, leasedTokens: 40, segments: [], leases: [] });
  expect(nodes).toMatchObject([
    { parent: undefined, tenant: '', start: 0, tokenCount: 40, subtreeTokens: 75, reuseCount: 1, leased: true },
    { parent: 0, tenant: '', start: 40, tokenCount: 30, subtreeTokens: 30, reuseCount: 0, leased: false },
  ]);
  expect(nodes[1].firstTokens).toEqual([...createPrompt(2, 30)]);
  expect(await harness.callEngine('snapshotTree', 2, 'another')).toMatchObject({ nodes: [], nodeCount: 0 });
});
