import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { inject } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { SamplingModule } from '../../../src/runner/gpu/cuda/sampling-module.ts';
import { getKernelNames } from '../cuda-kernels/build-emulator.ts';
import { runServe } from '../serve-process.ts';
import { createTempDirectory } from '../tiny-models.ts';
import { buildCudaStubs } from './build-stubs.ts';

/** The default host tier is off, since it depends on this machine's memory. */
export const STUB_ENV = {
  ...buildCudaStubs(resolvePackagePath('build/cuda'), createTempDirectory()),
  REPRISE_HOST_CACHE: 'off',
};

/** A test of the self-test's own process passes `NODE_OPTIONS: ''` to turn this off. */
const SELF_TEST_CACHE_ENV = {
  NODE_OPTIONS: `--import=${new URL('cache-self-tests.js', import.meta.url)}`,
  CUDA_STUB_SELF_TEST_CACHE: inject('selfTestCacheDirectory'),
};

export const runServeOnStubs = (directory, flags = [], env = {}) =>
  runServe([directory, '--port', '0', ...flags], { ...STUB_ENV, ...SELF_TEST_CACHE_ENV, ...env });

/** A server on the stub CUDA libraries. `takeCalls()` returns its CUDA calls since the previous call, one per line. */
export async function startDryServer(directory, flags, env) {
  const logPath = join(createTempDirectory(), 'calls.log');
  const server = runServeOnStubs(directory, flags, { ...env, CUDA_STUB_LOG: logPath });
  const { client } = await server.waitUntilReady();
  let takenCount = 0;
  return {
    stdout: server.output.stdout,
    complete: (prompt, fields) =>
      client.completions.create({ model: 'any', prompt, max_tokens: 5, temperature: 0, ...fields }),
    takeCalls() {
      const calls = readFileSync(logPath, 'utf8').split('\n').slice(takenCount, -1);
      takenCount += calls.length;
      return calls;
    },
    async stop() {
      server.child.kill('SIGTERM');
      return (await server.exited).status;
    },
  };
}

export const filterMatching = (calls, pattern) => calls.filter((call) => pattern.test(call));

/** The calls that can make the host wait for all of a stream's work. */
export const listBlockingCalls = (calls) =>
  filterMatching(calls, /^cuda((Stream|Device)Synchronize|Memcpy |Memset$|Malloc|Free|Host)| pageable /);

/** The calls between the start and the end of each capture. */
export function listCaptures(calls) {
  const bodies = calls.join('\n').matchAll(/cudaStreamBeginCapture\n(.*?)\ncudaStreamEndCapture/gs);
  return Array.from(bodies, ([, body]) => body.split('\n'));
}

const SAMPLING_KERNEL_NAMES = getKernelNames(new SamplingModule({}));

/** The kernel launches and GEMMs in `calls`, apart from the sampling kernels, which are outside the CUDA graphs. */
export const listEagerModelCalls = (calls) =>
  filterMatching(calls, /^(kernel|cublas)/).filter((call) => !SAMPLING_KERNEL_NAMES.includes(call.split(/[ @]/)[1]));

export const listDeviceToHostBytes = (calls) =>
  filterMatching(calls, / toHost /).map((call) => Number(call.split(' ')[2]));
