import { describe, expect, it } from 'vitest';
import { RequestState } from '../../../../src/engine/request-state.ts';
import { Batch } from '../../../../src/engine/scheduler/batch.ts';
import { Sequence } from '../../../../src/engine/sequence.ts';
import { DraftPlanner } from '../../../../src/engine/spec-decode/draft-planner.ts';
import { KvCacheManager } from '../../../../src/kv-cache/kv-cache-manager.ts';
import { CPU_COST_MODEL, measureCostModel } from '../../../../src/runner/step-cost.ts';
import { createFakeRunner } from '../../../support/fake-runner.ts';
import { createEngineRequest } from '../../../support/local-engine.ts';

/** Memory-bound up to 128 tokens, and compute-bound above. */
const getGpuStepMs = (tokenCount) => 7 * Math.max(1, tokenCount / 128);
const GPU_COST_MODEL = {
  points: [1, 128, 512].map((tokenCount) => ({ tokenCount, cost: getGpuStepMs(tokenCount) })),
  minAcceptanceProbability: 0.1,
};
const LIMITS = {
  vocabularySize: 1000,
  pageCount: 4096,
  maxBatchTokens: 512,
  maxBatchSequences: 512,
  maxLogitsRows: 512,
};
const createRange = (length) => [...Array(length).keys()];
const UNIQUE_TOKENS = createRange(40);
const createRepeat = (matchLength) => [...UNIQUE_TOKENS, ...createRange(matchLength)];

/** Decoding sequences, each of which has its last token to compute. */
function createDecodeBatch(contexts, overrides) {
  const { limits } = createFakeRunner({ ...LIMITS, ...overrides });
  const kvCache = new KvCacheManager({ ...limits, cacheGroups: undefined }, { prefixCache: false });
  const planner = new DraftPlanner(kvCache, limits);
  const sequences = contexts.map((context, id) => {
    const params = createEngineRequest(context.slice(0, -1), { maxTokens: 2000 });
    const sequence = new Sequence(new RequestState(id, params, '', undefined, 0));
    sequence.status = 'running';
    sequence.allocation = kvCache.allocate(sequence.toAllocationRequest());
    sequence.appendToken(context.at(-1));
    return sequence;
  });
  const planStep = () => {
    const batch = new Batch(limits);
    for (const sequence of sequences) {
      kvCache.growAllocation(sequence.allocation, sequence.length);
      kvCache.commit(sequence.allocation, sequence.tokens, sequence.length - 1);
      batch.addSequence(sequence);
    }
    planner.addDrafts(batch, sequences.length);
    return batch.entries.map(({ sequence, end, modelDraftLength }) => ({
      length: end - sequence.length,
      modelDraftLength,
    }));
  };
  return { sequences, planStep };
}

const getDraftLengths = (contexts, overrides) =>
  createDecodeBatch(contexts, overrides)
    .planStep()
    .map(({ length }) => length);
const sum = (values) => values.reduce((total, value) => total + value, 0);

describe('DraftPlanner', () => {
  it('fills the tokens that are free on a GPU, and stops as the batch fills', () => {
    const countDraftTokens = (sequenceCount, costModel) =>
      sum(getDraftLengths(Array(sequenceCount).fill(createRepeat(20)), { costModel }));
    expect([1, 32, 100, 128, 256].map((count) => countDraftTokens(count, GPU_COST_MODEL))).toEqual([15, 96, 28, 0, 0]);
    expect(countDraftTokens(100, CPU_COST_MODEL)).toBe(0);
  });

  it('gives scarce tokens to the likeliest drafts, wherever they are in the batch', () => {
    const contexts = [...Array(123).fill(createRepeat(3)), createRepeat(20)];
    expect(getDraftLengths(contexts, { costModel: GPU_COST_MODEL })).toEqual([...Array(123).fill(0), 4]);
  });

  it('limits the recurrent states of drafts to a sixteenth of the pool', () => {
    const cacheGroups = { hasFullAttention: true, recurrent: { pagesPerState: 32 } };
    expect(sum(getDraftLengths(Array(4).fill(createRepeat(20)), { costModel: GPU_COST_MODEL, cacheGroups }))).toBe(8);
  });

  const withHead = (draftPassFraction) => ({
    maxModelDraftLength: 4,
    costModel: { ...GPU_COST_MODEL, draftPassFraction },
  });

  it('uses the MTP head unless lookup predicts more', () => {
    expect(createDecodeBatch([UNIQUE_TOKENS, createRepeat(20)], withHead(0.01)).planStep()).toEqual([
      { length: 4, modelDraftLength: 4 },
      { length: 15, modelDraftLength: 0 },
    ]);
  });

  it('runs fewer passes of a more expensive head', () => {
    expect([0.05, 0.3, 1].flatMap((fraction) => getDraftLengths([UNIQUE_TOKENS], withHead(fraction)))).toEqual([
      4, 2, 0,
    ]);
  });

  it('rarely runs a head that is wrong, and returns to it once it is right', () => {
    const { sequences, planStep } = createDecodeBatch([UNIQUE_TOKENS], withHead(0.3));
    const [sequence] = sequences;
    const runSteps = (stepCount, isAccepted) =>
      createRange(stepCount).map(() => {
        const [{ length }] = planStep();
        for (let index = 0; index <= (isAccepted ? length : 0); index++) sequence.appendToken(sequence.length);
        return length;
      });
    expect(sum(runSteps(200, false))).toBeLessThan(60);
    expect(runSteps(60, true).at(-1)).toBe(4);
  });
});

describe('measureCostModel', () => {
  it('keeps the fastest round of each size, and never lowers the cost of a larger step', () => {
    let [nowMs, stepCount] = [0, 0];
    const runner = createFakeRunner({
      ...LIMITS,
      vocabularySize: 32,
      maxLogitsRows: 200,
      cacheGroups: {
        hasFullAttention: true,
        slidingWindow: { windowSize: 8, pagesPerBlock: 2 },
        recurrent: { pagesPerState: 2 },
      },
      onStep({ sequences }) {
        const tokenCount = sum(sequences.map(({ tokens }) => tokens.length));
        nowMs += getGpuStepMs(tokenCount) + (stepCount++ % 3 === 0 ? 50 : 0) - Number(tokenCount === 16);
      },
    });
    expect(measureCostModel(runner, () => nowMs).points).toEqual(
      [1, 4, 16, 32, 64, 128, 200].map((tokenCount) => ({ tokenCount, cost: getGpuStepMs(tokenCount) })),
    );
  });
});
