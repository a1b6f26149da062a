import { cpSync, readdirSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { CUDA_PROVIDER, PACKAGE_CUDA_DIRECTORY } from '../../../src/runner/gpu/cuda/cuda-wheels.ts';
import { identifyCudaBuilds } from '../../../src/runner/library-builds.ts';
import {
  filterMatching,
  listBlockingCalls,
  runServeOnStubs,
  STUB_ENV,
  startDryServer,
} from '../../support/cuda-dry/dry-server.ts';
import { INJECTED_FAULTS } from '../../support/cuda-kernels/injected-faults.ts';
import { computeFingerprints, copyAsOtherBuild } from '../../support/fingerprints.ts';
import { IS_FULL_SWEEP, sampleSweep } from '../../support/sweep.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const [STUB_DIRECTORY] = STUB_ENV.LD_LIBRARY_PATH.split(':');
const CORE_LIBRARY = 'libonnxruntime.so.1';
const directory = writeTinyCheckpoint('llama');
const providerOptions = { directory, device: 'cuda', fusedKernels: false };
const [providerFingerprint] = await computeFingerprints([providerOptions], STUB_ENV);

test('disabling the fused kernels or batch invariance changes the fingerprint', async () => {
  const flagSets = [{}, { fusedKernels: true, batchInvariance: true }, { batchInvariance: false }];
  const optionSets = flagSets.map((flags) => ({ directory, device: 'cuda', ...flags }));
  const [byDefault, withFlags, withoutInvariance] = await computeFingerprints(optionSets, STUB_ENV);
  expect(byDefault).toBe(withFlags);
  expect(new Set([byDefault, withoutInvariance, providerFingerprint]).size).toBe(3);
});

test.each(
  sampleSweep(
    [
      ['libcudart.so.13', true],
      ['libcublas.so.13', true],
      ['libcublasLt.so.13', true],
      ['libcurand.so.10', false],
    ],
    3,
  ),
)('whether another build of %s changes the fingerprint: %s', async (name, expected) => {
  const libraryDirectory = createTempDirectory();
  cpSync(STUB_DIRECTORY, libraryDirectory, { recursive: true });
  copyAsOtherBuild(join(STUB_DIRECTORY, name), libraryDirectory);
  const env = { ...STUB_ENV, LD_LIBRARY_PATH: libraryDirectory };
  const [fingerprint] = await computeFingerprints([providerOptions], env);
  expect(fingerprint !== providerFingerprint).toBe(expected);
});

test.each(
  sampleSweep(
    [
      [CORE_LIBRARY, true],
      [CUDA_PROVIDER, true],
      ['libonnxruntime_providers_shared.so', false],
    ],
    2,
  ),
)("whether another build of %s changes the fingerprint of the provider's kernels: %s", async (name, expected) => {
  const libraryDirectory = createTempDirectory();
  for (const fileName of readdirSync(PACKAGE_CUDA_DIRECTORY)) {
    const path = join(PACKAGE_CUDA_DIRECTORY, fileName);
    if (fileName === name) copyAsOtherBuild(path, libraryDirectory);
    else if (fileName.startsWith('libonnxruntime')) symlinkSync(path, join(libraryDirectory, fileName));
  }
  const ortLibrary = join(libraryDirectory, CORE_LIBRARY);
  const [fingerprint] = await computeFingerprints([{ ...providerOptions, ortLibrary }], STUB_ENV);
  expect(fingerprint !== providerFingerprint).toBe(expected);
});

test("NVRTC's build counts only if it compiled the kernels", () => {
  const ortLibrary = join(PACKAGE_CUDA_DIRECTORY, CORE_LIBRARY);
  const identifyBuilds = (sha256, kernels) => identifyCudaBuilds({ ortLibrary, compiler: { sha256 } }, kernels);
  expect(identifyBuilds('a', {})).not.toEqual(identifyBuilds('b', {}));
  expect(identifyBuilds('a')).toEqual(identifyBuilds('b'));
});

test.runIf(IS_FULL_SWEEP)(
  'a start whose self-test fails does not use the pages of the fused kernels, and keeps them',
  async () => {
    const flags = ['--data-dir', createTempDirectory(), '--no-cuda-graphs'];
    async function countCachedTokens(env) {
      const server = await startDryServer(directory, flags, env);
      const { usage } = await server.complete('a'.repeat(600));
      await server.stop();
      return usage.prompt_tokens_details.cached_tokens;
    }
    expect(await countCachedTokens()).toBe(0);
    const edit = INJECTED_FAULTS['query fragments that are overwritten after the first tile'];
    expect(await countCachedTokens({ CUDA_STUB_KERNEL_EDITS: JSON.stringify({ wgmma: edit, mma: edit }) })).toBe(0);
    expect(await countCachedTokens()).toBe(599);
  },
);

test.each(
  sampleSweep(
    [
      [64, 'by default', []],
      [256, 'with KV events', ['--kv-events', `ipc://${createTempDirectory()}/events`]],
    ],
    2,
  ),
)('the page size that routers read is %i %s', async (pageSize, _, flags) => {
  const server = runServeOnStubs(directory, ['--no-cuda-graphs', ...flags]);
  const { url } = await server.waitUntilReady();
  expect(server.output.stdout).toContain('fused kernels,');
  expect(await (await fetch(`${url}/metrics`)).text()).toContain(`block_size="${pageSize}"`);
  server.child.kill('SIGTERM');
  await server.exited;
});

test('a full pool packs short prompts with strided copies on the device, and serves hits from them', async () => {
  const server = await startDryServer(directory, ['--kv-tokens', '512', '--no-cuda-graphs']);
  const prompts = [...'abcdefghijklmnop'].map((letter) => letter.repeat(16));
  for (const prompt of prompts) await server.complete(prompt, { max_tokens: 1 });
  server.takeCalls();
  for (const prompt of prompts) {
    const { usage } = await server.complete(prompt, { max_tokens: 1 });
    expect(usage.prompt_tokens_details.cached_tokens).toBe(usage.prompt_tokens - 1);
  }
  const calls = server.takeCalls();
  expect(filterMatching(calls, /^cudaMemcpy2DAsync/).length).toBeGreaterThanOrEqual(prompts.length);
  expect(listBlockingCalls(calls)).toEqual([]);
  expect(await server.stop()).toBe(0);
});
