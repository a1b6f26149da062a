import { describe, expect, it } from 'vitest';
import { CPU_DEVICE, simulateSessions, summarizeRequests } from '../../../../bench/support/session-simulator.ts';
import { NO_OP_KV_CONNECTOR } from '../../../../src/engine/kv-connector/kv-connector.ts';
import { buildAgentSessions } from '../../../../src/tools/bench/agent-sessions.ts';
import { createHarness, createPrompt } from '../../../support/engine/harness.ts';

const BASELINE = { eviction: 'lru', admission: 'arrival' };

describe('agent sessions on a virtual clock', () => {
  const createSessions = (shape, seed = 1, contentKey = 'agent') =>
    buildAgentSessions(
      { sessionCount: 8, historyTokens: 1024, thinkTimeMs: 1000, ...shape },
      `${seed}/sessions`,
      contentKey,
    ).map((turns) => ({ turns }));
  function simulate(sessions, options) {
    const result = simulateSessions(sessions, { device: CPU_DEVICE, poolTokens: 4096, ...options });
    return { ...result, ...summarizeRequests(result.requests) };
  }

  it('finish 1.5 times sooner than with LRU and arrival order at twice the pool, and no request starves', () => {
    let [baselineMs, totalMs] = [0, 0];
    for (const seed of [1, 2, 3, 4]) {
      const [baseline, result] = [BASELINE, {}].map((options) => simulate(createSessions({}, seed), options));
      expect(baseline.heldCount).toBe(0);
      expect(result.maxTtftMs).toBeLessThan(3 * baseline.maxTtftMs);
      baselineMs += baseline.totalMs;
      totalMs += result.totalMs;
    }
    expect(baselineMs / totalMs).toBeGreaterThan(1.5);
  });

  it('rotate, although the resident ones would run for much longer', () => {
    const sessions = createSessions({ thinkTimeMs: 200, newTokens: 2, outputTokens: 2 }).map(({ turns }, session) => ({
      turns: Array.from({ length: 150 }, (_, index) =>
        index === 0
          ? turns[0]
          : { ...turns[1 + (index % 5)], segments: [{ key: `${session}/${index}`, tokenCount: 2 }] },
      ),
    }));
    const { totalMs, maxTtftMs, hitRate } = simulate(sessions);
    expect(hitRate).toBeGreaterThan(0.8);
    expect(maxTtftMs).toBeLessThan(Math.min(totalMs / 3, 50_000));
  });

  it.each([
    ['that fit in the pool', { historyTokens: 256 }],
    ['with long think times', { thinkTimeMs: 30_000 }],
  ])('%s are never held', (_name, shape) => {
    expect(simulate(createSessions(shape)).heldCount).toBe(0);
  });

  it('are not held if a tier restores their histories, but are if it does not', () => {
    const countHolds = (isRestored) => {
      const sessionKeys = new Set();
      const createConnector = (kvCache) => ({
        ...NO_OP_KV_CONNECTOR,
        getTierStats: () => [{ name: 'host' }],
        onSequenceAdmitted({ allocation, tokens, length }, _cost, onLoaded) {
          if (isRestored && sessionKeys.has(tokens[0])) kvCache.commit(allocation, tokens, length - 1);
          sessionKeys.add(tokens[0]);
          onLoaded({});
        },
      });
      return simulate(createSessions(), { createConnector }).heldCount;
    };
    expect(countHolds(true)).toBe(0);
    expect(countHolds(false)).toBeGreaterThan(0);
  });
});

describe('a session whose history was evicted', () => {
  const [PROMPT_TOKENS, PAGE_SIZE] = [96, 8];

  /** The pool holds two prompts. Session 0 is evicted, and sessions 1 and 2 have just finished a turn. */
  function createThrashingHarness({ isSequential = false, ...engineOptions } = {}) {
    const getStepMs = ({ sequences }) => 10 * sequences.reduce((sum, { tokens }) => sum + tokens.length, 0);
    const harness = createHarness(
      { pageSize: PAGE_SIZE, pageCount: 30, getStepMs },
      { eviction: 'lru', ...engineOptions },
    );
    const prompts = [1, 2, 3].map((seed) => createPrompt(seed, PROMPT_TOKENS));
    const submitTurn = (session, options) => {
      prompts[session].push(7);
      return harness.submit(prompts[session], { maxTokens: 1, ...options });
    };
    for (const sessions of [[1], [1], [0], [1], [2], ...(isSequential ? [[1], [2]] : [[1, 2]])]) {
      for (const session of sessions) submitTurn(session);
      harness.drain();
      harness.nowMs += 100;
    }
    return Object.assign(harness, { submitTurn, prompts });
  }

  it('is held while the engine sleeps, until the other sessions stop', () => {
    const harness = createThrashingHarness();
    const { core } = harness.engine;
    const result = harness.submitTurn(0);
    harness.step();
    expect(harness.engine.getStats()).toMatchObject({ heldSequences: 1, heldRequests: 1 });
    expect(core.hasWork).toBe(false);
    for (let wakeCount = 0; wakeCount < 2 && !result.started; wakeCount++) {
      harness.nowMs += core.getWakeDelayMs();
      harness.step();
    }
    expect(result.started.queueMs).toBeGreaterThan(0);
    harness.drain();
    harness.assertMatchesReference(result);
  });

  it('is admitted after six times its prefill time, while the other sessions continue', () => {
    const harness = createThrashingHarness();
    const result = harness.submitTurn(0);
    const { scope } = harness.engine.core.scheduler.waiting.listSequences('')[0].request;
    const cachedTokens = harness.engine.kvCache.getMatchLength(scope, result.request.promptTokenIds, PROMPT_TOKENS);
    const expectedMs = 6 * 10 * (Math.ceil((15 / 16) * (PROMPT_TOKENS + 1)) - cachedTokens);
    for (let turn = 0; turn < 80 && !result.started; turn++) {
      const resident = harness.submitTurn(1 + (turn % 2));
      harness.prompts[1 + (turn % 2)].pop();
      harness.step();
      if (!result.started) expect(resident.cachedTokens).toBeGreaterThan(PROMPT_TOKENS);
      harness.nowMs += 100;
    }
    expect(result.started.queueMs).toBeGreaterThanOrEqual(expectedMs - 1);
    expect(result.started.queueMs).toBeLessThan(expectedMs + 200);
  });

  it.each([
    ['it is more urgent', (harness) => harness.submitTurn(0, { priority: -1 })],
    [
      'it has a named lease',
      (harness) => harness.submitTurn(0, { leases: [{ name: 'n', tokenCount: 8, ttlMs: 1e6 }] }),
    ],
    ['another tenant sends its prompt', (harness) => harness.submitTurn(0, { tenant: 'other' })],
    ['its prompt starts differently', (harness) => harness.submit([9, ...harness.prompts[0].slice(1), 7])],
  ])('is not held if %s', (_name, submit) => {
    const harness = createThrashingHarness();
    const result = submit(harness);
    harness.step();
    expect(result.started.queueMs).toBe(0);
  });

  it('is not held if its client has sent one request at a time', () => {
    const harness = createThrashingHarness({ isSequential: true });
    harness.submitTurn(0);
    harness.drain();
    expect(harness.engine.getStats().heldRequests).toBe(0);
  });

  it.each([
    ['a reset', ({ engine }) => engine.resetCache('')],
    [
      'the deletion of a prefix',
      ({ engine, prompts }) => engine.deleteLeaseAndPrefix('', 'id', [Int32Array.from(prompts[0])]),
    ],
    ['--max-retention', (harness) => (harness.wallMs += 60_000)],
  ])('is not recognized after %s', (_name, deleteHistory) => {
    const harness = createThrashingHarness({ maxRetentionMs: 60_000 });
    const { tracker } = harness.engine.core.scheduler.workingSet.tenantStates.get('');
    expect(tracker.histories).toHaveLength(3);
    deleteHistory(harness);
    harness.step();
    expect(tracker.histories).toHaveLength(0);
  });

  it("is not recognized after another replica's reset that retains a lease in its scope", () => {
    const harness = createThrashingHarness({ eviction: 'learned' });
    harness.runRequest(createPrompt(4, 16), { leases: [{ name: 'n', tokenCount: 8, ttlMs: 1e6 }] });
    const { core, kvCache } = harness.engine;
    expect(kvCache.applyRemoteReset({ cutoffMs: 1 }).leasedPrefixes).toHaveLength(1);
    expect(core.scheduler.workingSet.tenantStates.get('').tracker.histories).toHaveLength(0);
    expect(kvCache.getInternalsForTesting().policy.ghostCache.blockCount).toBe(0);
  });

  it('can be canceled while it is held', () => {
    const harness = createThrashingHarness();
    const result = harness.submitTurn(0);
    harness.step();
    result.handle.cancel();
    harness.drain();
    expect(harness.engine.getStats()).toMatchObject({ heldSequences: 0, heldRequests: 1 });
    expect(harness.engine.core.getWakeDelayMs()).toBeUndefined();
  });
});

describe.each([
  ['full attention', undefined, 12],
  ['recurrent state', { hasFullAttention: true, recurrent: { pagesPerState: 1 } }, 18],
])('with %s', (_name, cacheGroups, pageCount) => {
  it.each([
    ['working-set', true],
    ['arrival', false],
  ])("--admission %s evicts a waiting request's prefix last: %s", (admission, isKept) => {
    const harness = createHarness(
      { pageSize: 8, pageCount, cacheGroups, maxBatchSequences: 1 },
      { eviction: 'lru', admission },
    );
    const [oldest, newer, cold] = [1, 2, 3].map((seed) => createPrompt(seed, 40));
    for (const prompt of [oldest, newer]) harness.runRequest(prompt, { maxTokens: 1 });
    harness.submit([...cold, ...createPrompt(4, 8)], { maxTokens: 1, priority: -1 });
    const waiting = harness.runRequest([...oldest, 1], { maxTokens: 1 });
    expect(waiting.cachedTokens === 40).toBe(isKept);
  });
});

it.each([
  ['working-set', ['cached', 'cold']],
  ['arrival', ['cold', 'cached']],
])('--admission %s starts requests in the order %j', (admission, expectedOrder) => {
  const harness = createHarness({ maxBatchTokens: 16 }, { admission });
  const cachedPrompt = createPrompt(1, 64);
  harness.runRequest(cachedPrompt);
  harness.submit(createPrompt(2, 200));
  harness.step();
  const results = { cold: harness.submit(createPrompt(3, 200)), cached: harness.submit(cachedPrompt) };
  harness.drain();
  const [first, second] = expectedOrder.map((name) => results[name].started.queueMs);
  expect(first).toBeLessThan(second);
});
