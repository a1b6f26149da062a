import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { writeRandomCheckpoint } from '../../../bench/support/model/random-checkpoint.ts';
import { MODEL_SHAPES } from '../../../bench/support/model/shapes.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import {
  filterMatching,
  listCaptures,
  runServeOnStubs,
  STUB_ENV,
  startDryServer,
} from '../../support/cuda-dry/dry-server.ts';
import { runNode } from '../../support/serve-process.ts';
import { IS_FULL_SWEEP, sampleSweep } from '../../support/sweep.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const tinyModel = writeTinyCheckpoint('llama');
/** Real heads, widths and vocabulary, which select other kernels than tiny ones do. The weights take 0.3 GiB. */
const wideModel = createTempDirectory();
writeRandomCheckpoint(wideModel, { ...MODEL_SHAPES['Qwen3-0.6B'], num_hidden_layers: 1 });

/** The stub cuBLAS would need many seconds for the self-test at these widths. */
const WIDE_FLAGS = ['--no-batch-invariance'];

const listAllocatedBytes = (calls) => filterMatching(calls, /^cudaMalloc /).map((call) => Number(call.split(' ')[1]));

test('auto selects a usable GPU', async () => {
  const server = await startDryServer(tinyModel);
  expect(server.stdout).toMatch(/cuda, bf16, fused kernels.*Stub GPU, with CUDA graphs/s);
  await server.stop();
});

test('--no-cuda-graphs launches every kernel', async () => {
  const server = await startDryServer(tinyModel, ['--no-cuda-graphs', '--no-fused-kernels']);
  expect(filterMatching(server.takeCalls(), /Graph|Capture/)).toEqual([]);
  await server.complete('hello');
  const calls = server.takeCalls();
  expect(filterMatching(calls, /Graph|Capture/)).toEqual([]);
  expect(filterMatching(calls, /flash_fwd/)).toHaveLength(2 * 5);
  await server.stop();
});

test('a GPU before Ampere gets f16, still replays, and rejects bf16', async () => {
  const turingEnv = { CUDA_STUB_CAPABILITY: '75' };
  const server = await startDryServer(tinyModel, [], turingEnv);
  expect(server.stdout).toContain('cuda, f16');
  expect(filterMatching(listCaptures(server.takeCalls()).flat(), /Synchronize|Malloc|toHost|toDevice/)).toEqual([]);
  await server.complete('hello');
  expect(filterMatching(server.takeCalls(), /^cudaGraphLaunch/)).toHaveLength(4);
  await server.stop();
  expect((await runServeOnStubs(tinyModel, ['--dtype', 'bf16'], turingEnv).exited).stderr).toContain('Use f16');
});

test('at real widths memory use matches the fraction, long sequences use split-KV, and a large batch allocates nothing', async () => {
  const flags = ['--gpu-memory-fraction', '0.7', '--no-fused-kernels'];
  const server = await startDryServer(wideModel, flags, { CUDA_STUB_MEMORY_MIB: '6144' });
  const startupCalls = server.takeCalls();
  const usedBytes = listAllocatedBytes(startupCalls).reduce((a, b) => a + b);
  expect(usedBytes / (6144 * 2 ** 20)).toBeCloseTo(0.7, 2);
  expect(listAllocatedBytes(startupCalls).filter((bytes) => bytes === 151_936 * 1024 * 2)).toHaveLength(1);

  // The last two captures are for batch size 1, with KV lengths above 512 and up to 512.
  const [longKvCapture, shortKvCapture] = listCaptures(startupCalls).slice(-2);
  expect(filterMatching(longKvCapture, /flash_fwd_splitkv_combine/)).toHaveLength(1);
  expect(filterMatching(shortKvCapture, /flash_fwd_splitkv_combine/)).toEqual([]);
  expect(filterMatching(listCaptures(startupCalls).flat(), /Synchronize|Malloc|toHost|toDevice/)).toEqual([]);

  const prompts = Array.from({ length: 40 }, (_, index) => `${index} `.repeat(1 + index ** 2));
  await Promise.all(prompts.map((prompt) => server.complete(prompt, { max_tokens: 20 })));
  expect(filterMatching(server.takeCalls(), /Malloc|invalidLaunch|Capture/)).toEqual([]);
  await server.stop();
});

test.each(
  sampleSweep(
    [
      [780, [], /too little free memory for a step of 8192 tokens\. Lower --step-tokens/],
      [200, [], /weights would take .* smaller model/],
      [8192, ['--gpu-memory-fraction', '0.05'], /no memory for the KV cache\. Raise --gpu-memory-fraction/],
      [3072, ['--kv-memory', '3GiB'], /Lower --kv-memory/],
    ],
    4,
  ),
)('with %i MiB and flags %j, the error names the setting to change', async (mebibytes, flags, message) => {
  const env = { CUDA_STUB_MEMORY_MIB: `${mebibytes}` };
  const { status, stderr } = await runServeOnStubs(wideModel, [...WIDE_FLAGS, ...flags], env).exited;
  expect(stderr).toMatch(message);
  expect(status).toBe(1);
});

test.runIf(IS_FULL_SWEEP)('a lower --step-tokens lets the model fit', async () => {
  const server = await startDryServer(wideModel, [...WIDE_FLAGS, '--step-tokens', '16'], {
    CUDA_STUB_MEMORY_MIB: '700',
  });
  expect((await server.complete('a'.repeat(40))).usage.completion_tokens).toBe(5);
  await server.stop();
});

test('a GPU fault fails the request, and the server exits with status 1', async () => {
  const faultPath = join(createTempDirectory(), 'fault');
  const server = runServeOnStubs(tinyModel, [], { CUDA_STUB_FAULT: faultPath });
  const { post } = await server.waitUntilReady();
  writeFileSync(faultPath, '');
  expect((await post('/v1/completions', { model: 'any', prompt: 'hello' })).status).toBeGreaterThanOrEqual(500);
  const { status, stderr } = await server.exited;
  expect(stderr).toContain('The GPU has failed');
  expect(status).toBe(1);
});

test('a node that CUDA cannot run fails the load', async () => {
  const script = `
    const importModule = (path) => import(${JSON.stringify(resolvePackagePath('.'))} + '/' + path);
    const { setup } = (await importModule('src/runner/gpu/cuda/cuda-diagnostics.ts')).detectCuda();
    const addon = (await importModule('src/native/addon.ts')).loadAddon(setup.ortLibrary);
    const graph = new (await importModule('src/runner/graph/onnx/graph.ts')).Graph();
    const outputs = [graph.addOutput({ name: 'y', type: 'f32', shape: [] })];
    graph.addNode('Det', [graph.addInput({ name: 'x', type: 'f32', shape: [2, 2] })], { outputs });
    new (await importModule('src/runner/gpu/cuda-device.ts')).CudaDevice(addon, setup.runtimeLibrary, graph.encode(), false);`;
  const { stderr } = await runNode(['--input-type=module', '-e', script], STUB_ENV).exited;
  expect(stderr).toContain('fallback to CPU EP has been explicitly disabled');
});
