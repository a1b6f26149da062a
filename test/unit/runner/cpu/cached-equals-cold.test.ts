import { describe, expect, onTestFinished, test } from 'vitest';
import { loadRunner } from '../../../../src/runner/load-runner.ts';
import { createEngineRequest, startLocalEngine, trackRequest } from '../../../support/local-engine.ts';
import { selectSweep } from '../../../support/sweep.ts';
import { readRecordedLogits, TINY_MODELS, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

/** Between them, they have recurrent states, sparse attention, experts, windows, shared KV and quantized KV. */
const DEFAULT_VARIANTS = [
  ['qwen3_5', {}],
  ['qwen4_moe', {}],
  ['gemma4', {}],
  ['llama', { quantize: 'int8', kvDtype: 'int8' }],
];
const ALL_VARIANTS = [
  ...DEFAULT_VARIANTS,
  ...Object.keys(TINY_MODELS).map((name) => [name, {}]),
  ['qwen4', {}],
  ['granitemoe', {}],
  ['gpt_oss', {}],
  ['qwen2', { kvDtype: 'fp8' }],
  ['llama', { dtype: 'f32' }],
  ['llama', { quantize: 'int4' }],
  ['gpt2', { quantize: 'fp8' }],
];
const VARIANTS = selectSweep(DEFAULT_VARIANTS, ALL_VARIANTS);

/** Pools that hold all prompts, which end in their third block, but not a fourth block for every output. */
const PREEMPTION_SETTINGS = {
  mistral: { pageCount: 4, competitorCount: 2 },
  gemma3: { pageCount: 12 },
  gemma4: { pageCount: 9 },
  qwen3_5: { pageCount: 8 },
  qwen4: { pageCount: 8 },
  qwen4_moe: { pageCount: 10 },
  gpt_oss: { pageCount: 9 },
};

describe.each(VARIANTS)('logprobs of %s %j are bit-identical', (name, runnerOptions) => {
  const directory = writeTinyCheckpoint(name);
  const prompt = readRecordedLogits(name).tokens.slice(0, 370);
  const createRequest = (tokens, seed = 5) =>
    createEngineRequest(tokens, {
      maxTokens: 40,
      topLogprobs: 5,
      sampling: { temperature: 0.9, seed, presencePenalty: 0.2 },
    });
  const generate = async (engine, tokens = prompt) => trackRequest(engine, createRequest(tokens)).done;
  const createBranch = (sharedLength, token) => [...prompt.subarray(0, sharedLength), ...Array(20).fill(token)];

  function startEngine({ threads = 2, pageCount, ...options } = {}) {
    const { runner } = loadRunner({ directory, device: 'cpu', threads, kvTokens: 8192, ...runnerOptions });
    if (pageCount) runner.limits.pageCount = pageCount;
    const engine = startLocalEngine(runner, options);
    onTestFinished(() => engine.close());
    return engine;
  }

  let reference;
  async function expectSameAsCacheOff(result) {
    reference ??= await generate(startEngine({ prefixCache: false, threads: 1 }));
    expect(reference.logprobs[0]).toHaveLength(40);
    expect([result.tokens, result.logprobs]).toStrictEqual([reference.tokens, reference.logprobs]);
  }

  test('cold and warm, on two threads', async () => {
    const engine = startEngine();
    for (const cachedTokens of [0, prompt.length - 1]) {
      const result = await generate(engine);
      expect(result.cachedTokens).toBe(cachedTokens);
      await expectSameAsCacheOff(result);
    }
  });

  test('with a partial hit, at any offset in a page', async () => {
    const engine = startEngine();
    const { pageSize } = engine.limits;
    for (const sharedLength of [1, pageSize - 1, pageSize, pageSize + 1, 301]) {
      await engine.resetCache();
      const checkpointPositions = engine.limits.cacheGroups?.recurrent && [sharedLength];
      const branch = createBranch(sharedLength, prompt[sharedLength] === 1 ? 2 : 1);
      await trackRequest(engine, { ...createRequest(branch), checkpointPositions }).done;
      const result = await generate(engine);
      expect(result.cachedTokens).toBe(sharedLength);
      await expectSameAsCacheOff(result);
    }
  });

  test('in a batch, with chunked prefill', async () => {
    const engine = startEngine({ maxBatchTokens: 53 });
    const otherRequests = [0, 100, 260, 300, 350].map((sharedLength, i) =>
      trackRequest(engine, createRequest(createBranch(sharedLength, i), i)),
    );
    const result = await generate(engine);
    await Promise.all(otherRequests.map(({ done }) => done));
    expect(result.cachedTokens).toBeGreaterThan(0);
    expect(engine.getStats().steps).toBeLessThan(3 * 40);
    await expectSameAsCacheOff(result);
  });

  test('after preemption', async () => {
    const { pageCount = 7, competitorCount = 1 } = PREEMPTION_SETTINGS[name] ?? {};
    const engine = startEngine({ pageCount });
    const competitors = Array.from({ length: competitorCount }, (_, index) =>
      trackRequest(engine, { ...createRequest(prompt.toReversed().fill(1, 0, index)), maxTokens: 300 }),
    );
    const result = await generate(engine);
    await Promise.all(competitors.map(({ done }) => done));
    expect(engine.getStats().preemptions).toBeGreaterThan(0);
    expect(engine.getStats().computedTokens).toBeGreaterThan((competitorCount + 1) * prompt.length);
    await expectSameAsCacheOff(result);
  });

  test('with speculative decoding', async () => {
    const engine = startEngine({ speculation: true });
    await generate(engine);
    const result = await generate(engine);
    expect(engine.getStats().acceptedDraftTokens).toBeGreaterThan(0);
    await expectSameAsCacheOff(result);
  });
});
