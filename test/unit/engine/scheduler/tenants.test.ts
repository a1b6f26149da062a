import { describe, expect, it } from 'vitest';
import { createHarness, createPrompt } from '../../../support/engine/harness.ts';

describe('tenants', () => {
  it.each([
    ['sequence slot', { maxBatchSequences: 4 }],
    ['page', { pageCount: 16 }],
  ])('start immediately although another tenant occupies every %s', (_, limits) => {
    const harness = createHarness(limits);
    const backlog = Array.from({ length: 20 }, (_, seed) =>
      harness.submit(createPrompt(seed, 50), { tenant: 'a', maxTokens: 14 }),
    );
    harness.step(3);
    const other = harness.submit(createPrompt(30, 50), { tenant: 'b' });
    harness.step(2);
    expect(other.started).toBeDefined();
    expect(backlog.flatMap(({ reasons }) => reasons)).toEqual([]);
    harness.drain();
    harness.assertMatchesReference(other, ...backlog);
  });

  it('are admitted round-robin to a single sequence slot', () => {
    const harness = createHarness({ maxBatchSequences: 1 });
    const results = [...'aaabbb'].map((tenant, seed) => harness.submit(createPrompt(seed, 9), { tenant }));
    harness.drain();
    results.sort((first, second) => first.started.queueMs - second.started.queueMs);
    expect(results.map(({ request }) => request.tenant).join('')).toBe('ababab');
  });

  it('are rejected by a full queue only when they reach their quota', () => {
    const harness = createHarness({}, { maxQueue: 4 });
    const submit = (tenant) => () => harness.submit(createPrompt(1, 9), { tenant });
    for (const tenant of 'aaaabb') submit(tenant)();
    for (const tenant of 'ab') expect(submit(tenant)).toThrow(expect.objectContaining({ code: 'queue_full' }));
  });

  it('get the same events and step count whether or not another tenant has sent their prompt', () => {
    const runScenario = (otherTenantPrompt) => {
      const harness = createHarness({}, { speculation: true });
      const leases = [{ tokenCount: 300, ttlMs: 1000 }];
      harness.runRequest(otherTenantPrompt, { tenant: 'a', maxTokens: 1, leases });
      harness.submit([...otherTenantPrompt, ...createPrompt(3, 300)], { tenant: 'a', maxTokens: 1 });
      const result = harness.runRequest(createPrompt(1, 300), { tenant: 'b', maxTokens: 30 });
      return [result.events, harness.batches.length];
    };
    expect(runScenario(createPrompt(1, 300))).toEqual(runScenario(createPrompt(2, 300)));
  });
});

describe('a public prefix', () => {
  it('is reused token-exactly by every scope, with shared full pages and private continuations', async () => {
    const harness = createHarness({ pageCount: 32 });
    await harness.callEngine('pinPublicPrefix', Int32Array.from(createPrompt(1, 100)));
    const prompt = [...createPrompt(1, 100), ...createPrompt(2, 10)];
    const results = [...'aba'].map((tenant) => harness.runRequest(prompt, { tenant, maxTokens: 2 }));
    expect(results.map(({ cachedTokens }) => cachedTokens)).toEqual([100, 100, 109]);
    expect(harness.engine.getStats().cachedPages).toBe(7 + 2);
    for (let seed = 20; seed < 26; seed++) harness.runRequest(createPrompt(seed, 200));
    results.push(harness.runRequest(createPrompt(1, 55), { cacheScope: 'salted' }));
    expect(results.at(-1).cachedTokens).toBe(54);
    harness.assertMatchesReference(...results);
    await harness.callEngine('resetCache');
    expect(harness.engine.getStats().freePages).toBe(32);
  });

  it("does not count against a tenant's lease quota", async () => {
    const harness = createHarness({ pageCount: 32 }, { tenantLeaseShare: 1 / 16 });
    await harness.callEngine('pinPublicPrefix', Int32Array.from(createPrompt(1, 160)));
    const result = harness.runRequest(createPrompt(1, 190), { tenant: 'a', leases: [{ tokenCount: 190, ttlMs: 1 }] });
    expect(result.started).toMatchObject({ leasedTokens: 160, grantedLeases: [{ tokenCount: 190 }] });
    expect(harness.engine.getStats().leasedPages).toBe(12);
  });

  it('is rejected if it exceeds the lease quota', async () => {
    const pinning = createHarness({ pageCount: 32 }).callEngine(
      'pinPublicPrefix',
      Int32Array.from(createPrompt(1, 257)),
    );
    await expect(pinning).rejects.toThrow('at most 256 tokens');
  });
});

describe('priority', () => {
  const sortByStart = (results) => results.toSorted((first, second) => first.started.queueMs - second.started.queueMs);

  it('admits lower values first, from anywhere in a long queue, under --max-num-seqs', () => {
    const harness = createHarness({}, { maxBatchSequences: 1 });
    const priorities = [...Array(70).fill(3), 0, -5, undefined, 2];
    const results = priorities.map((priority, seed) =>
      harness.submit(createPrompt(seed, 3), { priority, maxTokens: 1 }),
    );
    harness.drain();
    const startOrder = sortByStart(results).map((result) => results.indexOf(result));
    expect(startOrder.slice(0, 4)).toEqual([71, 70, 72, 73]);
    expect(harness.batches.every(({ sequences }) => sequences.length === 1)).toBe(true);
  });

  it('does not change the order of tenants', () => {
    const harness = createHarness({ maxBatchSequences: 1 });
    const results = [...'aaabbb'].map((tenant, seed) =>
      harness.submit(createPrompt(seed, 9), { tenant, priority: tenant === 'b' ? -100 - seed : 100 }),
    );
    harness.drain();
    expect(sortByStart(results).map((result) => results.indexOf(result))).toEqual([0, 5, 1, 4, 2, 3]);
  });

  it('admits the oldest request after every eight more urgent ones', () => {
    const harness = createHarness({ maxBatchSequences: 1 });
    const priorities = [1, 1, ...Array(20).fill(0)];
    const results = priorities.map((priority, seed) =>
      harness.submit(createPrompt(seed, 3), { priority, maxTokens: 1 }),
    );
    harness.drain();
    expect(
      sortByStart(results)
        .map(({ request }) => request.priority)
        .join(''),
    ).toBe('0000000010000000010000');
  });

  /** Two sequences outgrow the pool. Returns the index of the one that finishes first. */
  function findUnpreemptedIndex(...optionSets) {
    const harness = createHarness({ pageCount: 12, pageSize: 4 });
    const results = optionSets.map((options, seed) => {
      const result = harness.submit(createPrompt(seed, 8), { ...options, maxTokens: 30 });
      harness.step(2);
      return result;
    });
    while (results.every(({ reasons }) => reasons.length === 0)) harness.step();
    const index = results.findIndex(({ reasons }) => reasons.length > 0);
    harness.drain();
    harness.assertMatchesReference(...results);
    expect(harness.engine.getStats().preemptions).toBeGreaterThan(0);
    return index;
  }

  it("preempts a tenant's less urgent sequence, and never another tenant's instead", () => {
    expect(findUnpreemptedIndex({ priority: 0 }, { priority: 0 })).toBe(0);
    expect(findUnpreemptedIndex({ priority: 0 }, { priority: -1 })).toBe(1);
    expect(findUnpreemptedIndex({ tenant: 'a' }, { tenant: 'b', priority: -1 })).toBe(0);
  });

  it.each([
    ['decode', 8, 36],
    ['prefill', 40, 1],
  ])('lets a long %s finish under continuous urgent traffic', (_, promptLength, maxTokens) => {
    const harness = createHarness({ pageCount: 14, pageSize: 4, maxBatchTokens: 4 }, { prefixCache: false });
    const long = harness.submit(createPrompt(0, promptLength), { priority: 9, maxTokens });
    for (let stepIndex = 0; stepIndex < 600 && long.reasons.length === 0; stepIndex++) {
      harness.step();
      if (harness.engine.getStats().waitingSequences < 2) harness.submit(createPrompt(stepIndex, 6), { maxTokens: 12 });
    }
    expect(long.reasons).toHaveLength(1);
  });
});
