import type { Runner, RunnerLimits, ScheduledSequence, StepCostModel } from './runner.ts';

/** In units of one token. Reading the weights costs about as much as computing 12 tokens. */
export const CPU_COST_MODEL: StepCostModel = {
  points: [
    { tokenCount: 0, cost: 12 },
    { tokenCount: 1, cost: 13 },
  ],
  minAcceptanceProbability: 0.25,
};

const MEASURED_TOKEN_COUNTS = [1, 4, 16, 32, 64, 128, 256, 512];
/** A decode token and a typical draft. */
const MEASURED_SEQUENCE_TOKENS = 4;
const ROUND_COUNT = 3;
/** Where more tokens are free, this still avoids the host's work for drafts that are rarely accepted. */
const MIN_MEASURED_ACCEPTANCE_PROBABILITY = 0.1;

/** Times steps of several sizes, in milliseconds. They overwrite pages, so the pool must not be in use. */
export function measureCostModel(runner: Runner, getTimeMs = () => performance.now()): StepCostModel {
  const { maxBatchTokens, maxBatchSequences, maxLogitsRows, maxModelLength, costModel } = runner.limits;
  const sequenceTokens = Math.min(MEASURED_SEQUENCE_TOKENS, maxModelLength);
  const maxTokenCount = Math.min(maxBatchTokens, maxLogitsRows, maxBatchSequences * sequenceTokens);
  const tokenCounts = new Set(MEASURED_TOKEN_COUNTS.map((tokenCount) => Math.min(tokenCount, maxTokenCount)));
  if (tokenCounts.size < 2) return costModel;
  let cost = Number.EPSILON;
  const points = [...tokenCounts].map((tokenCount) => {
    const sequences = createSequences(runner.limits, tokenCount, sequenceTokens);
    const durationsMs = Array.from({ length: ROUND_COUNT }, () => {
      const startMs = getTimeMs();
      runner.submit({ pageCopies: [], sequences });
      runner.sample([]);
      runner.collect();
      return getTimeMs() - startMs;
    });
    // Noise must not make a larger step look cheaper.
    cost = Math.max(cost, Math.min(...durationsMs));
    return { tokenCount, cost };
  });
  return { ...costModel, points, minAcceptanceProbability: MIN_MEASURED_ACCEPTANCE_PROBABILITY };
}

/** Sequences that write a state after each token, as drafts do. Their tokens differ, so they select different experts. */
function createSequences(limits: RunnerLimits, tokenCount: number, sequenceTokens: number): ScheduledSequence[] {
  const { slidingWindow, recurrent } = limits.cacheGroups ?? {};
  let nextPage = 0;
  const takePages = (length: number) => Array.from({ length }, () => nextPage++ % limits.pageCount);
  const allTokens = new Int32Array(tokenCount).map((_, index) => (7919 * (index + 1)) % limits.vocabularySize);
  return Array.from({ length: Math.ceil(tokenCount / sequenceTokens) }, (_, index) => {
    const tokens = allTokens.subarray(index * sequenceTokens, (index + 1) * sequenceTokens);
    return {
      tokens,
      position: 0,
      pages: takePages(1),
      window: slidingWindow && { firstBlockIndex: 0, blocks: [{ pages: takePages(slidingWindow.pagesPerBlock) }] },
      recurrent: recurrent && {
        initialPages: undefined,
        outputs: Array.from(tokens, (_, offset) => ({
          position: offset + 1,
          pages: takePages(recurrent.pagesPerState),
        })),
      },
      logitsRowCount: tokens.length,
      temperature: 1,
    };
  });
}
