import assert from 'node:assert/strict';
import { getFirstWindowBlock, getMaxSequenceLength } from '../../../src/common/cache-groups.ts';
import { createFakeRunner } from '../fake-runner.ts';
import { createEngineRequest, startLocalEngine, trackRequest } from '../local-engine.ts';
import { createAsynchronousRunner } from './asynchronous-runner.ts';
import { checkCacheInvariants, createSeededRandom } from './cache-checks.ts';
import { fillBitmask } from './fake-grammar.ts';
import { createLivenessChecker } from './liveness-checker.ts';

/** Prompts with different seeds below 32 have no common prefix. */
export const createPrompt = (seed, length) => [seed % 32, ...createSeededRandom(seed).nextTokens(length - 1, 32)];

/** The output of one choice without a scheduler, cache, batching or speculative decoding. */
export const generateReferenceTokens = (...args) => generateReference(...args).tokens;

function createReferenceRunner({ limits, getLogits, candidateCount }) {
  const pageSize = getMaxSequenceLength(limits, limits.pageCount, limits.maxModelLength);
  return createFakeRunner({ ...limits, pageSize, pageCount: 1, cacheGroups: undefined, getLogits, candidateCount });
}

function computeReferencePromptLogprobs(model, { promptTokenIds: tokens, topLogprobs = 0 }) {
  const runner = createReferenceRunner(model);
  const rowCount = tokens.length - 1;
  const sequence = { tokens, position: 0, pages: [0], logitsRowCount: tokens.length, temperature: 1 };
  runner.submit({ pageCopies: [], sequences: [sequence] });
  runner.sample([{ firstRow: 0, rowCount, tokens, position: 1, params: undefined, topLogprobs }]);
  return Array.from({ length: rowCount }, (_, index) => runner.collect().getLogprobs(index));
}

function generateReference(model, request, choice) {
  const runner = createReferenceRunner(model);
  const { pageSize: maxLength, vocabularySize } = runner.limits;
  const { sampling, promptTokenIds, minTokens, stopTokenIds, topLogprobs, constraint } = request;
  const params = { ...sampling, choice, promptLength: promptTokenIds.length, minTokens, stopTokenIds };
  const temperature = request.sampling.temperature || 1;
  const [outputTokens, logprobs] = [[], []];
  let tokens = request.promptTokenIds;
  let position = 0;
  while (outputTokens.length < request.maxTokens && position + tokens.length < maxLength) {
    runner.submit({
      pageCopies: [],
      sequences: [{ tokens, position, pages: [0], logitsRowCount: 1, temperature }],
    });
    position += tokens.length;
    const context = Int32Array.from([...promptTokenIds, ...outputTokens]);
    const mask = new Uint32Array(Math.ceil(vocabularySize / 32));
    const masks = constraint && [fillBitmask(mask, constraint.getAllowedTokens(outputTokens, choice))];
    runner.sample([{ firstRow: 0, rowCount: 1, tokens: context, position, params, masks, topLogprobs }]);
    const output = runner.collect();
    tokens = [output.tokens[0]];
    if (topLogprobs !== undefined) logprobs.push(output.getLogprobs(0));
    outputTokens.push(tokens[0]);
    if (request.stopTokenIds.includes(tokens[0])) break;
  }
  return { tokens: outputTokens, logprobs };
}

function checkBatch({ sequences }, limits) {
  const sumBy = (getCount) => sequences.reduce((sum, sequence) => sum + getCount(sequence), 0);
  assert(sequences.length <= limits.maxBatchSequences);
  assert(sumBy(({ tokens }) => tokens.length) <= limits.maxBatchTokens);
  assert(sumBy(({ logitsRowCount }) => logitsRowCount) <= limits.maxLogitsRows);
  for (const {
    tokens,
    position,
    pages,
    window,
    logitsRowCount,
    temperature,
    sampledInputs,
    modelDraftLength,
  } of sequences) {
    assert(!modelDraftLength || (!sampledInputs && modelDraftLength === tokens.length - 1));
    assert.equal(
      window?.firstBlockIndex,
      window && getFirstWindowBlock(limits.cacheGroups.slidingWindow.windowSize, limits.pageSize, position),
    );
    assert(tokens.length > 0 && logitsRowCount <= tokens.length && temperature > 0);
    assert(position + tokens.length <= Math.min(pages.length * limits.pageSize, limits.maxModelLength));
  }
}

/**
 * An engine on a fake runner that is stepped manually, with an invariant check after every step. Each step advances
 * `nowMs` by `getStepMs(batch)`. `wallMs`, the clock for lease expiry, changes only when a test sets it.
 * Setting `failNextStep` makes the runner throw once. With `isAsynchronous`, the runner is `createAsynchronousRunner`, and
 * `failNextStep` names the method that throws.
 */
export function createHarness({ getStepMs = () => 10, getHostMs, ...runnerOptions } = {}, engineOptions = {}) {
  /** Returns `failNextStep`. */
  function recordBatch(batch) {
    const { failNextStep } = harness;
    harness.failNextStep = false;
    harness.batches.push(batch);
    try {
      checkBatch(batch, runner.limits);
    } catch (error) {
      // `EngineCore` would handle a thrown error as a model failure.
      harness.batchError = error;
    }
    return failNextStep;
  }
  function runSynchronousStep(batch) {
    harness.nowMs += getStepMs(batch);
    if (recordBatch(batch)) throw new Error('out of memory');
  }
  const harness = { batches: [], nowMs: 0, wallMs: 0, failNextStep: false };
  const runner = runnerOptions.isAsynchronous
    ? createAsynchronousRunner({ ...runnerOptions, clock: harness, getStepMs, getHostMs, onStep: recordBatch })
    : createFakeRunner({ ...runnerOptions, onStep: runSynchronousStep });
  const engine = startLocalEngine(runner, {
    ...engineOptions,
    manual: true,
    nowMs: () => harness.nowMs,
    wallMs: () => harness.wallMs,
  });
  const { core, kvCache } = engine;
  const model = { ...runnerOptions, limits: runner.limits };
  const checkLiveness = createLivenessChecker(engine);
  return Object.assign(harness, {
    engine,
    runner,
    submit: (prompt, options) => trackRequest(engine, createEngineRequest(prompt, options)),
    step(count = 1) {
      for (let index = 0; index < count; index++) {
        checkLiveness(() => engine.step());
        assert.ifError(harness.batchError);
        harness.leaves = checkCacheInvariants(kvCache.getInternalsForTesting(), core.scheduler.running, runner);
      }
    },
    /** Steps, and waits for holds, until the engine is idle. Checks that no page is referenced or reserved. */
    drain() {
      let steps = 0;
      do {
        const { heldCount, holdExpiryMs } = core.scheduler.waiting;
        if (!core.hasWork && heldCount > 0) harness.nowMs = Math.max(harness.nowMs, holdExpiryMs);
        harness.step();
      } while ((core.hasWork || core.scheduler.waiting.heldCount > 0) && ++steps < 5000);
      const { reservations, reservationsByTarget, deferredLeaves } = kvCache.reservations;
      assert.deepEqual([reservations.size, reservationsByTarget.size, deferredLeaves.length], [0, 0, 0]);
      const { activePages, cachedPages, freePages, runningSequences, waitingSequences } = engine.getStats();
      assert(!core.hasWork, 'the engine did not become idle');
      assert.deepEqual([activePages, runningSequences, waitingSequences], [0, 0, 0]);
      assert.equal(cachedPages + freePages, runner.limits.pageCount);
    },
    runRequest(prompt, options) {
      const result = harness.submit(prompt, options);
      harness.drain();
      return result;
    },
    /** Calls an asynchronous engine method, and steps so that its promise settles. */
    callEngine(method, ...args) {
      const promise = engine[method](...args);
      harness.drain();
      return promise;
    },
    getReference: (request, choice = 0) => generateReference(model, request, choice),
    getReferencePromptLogprobs: (request) => computeReferencePromptLogprobs(model, request),
    getReferenceTokens: (request, choice) => harness.getReference(request, choice).tokens,
    assertMatchesReference(...results) {
      for (const { request, tokens } of results) {
        assert.deepEqual(
          tokens,
          Array.from(tokens.keys(), (choice) => harness.getReferenceTokens(request, choice)),
        );
      }
    },
  });
}
