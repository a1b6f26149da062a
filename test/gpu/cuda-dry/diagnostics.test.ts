import { execFileSync } from 'node:child_process';
import { mkdirSync, writeFileSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { runServeOnStubs, STUB_ENV } from '../../support/cuda-dry/dry-server.ts';
import { runNode } from '../../support/serve-process.ts';
import { sampleSweep } from '../../support/sweep.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const model = writeTinyCheckpoint('llama');
const runDoctor = async (env) =>
  (await runNode([resolvePackagePath('src/cli/main.ts'), 'doctor'], { ...STUB_ENV, ...env }).exited).stdout;

function createDirectoryWith(files) {
  const directory = createTempDirectory();
  for (const name of files) writeFileSync(join(directory, name), '');
  return directory;
}

function buildEmptyLibrary(directory, name, ...linked) {
  mkdirSync(directory, { recursive: true });
  const path = join(directory, name);
  execFileSync('cc', ['-shared', `-Wl,-soname,${name},--no-as-needed`, '-o', path, ...linked, '-xc', '/dev/null']);
  return path;
}

// A provider for a CUDA version that does not exist, with its libraries where pip would install them.
const virtualEnv = createTempDirectory();
const pipDirectory = join(virtualEnv, 'lib/python3.12/site-packages/nvidia/cu99/lib');
const libraries = ['libcublas.so.99', 'libcudart.so.99'].map((name) => buildEmptyLibrary(pipDirectory, name));
const buildDirectory = createDirectoryWith(['libonnxruntime.so', 'libonnxruntime_providers_shared.so']);
buildEmptyLibrary(buildDirectory, 'libonnxruntime_providers_cuda.so', ...libraries);
const cuda99Env = { REPRISE_ORT_LIBRARY: join(buildDirectory, 'libonnxruntime.so'), CUDA_STUB_DRIVER_VERSION: '99000' };

const createOrtBuildEnv = (...providers) => ({
  REPRISE_ORT_LIBRARY: join(
    createDirectoryWith(['core.so', ...providers.map((name) => `libonnxruntime_providers_${name}.so`)]),
    'core.so',
  ),
});
const noDriverEnv = { LD_LIBRARY_PATH: createDirectoryWith(['libcuda.so.1']) + delimiter + STUB_ENV.LD_LIBRARY_PATH };

describe.each(
  sampleSweep(
    [
      ['driver', noDriverEnv, /no NVIDIA driver.*\n.*Install NVIDIA's driver/],
      ['GPU', { CUDA_STUB_DEVICES: '0' }, /reports no GPU \(no CUDA-capable device.*\n.*CUDA_VISIBLE_DEVICES/],
      ['recent driver', { CUDA_STUB_DRIVER_VERSION: '12080' }, /too old for CUDA 13.*\n.*Update the driver/],
      ['recent GPU', { CUDA_STUB_CAPABILITY: '70' }, /Stub GPU is too old.*\n.*--ort-library/],
      ['kernels for the GPU', { CUDA_STUB_CAPABILITY: '100' }, /no kernels for Stub GPU.*\n.*--ort-library/],
      ['provider', createOrtBuildEnv(), /provider is not installed.*\n.*--ort-library.*omit it/],
      [
        'complete provider',
        createOrtBuildEnv('cuda', 'shared'),
        /cannot be used: it is truncated\n.*--ort-library.*omit it/,
      ],
      ['libraries', cuda99Env, /missing \(libcublas.so.99, libcudart.so.99\)\n.*Install the CUDA 99 toolkit/],
    ],
    3,
  ),
)('with no %s', (_, env, expectedPattern) => {
  test('--device cuda exits before it looks for the model, and doctor agrees', async () => {
    const { status, stderr } = await runServeOnStubs('./no-such-model', ['--device', 'cuda'], env).exited;
    expect(stderr).toMatch(expectedPattern);
    expect(status).toBe(1);
    const report = await runDoctor(env);
    expect(report).toMatch(expectedPattern);
    expect(report).toContain('will use the CPU');
  });
});

test('auto reports in one line why it selected the CPU', async () => {
  const server = runServeOnStubs(model, [], noDriverEnv);
  await server.waitUntilReady();
  expect(server.output.stdout).toMatch(/^Note +Using the CPU: no NVIDIA driver .{0,60}\nReady/m);
  server.child.kill('SIGTERM');
  await server.exited;
});

test.each([
  ['an active Python environment', { VIRTUAL_ENV: virtualEnv }, pipDirectory],
  ['a Python on the PATH', { PATH: join(virtualEnv, 'bin') }, pipDirectory],
  ["the loader's path", { LD_LIBRARY_PATH: STUB_ENV.LD_LIBRARY_PATH + delimiter + pipDirectory }, "the loader's path"],
])("CUDA's libraries are found through %s", async (_, env, source) => {
  const report = await runDoctor({ ...cuda99Env, ...env });
  expect(report).toContain(`libcudart.so.99 from ${source}`);
  expect(report).toContain('will use the GPU');
});
