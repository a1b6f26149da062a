import { describe, expect, it, vi } from 'vitest';
import { generateWorkload, WORKLOAD_NAMES } from '../../../../bench/support/eviction-workloads.ts';
import { getAgeBucket } from '../../../../src/kv-cache/eviction/age-buckets.ts';
import {
  createEvictionPolicy,
  EVICTION_POLICY_NAMES,
} from '../../../../src/kv-cache/eviction/create-eviction-policy.ts';
import { getRisk, getSurvivalFraction } from '../../../../src/kv-cache/eviction/hazard-math.ts';
import { LeaseRegistry } from '../../../../src/kv-cache/leases/lease-registry.ts';
import { PrefixCache } from '../../../../src/kv-cache/prefix-cache.ts';
import { deletePrefix } from '../../../../src/kv-cache/prefix-deletion.ts';
import { createScopeKey, isTenantScope } from '../../../../src/kv-cache/scope.ts';
import { simulateAccess } from '../../../../src/tools/simulate/access.ts';
import { TraceReplay } from '../../../../src/tools/simulate/replay.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { checkLearnedPolicy } from '../../../support/engine/history-checks.ts';
import { buildChatRequest, startTestServer } from '../../../support/test-server.ts';

const PAGE_SIZE = 4;
const END_REASONS = ['finished', 'toolCall', 'cancelled', 'preempted'];
const SCOPE = createScopeKey('', '');
/** Prompts with different `promptId`s have no tokens in common. */
const createPrompt = (promptId, length = 16) => Int32Array.from({ length }, (_, index) => promptId * 1000 + index);

function createCache(pageCount, eviction) {
  const policy = createEvictionPolicy(pageCount, PAGE_SIZE, eviction);
  const cache = new PrefixCache(pageCount, PAGE_SIZE, policy);
  return {
    cache,
    policy,
    accessPrompt: (tokens, scope = SCOPE, summary) => simulateAccess(cache, scope, tokens, summary),
  };
}

describe('the learned policy compared with LRU', () => {
  /** The minimum hit rate gain over LRU, in percentage points, with a pool of 256Ki tokens. */
  const MIN_GAINS = { 'fixed turns': 20, documents: 3, 'shifting popularity': 1, loop: 5, pairs: 10 };

  it.each(WORKLOAD_NAMES)('meets the minimum hit rate gain on the %s workload', (name) => {
    const replay = new TraceReplay(generateWorkload(name, 1000));
    const getGain = (kvTokens) =>
      100 * (replay.computeHitRate(kvTokens, 'learned') - replay.computeHitRate(kvTokens, 'lru'));
    expect(getGain(2 ** 18)).toBeGreaterThan(MIN_GAINS[name] ?? -0.5);
    for (const kvTokens of [2 ** 15, 2 ** 20]) expect(getGain(kvTokens)).toBeGreaterThan(-0.5);
  });
});

it('approximates exponentials to a relative error of 1e-8', () => {
  const errors = Array.from({ length: 1801 }, (_, step) => step / 100 - 12).flatMap((logRisk) => {
    const risk = Math.exp(logRisk);
    return [getRisk(logRisk) / risk - 1, (risk * getSurvivalFraction(risk)) / -Math.expm1(-risk) - 1];
  });
  expect(Math.max(...errors.map(Math.abs))).toBeLessThan(1e-8);
});

describe('the learned policy', () => {
  it('evicts in LRU order before it has statistics', () => {
    const { accessPrompt } = createCache(12);
    for (const promptId of [1, 2, 3, 1, 4]) accessPrompt(createPrompt(promptId));
    expect([1, 3, 4, 2].map((promptId) => accessPrompt(createPrompt(promptId)))).toEqual([16, 16, 16, 0]);
  });

  it('samples leaves of all ages when a large pool first fills, and bounds its density updates', () => {
    const { policy, accessPrompt } = createCache(2000);
    const accessPrompts = (start, end) => {
      for (let promptId = start; promptId < end; promptId++) accessPrompt(createPrompt(promptId, PAGE_SIZE));
    };
    accessPrompts(0, 2000);
    const sampledTimesMs = policy.candidates.nodes.slice(1000, 1064).map(({ segment }) => segment.record.timeMs);
    expect(Math.max(...sampledTimesMs) - Math.min(...sampledTimesMs)).toBeGreaterThan(1500);
    accessPrompts(2000, 3000);
    const computeDensities = vi.spyOn(policy.model, 'computeDensities');
    accessPrompts(3000, 3500);
    expect(computeDensities.mock.calls.length / 500).toBeLessThan(5);
  });

  it('learns from prompts that were evicted before their reuse', () => {
    const countHits = (eviction) => {
      const { accessPrompt } = createCache(40, eviction);
      return Array.from({ length: 600 }, (_, index) => accessPrompt(createPrompt(index % 20))).filter(Boolean).length;
    };
    expect(countHits('lru')).toBe(0);
    expect(countHits('learned')).toBeGreaterThan(150);
  });

  it.each(EVICTION_POLICY_NAMES)('%s: a leased prefix is not evicted under cache pressure', (eviction) => {
    const { cache, accessPrompt } = createCache(40, eviction);
    accessPrompt(createPrompt(99));
    const leases = new LeaseRegistry(cache.tree);
    const lease = leases.create('', SCOPE, { tokenCount: 16, ttlMs: 1000 }, 0);
    leases.extend(lease, createPrompt(99));
    const applyPressure = () => {
      for (let index = 0; index < 600; index++) accessPrompt(createPrompt(index % 20));
      return cache.getMatchLength(SCOPE, createPrompt(99), 16);
    };
    expect(applyPressure()).toBe(16);
    leases.release(lease);
    expect(applyPressure()).toBe(0);
  });

  it("a reset deletes only that tenant's history", () => {
    const { cache, policy, accessPrompt } = createCache(8);
    for (let promptId = 0; promptId < 10; promptId++)
      accessPrompt(createPrompt(promptId), createScopeKey(promptId % 2 ? 'ann' : 'bob', ''));
    cache.deleteScopes((scope) => isTenantScope(scope, 'ann'));
    expect([...policy.ghostCache.roots.keys()]).toEqual([createScopeKey('bob', '')]);
    expect(policy.ghostCache.blockCount).toBe(5 * 16);
  });

  it('deletes the history of a deleted prefix and its continuations, even if they were evicted', () => {
    const { cache, policy, accessPrompt } = createCache(8);
    for (const prompt of [createPrompt(1, 24), createPrompt(2), createPrompt(3)]) accessPrompt(prompt);
    deletePrefix(cache.tree, { scope: SCOPE, tokens: createPrompt(1, 10) });
    expect(policy.ghostCache.blockCount).toBe(2 * 16);
  });

  it('expires prompts from the ghost cache together with the pool', () => {
    const { cache, policy, accessPrompt } = createCache(40);
    const countPrefixes = () =>
      [cache.tree, policy.ghostCache].map(({ roots }) => roots.get(SCOPE)?.children.size ?? 0);
    for (const promptId of [1, 2, 3, 1]) {
      cache.tree.clockMs += 10;
      accessPrompt(createPrompt(promptId));
    }
    cache.expire(20);
    expect(countPrefixes()).toEqual([2, 2]);
    cache.expire(40);
    expect(countPrefixes()).toEqual([0, 0]);
    expect([accessPrompt(createPrompt(1)), accessPrompt(createPrompt(1))]).toEqual([0, 16]);
  });

  it('bounds the ghost cache and keeps its counts consistent, whatever the clock does', () => {
    const { cache, policy, accessPrompt } = createCache(64);
    const { ghostCache } = policy;
    const random = createSeededRandom(1);
    Object.assign(ghostCache, { maxBlocks: 500 });
    for (let count = 0; count < 1000; count++) {
      const tenant = `tenant ${random.nextInt(1 + (count >> 3))}`;
      const scope = createScopeKey(tenant, '');
      const tokens = Int32Array.from(random.nextTokens(1 + random.nextInt(40), 2));
      cache.tree.clockMs += random.isOneIn(100) ? random.pick([-1e9, 1e12]) : random.nextInt(1000);
      accessPrompt(tokens, scope, { promptLength: 1 + random.nextInt(50), endReason: random.pick(END_REASONS) });
      if (random.isOneIn(50)) cache.deleteScopes((other) => isTenantScope(other, tenant));
      if (random.isOneIn(20)) deletePrefix(cache.tree, { scope, tokens: tokens.subarray(0, 1 + random.nextInt(8)) });
      if (count % 10 === 0) checkLearnedPolicy(policy);
      expect(ghostCache.blockCount).toBeLessThanOrEqual(540);
    }
    expect(ghostCache.roots.size).toBeLessThan(100);
  });

  it('keeps a preempted sequence over finished ones, and does not count it as a turn', () => {
    const { cache, policy, accessPrompt } = createCache(12);
    accessPrompt(createPrompt(0), SCOPE, { endReason: 'preempted' });
    expect(policy.ghostCache.blockCount).toBe(0);
    for (let promptId = 1; promptId < 6; promptId++) accessPrompt(createPrompt(promptId));
    expect(cache.getMatchLength(SCOPE, createPrompt(0), 16)).toBe(16);
  });

  /** A quarter of the prompts are repeated after 16 others, and only `getSummary` tells which. The pool holds 9. */
  function measureRepeatHitRate(getSummary, { intervalMs = 1000, onFinished } = {}) {
    const { cache, policy, accessPrompt } = createCache(36);
    const random = createSeededRandom(1);
    const isRepeated = Array.from({ length: 600 }, () => random.isOneIn(4));
    let hitCount = 0;
    for (const [requestId, willRepeat] of isRepeated.entries()) {
      cache.tree.clockMs += intervalMs;
      if (isRepeated[requestId - 16]) hitCount += accessPrompt(createPrompt(requestId - 16)) / 16;
      accessPrompt(createPrompt(requestId), SCOPE, { requestId, ...getSummary(willRepeat) });
      onFinished?.(policy, requestId, willRepeat);
    }
    return hitCount / isRepeated.filter(Boolean).length;
  }

  it.each([10, 1000, 100_000])('learns which signal predicts reuse, with a request every %i ms', (intervalMs) => {
    const onFinished = (policy, requestId, willRepeat) => willRepeat && policy.recordToolCall(requestId);
    const getOutputSummary = (willRepeat) => ({ outputTokenCount: willRepeat ? 1000 : 10 });
    expect(measureRepeatHitRate(() => ({}), { intervalMs })).toBeLessThan(0.65);
    expect(measureRepeatHitRate(() => ({}), { intervalMs, onFinished })).toBeGreaterThan(0.85);
    expect(measureRepeatHitRate(getOutputSummary, { intervalMs })).toBeGreaterThan(0.85);
  });

  it("measures a gap to the next request's start, however long that request runs", () => {
    const { cache, policy, accessPrompt } = createCache(40);
    const getDensities = () => {
      const { segments } = policy.ghostCache.getRecord(policy.ghostCache.endIndex - 1);
      return [900, 20_000].map((ageMs) => policy.model.computeDensities(segments[0], getAgeBucket(ageMs)).startDensity);
    };
    for (let promptId = 0; promptId < 100; promptId++) {
      const tokens = createPrompt(promptId);
      accessPrompt(tokens);
      cache.tree.clockMs += 1000;
      const allocation = cache.allocate({ scope: SCOPE, tokens, tokenCount: 16, maxMatchLength: 16 });
      cache.tree.clockMs += 30_000;
      cache.free(allocation, tokens);
    }
    accessPrompt(createPrompt(100));
    const [beforeStart, beforeEnd] = getDensities();
    // A certain hit within a second.
    expect(beforeStart).toBeGreaterThan(1 / 1000);
    expect(beforeEnd).toBeLessThan(1 / 20_000);
  });
});

it.each([
  [undefined, true],
  ['lru', false],
])('with eviction %s, whether a hot prefix survives the first scan is %s', async (eviction, survives) => {
  const server = await startTestServer({ eviction, limits: { maxModelLength: 512, pageSize: 16, pageCount: 128 } });
  const getCachedTokens = async (name) => {
    const { usage } = await server.postJson(
      '/v1/chat/completions',
      buildChatRequest(`${name} `.repeat(30), { max_tokens: 1 }),
    );
    return usage.prompt_tokens_details.cached_tokens;
  };
  for (let count = 0; count < 2; count++) await getCachedTokens('often');
  for (let count = 0; count < 40; count++) await getCachedTokens(`${count} once`);
  expect((await getCachedTokens('often')) > 180).toBe(survives);
});
