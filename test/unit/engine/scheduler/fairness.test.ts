import assert from 'node:assert/strict';
import { describe, expect, it } from 'vitest';
import { NO_OP_KV_CONNECTOR } from '../../../../src/engine/kv-connector/kv-connector.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { createHarness, createPrompt } from '../../../support/engine/harness.ts';
import { selectSweep } from '../../../support/sweep.ts';

const PAGE_SIZE = 8;

/** Attention costs as much as the linear layers at `crossoverPosition`, which is unknown to the scheduler. */
function createTimedHarness({ crossoverPosition, msPerToken, ...limits }) {
  const getTokenMs = ({ tokens, position }) => msPerToken * (1 + (position + tokens.length / 2) / crossoverPosition);
  const getStepMs = ({ sequences }) =>
    sequences.reduce((sum, step) => sum + step.tokens.length * getTokenMs(step), 0.1);
  const harness = createHarness({ pageSize: PAGE_SIZE, maxModelLength: 4096, getStepMs, ...limits });
  return Object.assign(harness, { getMaxStepMs: () => Math.max(...harness.batches.map(getStepMs)) });
}

/**
 * The time to the first token, on the simulated clock. It skips the invariant checks, which are slow for long prompts.
 */
function measureTtftMs(harness, prompt, options, afterStep) {
  const startMs = harness.nowMs;
  const result = harness.submit(prompt, { maxTokens: 1, ...options });
  while (result.tokens[0].length === 0) {
    harness.engine.step();
    afterStep?.();
    assert(harness.batches.length < 5000, 'a prompt was starved');
  }
  return harness.nowMs - startMs;
}

const createRandomConfig = (random) => ({
  crossoverPosition: random.pick([10, 200, 20_000]),
  msPerToken: random.pick([0.01, 1]),
  maxBatchTokens: random.pick([16, 32]),
  maxBatchSequences: 8,
  pageCount: 2048,
});

/** Each starts load for tenant a, and may return a function that sustains it after each step. */
const LOADS = {
  'a long prefill'(harness) {
    harness.submit(createPrompt(1, 2000), { tenant: 'a' });
  },
  'several long prefills'(harness) {
    for (const seed of [1, 2, 3]) harness.submit(createPrompt(seed, 2000), { tenant: 'a' });
  },
  'a long prompt with prompt logprobs'(harness) {
    harness.submit(createPrompt(1, 2000), { tenant: 'a', includePromptLogprobs: true });
  },
  'short suffixes on a long cached prefix'(harness, random) {
    const prefix = createPrompt(1, 1500);
    measureTtftMs(harness, prefix, { tenant: 'a' });
    return () => {
      while (harness.engine.core.scheduler.waiting.size < 8)
        harness.submit([...prefix, ...random.nextTokens(6, 32)], { tenant: 'a', maxTokens: 1 });
    };
  },
};

describe('TTFT is at most 3 times the unloaded TTFT plus two steps', () => {
  function checkDelay(seed, startLoad, tenant, limits) {
    const random = createSeededRandom(seed);
    const config = { ...createRandomConfig(random), ...limits };
    const prompt = createPrompt(20, random.pick([5, 20, 70, 150]));
    const idleMs = measureTtftMs(createTimedHarness(config), prompt, { tenant });
    const harness = createTimedHarness(config);
    const sustainLoad = startLoad(harness, random);
    for (let steps = 1 + random.nextInt(35); steps > 0; steps--) {
      sustainLoad?.();
      harness.engine.step();
    }
    const delayedMs = measureTtftMs(harness, prompt, { tenant }, sustainLoad);
    // The prompt arrives between steps here. On a server, the step in progress is the second one.
    expect(delayedMs, `seed ${seed}`).toBeLessThanOrEqual(3 * idleMs + harness.getMaxStepMs());
  }

  it.each(Object.keys(LOADS))("with another tenant's load: %s", (name) => {
    for (let seed = 0; seed < selectSweep(5, 20); seed++) checkDelay(seed, LOADS[name], 'b');
  });

  it.each(['a long prefill', 'several long prefills'])("with the same tenant's load: %s", (name) => {
    for (let seed = 0; seed < selectSweep(5, 20); seed++) checkDelay(seed, LOADS[name], 'a');
  });

  it.each(['a', 'b'])('for tenant %s, with a long prefill that has allocated the entire pool', (tenant) => {
    for (let seed = 0; seed < selectSweep(5, 20); seed++)
      checkDelay(seed, LOADS['a long prefill'], tenant, { pageCount: 252 });
  });
});

describe('a long prefill', () => {
  it.each([
    ['a', 2048],
    ['b', 2048],
    ['b', 130],
  ])('gets a third of the time under continuous load from tenant %s, with %i pages', (tenant, pageCount) => {
    for (let seed = 0; seed < 10; seed++) {
      const random = createSeededRandom(seed);
      const config = { ...createRandomConfig(random), pageCount };
      const idleMs = measureTtftMs(createTimedHarness(config), createPrompt(1, 1000), { tenant: 'a' });
      const harness = createTimedHarness(config);
      const refillQueue = () => {
        while (harness.engine.core.scheduler.waiting.size < 3)
          harness.submit([2, ...random.nextTokens(50, 32)], { tenant, maxTokens: 1 });
      };
      const loadedMs = measureTtftMs(harness, createPrompt(1, 1000), { tenant: 'a' }, refillQueue);
      expect(loadedMs, `seed ${seed}`).toBeLessThanOrEqual(3 * idleMs);
    }
  });

  it('is scheduled before later prompts of similar length', () => {
    const harness = createHarness({ maxBatchTokens: 16, pageCount: 64 });
    const results = [200, 190, 180].map((length, seed) => {
      const result = harness.submit(createPrompt(seed, length), { maxTokens: 1 });
      harness.nowMs += 100;
      return result;
    });
    harness.step(Math.ceil(200 / 16));
    expect(results.map(({ tokens }) => tokens[0].length)).toEqual([1, 0, 0]);
  });

  it('reacquires its reclaimed pages, and the preempted request resumes with the same output', () => {
    const harness = createHarness({ pageSize: 4, pageCount: 26, maxBatchTokens: 8 });
    const longPrefill = harness.submit(createPrompt(1, 100), { tenant: 'a', maxTokens: 2 });
    harness.step();
    const shortRequest = harness.submit(createPrompt(2, 12), { tenant: 'b', maxTokens: 40 });
    harness.step(3);
    expect(shortRequest.tokens[0].length).toBeGreaterThan(0);
    harness.drain();
    expect(harness.engine.getStats().preemptions).toBeGreaterThan(0);
    harness.assertMatchesReference(longPrefill, shortRequest);
  });
});

it('has no livelock over 150 seeded schedules of tenants, full pools and slow loads', () => {
  let totalPreemptions = 0;
  for (let seed = 0; seed < 150; seed++) {
    const random = createSeededRandom(seed);
    const limits = { pageSize: 4, pageCount: 40, maxBatchTokens: 8, maxBatchSequences: random.pick([2, 4, 8]) };
    const loads = new Map();
    let isLoadingEnabled = true;
    const finishLoad = (sequence) => {
      loads.get(sequence)?.({});
      loads.delete(sequence);
    };
    const connector = {
      ...NO_OP_KV_CONNECTOR,
      onSequenceAdmitted(sequence, _cost, onLoaded) {
        loads.set(sequence, onLoaded);
        if (!isLoadingEnabled || (sequence.uncomputedTokens < 50 && seed % 2 === 0)) finishLoad(sequence);
      },
      onSequenceReleased: finishLoad,
    };
    const harness = createHarness(limits, { connector });
    const results = [harness.submit(createPrompt(0, 130 + random.nextInt(20)), { tenant: 'a' })];
    for (let stepIndex = 0; stepIndex < 80; stepIndex++) {
      while (stepIndex < 12 && random.isOneIn(2)) {
        const options = { tenant: random.pick([...'aaabc']), maxTokens: random.pick([1, 10]) };
        results.push(harness.submit(createPrompt(results.length, random.pick([3, 3, 3, 20, 120, 145])), options));
      }
      if (random.isOneIn(40)) for (const sequence of loads.keys()) finishLoad(sequence);
      assert.doesNotThrow(() => harness.step(), `seed ${seed}`);
    }
    for (const sequence of loads.keys()) finishLoad(sequence);
    isLoadingEnabled = false;
    harness.engine.core.scheduler.clearStall();
    harness.drain();
    harness.assertMatchesReference(...results);
    const { preemptions } = harness.engine.getStats();
    expect(preemptions, `seed ${seed}`).toBeLessThanOrEqual(2 * results.length);
    totalPreemptions += preemptions;
  }
  expect(totalPreemptions).toBeGreaterThan(100);
});
