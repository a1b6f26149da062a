import { describe, expect, it } from 'vitest';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { createHarness, createPrompt } from '../../../support/engine/harness.ts';

const countBatchTokens = ({ sequences }) => sequences.reduce((sum, { tokens }) => sum + tokens.length, 0);

describe('limits', () => {
  it.each([
    ['context window', { maxModelLength: 64 }],
    ['pool', { pageCount: 4 }],
  ])('rejects a prompt that exceeds the %s, and reports its length and the limit', (_, limits) => {
    const harness = createHarness(limits);
    expect(harness.runRequest(createPrompt(1, 63)).tokens[0]).toHaveLength(1);
    expect(harness.runRequest(createPrompt(1, 64), { maxTokens: 0 }).reasons).toEqual(['length']);
    for (const length of [64, 65, 320]) {
      const message = expect.stringMatching(`maximum context length is 64 tokens.* resulted in ${length} tokens`);
      expect(() => harness.submit(createPrompt(1, length))).toThrow(
        expect.objectContaining({ code: 'context_length_exceeded', message }),
      );
    }
  });

  it('clamps a large maxTokens and reserves no pages for it', () => {
    const harness = createHarness({ maxModelLength: 128, pageCount: 32 });
    const results = Array.from({ length: 8 }, (_, seed) =>
      harness.submit(createPrompt(seed, 10), { maxTokens: 32_000 }),
    );
    harness.step();
    expect(harness.engine.getStats().runningSequences).toBe(8);
    harness.drain();
    for (const result of results) expect([result.tokens[0].length, result.reasons[0]]).toEqual([118, 'length']);
  });

  it('rejects requests only while the queue is full', () => {
    const harness = createHarness({ maxBatchSequences: 1 }, { maxQueue: 2 });
    const submit = () => harness.submit(createPrompt(1, 5));
    submit();
    const second = submit();
    expect(submit).toThrow(expect.objectContaining({ code: 'queue_full' }));
    second.handle.cancel();
    submit();
    harness.step();
    expect(submit).not.toThrow();
  });
});

describe('a full pool', () => {
  it('finishes two requests that each fit alone', () => {
    const harness = createHarness({ pageCount: 20 });
    for (const seed of [1, 2]) harness.runRequest(createPrompt(seed, 128), { maxTokens: 0 });
    const results = [1, 2].map((seed) => harness.submit(createPrompt(seed, 240)));
    harness.drain();
    harness.assertMatchesReference(...results);
    expect(results[0].cachedTokens).toBe(128);
  });

  it('resumes preempted requests with identical output', () => {
    const harness = createHarness({ pageCount: 15 });
    const sampling = { temperature: 0.8, repetitionPenalty: 1.2, frequencyPenalty: 0.3 };
    const createOptions = (seed) => ({
      maxTokens: 60,
      minTokens: 40,
      stopTokenIds: [3],
      sampling: { ...sampling, seed },
    });
    const results = Array.from({ length: 8 }, (_, seed) => harness.submit(createPrompt(seed, 20), createOptions(seed)));
    harness.drain();
    harness.assertMatchesReference(...results);
    expect(harness.engine.getStats().preemptions).toBeGreaterThan(0);
    expect(harness.engine.getStats().promptTokens).toBe(160);
  });

  it.each([
    ['queued', 0],
    ['prefilling', 1],
    ['decoding', 4],
    ['preempted', 40],
  ])('stops immediately when canceled while %s', (state, steps) => {
    const harness = createHarness({ pageCount: 10, maxBatchTokens: 32 });
    const result = harness.submit(createPrompt(1, 50), {
      choiceCount: 4,
      maxTokens: 100,
      sampling: { temperature: 1 },
    });
    harness.step(steps);
    expect(harness.engine.getStats().preemptions > 0).toBe(state === 'preempted');
    result.handle.cancel();
    harness.drain();
    expect(harness.batches).toHaveLength(steps);
  });

  it('leaks no pages over 1,000 requests with aborts and failures', () => {
    const harness = createHarness({ pageCount: 24, pageSize: 8 });
    const random = createSeededRandom(1);
    const results = [];
    while (results.length < 1000) {
      const prompt = [...createPrompt(random.nextInt(4), 1 + random.nextInt(60)), ...random.nextTokens(4, 32)];
      results.push(harness.submit(prompt, { maxTokens: random.pick([1, 6]), stopTokenIds: random.nextTokens(4, 32) }));
      if (random.isOneIn(5)) random.pick(results.slice(-4)).handle.cancel();
      harness.failNextStep = random.isOneIn(40);
      harness.step(random.nextInt(3));
    }
    harness.drain();
    const finished = results.filter(({ reasons }) => reasons.length > 0);
    harness.assertMatchesReference(...finished);
    expect(finished.length).toBeGreaterThan(600);
    expect(results.some(({ failure }) => failure)).toBe(true);
  });
});

describe('fairness', () => {
  it('prioritizes cache hits, unless they arrive more than two seconds after a cache miss', () => {
    const harness = createHarness({ maxBatchSequences: 1, maxBatchTokens: 512, getStepMs: () => 100 });
    harness.runRequest(createPrompt(1, 100));
    const submitWarm = () => harness.submit(createPrompt(1, 100), { maxTokens: 1 });
    const cold = harness.submit(createPrompt(2, 3000));
    const warm = [];
    while (cold.cachedTokens === undefined && warm.length < 100) {
      warm.push(submitWarm());
      harness.step();
    }
    expect(warm[0].reasons).toEqual(['length']);
    expect(cold.events[0].queueMs).toBeLessThanOrEqual(2000);
  });

  it('schedules short requests during a long prefill, which gets half of each step', () => {
    const harness = createHarness();
    const longRequest = harness.submit(createPrompt(1, 1280));
    harness.step();
    const shortRequests = Array.from({ length: 20 }, (_, seed) =>
      harness.submit(createPrompt(2 + seed, 30), { maxTokens: 1 }),
    );
    harness.step();
    expect(shortRequests[0].reasons).toEqual(['length']);
    expect(harness.batches[1].sequences.at(-1).tokens.length).toBeGreaterThanOrEqual(64);
    harness.drain();
    harness.assertMatchesReference(longRequest, ...shortRequests);
  });

  const getStepMs = ({ sequences }) =>
    sequences.reduce((sum, { tokens, position }) => sum + tokens.length * (0.6 + position / 3500), 8);

  it('limits the first chunk after a long cached prefix', () => {
    const harness = createHarness({ maxBatchTokens: 512, getStepMs });
    harness.runRequest(createPrompt(1, 3500), { maxTokens: 0 });
    harness.runRequest(createPrompt(2, 300), { maxTokens: 0 });
    harness.submit(createPrompt(3, 4), { maxTokens: 20 });
    harness.step();
    const earlierSteps = harness.batches.length;
    expect(harness.runRequest(createPrompt(1, 4000)).cachedTokens).toBe(3500);
    expect(Math.max(...harness.batches.slice(earlierSteps).map(getStepMs))).toBeLessThan(275);
  });

  it('uses the full token budget when nothing is decoding, and bounds inter-token latency otherwise', () => {
    const harness = createHarness({ maxBatchTokens: 512, getStepMs });
    harness.runRequest(createPrompt(1, 1024), { maxTokens: 0 });
    expect(harness.batches.map(countBatchTokens)).toEqual([512, 512]);

    const stream = harness.submit(createPrompt(2, 4), { maxTokens: 500 });
    harness.step(3);
    const longRequest = harness.submit(createPrompt(3, 4000));
    const latenciesMs = [];
    while (longRequest.tokens[0].length === 0) {
      const startMs = harness.nowMs;
      harness.step();
      latenciesMs.push(harness.nowMs - startMs);
    }
    expect(stream.tokens[0]).toHaveLength(3 + latenciesMs.length);
    expect(Math.max(...latenciesMs)).toBeLessThan(275);
    expect(Math.min(...latenciesMs.slice(1, -1))).toBeGreaterThan(200);
  });
});
