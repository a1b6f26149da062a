import assert from 'node:assert/strict';
import { describe, expect, it, vi } from 'vitest';
import { countSequencePages, getMaxSequenceLength } from '../../../src/common/cache-groups.ts';
import { EVICTION_POLICY_NAMES } from '../../../src/kv-cache/eviction/create-eviction-policy.ts';
import { createScopeKey, PUBLIC_SCOPE } from '../../../src/kv-cache/scope.ts';
import { createSeededRandom, getLongestMatchLength } from '../../support/engine/cache-checks.ts';
import { createHarness } from '../../support/engine/harness.ts';
import { checkLearnedPolicy } from '../../support/engine/history-checks.ts';
import { createLeaseOracle, createRandomLeaseRequests } from '../../support/engine/lease-oracle.ts';
import { addOverlapCoverage, createRandomConstraint, createRandomDevice } from '../../support/engine/random-device.ts';
import { createRandomGroups } from '../../support/engine/random-groups.ts';
import { createHashedLogits } from '../../support/fake-runner.ts';
import { selectSweep } from '../../support/sweep.ts';

vi.mock(
  '../../../src/engine/structured-output/grammar-constraint.ts',
  () => import('../../support/engine/fake-grammar.ts'),
);

const SCHEDULES_PER_TEST = 250;
const VOCABULARY_SIZE = 4;

/** A repetitive model, so that draft tokens are often but not always accepted. It occasionally returns NaN. */
function getLogits(hash, context) {
  const logits = createHashedLogits(hash, VOCABULARY_SIZE);
  logits[context.at(-3) ?? 0] += 2.5;
  return hash % 499 === 0 ? logits.fill(Number.NaN) : logits;
}

function createRandomRequest(random, knownPrefixes, capacity, usesLeases) {
  const base = knownPrefixes.length > 0 && !random.isOneIn(5) ? random.pick(knownPrefixes).tokens : [];
  const prefix = random.isOneIn(2) ? base : base.slice(0, random.nextInt(base.length + 1));
  const prompt = [...prefix, ...random.nextTokens(random.nextInt(12) + Number(prefix.length === 0), VOCABULARY_SIZE)];
  const options = {
    tenant: random.pick(['', '', '', 'other', 'other', 'third']),
    cacheScope: random.pick(['a', 'a', 'a', 'a', 'b']),
    choiceCount: random.pick([1, 1, 1, 3]),
    maxTokens: random.pick([0, 1, 4, 12, 1e9]),
    minTokens: random.pick([0, 0, 3]),
    stopTokenIds: random.isOneIn(3) ? [0] : [],
    includePromptLogprobs: random.isOneIn(8),
    topLogprobs: random.pick([undefined, undefined, 2]),
    sampling: {
      temperature: random.pick([0, 1]),
      seed: random.nextInt(3),
      topP: random.pick([1, 0.9]),
      frequencyPenalty: random.pick([0, 0, 0.2]),
    },
  };
  const truncatedPrompt = prompt.slice(0, capacity - random.pick([1, 1, 1, 0]));
  return [
    truncatedPrompt,
    {
      ...options,
      priority: options.tenant === '' ? prompt.length % 3 : 0,
      leases: usesLeases ? createRandomLeaseRequests(random, truncatedPrompt.length) : [],
    },
  ];
}

function checkResult(harness, result, coverage, usesLeases) {
  const { request, events, failure, failureCode, canceled } = result;
  if (failureCode && failureCode !== 'engine_failed') {
    assert(usesLeases, 'a request was rejected although there are no leases');
    coverage[failureCode === 'invalid_request' ? 'rejectedRequiredLeases' : 'rejectedByLeasedPages']++;
    assert(!result.started, `a lease starved a request that had started: ${failure}`);
    return;
  }
  assert.equal(events.filter(({ type }) => type === 'started').length, Math.min(events.length, 1));
  if (request.includePromptLogprobs && result.reasons.length > 0) {
    coverage.reusedPromptLogprobs += result.cachedTokens;
    assert.equal(result.promptLogprobs.length, request.promptTokenIds.length - 1);
    if (harness.runner.limits.isAsynchronous || result.cachedTokens > 0)
      assert.deepEqual(result.promptLogprobs, harness.getReferencePromptLogprobs(request));
  }
  if (failure?.includes('finite')) {
    coverage.nonFiniteLogits++;
    return;
  }
  result.tokens.forEach((tokens, choice) => {
    const reason = result.reasons[choice];
    assert(reason || failure || canceled.has(choice) || canceled.has(undefined), 'a choice never finished');
    const { tokens: reference, logprobs } = harness.getReference(
      { ...request, maxTokens: reason ? request.maxTokens : tokens.length },
      choice,
    );
    const wasTruncated = usesLeases && reason === 'length' && tokens.length < reference.length;
    if (wasTruncated) coverage.truncatedOutputs++;
    const expected = wasTruncated ? reference.slice(0, tokens.length) : reference;
    assert.deepEqual(tokens, expected);
    assert.deepEqual(result.logprobs[choice], logprobs.slice(0, tokens.length));
    if (reason) assert.equal(reason, request.stopTokenIds.includes(expected.at(-1)) ? 'stop' : 'length');
  });
  if (failure) coverage.failures++;
}

/** A schedule is too short for the policy to learn from, so this randomizes its estimates. */
function randomizePolicy(policy, random) {
  vi.spyOn(policy.model, 'computeDensities').mockImplementation(() => ({
    startDensity: random.nextInt(100),
    endDensity: random.nextInt(100),
  }));
}

function createRandomHarness(random, hasGroups, isAsynchronous) {
  const limits = {
    vocabularySize: VOCABULARY_SIZE,
    pageSize: random.pick([1, 2, 4, 5, 8]),
    pageCount: random.pick([2, 4, 7, 12, 24]),
    maxModelLength: random.pick([16, 40]),
    maxBatchTokens: random.pick([3, 8, 32]),
    maxBatchSequences: random.pick([2, 8]),
    maxLogitsRows: random.pick([2, 16]),
  };
  if (hasGroups) {
    limits.cacheGroups = createRandomGroups(random);
    // From the smallest pool that can run one block.
    limits.pageCount = countSequencePages(limits, Math.max(2, limits.pageSize)) + random.pick([0, 2, 6, 14, 30, 80]);
  }
  const capacity = getMaxSequenceLength(limits, limits.pageCount, limits.maxModelLength);
  const prefixCache = !random.isOneIn(8);
  const runner = {
    ...limits,
    getLogits,
    candidateCount: random.pick([2, 4]),
    getStepMs: () => random.pick([1, 1, 400]),
    ...(isAsynchronous && createRandomDevice(random)),
  };
  const quota = { leaseShare: random.pick([0.5, 0.5, 1]), tenantLeaseShare: random.pick([0.3, 1]) };
  const eviction = random.pick(EVICTION_POLICY_NAMES);
  const admission = limits.maxBatchTokens === 8 && limits.pageSize === 2 ? 'arrival' : 'working-set';
  const harness = createHarness(runner, { prefixCache, eviction, admission, speculation: random.isOneIn(2), ...quota });
  if (prefixCache && eviction === 'learned' && limits.cacheGroups?.hasFullAttention !== false && random.isOneIn(2))
    randomizePolicy(harness.engine.kvCache.getInternalsForTesting().policy, random);
  // These prompts are too short to measure the cost of prefill, without which no request is held.
  const { workingSet } = harness.engine.core.scheduler;
  workingSet?.prefillCost.recordStep({ tokenCount: 1, entries: [] }, 5000);
  // A schedule rarely has concurrent sessions, without which no request is held either.
  const checksConcurrency = limits.pageSize === 5 && limits.maxBatchTokens === 3;
  if (workingSet && !checksConcurrency) workingSet.areAllClientsBlocked = () => false;
  return { harness, capacity, prefixCache, quota };
}

function simulateSchedule(seed, coverage, hasGroups, isAsynchronous) {
  const random = createSeededRandom(seed);
  const { harness, capacity, prefixCache, quota } = createRandomHarness(random, hasGroups, isAsynchronous);
  if (isAsynchronous) addOverlapCoverage(harness, coverage);
  const usesLeases = !random.isOneIn(3);
  const results = [];
  const publicPrefixes = [];
  const oracle = createLeaseOracle(harness, results, quota, coverage);
  const listKnownPrefixes = () => [
    ...publicPrefixes,
    ...results.flatMap(({ request, tokens }) =>
      tokens.map((outputTokens) => ({
        scope: createScopeKey(request.tenant, request.cacheScope),
        tokens: [...request.promptTokenIds, ...outputTokens],
      })),
    ),
  ];
  // A canceled choice stops immediately here, so `results` contain every token that the engine has computed.
  const checkTree = () => {
    const entries = listKnownPrefixes();
    for (const { scope, tokens } of harness.leaves)
      assert.equal(getLongestMatchLength(entries, scope, tokens), tokens.length);
  };

  for (let stepIndex = 0; stepIndex < 30; stepIndex++) {
    while (random.isOneIn(4)) {
      try {
        const [prompt, options] = createRandomRequest(random, listKnownPrefixes(), capacity, usesLeases);
        if (isAsynchronous && random.isOneIn(4)) options.constraint = createRandomConstraint(random);
        if (hasGroups) options.checkpointPositions = random.nextTokens(random.nextInt(3), prompt.length + 1);
        for (const lease of (hasGroups && options.leases) || []) {
          const positions = new Set(random.nextTokens(random.nextInt(3), lease.tokenCount + 1));
          lease.checkpointPositions = [...positions].filter((position) => position > 0 && position < lease.tokenCount);
        }
        results.push(Object.assign(harness.submit(prompt, options), { canceled: new Set() }));
      } catch (error) {
        assert.equal(error.code, 'context_length_exceeded');
        coverage.rejectedPrompts++;
      }
    }
    if (results.length > 0 && random.isOneIn(8)) {
      const [result, choice] = [random.pick(results), random.pick([undefined, 0, 1])];
      result.canceled.add(choice);
      result.handle.cancel(choice);
    }
    if (random.isOneIn(60)) oracle.resetCache(random.pick([undefined, 'other']));
    if (usesLeases) oracle.applyRandomChanges(random);
    if (usesLeases && random.isOneIn(stepIndex === 0 ? 2 : 25)) {
      const [tokens] = createRandomRequest(random, listKnownPrefixes(), capacity, false);
      publicPrefixes.push({ scope: PUBLIC_SCOPE, tokens });
      harness.engine.pinPublicPrefix(Int32Array.from(tokens)).catch(() => {});
    }
    harness.failNextStep =
      random.isOneIn(30) && (!isAsynchronous || random.pick(['submit', 'sample', 'collect', 'nextSubmit']));
    harness.step();
    if (prefixCache) checkTree();
    if (results.length > 0 && stepIndex % 7 === 6) results.at(-1).handle.reportToolCall(0);
    oracle.checkLeases(publicPrefixes);
  }
  harness.failNextStep = false;
  harness.drain();

  const { policy } = harness.engine.kvCache.getInternalsForTesting();
  if (policy.ghostCache) checkLearnedPolicy(policy);
  for (const result of results) checkResult(harness, result, coverage, usesLeases);
  const stats = harness.engine.getStats();
  if (!prefixCache) assert.deepEqual([stats.reusedTokens, stats.cachedPages], [0, 0]);
  for (const name of ['evictedTokens', 'preemptions', 'heldRequests', 'reusedTokens', 'acceptedDraftTokens'])
    coverage[name] += stats[name];
  if (hasGroups) {
    coverage.evictedCheckpoints += stats.evictedCheckpoints;
    coverage.missingCheckpoints += results.filter(({ started }) => started?.missingCheckpointTokens).length;
  }
  coverage.rejectedDrafts += stats.draftedTokens - stats.acceptedDraftTokens;
  const pageCopies = harness.batches.flatMap((batch) => batch.pageCopies);
  coverage.pageCopies += pageCopies.length;
  if (!hasGroups) coverage.slotCopies += pageCopies.filter(({ slots }) => slots).length;
}

describe.each([
  { scheduleCount: selectSweep(500, 3500), model: 'full attention', hasGroups: false },
  { scheduleCount: selectSweep(500, 3000), model: 'cache groups', hasGroups: true },
  { scheduleCount: 250, model: 'full attention and overlap', hasGroups: false, isAsynchronous: true },
  { scheduleCount: 500, model: 'cache groups and overlap', hasGroups: true, isAsynchronous: true },
])(
  '$scheduleCount seeded schedules with $model, with each eviction policy',
  ({ scheduleCount, hasGroups, isAsynchronous }) => {
    const coverage = {
      ...(hasGroups ? { evictedCheckpoints: 0, missingCheckpoints: 0 } : { slotCopies: 0 }),
      evictedTokens: 0,
      preemptions: 0,
      heldRequests: 0,
      reusedTokens: 0,
      reusedPromptLogprobs: 0,
      pageCopies: 0,
      failures: 0,
      nonFiniteLogits: 0,
      rejectedPrompts: 0,
      acceptedDraftTokens: 0,
      rejectedDrafts: 0,
      computedLeases: 0,
      deniedOptionalLeases: 0,
      expiredLeases: 0,
      rejectedRequiredLeases: 0,
      rejectedByLeasedPages: 0,
      truncatedOutputs: 0,
      publicHits: 0,
    };
    const firstSeeds = Array.from(
      { length: scheduleCount / SCHEDULES_PER_TEST },
      (_, index) => index * SCHEDULES_PER_TEST,
    );

    it.each(firstSeeds)('preserve all invariants and outputs, from seed %i', (firstSeed) => {
      for (let seed = firstSeed; seed < firstSeed + SCHEDULES_PER_TEST; seed++) {
        try {
          simulateSchedule(seed, coverage, hasGroups, isAsynchronous);
        } catch (cause) {
          throw new Error(`Schedule ${seed} failed`, { cause });
        }
      }
    });

    const minCount = scheduleCount > 500 ? 100 : 5;
    it(`together reach each rare event over ${minCount} times`, () => {
      for (const [name, count] of Object.entries(coverage)) expect(count, name).toBeGreaterThan(minCount);
    });
  },
);

it('pins a lease that ends at a public checkpoint which its own admission evicts', () => {
  const coverage = { computedLeases: 0 };
  simulateSchedule(25_035, coverage, true);
  expect(coverage.computedLeases).toBeGreaterThan(0);
});
