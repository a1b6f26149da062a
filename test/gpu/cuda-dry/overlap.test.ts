// The order of the real engine's CUDA calls. The stubs run no kernel, so every sampled token is 0.
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import {
  filterMatching,
  listBlockingCalls,
  listEagerModelCalls,
  startDryServer,
} from '../../support/cuda-dry/dry-server.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const getStream = (call) => call.split(' ').at(-1);
/** The host tier pins its pages on background threads. */
const omitPinning = (calls) => calls.filter((call) => !call.startsWith('cudaHostRegister'));
const countLaunches = (calls) => filterMatching(calls, /^cudaGraphLaunch/).length;

/** For each wait of the host, the number of graphs launched between the event's recording and the wait. */
function listLaunchesBeforeWaits(calls) {
  return calls.flatMap((call, index) => {
    const [name, event] = call.split(' ');
    if (name !== 'cudaEventSynchronize') return [];
    const recordIndex = calls.slice(0, index).findLastIndex((other) => other.startsWith(`cudaEventRecord ${event} `));
    return countLaunches(calls.slice(recordIndex, index));
  });
}

test('without speculation, each step is launched before the previous one is awaited', async () => {
  const flags = ['--no-speculation', '--kv-tokens', '2048', '--host-cache', 'auto'];
  const server = await startDryServer(writeTinyCheckpoint('llama'), flags, { CUDA_STUB_INTEGRATED: '1' });
  // A GPU that shares the host's memory gets no default tier.
  expect(server.stdout).not.toMatch(/tier/i);
  server.takeCalls();
  await server.complete('hello', { max_tokens: 20, temperature: 1, frequency_penalty: -1, logprobs: 2 });
  const calls = server.takeCalls();
  expect(listBlockingCalls(calls)).toEqual([]);
  // The first token is sent without waiting for another launch, and no step follows the last.
  expect(listLaunchesBeforeWaits(calls)).toEqual([0, ...Array(18).fill(1), 0]);
  const lastStep = calls.slice(
    ...[-2, -1].map((rank) => [...calls.keys()].filter((index) => /^cudaGraphLaunch/.test(calls[index])).at(rank)),
  );
  // The sampler's jobs and attention's two inputs. The token ids stay on the device.
  expect(filterMatching(lastStep, / toDevice /).length).toBeLessThanOrEqual(3);
  expect(await server.stop()).toBe(0);
});

describe.each([
  ['qwen3_5', []],
  ['llama', ['--no-fused-kernels']],
])('%s with flags %j', (name, flags) => {
  let server;

  beforeAll(async () => {
    const tierFlags = ['--kv-tokens', '2048', '--host-cache', 'auto'];
    const env = { CUDA_STUB_STEP_MS: '5', CUDA_STUB_PENDING_QUERIES: '2' };
    server = await startDryServer(writeTinyCheckpoint(name), [...flags, ...tierFlags], env);
  });

  afterAll(() => server.stop());

  test('steps with drafts replay graphs', async () => {
    await server.complete('hello');
    server.takeCalls();
    const { usage } = await server.complete('hello', { max_tokens: 100 });
    const calls = server.takeCalls();
    expect(usage.completion_tokens).toBe(100);
    expect(countLaunches(calls)).toBeLessThan(50);
    expect([...listEagerModelCalls(calls), ...listBlockingCalls(omitPinning(calls))]).toEqual([]);
  });

  test('tier copies use their own stream and pinned memory, and the host only polls for their end', async () => {
    for (const letter of 'abcdef') await server.complete(letter.repeat(600));
    expect((await server.complete('a'.repeat(600))).usage.prompt_tokens_details.cached_tokens).toBeGreaterThan(511);
    const calls = server.takeCalls();
    const [saves, loads] = ['toHost', 'toDevice'].map((direction) =>
      filterMatching(calls, new RegExp(`^cudaMemcpy2DAsync ${direction} \\d+ pinned `)),
    );
    expect(Math.min(saves.length, loads.length)).toBeGreaterThan(0);
    const copyStream = getStream(saves[0]);
    const copyStreamCalls = calls.filter((call) => getStream(call) === copyStream);
    expect(filterMatching(copyStreamCalls, /^(kernel|cublas|cudaGraphLaunch)/)).toEqual([]);
    expect(filterMatching(copyStreamCalls, /^cudaMemcpy/)).toHaveLength(saves.length + loads.length);
    const copyEvents = filterMatching(copyStreamCalls, /^cudaEventRecord/).map((call) => call.split(' ')[1]);
    for (const event of copyEvents) {
      expect(calls).toContain(`cudaEventQuery ${event} pending`);
      expect(calls).not.toContain(`cudaEventSynchronize ${event}`);
    }
    expect(listBlockingCalls(omitPinning(calls))).toEqual([]);
  });

  test('the default host tier loads a prefix between the steps of another request, which wait for no copy', async () => {
    expect(server.stdout).toMatch(/Tier +host, 0.0 KiB of/);
    await server.complete('x'.repeat(600));
    for (const letter of 'ghij') await server.complete(letter.repeat(600));
    server.takeCalls();
    const stream = await server.complete('hello', { max_tokens: 1000, stream: true });
    const chunks = stream[Symbol.asyncIterator]();
    await chunks.next();
    expect((await server.complete('x'.repeat(600))).usage.prompt_tokens_details.cached_tokens).toBeGreaterThan(511);
    await chunks.return();
    const calls = server.takeCalls();
    const loadIndex = calls.findLastIndex((call) => call.startsWith('cudaMemcpy2DAsync toDevice'));
    const event = calls
      .slice(loadIndex)
      .find((call) => call.startsWith('cudaEventRecord'))
      .split(' ')[1];
    const endIndex = calls.findIndex(
      (call, index) => index > loadIndex && call.startsWith(`cudaEventQuery ${event}`) && !call.endsWith('pending'),
    );
    const callsDuringLoad = calls.slice(loadIndex, endIndex);
    expect(countLaunches(callsDuringLoad)).toBeGreaterThan(0);
    expect(filterMatching(callsDuringLoad, new RegExp(`^cudaStreamWaitEvent.*${event}`))).toEqual([]);
  });
});
