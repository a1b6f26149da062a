import { describe, expect, it, vi } from 'vitest';
import { DeviceLostError } from '../../../src/runner/runner.ts';
import { createSeededRandom } from '../../support/engine/cache-checks.ts';
import { createHarness, createPrompt } from '../../support/engine/harness.ts';
import { FLAT_COST_MODEL } from '../../support/engine/random-device.ts';
import { createRandomGroups } from '../../support/engine/random-groups.ts';
import { createHashedLogits } from '../../support/fake-runner.ts';

vi.mock(
  '../../../src/engine/structured-output/grammar-constraint.ts',
  () => import('../../support/engine/fake-grammar.ts'),
);

const STEP_MS = 7;
const HYBRID_GROUPS = {
  hasFullAttention: true,
  slidingWindow: { windowSize: 9, pagesPerBlock: 1 },
  recurrent: { pagesPerState: 2 },
};
const EVEN_TOKENS = Array.from({ length: 16 }, (_, index) => 2 * index);

const createOverlapHarness = (runnerOptions, engineOptions) =>
  createHarness(
    { isAsynchronous: true, pageCount: 128, costModel: FLAT_COST_MODEL, getStepMs: () => STEP_MS, ...runnerOptions },
    engineOptions,
  );

/** Repeats the token three positions back, except at multiples of `editInterval`, and stops with 31 at `stopPosition`. */
const createPeriodicModel = (editInterval, stopPosition) => (hash, context) => {
  const logits = createHashedLogits(hash, 32);
  logits[31] = context.length === stopPosition ? 99 : -99;
  if (context.length % editInterval !== 0) logits[context.at(-3)] += 12;
  return logits;
};

/** Steps as the engine's worker does, which first waits while the step can be deferred. */
function stepAfterDeferral(harness, onWait) {
  while (harness.engine.core.getDeferralMs() > 0) onWait?.();
  harness.step();
}

describe('in steady decode, the next step is submitted before the previous is collected', () => {
  it.each([
    ['sampling with penalties', {}, { sampling: { temperature: 1, frequencyPenalty: 0.5 } }],
    ['a grammar', {}, { constraint: { getAllowedTokens: () => EVEN_TOKENS } }],
    ['several choices and logprobs', {}, { choiceCount: 2, topLogprobs: 2, sampling: { temperature: 1 } }],
    ['a window and a recurrent state', { cacheGroups: HYBRID_GROUPS }, {}],
  ])('with %s', (_, runnerOptions, options) => {
    const harness = createOverlapHarness(runnerOptions);
    const results = [1, 2, 3].map((seed) => harness.submit(createPrompt(seed, 20), { maxTokens: 30, ...options }));
    for (let index = 0; index < 20; index++) stepAfterDeferral(harness);
    expect(harness.runner.calls.join()).toBe(`submit${',submit,collect'.repeat(20)}`);
    expect(harness.runner.idleMs).toBe(0);
    expect(results.map(({ tokens }) => tokens[0].length)).toEqual([20, 20, 20]);
    harness.drain();
    harness.assertMatchesReference(...results);
  });

  it('with the draft tokens of one sequence in a large batch', () => {
    const getPeriodicLogits = createPeriodicModel(25);
    const getLogits = (hash, context) => (context[0] === 0 ? getPeriodicLogits(hash, context) : undefined);
    const runnerOptions = { getLogits, getHostMs: () => 1, maxLogitsRows: 128, pageCount: 256 };
    const harness = createOverlapHarness(runnerOptions, { speculation: true });
    const results = Array.from({ length: 30 }, (_, seed) =>
      harness.submit(createPrompt(seed, 4), { maxTokens: seed === 0 ? 400 : 40 }),
    );
    harness.step(30);
    expect(harness.runner.calls.join()).toBe(`submit${',submit,collect'.repeat(30)}`);
    expect(results[0].tokens[0].length).toBeGreaterThan(60);
    harness.drain();
    harness.assertMatchesReference(...results);
  });
});

describe('the pipeline is drained', () => {
  function countSteps(runnerOptions) {
    const harness = createOverlapHarness(runnerOptions, { speculation: true });
    harness.assertMatchesReference(harness.runRequest(createPrompt(1, 20), { maxTokens: 200 }));
    return harness.batches.length;
  }

  it('for the lookup drafts of one sequence, which then take as few steps as on a synchronous runner', () => {
    const getLogits = createPeriodicModel(40);
    expect(countSteps({ getLogits })).toBeLessThan(1.2 * countSteps({ getLogits, isAsynchronous: false }));
  });

  it('for MTP drafts', () => {
    expect(countSteps({ maxModelDraftLength: 3 })).toBeLessThan(90);
  });

  it.each([true, false])('and sleeps through the start of a step only if it has a grammar (%s)', (hasGrammar) => {
    const harness = createOverlapHarness({ getLogits: createPeriodicModel(1000) }, { speculation: true });
    const constraint = hasGrammar ? { getAllowedTokens: () => [...Array(31).keys()] } : undefined;
    const result = harness.submit(createPrompt(1, 20), { maxTokens: 300, constraint });
    const { core } = harness.engine;
    let deferredCount = 0;
    while (result.reasons.length === 0) {
      stepAfterDeferral(harness);
      if (core.pipeline.submitted?.batch.allowsOverlap === false && core.getDeferralMs() > 0) deferredCount++;
    }
    expect([harness.batches.length < 100, deferredCount > 10]).toEqual([true, hasGrammar]);
    harness.assertMatchesReference(result);
  });
});

it('omits the stats only from outputs that have nothing but tokens', () => {
  const harness = createOverlapHarness();
  const { core } = harness.engine;
  harness.submit(createPrompt(1, 20), { maxTokens: 5 });
  const takeStepCount = () => {
    core.step();
    return core.takeOutputs(false).stats?.steps;
  };
  const stepCounts = [takeStepCount(), takeStepCount()];
  void harness.engine.waitForPendingCommands();
  while (core.hasWork) stepCounts.push(takeStepCount());
  // The first step starts the request, the third has an RPC result, and the last finishes the request.
  expect(stepCounts).toEqual([2, undefined, 4, undefined, 5]);
});

it('schedules no token past maxTokens, and one after a stop token', () => {
  const countDecodeTokens = (options) => {
    const harness = createOverlapHarness({ getLogits: createPeriodicModel(1, 24) });
    expect(harness.runRequest(createPrompt(1, 20), options).tokens[0]).toHaveLength(5);
    return harness.batches.length - 1;
  };
  expect([{ maxTokens: 5 }, { stopTokenIds: [31] }].map(countDecodeTokens)).toEqual([4, 5]);
});

it.each(['stop token', 'maxTokens', 'abort'])(
  'gives the next turn the same hit as a synchronous runner after a response ends by %s',
  (cause) => {
    for (let seed = 0; seed < 30; seed++) {
      const random = createSeededRandom(seed);
      const outputLength = 1 + random.nextInt(30);
      const runnerOptions = {
        pageSize: random.pick([1, 4, 16]),
        cacheGroups: random.isOneIn(4) ? undefined : createRandomGroups(random),
        getLogits: createPeriodicModel(17, cause === 'stop token' ? 9 + outputLength : 0),
        // A slow host makes the planner overlap draft tokens.
        getHostMs: () => STEP_MS,
        pageCount: 256,
      };
      const [actual, expected] = [true, false].map((isAsynchronous) => {
        const harness = createOverlapHarness({ ...runnerOptions, isAsynchronous }, { speculation: cause !== 'abort' });
        const prompt = createPrompt(seed % 31, 10).map((token) => token % 31);
        const maxTokens = cause === 'maxTokens' ? outputLength : 99;
        const { tokens, handle } = harness.submit(prompt, { maxTokens, stopTokenIds: [31] });
        while (tokens[0].length < outputLength) harness.step();
        handle.cancel();
        const nextTurn = harness.runRequest([...prompt, ...tokens[0], 1, 2], { maxTokens: 2 });
        harness.assertMatchesReference(nextTurn);
        return nextTurn.cachedTokens;
      });
      expect([actual, expected], `seed ${seed}`).toEqual([9 + outputLength, 9 + outputLength]);
    }
  },
);

it('prefills a shared prefix once while its step is in flight', () => {
  const harness = createOverlapHarness();
  const results = [1, 2, 3].map((token) => harness.submit([...createPrompt(1, 40), token]));
  harness.drain();
  expect(results.map(({ cachedTokens }) => cachedTokens)).toEqual([0, 40, 40]);
});

it('loses no computed token by preempting a sequence that has a step in flight', () => {
  const harness = createOverlapHarness({ pageSize: 4, pageCount: 13 });
  // The older sequence is the first to lack a page.
  const results = [12, 14].map((length) => harness.submit(createPrompt(length, length), { maxTokens: 30 }));
  while (harness.engine.getStats().preemptions === 0) harness.step();
  const sampledRowCount = harness.batches
    .flatMap(({ sequences }) => sequences)
    .filter(({ logitsRowCount }) => logitsRowCount).length;
  const inFlightRowCount = harness.engine.core.scheduler.running.filter(({ inFlightEntry }) => inFlightEntry).length;
  expect(harness.engine.getStats().generatedTokens).toBe(sampledRowCount - inFlightRowCount);
  harness.drain();
  harness.assertMatchesReference(...results);
});

describe('latency', () => {
  it('delivers the first token when its own step ends', () => {
    const harness = createOverlapHarness({ getHostMs: () => 0.01 });
    const { tokens } = harness.submit(createPrompt(1, 20));
    harness.step();
    expect(tokens[0]).toHaveLength(1);
    expect(harness.nowMs).toBeCloseTo(STEP_MS, 1);
  });

  it('delivers a first token that is ready before it submits another step', () => {
    const harness = createOverlapHarness({ getHostMs: () => 2 * STEP_MS });
    harness.submit(createPrompt(1, 20));
    harness.step(2);
    expect(harness.runner.calls).toEqual(['submit', 'collect', 'submit', 'submit', 'collect']);
  });

  it('adds a request that arrives in the first half of a step to the next one', () => {
    const harness = createOverlapHarness({ getStepMs: () => 40 });
    harness.submit(createPrompt(1, 20), { maxTokens: 20 });
    harness.step(3);
    const arrivalMs = harness.nowMs + 20;
    let result;
    while (!result?.tokens[0].length) {
      stepAfterDeferral(harness, () => {
        if (harness.nowMs >= arrivalMs) result ??= harness.submit(createPrompt(2, 20));
      });
    }
    expect(harness.nowMs - arrivalMs).toBeCloseTo(20 + 40, 0);
    expect(harness.runner.idleMs).toBe(0);
  });

  it('waits for a mask during the forward pass, and a later one delays no other request', () => {
    const runWithMaskDelay = (delayMs) => {
      const harness = createOverlapHarness();
      let stepStartMs = 0;
      const constraint = { getAllowedTokens: () => EVEN_TOKENS, isReady: () => harness.nowMs >= stepStartMs + delayMs };
      const results = [harness.submit(createPrompt(1, 20), { maxTokens: 30 })];
      results.push(harness.submit(createPrompt(2, 20), { maxTokens: 30, constraint }));
      for (let index = 0; index < 20; index++) {
        // The first steps time the forward pass.
        stepStartMs = index < 3 ? -Infinity : harness.nowMs;
        harness.step();
      }
      return [...results.map(({ tokens }) => tokens[0].length), harness.runner.idleMs];
    };
    expect(runWithMaskDelay(STEP_MS / 2)).toEqual([20, 20, 0]);
    expect(runWithMaskDelay(2 * STEP_MS)).toEqual([20, 3, 0]);
  });
});

it('records the device time of each step, without the time that it was queued', () => {
  const getStepMs = ({ sequences }) => 5 + sequences.reduce((sum, { tokens }) => sum + tokens.length, 0);
  const harness = createOverlapHarness({ getStepMs, maxBatchTokens: 32, getHostMs: () => 0.01 });
  const recordStepTime = vi.spyOn(harness.engine.core.scheduler, 'recordStepTime');
  harness.runRequest(createPrompt(1, 70));
  expect(recordStepTime.mock.calls.map(([, elapsedMs]) => Math.round(elapsedMs))).toEqual(
    harness.batches.map(getStepMs),
  );
});

describe('a failed step', () => {
  it.each(['submit', 'sample', 'collect'])(
    'in %s fails its requests, and the step after it is recomputed',
    (method) => {
      const harness = createOverlapHarness({ cacheGroups: HYBRID_GROUPS });
      const failing = harness.submit(createPrompt(1, 20), { maxTokens: 20 });
      harness.step(3);
      harness.failNextStep = method;
      harness.step();
      const later = harness.runRequest(createPrompt(2, 20));
      expect(failing.failure).toBe('The model failed: out of memory');
      const repeat = harness.runRequest([...createPrompt(1, 20), ...failing.tokens[0], 1]);
      expect(repeat.cachedTokens).toBeGreaterThanOrEqual(20);
      harness.assertMatchesReference(later, repeat);
    },
  );

  it('ends the engine if the device is lost', () => {
    const harness = createOverlapHarness();
    harness.submit(createPrompt(1, 20));
    harness.runner.collect = () => {
      throw new DeviceLostError('lost');
    };
    expect(() => harness.step()).toThrow(DeviceLostError);
  });
});
