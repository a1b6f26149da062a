import { expect, test } from 'vitest';
import { readModelSpec } from '../../../../src/model/read-model-spec.ts';
import { loadRunner } from '../../../../src/runner/load-runner.ts';
import { DeviceLostError } from '../../../../src/runner/runner.ts';
import { createEngineRequest, startLocalEngine, trackRequest } from '../../../support/local-engine.ts';
import { createMockGpuRunner } from '../../../support/mock-gpu-runner.ts';
import { writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const createTokens = (seed, length) => Array.from({ length }, (_, i) => (seed * 31 + i * i * (seed + 3) + i) % 331);
const shared = createTokens(0, 505);
// They end at different times, and the long ones grow past the first bucket's 512 tokens while they decode.
const REQUESTS = [
  ...[1, 2, 3].map((seed) => createEngineRequest([...shared, ...createTokens(seed, seed)], { maxTokens: 8 * seed })),
  ...[4, 5, 6, 7].map((seed) => createEngineRequest(createTokens(seed, 10 * seed), { maxTokens: 6 * seed })),
  createEngineRequest(createTokens(8, 1), { maxTokens: 50, sampling: { temperature: 1.5, seed: 5 } }),
  createEngineRequest(createTokens(9, 200), { maxTokens: 2, includePromptLogprobs: true }),
].map((request) => ({ ...request, topLogprobs: 3 }));

const LIMITS = { pageCount: 128, maxBatchTokens: 400, maxBatchSequences: 12, maxLogitsRows: 256 };

const loadCpuRunner = (directory) => loadRunner({ directory, device: 'cpu', dtype: 'f32', kvTokens: 4096 }).runner;

async function generateAll(runner, engineOptions, requests = REQUESTS) {
  // Step times select chunk sizes and draft lengths, so the clock is constant.
  const engine = startLocalEngine(runner, { ...engineOptions, nowMs: () => 0 });
  const results = await Promise.all(requests.map((request) => trackRequest(engine, request).done));
  await engine.close();
  return results.map(({ tokens, logprobs, promptLogprobs, failure }) => ({
    tokens,
    logprobs,
    promptLogprobs,
    failure,
  }));
}

test.each(['qwen3', 'gpt2'])('%s: padded replays and split prompts match the CPU runner bitwise', async (name) => {
  const directory = writeTinyCheckpoint(name);
  const runner = createMockGpuRunner(readModelSpec(directory), LIMITS);
  expect(runner.runs.splice(0).map(({ kind }) => kind)).toEqual(runner.buckets.map(() => 'capture'));

  const expected = await generateAll(loadCpuRunner(directory));
  expect(expected.map(({ tokens }) => tokens[0].length)).toEqual(REQUESTS.map(({ maxTokens }) => maxTokens));
  expect(await generateAll(runner)).toEqual(expected);

  expect(new Set(runner.runs.map(({ kind }) => kind))).toEqual(new Set(['eager', 'replay']));
  const replayed = runner.buckets.filter(({ graphId }) => runner.runs.some((run) => run.graphId === graphId));
  expect(new Set(replayed.map(({ tokenCount }) => tokenCount))).toEqual(new Set([1, 2, 4, 8]));
  expect(new Set(replayed.map(({ minKvLength }) => minKvLength))).toEqual(new Set([1, 513]));
  expect(Math.max(...runner.runs.map(({ sequences }) => sequences))).toBeLessThanOrEqual(LIMITS.maxBatchSequences);
});

function createAsynchronousRunner(directory = writeTinyCheckpoint('qwen3')) {
  const runner = createMockGpuRunner(readModelSpec(directory), { ...LIMITS, isAsynchronous: true });
  return { runner, stream: runner.forwardPass.device.stream };
}

const createStep = (token, position) => ({
  pageCopies: [],
  sequences: [{ tokens: Int32Array.of(token), position, pages: [0], logitsRowCount: 1, temperature: 1 }],
});

test('overlapped steps with drafts match the CPU runner bitwise, and decode steps with drafts replay', async () => {
  const directory = writeTinyCheckpoint('qwen3');
  const { runner } = createAsynchronousRunner(directory);
  // A strong bias makes the output repetitive, so that prompt lookup finds drafts.
  const sampling = {
    temperature: 1,
    seed: 1,
    logitBias: new Map([
      [5, 50],
      [6, 48],
    ]),
  };
  const requests = [...REQUESTS, createEngineRequest([5, 5, 5, 5, 5], { maxTokens: 150, sampling, topLogprobs: 3 })];
  const points = [1, 2].map((tokenCount) => ({ tokenCount, cost: 1 }));
  runner.measureCostModel = () => ({ points, minAcceptanceProbability: 0.1 });
  const steps = [];
  const submit = runner.submit.bind(runner);
  runner.submit = (input) => {
    submit(input);
    steps.push({ ...input, kind: runner.runs.at(-1).kind });
  };
  const expected = await generateAll(loadCpuRunner(directory), {}, requests);
  expect(await generateAll(runner, { speculation: true }, requests)).toEqual(expected);
  const sequences = steps.flatMap((step) => step.sequences);
  expect(sequences.filter(({ sampledInputs }) => sampledInputs).length).toBeGreaterThan(100);
  const replayedSequences = steps.filter(({ kind }) => kind === 'replay').flatMap((step) => step.sequences);
  expect(replayedSequences.filter(({ logitsRowCount }) => logitsRowCount > 1).length).toBeGreaterThan(5);
});

test('collect waits only for the sampled step, and submit only for a device that is two steps behind', () => {
  const { runner } = createAsynchronousRunner();
  const reference = loadCpuRunner(writeTinyCheckpoint('qwen3'));
  const steps = [11, 12, 13, 14, 15].map(createStep);
  runner.submit(steps[0]);
  runner.sample([]);
  expect(runner.isBusy()).toBe(true);
  runner.submit(steps[1]);
  runner.collect();
  expect(runner.isBusy()).toBe(true);
  // These steps reuse staging memory that the device has not read yet.
  for (const step of steps.slice(2)) runner.submit(step);
  for (const step of steps) reference.submit(step);
  expect(runner.readLogits(0)).toEqual(reference.readLogits(0));
  expect(runner.isBusy()).toBe(false);
});

test('a failed call is a DeviceLostError only if the fault is sticky', () => {
  const { runner, stream } = createAsynchronousRunner();
  const throwError = () => {
    throw new Error('the call failed');
  };
  const calls = [
    () => runner.submit(createStep(1, 0)),
    () => runner.isBusy(),
    () => runner.sample([]),
    () => runner.collect(),
  ];
  for (const name of ['isEventComplete', 'recordEvent', 'synchronizeEvent']) stream[name] = throwError;
  for (const call of calls) expect(call).toThrow(/^the call failed$/);
  stream.synchronize = throwError;
  for (const call of calls) expect(call).toThrow(DeviceLostError);
});
