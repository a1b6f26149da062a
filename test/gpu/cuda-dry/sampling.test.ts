// What crosses the bus in each sampling mode. test/gpu/cuda-kernels checks the samples.
import { afterAll, beforeAll, expect, test } from 'vitest';
import { filterMatching, listDeviceToHostBytes, startDryServer } from '../../support/cuda-dry/dry-server.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const model = writeTinyCheckpoint('llama');
const TOKEN_BYTES = 4;
/** A token, its logprob, and an id and a logprob for each alternative. */
const getLogprobsBytes = (topCount) => TOKEN_BYTES + 4 + 8 * topCount;

let server;
beforeAll(async () => {
  // The sampling kernels depend on neither the fused kernels nor Ampere.
  server = await startDryServer(model, ['--no-fused-kernels', '--no-speculation'], { CUDA_STUB_CAPABILITY: '75' });
  server.takeCalls();
});
afterAll(() => server.stop());

test.each([
  [{ temperature: 0 }, TOKEN_BYTES],
  [{ temperature: 1.5 }, TOKEN_BYTES],
  [{ temperature: 1, top_k: 200, top_p: 0.99, min_p: 0.001 }, TOKEN_BYTES],
  [{ repetition_penalty: 0.5, presence_penalty: -1, frequency_penalty: -1 }, TOKEN_BYTES],
  [{ logit_bias: { 7: 5 }, min_tokens: 3 }, TOKEN_BYTES],
  [{ temperature: 1, n: 3 }, 3 * TOKEN_BYTES],
  [{ temperature: 1, logprobs: 20 }, getLogprobsBytes(20)],
])('with %j, a step copies %i bytes to the host and allocates nothing', async (fields, byteCount) => {
  await server.complete('hello', { max_tokens: 3, ...fields });
  const calls = server.takeCalls();
  expect(listDeviceToHostBytes(calls)).toEqual(Array(3).fill(byteCount));
  expect(filterMatching(calls, /^kernel selectTokens/)).toHaveLength(3);
  expect(filterMatching(calls, /invalidLaunch|Malloc|Register|cudaStreamSynchronize|TopK/)).toEqual([]);
});

test('prompt logprobs copy no logits row', async () => {
  await server.complete('world', { max_tokens: 1, echo: true, logprobs: 2 });
  expect(listDeviceToHostBytes(server.takeCalls())).toEqual([5 * getLogprobsBytes(2)]);
});

test('a grammar copies no logits row', async () => {
  // The stub samples token 0, which the grammar then rejects.
  await server.complete('hello', { max_tokens: 1, response_format: { type: 'json_object' } }).catch(() => {});
  expect(new Set(listDeviceToHostBytes(server.takeCalls()))).toEqual(new Set([TOKEN_BYTES]));
});

test('if the sampling kernels fail the self-test, the host samples from the top-k outputs', async () => {
  const edits = { sampling: ['draft < job.draftCount', 'draft < 0'] };
  const env = { CUDA_STUB_KERNEL_EDITS: JSON.stringify(edits) };
  const hostServer = await startDryServer(model, ['--no-fused-kernels', '--no-speculation'], env);
  expect(hostServer.stdout).toMatch(/sampling kernels failed the self-test.*so the host samples/s);
  hostServer.takeCalls();
  await hostServer.complete('hello', { max_tokens: 2 });
  expect(listDeviceToHostBytes(hostServer.takeCalls())).toEqual([256, 256, 4, 4, 256, 256, 4, 4]);
  await hostServer.stop();
});
