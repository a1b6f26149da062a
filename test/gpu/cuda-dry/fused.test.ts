// The fused kernels through the real NVRTC and the real provider. None of them runs: test/gpu/cuda-kernels checks results.
import { expect, test } from 'vitest';
import { writeRandomCheckpoint } from '../../../bench/support/model/random-checkpoint.ts';
import { MODEL_SHAPES } from '../../../bench/support/model/shapes.ts';
import { listAttentionMixers } from '../../../src/model/model-spec.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import {
  filterMatching,
  listBlockingCalls,
  listCaptures,
  listDeviceToHostBytes,
  listEagerModelCalls,
  runServeOnStubs,
  startDryServer,
} from '../../support/cuda-dry/dry-server.ts';
import { IS_FULL_SWEEP, sampleSweep } from '../../support/sweep.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

function writeCheckpointWithHeadSize(headSize) {
  const directory = createTempDirectory();
  const sizes = { vocab_size: 512, hidden_size: 64, intermediate_size: 64, max_position_embeddings: 2048 };
  const heads = { num_attention_heads: 2, num_key_value_heads: 1, head_dim: headSize };
  writeRandomCheckpoint(directory, { ...MODEL_SHAPES['Qwen3-0.6B'], ...sizes, ...heads, num_hidden_layers: 1 });
  return directory;
}

/** Between them, they have every kind of node that a graph with fused kernels can have. */
const MODEL_NAMES = sampleSweep(['gpt2', 'llama-biased', 'gemma4', 'qwen3_5', 'granite'], 3);

test.each(MODEL_NAMES)('%s: short prompts and decode steps replay, and long prompts run eagerly', async (name) => {
  const directory = writeTinyCheckpoint(name);
  const spec = readModelSpec(directory);
  const mixers = listAttentionMixers(spec);
  const server = await startDryServer(directory);
  const startupCalls = server.takeCalls();
  const captures = listCaptures(startupCalls);
  expect(captures).toHaveLength(28);
  expect(filterMatching(captures.flat(), /Synchronize|Malloc|toHost|toDevice/)).toEqual([]);
  for (const calls of captures)
    expect(filterMatching(calls, /^kernel pagedAttention(M64)?@/)).toHaveLength(mixers.length);

  await server.complete('b'.repeat(100));
  const shortCalls = server.takeCalls();
  expect(filterMatching(shortCalls, /^cudaGraphLaunch/)).toHaveLength(5);
  expect(listEagerModelCalls(shortCalls)).toEqual([]);
  expect(listDeviceToHostBytes(shortCalls)).toEqual(Array(5).fill(4));

  await server.complete('a'.repeat(600));
  const longCalls = server.takeCalls();
  // Layers that share KV run only on the logits row.
  const writesKv = mixers.map(({ kvSourceLayer }) => kvSourceLayer === undefined);
  const ropeCalls = filterMatching(longCalls, /^kernel qkNormRopeAndCache@/);
  expect(ropeCalls.map((call) => !call.includes(' 1,1,1 '))).toEqual(writesKv);
  // At head size 64, one kernel runs both tile shapes.
  const m128Count = mixers.filter(({ headSize }, index) => writesKv[index] || headSize === 64).length;
  expect(filterMatching(longCalls, /^kernel pagedAttention(M128)?@/)).toHaveLength(m128Count);
  const gemmCount = spec.layers.reduce(
    (sum, { perLayerInput }) => sum + (perLayerInput ? 6 : 4),
    spec.perLayerEmbedding ? 2 : 1,
  );
  const cublasCount = gemmCount - filterMatching(longCalls, /^kernel skinnyGemm/).length;
  expect(filterMatching(longCalls, /^cublas/)).toEqual(Array(cublasCount).fill(expect.stringMatching(/sliceCount=1 /)));
  expect(server.stdout).toMatch(/For (\d+) of \1 weight shapes, cuBLAS passed the self-test/);
  expect(server.stdout).not.toContain('Batch invariance');
  expect(listBlockingCalls([...shortCalls, ...longCalls])).toEqual([]);
  const calls = [...startupCalls, ...shortCalls, ...longCalls];
  expect(filterMatching(calls, /invalidLaunch|flash_fwd/)).toEqual([]);
  expect(new Set(filterMatching(calls, /^(kernel|cudaMemcpy)/).map((call) => call.split(' ').at(-1))).size).toBe(1);
  expect(await server.stop()).toBe(0);
});

test.runIf(IS_FULL_SWEEP).each([
  [80, 256, 'bf16'],
  [89, 128, 'f16'],
  [90, 128, 'f16'],
  [120, 128, 'bf16'],
])('the kernels compile for capability %i, head size %i and %s', async (capability, headSize, dtype) => {
  const env = { CUDA_STUB_CAPABILITY: `${capability}` };
  const server = await startDryServer(writeCheckpointWithHeadSize(headSize), ['--dtype', dtype], env);
  expect(server.stdout).toContain(`cuda, ${dtype}, fused`);
  await server.stop();
});

test.each([
  ['they do not support head size 80', writeCheckpointWithHeadSize(80), {}],
  ['they need an Ampere or later GPU', writeTinyCheckpoint('llama'), { CUDA_STUB_CAPABILITY: '75' }],
])('the fused kernels are disabled when %s', async (reason, directory, env) => {
  const server = await startDryServer(directory, [], env);
  expect(server.stdout).toContain(`The fused kernels are off: ${reason}.`);
  expect((await server.complete('hello')).usage.completion_tokens).toBe(5);
  await server.stop();
});

test.each([
  ['qwen3_5', ['--no-fused-kernels'], {}, /has Gated DeltaNet layers, which only the CPU and the fused CUDA kernels/],
  [
    'gemma4',
    [],
    { CUDA_STUB_CAPABILITY: '75' },
    /KV heads differ by layer .* need an Ampere or later GPU. Use --device cpu/,
  ],
  ['llama', ['--kv-dtype', 'fp8'], { CUDA_STUB_CAPABILITY: '75' }, /--kv-dtype fp8 needs .* an Ampere or later GPU/],
])('%s does not start without the fused kernels', async (name, flags, env, message) => {
  const { status, stderr } = await runServeOnStubs(writeTinyCheckpoint(name), flags, env).exited;
  expect([status, stderr]).toEqual([1, expect.stringMatching(message)]);
});

test('--kv-dtype fp8 selects the GPU, and its pages return from the host tier', async () => {
  const flags = ['--kv-dtype', 'fp8', '--kv-tokens', '512', '--host-cache', '64MiB', '--no-cuda-graphs'];
  const server = await startDryServer(writeTinyCheckpoint('llama'), flags);
  expect(server.stdout).toMatch(/cuda, bf16 weights, fp8 KV, fused kernels.*FP8 KV, .* passed the self-test/s);
  for (const letter of 'abc') await server.complete(letter.repeat(300));
  expect((await server.complete('a'.repeat(300))).usage.prompt_tokens_details.cached_tokens).toBe(299);
  expect(filterMatching(server.takeCalls(), /invalidLaunch/)).toEqual([]);
  expect(await server.stop()).toBe(0);
});

test('an arena can exceed 4 GiB, and a hit inside a block copies its pages', async () => {
  const server = await startDryServer(writeTinyCheckpoint('gemma3'), ['--kv-memory', '5GiB', '--no-cuda-graphs']);
  expect(server.takeCalls()).toSatisfy((calls) =>
    calls.some((call) => /^cudaMalloc/.test(call) && call.split(' ')[1] > 2 ** 32),
  );
  await server.complete('a'.repeat(300));
  server.takeCalls();
  expect((await server.complete('a'.repeat(300))).usage.prompt_tokens_details.cached_tokens).toBe(299);
  expect(filterMatching(server.takeCalls(), /^cudaMemcpy2DAsync onDevice/).length).toBeGreaterThan(1);
  expect(await server.stop()).toBe(0);
});

test.runIf(IS_FULL_SWEEP)("Qwen4's steps are captured whole, and its n-gram tables stay in host memory", async () => {
  const directory = writeTinyCheckpoint('qwen4_moe');
  const { layers } = readModelSpec(directory);
  const tableCount = layers.filter(({ ngramEmbedding }) => ngramEmbedding).length;
  const server = await startDryServer(directory);
  const startupCalls = server.takeCalls();
  expect(filterMatching(startupCalls, /^cudaHostGetDevicePointer/)).toHaveLength(tableCount);
  const captures = listCaptures(startupCalls);
  expect(filterMatching(captures.flat(), /Synchronize|Malloc|toHost|toDevice/)).toEqual([]);
  expect(filterMatching(captures[0], /^kernel mixStreams/)).toHaveLength(2 * layers.length + 1);
  expect(filterMatching(captures[0], /^kernel gatherNgramRows/)).toHaveLength(tableCount);
  expect((await server.complete('a'.repeat(600))).usage.completion_tokens).toBe(5);
  const requestCalls = server.takeCalls();
  expect(listBlockingCalls(requestCalls)).toEqual([]);
  expect(filterMatching([...startupCalls, ...requestCalls], /invalidLaunch/)).toEqual([]);
  expect(await server.stop()).toBe(0);
});
