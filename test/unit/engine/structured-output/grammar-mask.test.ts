import { expect, it, vi } from 'vitest';
import { MASK_WAIT_MS } from '../../../../src/engine/structured-output/grammar-mask.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { createHarness, createPrompt } from '../../../support/engine/harness.ts';
import { FLAT_COST_MODEL } from '../../../support/engine/random-device.ts';

vi.mock(
  '../../../../src/engine/structured-output/grammar-constraint.ts',
  () => import('../../../support/engine/fake-grammar.ts'),
);

const getCyclicTokens = (outputTokens, choice) =>
  outputTokens.length === 60 ? [31] : [((outputTokens.length + choice) % 3) * 2, 20];
const constrainedOptions = {
  choiceCount: 2,
  maxTokens: 99,
  sampling: { temperature: 1 },
  constraint: { getAllowedTokens: getCyclicTokens },
};

it('constrains every choice, with the same output under preemption', () => {
  const [largePool, smallPool] = [512, 6].map((pageCount) => createHarness({ pageCount }));
  const { tokens, reasons } = largePool.runRequest(createPrompt(1, 20), constrainedOptions);
  expect(reasons).toEqual(['stop', 'stop']);
  for (const [choice, outputTokens] of tokens.entries()) {
    for (const [position, token] of outputTokens.entries())
      expect(getCyclicTokens(outputTokens.slice(0, position), choice)).toContain(token);
  }
  expect(smallPool.runRequest(createPrompt(1, 20), constrainedOptions).tokens).toEqual(tokens);
  expect(smallPool.engine.getStats().preemptions).toBeGreaterThan(0);
});

it('samples the same tokens with speculative decoding', () => {
  const harness = createHarness({}, { speculation: true });
  const [first, second] = [0, 1].map(
    () => harness.runRequest(createPrompt(1, 20), { ...constrainedOptions, choiceCount: 1 }).tokens,
  );
  const expected = createHarness().runRequest(createPrompt(1, 20), { ...constrainedOptions, choiceCount: 1 }).tokens;
  expect([first, second]).toEqual([expected, expected]);
  expect(harness.engine.getStats().acceptedDraftTokens).toBeGreaterThan(30);
});

it.each([0, 1, 3])(
  'verifies no draft token after the first %i, whose masks are on time, and skips no step',
  (draftLength) => {
    const harness = createHarness({ costModel: FLAT_COST_MODEL }, { speculation: true });
    const constraint = { getAllowedTokens: getCyclicTokens, isReady: (_timeoutMs, row) => row <= draftLength };
    const options = { ...constrainedOptions, choiceCount: 1 };
    const [expected] = harness.runRequest(createPrompt(1, 20), options).tokens;
    const { tokens } = harness.submit(createPrompt(1, 20), { ...options, constraint });
    harness.submit(createPrompt(2, 20), { maxTokens: 99 });
    harness.step(6);
    expect(tokens[0]).toEqual(expected.slice(0, 1 + 5 * (1 + draftLength)));
  },
);

it('drafts less while the masks of draft rows are late, and more once they are on time', () => {
  const harness = createHarness({ costModel: FLAT_COST_MODEL }, { speculation: true });
  let isOverloaded = true;
  const constraint = { getAllowedTokens: () => [4], isReady: (_timeoutMs, row) => row === 0 || !isOverloaded };
  harness.submit(Array(20).fill(4), { maxTokens: 400, constraint });
  harness.submit(createPrompt(2, 20), { maxTokens: 400 });
  const listDraftLengths = (stepCount) => {
    harness.step(stepCount);
    return harness.batches.slice(-stepCount).map(({ sequences }) => sequences[0].tokens.length - 1);
  };
  expect(listDraftLengths(6)).toEqual([19, 6, 3, 1, 0, 0]);
  isOverloaded = false;
  expect(listDraftLengths(50).at(-1)).toBe(6);
});

it("verifies the MTP head's draft tokens", () => {
  const options = {
    ...constrainedOptions,
    constraint: { getAllowedTokens: () => [...Array(30).keys()] },
    sampling: {},
  };
  const harness = createHarness({ costModel: FLAT_COST_MODEL, maxModelDraftLength: 3 }, { speculation: true });
  const { tokens } = harness.runRequest(createPrompt(1, 20), { ...options, maxTokens: 30 });
  expect(tokens).toEqual(createHarness().runRequest(createPrompt(1, 20), { ...options, maxTokens: 30 }).tokens);
  expect(harness.batches.some(({ sequences }) => sequences[0].modelDraftLength > 0)).toBe(true);
  expect(harness.engine.getStats().acceptedDraftTokens).toBeGreaterThan(10);
});

it('defers only the choice whose mask is late', () => {
  const harness = createHarness();
  let isMaskReady = false;
  const late = harness.submit(createPrompt(1, 20), {
    ...constrainedOptions,
    constraint: { getAllowedTokens: getCyclicTokens, isReady: () => isMaskReady },
  });
  const other = harness.submit(createPrompt(2, 20), { maxTokens: 20 });
  harness.step(10);
  expect([late.tokens[0].length, other.tokens[0].length]).toEqual([1, 10]);
  isMaskReady = true;
  harness.drain();
  expect(late.tokens).toEqual(createHarness().runRequest(createPrompt(1, 20), constrainedOptions).tokens);
});

it.each([
  { pageCount: 512, speculation: true },
  { pageCount: 512, speculation: false },
  { pageCount: 12, speculation: true },
  { pageCount: 14, speculation: false },
])('rolls a recurrent state back after a late mask, with %o', ({ pageCount, speculation }) => {
  const cacheGroups = { hasFullAttention: true, recurrent: { pagesPerState: 3 } };
  const random = createSeededRandom(pageCount);
  const constraint = { getAllowedTokens: getCyclicTokens, isReady: () => !random.isOneIn(3) };
  const harness = createHarness({ pageCount, cacheGroups }, { speculation });
  for (const choiceCount of [3, 1]) {
    const options = { ...constrainedOptions, choiceCount };
    const expected = createHarness().runRequest(createPrompt(1, 20), options).tokens;
    expect(harness.runRequest(createPrompt(1, 20), { ...options, constraint }).tokens).toEqual(expected);
  }
});

it('does not schedule a sequence while its mask is late, and serves a new request meanwhile', () => {
  const harness = createHarness();
  let isMaskReady = false;
  const constraint = { getAllowedTokens: getCyclicTokens, isReady: () => isMaskReady };
  const late = harness.submit(createPrompt(1, 20), { ...constrainedOptions, choiceCount: 1, constraint });
  harness.step(10);
  expect(harness.batches).toHaveLength(2);
  expect(harness.engine.core.hasWork).toBe(true);
  const other = harness.submit(createPrompt(2, 20), { maxTokens: 5 });
  harness.step(5);
  expect(other.reasons).toEqual(['length']);
  expect(harness.batches.slice(2).map(({ sequences }) => sequences.length)).toEqual([1, 1, 1, 1, 1]);
  isMaskReady = true;
  harness.drain();
  expect(late.reasons).toEqual(['stop']);
});

it('has no work while the only late mask belongs to a sequence that is loading KV', () => {
  const harness = createHarness();
  const { core } = harness.engine;
  const constraint = { getAllowedTokens: getCyclicTokens, isReady: () => false };
  harness.submit(createPrompt(1, 20), { ...constrainedOptions, choiceCount: 1, constraint });
  harness.step(3);
  expect(core.hasWork).toBe(true);
  core.scheduler.running[0].status = 'loadingKv';
  harness.step();
  expect(core.hasWork).toBe(false);
});

it('shares one deadline among the masks of a step, and does not wait if another request is open', () => {
  const harness = createHarness();
  const timeoutsMs = [];
  function isReady(timeoutMs) {
    timeoutsMs.push(timeoutMs);
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, timeoutMs);
    return false;
  }
  const request = { ...constrainedOptions, choiceCount: 4, constraint: { getAllowedTokens: getCyclicTokens, isReady } };
  harness.submit(createPrompt(1, 20), request);
  harness.step(2);
  expect(timeoutsMs.length).toBeGreaterThanOrEqual(4);
  expect(timeoutsMs.splice(0).reduce((sum, timeoutMs) => sum + timeoutMs)).toBeLessThan(2 * MASK_WAIT_MS);
  harness.submit(createPrompt(2, 20), { maxTokens: 20 });
  harness.submit(createPrompt(3, 20), request);
  harness.step(5);
  expect(Math.max(...timeoutsMs)).toBe(0);
});

it.each([
  ['throws', (outputTokens) => (outputTokens.length < 3 ? [1] : outputTokens.missing()), 'engine_failed'],
  ['allows nothing', () => [], 'invalid_request'],
])('fails only the request whose matcher %s', (_, getAllowedTokens, code) => {
  const harness = createHarness();
  const failing = harness.submit(createPrompt(1, 20), { choiceCount: 2, constraint: { getAllowedTokens } });
  const other = harness.runRequest(createPrompt(1, 20));
  expect(failing.failureCode).toBe(code);
  harness.assertMatchesReference(other);
});
