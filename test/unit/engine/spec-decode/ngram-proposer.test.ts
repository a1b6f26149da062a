import { describe, expect, it } from 'vitest';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { createHarness, createPrompt } from '../../../support/engine/harness.ts';
import { createHashedLogits } from '../../../support/fake-runner.ts';

const createSpeculativeHarness = (runnerOptions) => createHarness(runnerOptions, { speculation: true });

/** A model that copies the token 200 positions back wherever `shouldCopy(position)` is true. */
const createCopyModel = (shouldCopy) => (hash, context) => {
  const logits = createHashedLogits(hash, 32);
  if (shouldCopy(context.length)) logits[context.at(-200)] += 12;
  return logits;
};

describe('NgramProposer', () => {
  it.each([0, 1])(
    'copies edited text in a third of the steps, with identical events, at temperature %i',
    (temperature) => {
      const runner = { getLogits: createCopyModel((position) => position % 50 !== 0) };
      const options = { maxTokens: 190, topLogprobs: 2, sampling: { temperature, presencePenalty: 0.1 } };
      const harness = createSpeculativeHarness(runner);
      const { events } = harness.runRequest(createPrompt(1, 200), options);
      expect(events).toEqual(createHarness(runner).runRequest(createPrompt(1, 200), options).events);
      const { steps, draftedTokens, acceptedDraftTokens } = harness.engine.getStats();
      expect(steps).toBeLessThan(190 / 3);
      expect(draftedTokens).toBeGreaterThan(acceptedDraftTokens);
    },
  );

  it('drafts from an earlier output in the same scope only', () => {
    const harness = createSpeculativeHarness({ vocabularySize: 1000 });
    const countSteps = (cacheScope) => {
      const initialStepCount = harness.batches.length;
      harness.assertMatchesReference(harness.runRequest(createPrompt(1, 20), { cacheScope, maxTokens: 100 }));
      return harness.batches.length - initialStepCount;
    };
    expect([countSteps('a'), countSteps('b')]).toEqual([100, 100]);
    expect(countSteps('a')).toBeLessThan(25);
  });

  it('stops drafting while matches are coincidental, and restarts when the model copies', () => {
    const getCopyLogits = createCopyModel((position) => position >= 1500);
    // With eight possible tokens, nearly every trigram has occurred before and predicts nothing.
    const harness = createSpeculativeHarness({
      getLogits: (hash, context) => getCopyLogits(hash, context).fill(-9, 8),
    });
    const result = harness.submit(createSeededRandom(1).nextTokens(1000, 8), { maxTokens: 700 });
    while (result.tokens[0].length < 500) harness.step();
    const { draftedTokens, acceptedDraftTokens } = harness.engine.getStats();
    expect(draftedTokens - acceptedDraftTokens).toBeLessThan(0.15 * 500);
    harness.drain();
    expect(harness.engine.getStats().acceptedDraftTokens - acceptedDraftTokens).toBeGreaterThan(150);
  });

  it('drafts fewer tokens per sequence in a larger batch', () => {
    const getDraftedTokensPerSequence = (sequenceCount) => {
      const limits = { maxBatchTokens: 512, maxBatchSequences: 256, maxLogitsRows: 256, pageSize: 64 };
      const harness = createSpeculativeHarness({
        ...limits,
        getLogits: createCopyModel((position) => position % 10 !== 0),
      });
      harness.runRequest(createPrompt(1, 200), { maxTokens: 0 });
      const createUniquePrompt = (seed) => [...createPrompt(1, 200), seed % 32, seed >> 5];
      for (let seed = 0; seed < sequenceCount; seed++) harness.submit(createUniquePrompt(seed), { maxTokens: 30 });
      harness.drain();
      return harness.engine.getStats().draftedTokens / sequenceCount;
    };
    expect(getDraftedTokensPerSequence(64)).toBeLessThan(getDraftedTokensPerSequence(1) / 4);
  });
});
