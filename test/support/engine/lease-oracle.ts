import assert from 'node:assert/strict';
import { listUnpinnedPositions } from '../../../src/kv-cache/leases/lease.ts';
import { createScopeKey } from '../../../src/kv-cache/scope.ts';
import { getLongestMatchLength } from './cache-checks.ts';

export function createRandomLeaseRequests(random, promptLength) {
  return Array.from({ length: random.pick([0, 0, 1, 2]) }, () => ({
    tokenCount: random.isOneIn(2) ? promptLength : random.nextInt(promptLength + 1),
    ttlMs: random.pick([5, 20, Infinity]),
    name: random.pick([undefined, undefined, undefined, 'x', 'y']),
  }));
}

const getScope = ({ tenant, cacheScope }) => createScopeKey(tenant, cacheScope);

/**
 * A reference model of the leases that `started` events granted. `checkLeases` compares the engine with it after a
 * step.
 */
export function createLeaseOracle(harness, results, quota, coverage) {
  const { engine } = harness;
  const { kvCache } = engine;
  const cache = kvCache.getInternalsForTesting();
  const expectedLeases = new Map();
  const recordedResults = new Set();

  function recordStart(result, publicPrefixes) {
    const { request, started } = result;
    const scope = getScope(request);
    // Only tokens from the same scope or from a public prefix may be reused.
    const scopeEntries = results
      .filter((other) => other !== result && getScope(other.request) === scope)
      .flatMap((other) =>
        other.tokens.map((outputTokens) => ({ scope, tokens: [...other.request.promptTokenIds, ...outputTokens] })),
      );
    const ownTokens = getLongestMatchLength(scopeEntries, scope, request.promptTokenIds);
    const publicTokens = getLongestMatchLength(publicPrefixes, publicPrefixes[0]?.scope, request.promptTokenIds);
    assert(Math.max(started.cachedTokens, started.leasedTokens) <= Math.max(ownTokens, publicTokens));
    if (started.cachedTokens > ownTokens) coverage.publicHits++;

    for (const expected of expectedLeases.values()) {
      const isHit =
        expected.isComputed &&
        getLongestMatchLength([expected], scope, request.promptTokenIds) === expected.tokens.length;
      if (isHit && !expected.named && expected.expiresAtMs > harness.wallMs)
        expected.expiresAtMs = harness.wallMs + expected.ttlMs;
    }
    started.grantedLeases.forEach((lease, index) => {
      const { tokenCount, ttlMs, name } = request.leases[index];
      if (!lease) {
        assert.equal(name, undefined, 'a request ran without its named lease');
        coverage.deniedOptionalLeases++;
        return;
      }
      assert.deepEqual([lease.tokenCount, lease.expiresAtMs], [tokenCount, harness.wallMs + ttlMs]);
      const tokens = request.promptTokenIds.slice(0, tokenCount);
      const liveLease = cache.leases.find(lease.tenant, lease.id);
      // Two requests may use the same name in one step, in either order.
      if (liveLease?.scope === scope && liveLease.tokenCount === tokenCount && liveLease.ttlMs === ttlMs) {
        expectedLeases.set(`${lease.tenant}/${lease.id}`, { ...lease, scope, tokens, result, liveLease });
      }
    });
  }

  function checkLease(expected, key) {
    const { tenant, id, scope, tokens, result, liveLease } = expected;
    const current = cache.leases.find(tenant, id);
    if (
      expected.named &&
      current !== liveLease &&
      results.some(
        (other) =>
          other !== result && recordedResults.has(other) && other.request.leases.some(({ name }) => name === id),
      )
    ) {
      expectedLeases.delete(key);
    } else if (expected.isComputed && expected.expiresAtMs <= harness.wallMs) {
      assert.equal(current, undefined, 'a lease did not expire');
      coverage.expiredLeases++;
      expectedLeases.delete(key);
    } else if (expected.isComputed) {
      assert.equal(kvCache.getMatchLength(scope, tokens, tokens.length), tokens.length, 'a leased prefix was evicted');
      assert.equal(current?.expiresAtMs, expected.expiresAtMs);
    } else if (
      current === liveLease &&
      liveLease.expiresAtMs > harness.wallMs &&
      (result.reasons.length > 0 || result.tokens.flat().length > 0)
    ) {
      assert.equal(liveLease.node?.end ?? 0, tokens.length, 'a granted lease pins fewer tokens than its tokenCount');
      if (kvCache.cacheGroups)
        assert.deepEqual(listUnpinnedPositions(liveLease), [], 'a granted checkpoint is not pinned');
      Object.assign(expected, { isComputed: tokens.length > 0, expiresAtMs: liveLease.expiresAtMs });
      coverage.computedLeases++;
    }
  }

  return {
    resetCache(tenant) {
      engine.resetCache(tenant);
      for (const [key, expected] of expectedLeases)
        if (expected.tenant === (tenant ?? expected.tenant)) expectedLeases.delete(key);
    },
    /** Advances the clock, and occasionally releases or renews a lease. */
    applyRandomChanges(random) {
      harness.wallMs += random.pick([0, 0, 1, 6]);
      for (const [key, expected] of expectedLeases) {
        if (expected.expiresAtMs <= harness.wallMs) continue;
        const action = random.nextInt(40);
        if (action === 0) {
          engine.releaseLease(expected.tenant, expected.id);
          expectedLeases.delete(key);
        } else if (action === 1) {
          engine.renewLease(expected.tenant, expected.id, 9);
          Object.assign(expected, { ttlMs: 9, expiresAtMs: harness.wallMs + 9 });
        }
      }
    },
    checkLeases(publicPrefixes) {
      for (const result of results.filter((other) => other.started && !recordedResults.has(other))) {
        recordedResults.add(result);
        recordStart(result, publicPrefixes);
      }
      expectedLeases.forEach(checkLease);
      assert(cache.tree.pinnedPageCount <= quota.leaseShare * cache.pool.pageCount, 'leases exceed leaseShare');
      for (const { tenant, pageCount } of cache.leases.leasesByTenant.values()) {
        assert(
          tenant === undefined || pageCount <= quota.tenantLeaseShare * cache.pool.pageCount,
          'a tenant exceeds tenantLeaseShare',
        );
      }
    },
  };
}
