import { afterAll, beforeAll, describe, expect, test, vi } from 'vitest';
import {
  computeLogits,
  createPageAllocator,
  getPageListLayout,
  logSoftmax,
} from '../../../bench/support/drive-runner.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';
import { createEngineRequest, startLocalEngine, trackRequest } from '../../support/local-engine.ts';
import { runServe } from '../../support/serve-process.ts';
import { readRecordedLogits, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const LOGPROB_BOUND = 0.1;
const PAGE_SIZE = 256;

// A GPU is not batch-invariant, so each output is compared with a cold f32 run on the CPU.
describe.each(['qwen3', 'gemma3', 'gpt2'])('%s through the engine on WebGPU', (name) => {
  const recordedTokens = [...readRecordedLogits(name).tokens];
  const prompt = recordedTokens.slice(0, PAGE_SIZE + 40);
  const createSuffix = (seed, length) => Array.from({ length }, (_, i) => (recordedTokens[i] + 1 + seed) % 300);
  let cpuRunner;
  let runner;
  let engine;
  let runSpy;

  beforeAll(() => {
    const directory = writeTinyCheckpoint(name);
    cpuRunner = loadRunner({ directory, device: 'cpu', dtype: 'f32', kvTokens: 1024 }).runner;
    ({ runner } = loadRunner({ directory, device: 'webgpu', kvTokens: 7 * PAGE_SIZE }));
    runSpy = vi.spyOn(runner, 'submit');
    engine = startLocalEngine(runner);
  });
  afterAll(async () => {
    await engine.close();
    cpuRunner.close();
  });

  async function generateAndCheck(promptTokenIds, maxTokens = 6) {
    const result = await trackRequest(engine, createEngineRequest(promptTokenIds, { maxTokens, topLogprobs: 1 })).done;
    const [sampled] = result.tokens;
    expect(sampled, result.failure).toHaveLength(maxTokens);
    const allTokens = Int32Array.from([...promptTokenIds, ...sampled]);
    const reference = computeLogits(cpuRunner, allTokens, createPageAllocator(cpuRunner)(allTokens.length)).slice(
      promptTokenIds.length - 1,
    );
    for (const [index, token] of sampled.entries()) {
      const expected = logSoftmax(reference[index]);
      expect(Math.abs(result.logprobs[0][index].logprob - expected[token])).toBeLessThan(LOGPROB_BOUND);
      expect(Math.max(...expected) - expected[token]).toBeLessThan(LOGPROB_BOUND);
    }
    return result;
  }

  test('cold, then warm', async () => {
    expect((await generateAndCheck(prompt)).cachedTokens).toBe(0);
    expect((await generateAndCheck(prompt)).cachedTokens).toBe(prompt.length - 1);
  });

  test('with a partial hit, which copies the block and leaves the original unchanged', async () => {
    await generateAndCheck(prompt);
    runSpy.mockClear();
    const sharedLength = PAGE_SIZE + 13;
    const fork = [...prompt.slice(0, sharedLength), (prompt[sharedLength] + 1) % 300, ...createSuffix(1, 20)];
    expect((await generateAndCheck(fork)).cachedTokens).toBe(sharedLength);
    const { blockPageCount } = getPageListLayout(runner.limits);
    expect(runSpy.mock.calls.flatMap(([schedulerOutput]) => schedulerOutput.pageCopies)).toHaveLength(blockPageCount);
    expect((await generateAndCheck(prompt)).cachedTokens).toBe(prompt.length - 1);
  });

  test('in a batch', async () => {
    await generateAndCheck(prompt);
    runSpy.mockClear();
    const forks = [3, 90, 20].map((length, seed) => [...prompt, ...createSuffix(10 + seed, length)]);
    const results = await Promise.all([...forks, createSuffix(20, 70)].map((tokens) => generateAndCheck(tokens)));
    for (const result of results.slice(0, -1)) expect(result.cachedTokens).toBeGreaterThanOrEqual(prompt.length);
    expect(Math.max(...runSpy.mock.calls.map(([schedulerOutput]) => schedulerOutput.sequences.length))).toBeGreaterThan(
      1,
    );
  });

  test('when preempted', async () => {
    const before = engine.getStats().preemptions;
    // Each fits in a page of its own at first, and then they all need another.
    const forks = [30, 31, 32, 33, 34].map((seed) => [...prompt.slice(0, PAGE_SIZE - 6), ...createSuffix(seed, 3)]);
    await Promise.all(forks.map((tokens) => generateAndCheck(tokens, 10)));
    expect(engine.getStats().preemptions).toBeGreaterThan(before);
  });
});

test('reprise serve --device webgpu serves a request, reuses its prompt and exits', async () => {
  const server = runServe([writeTinyCheckpoint('gpt2'), '--device', 'webgpu', '--port', '0', '--kv-tokens', '2048']);
  const { client } = await server.waitUntilReady();
  expect(server.output.stdout).toContain('webgpu, f16');
  const requestCompletion = () =>
    client.completions.create({ model: 'any', prompt: 'Once upon a time', max_tokens: 4 });
  await requestCompletion();
  const { usage } = await requestCompletion();
  expect(usage.prompt_tokens_details.cached_tokens).toBe(usage.prompt_tokens - 1);
  server.child.kill('SIGTERM');
  expect((await server.exited).status).toBe(0);
});

test('without a Vulkan driver, start-up fails with an explanation', async () => {
  const flags = [writeTinyCheckpoint('gpt2'), '--device', 'webgpu', '--port', '0'];
  const { status, stderr } = await runServe(flags, { VK_DRIVER_FILES: '/dev/null' }).exited;
  expect(status).toBe(1);
  expect(stderr).toContain('WebGPU found no GPU');
});
