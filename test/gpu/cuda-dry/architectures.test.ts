// The real server and the real CUDA provider, on stub libraries that run no kernel. Results and speed are not checked.
import { beforeAll, describe, expect, test } from 'vitest';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import {
  filterMatching,
  listCaptures,
  listDeviceToHostBytes,
  listEagerModelCalls,
  startDryServer,
} from '../../support/cuda-dry/dry-server.ts';
import { sampleSweep } from '../../support/sweep.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const FLASH_KERNEL_PATTERN = /^kernel .*flash_fwd_splitkv_kernel/;
const CAPTURABLE_CALL_PATTERN =
  /^(kernel |cublas(Gemm|[GS]etMath|SetStream)|cudaMemsetAsync|cudaMemcpyAsync onDevice|cudaFunc)/;

/** Between them, these models have every kind of node that a graph without fused kernels can have. */
const PAGES_PER_BLOCK = { gpt2: 1, 'llama-biased': 1, gemma3: 3, muse_glimmer: 3, phi3: 1 };

describe.each(sampleSweep(Object.entries(PAGES_PER_BLOCK), 3))('%s', (name, pagesPerBlock) => {
  const directory = writeTinyCheckpoint(name);
  const { layers } = readModelSpec(directory);
  let server;
  let startupCalls;
  let requestCalls;

  beforeAll(async () => {
    server = await startDryServer(directory, ['--device', 'cuda', '--no-fused-kernels']);
    startupCalls = server.takeCalls();
    await server.complete('a'.repeat(600));
    requestCalls = server.takeCalls();
  });

  // The load fails if a node has no CUDA kernel, as start-up.test.ts shows.
  test('every node is placed on CUDA in bf16, with valid launches on one stream', () => {
    expect(server.stdout).toContain('cuda, bf16');
    const calls = [...startupCalls, ...requestCalls];
    expect(filterMatching(calls, /^invalidLaunch/)).toEqual([]);
    const streams = filterMatching(calls, /^(kernel|cudaMemcpy|cudaGraphLaunch)/).map((call) => call.split(' ').at(-1));
    expect(new Set(streams).size).toBe(1);
  });

  test('start-up reports that batch invariance does not hold', () => {
    expect(server.stdout).toMatch(/Batch invariance does not hold with ONNX Runtime's .*Gemm(,| and) PagedAttention/);
  });

  test('attention uses the FlashAttention kernel in every layer, eager or captured', () => {
    for (const calls of [requestCalls, ...listCaptures(startupCalls)])
      expect(filterMatching(calls, FLASH_KERNEL_PATTERN)).toHaveLength(layers.length);
  });

  test('a layer has one GEMM for QKV, and its residual additions are fused with its norms', () => {
    const gemmCount = layers.reduce((sum, { feedForward }) => sum + (feedForward.gate ? 5 : 4), 1);
    expect(filterMatching(requestCalls, /^cublas.*[gG]emm/)).toHaveLength(gemmCount);
    expect(filterMatching(requestCalls, /SkipLayerNorm/).length).toBeGreaterThanOrEqual(2 * layers.length);
  });

  test('nothing synchronizes, allocates or touches host memory during capture', () => {
    const captures = listCaptures(startupCalls);
    expect(captures.length).toBeGreaterThan(16);
    expect(captures.flat().filter((call) => !CAPTURABLE_CALL_PATTERN.test(call))).toEqual([]);
  });

  test('decode steps replay, and each step waits for one event and allocates nothing', () => {
    expect(filterMatching(requestCalls, /^cudaGraphLaunch/)).toHaveLength(4);
    expect(filterMatching(requestCalls, /Synchronize/)).toEqual(Array(5).fill(expect.stringMatching(/^cudaEvent/)));
    expect(filterMatching(requestCalls, /Alloc|Malloc|Free|Capture/)).toEqual([]);
    const decodeCalls = requestCalls.slice(requestCalls.findIndex((call) => call.startsWith('cudaGraphLaunch')));
    expect(listEagerModelCalls(decodeCalls)).toEqual([]);
  });

  test('only the sampled token is copied to the host', () => {
    expect(listDeviceToHostBytes(requestCalls)).toEqual(Array(5).fill(4));
  });

  test('a hit that ends inside a block costs one copy on the device for each of its pages', async () => {
    const { usage } = await server.complete(`${'a'.repeat(300)}bb`);
    expect(usage.prompt_tokens_details.cached_tokens).toBe(300);
    expect(filterMatching(server.takeCalls(), /^cudaMemcpy2D/)).toEqual(
      Array(pagesPerBlock).fill(expect.stringContaining('onDevice')),
    );
  });

  test('the server exits with status 0', async () => {
    expect(await server.stop()).toBe(0);
  });
});
