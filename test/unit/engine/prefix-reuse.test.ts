import { describe, expect, it } from 'vitest';
import { createHarness, createPrompt } from '../../support/engine/harness.ts';
import { createHashedLogits } from '../../support/fake-runner.ts';

const submitBurst = (harness, prefix) =>
  Array.from({ length: 8 }, (_, seed) => harness.submit([...prefix, ...createPrompt(seed, 10)]));

describe('concurrent requests', () => {
  it('prefill a shared uncached prefix once, and share its pages', () => {
    const harness = createHarness();
    const results = submitBurst(harness, createPrompt(9, 2003));
    harness.drain();
    harness.assertMatchesReference(...results);
    expect(harness.engine.getStats().computedTokens).toBe(2003 + 8 * 10);
    expect(results.map((result) => result.cachedTokens)).toEqual([0, ...Array(7).fill(2003)]);
    const fullBatch = harness.batches.find(({ sequences }) => sequences.length === 8);
    expect(new Set(fullBatch.sequences.map(({ pages }) => pages[124])).size).toBe(1);
  });

  it('continue the shared prefill of a canceled request', () => {
    const harness = createHarness();
    const [leader, ...others] = submitBurst(harness, createPrompt(9, 2003));
    harness.step(7);
    leader.handle.cancel();
    harness.drain();
    harness.assertMatchesReference(...others);
    expect(harness.engine.getStats().computedTokens).toBe(2003 + 7 * 10);
  });

  it('reuse two interleaved chats in full, including their outputs', () => {
    const harness = createHarness();
    const chats = [createPrompt(1, 50), createPrompt(2, 50)];
    for (let turn = 0; turn < 4; turn++) {
      for (const chat of chats) {
        const result = harness.runRequest(chat);
        harness.assertMatchesReference(result);
        // The last token of the previous output has no KV.
        expect(result.cachedTokens).toBe(turn === 0 ? 0 : chat.length - 5 - 1);
        chat.push(...result.tokens[0], ...createPrompt(turn, 5));
        harness.runRequest(createPrompt(10 + turn, 9));
      }
    }
  });

  it('share no prefix across scopes, whether finished or running', () => {
    const harness = createHarness();
    const prompt = createPrompt(1, 300);
    const concurrent = ['a', 'b'].map((cacheScope) => harness.submit(prompt, { cacheScope }));
    harness.drain();
    const later = ['a', 'c'].map((cacheScope) => harness.runRequest(prompt, { cacheScope }));
    expect([...concurrent, ...later].map((result) => result.cachedTokens)).toEqual([0, 0, 299, 0]);
  });

  it('finish after a reset without reinserting their prefixes', async () => {
    const harness = createHarness();
    const result = harness.submit(createPrompt(1, 100));
    harness.step(2);
    const reset = harness.engine.resetCache();
    harness.drain();
    await reset;
    harness.assertMatchesReference(result);
    expect(harness.engine.getStats().cachedPages).toBe(0);
  });
});

describe('incomplete steps', () => {
  it.each([0, 1, 2, 3].flatMap((chunks) => ['abort', 'failure'].map((fault) => [fault, chunks])))(
    'cache only committed tokens after %s at chunk %i',
    (fault, chunks) => {
      const harness = createHarness({ pageCount: 10, maxBatchTokens: 30 });
      harness.runRequest(createPrompt(2, 150));
      const first = harness.submit(createPrompt(1, 100));
      harness.step(chunks);
      if (fault === 'abort') first.handle.cancel();
      else harness.failNextStep = true;
      harness.drain();
      expect(first.failure).toBe(fault === 'abort' ? undefined : 'The model failed: out of memory');
      const retry = harness.runRequest(createPrompt(1, 100));
      expect(retry.cachedTokens).toBe(30 * chunks);
      harness.assertMatchesReference(retry);
    },
  );

  it('fail only the request whose logits are not finite', () => {
    const getLogits = (hash, context) => createHashedLogits(hash, 32).fill(Number.NaN, context[0] === 1 ? 5 : 32);
    const harness = createHarness({ getLogits });
    const [failing, healthy] = [1, 2].map((seed) => harness.submit(createPrompt(seed, 20)));
    harness.drain();
    expect(failing.events.map(({ type }) => type)).toEqual(['started', 'failed']);
    harness.assertMatchesReference(healthy);
  });
});

describe('several choices', () => {
  const samplingOptions = { choiceCount: 4, sampling: { temperature: 1, seed: 7 } };

  it.each([true, false])(
    'differ from each other, are reproducible and share one prefill (prefixCache: %s)',
    (prefixCache) => {
      const harness = createHarness({}, { prefixCache });
      const result = harness.runRequest(createPrompt(1, 203), samplingOptions);
      harness.assertMatchesReference(result);
      expect(new Set(result.tokens.map(String)).size).toBe(4);
      expect(harness.engine.getStats()).toMatchObject({ promptTokens: 203, reusedTokens: 0, computedTokens: 203 });
      expect(harness.runRequest(createPrompt(1, 203), samplingOptions)).toMatchObject({
        tokens: result.tokens,
        cachedTokens: prefixCache ? 202 : 0,
      });
    },
  );

  it('all equal a single choice when greedy', () => {
    const harness = createHarness();
    const { tokens } = harness.runRequest(createPrompt(1, 21), { choiceCount: 4, maxTokens: 40 });
    expect(tokens).toEqual(Array(4).fill(harness.runRequest(createPrompt(1, 21), { maxTokens: 40 }).tokens[0]));
  });

  it('continue when the first is canceled during prefill', () => {
    const harness = createHarness();
    const result = harness.submit(createPrompt(1, 203), samplingOptions);
    harness.step();
    result.handle.cancel(0);
    harness.drain();
    expect(result.tokens).toEqual([
      [],
      ...[1, 2, 3].map((choice) => harness.getReferenceTokens(result.request, choice)),
    ]);
  });
});

describe('prompt logprobs', () => {
  it.each([0, 3])('are identical with a warm and a cold cache, with maxTokens %i', (maxTokens) => {
    const options = { includePromptLogprobs: true, topLogprobs: 5, maxTokens };
    const harness = createHarness({ maxLogitsRows: 7 });
    harness.runRequest(createPrompt(1, 70));
    const warm = harness.runRequest(createPrompt(1, 70), options);
    expect(warm).toMatchObject({ cachedTokens: 0, reasons: ['length'] });
    expect(warm.promptLogprobs).toHaveLength(69);
    const cold = createHarness().runRequest(createPrompt(1, 70), options);
    const repeated = harness.runRequest(createPrompt(1, 70), options);
    expect([warm.started.missingLogprobsTokens, repeated.cachedTokens]).toEqual([69, 69]);
    for (const { events } of [warm, repeated]) expect(events.slice(1)).toEqual(cold.events.slice(1));
  });

  const scoring = { includePromptLogprobs: true, topLogprobs: 2, maxTokens: 0 };

  it.each([{}, { isAsynchronous: true }, { cacheGroups: { hasFullAttention: true, recurrent: { pagesPerState: 1 } } }])(
    'compute a context once for endings that arrive together, with %j',
    (runnerOptions) => {
      const harness = createHarness(runnerOptions);
      const results = [1, 2, 3, 4].map((token) => harness.submit([...createPrompt(1, 150), token, 7, 7], scoring));
      harness.drain();
      // The last token of the context gives the logprob of an ending's first token.
      expect(results.map(({ cachedTokens }) => cachedTokens)).toEqual([0, 149, 149, 149]);
      for (const { request, promptLogprobs } of results)
        expect(promptLogprobs).toEqual(harness.getReferencePromptLogprobs(request));
    },
  );

  it('are reused with as many alternatives or fewer, by the same tenant, until the cache is reset', async () => {
    const harness = createHarness();
    const countCached = (options) => {
      const { request, promptLogprobs, cachedTokens } = harness.runRequest(createPrompt(1, 40), {
        ...scoring,
        ...options,
      });
      expect(promptLogprobs).toEqual(harness.getReferencePromptLogprobs(request));
      return cachedTokens;
    };
    expect([2, 1, 5, 2, 5].map((topLogprobs) => countCached({ topLogprobs }))).toEqual([0, 39, 0, 39, 39]);
    expect(countCached({ tenant: 'other' })).toBe(0);
    await harness.callEngine('resetCache');
    harness.runRequest(createPrompt(1, 40));
    expect(countCached({})).toBe(0);
  });

  it('equal the logprobs that the same tokens had when they were sampled', () => {
    const harness = createHarness({ candidateCount: 3 });
    const generated = harness.runRequest(createPrompt(1, 5), {
      topLogprobs: 2,
      maxTokens: 20,
      sampling: { temperature: 2 },
    });
    const echoed = harness.runRequest([...createPrompt(1, 5), ...generated.tokens[0]], {
      includePromptLogprobs: true,
      topLogprobs: 2,
    });
    expect(echoed.promptLogprobs.slice(4)).toEqual(generated.logprobs[0]);
  });
});
