import { CPU_COST_MODEL } from '../../../src/runner/step-cost.ts';

/** More tokens are nearly free, as in a small batch on a GPU. */
export const FLAT_COST_MODEL = {
  points: [
    { tokenCount: 0, cost: 7 },
    { tokenCount: 128, cost: 7.5 },
  ],
  minAcceptanceProbability: 0.1,
  draftPassFraction: 0.03,
};

/** Options of an asynchronous harness. A slow host makes overlapping draft tokens faster than draining them. */
export function createRandomDevice(random) {
  const hostDurationsMs = random.pick([[0.01], [0.01, 0.3, 2], [0.5, 1], [0.5, 200]]);
  const stepDurationsMs = random.pick([[1], [1, 1, 400], [8, 9]]);
  return {
    isAsynchronous: true,
    maxModelDraftLength: random.pick([0, 0, 0, 2]),
    costModel: random.pick([CPU_COST_MODEL, FLAT_COST_MODEL, FLAT_COST_MODEL]),
    getStepMs: () => random.pick(stepDurationsMs),
    getHostMs: () => random.pick(hostDurationsMs),
  };
}

/** For `fake-grammar.ts`. It excludes one of four tokens, and its masks are sometimes late. */
export function createRandomConstraint(random) {
  let failedPollCount = 0;
  return {
    getAllowedTokens: (outputTokens, choice) => {
      const excludedToken = ((outputTokens.at(-1) ?? 0) + choice + 1) % 4;
      return [0, 1, 2, 3].filter((token) => token !== excludedToken);
    },
    isReady() {
      failedPollCount = failedPollCount < 5 && random.isOneIn(2) ? failedPollCount + 1 : 0;
      return failedPollCount === 0;
    },
  };
}

/** Counts in `coverage` the events that only overlapped steps have. */
export function addOverlapCoverage({ engine: { core, kvCache } }, coverage) {
  const { scheduler, outputProcessor } = core;
  const count = (name, isReached) => {
    coverage[name] = (coverage[name] ?? 0) + Number(Boolean(isReached));
  };
  const observe = (target, method, onCall) => {
    const original = target[method].bind(target);
    target[method] = (...args) => {
      const onReturn = onCall(...args);
      const result = original(...args);
      onReturn?.(result);
      return result;
    };
  };
  observe(outputProcessor, 'processEntry', (entry) => {
    const { sequence, sampledInputCount } = entry;
    const { inFlightEntry: nextEntry, hasOutputTokens, request } = sequence;
    const nextEnd = nextEntry?.end;
    count('lateMasks', entry.isMaskLate && sampledInputCount > 0);
    count('modelDrafts', entry.modelDraftLength > 0);
    count('overlappedChunks', nextEntry && entry.end < sequence.length);
    count('overlappedForks', nextEntry?.sampledInputCount && !hasOutputTokens && request.openChoices.size > 1);
    count('overlappedPromptLogprobs', nextEntry && entry.promptSampleCount > 0);
    count('recomputedDrafts', sampledInputCount > 1);
    count('draftsAfterSamples', sampledInputCount > 0 && entry.draftLength > 0);
    return () => {
      count('surplusRows', nextEntry && sequence.status === 'finished');
      count('discardedRows', nextEntry?.end < nextEnd);
    };
  });
  observe(outputProcessor, 'abortRequest', (id) => {
    count(
      'abortsInFlight',
      outputProcessor.requests.get(id)?.sequences.some(({ inFlightEntry }) => inFlightEntry),
    );
  });
  observe(scheduler, 'tryPreempt', (victim) => count('deferredPreemptions', victim.inFlightEntry));
  observe(
    scheduler,
    'allocateOrPreempt',
    (sequence) => (result) => count('skippedForPages', !result && sequence.inFlightEntry),
  );
  observe(kvCache, 'reset', () =>
    count(
      'resetsInFlight',
      scheduler.running.some(({ inFlightEntry }) => inFlightEntry),
    ),
  );
}
