// The stub driver runs the self-test's kernels in the emulator, with any fault that CUDA_STUB_KERNEL_EDITS injects.
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { filterMatching, startDryServer } from '../../support/cuda-dry/dry-server.ts';
import { INJECTED_FAULTS } from '../../support/cuda-kernels/injected-faults.ts';
import { IS_FULL_SWEEP, sampleSweep } from '../../support/sweep.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const model = writeTinyCheckpoint('llama');
const wrongResults = INJECTED_FAULTS['query fragments that are overwritten after the first tile'];
const crash = ['const auto& queues =', '__builtin_trap(); const auto& queues ='];

async function serveWithEdits(edits) {
  const server = await startDryServer(model, ['--no-cuda-graphs'], { CUDA_STUB_KERNEL_EDITS: JSON.stringify(edits) });
  server.takeCalls();
  expect((await server.complete('hello')).usage.completion_tokens).toBe(5);
  const calls = server.takeCalls();
  await server.stop();
  return { stdout: server.stdout, calls };
}

test('a correct WGMMA variant is selected', async () => {
  const { stdout, calls } = await serveWithEdits({});
  expect(stdout).toMatch(/cuda, bf16, fused kernels.*WGMMA variant passed the self-test/s);
  expect(filterMatching(calls, /^kernel pagedAttention@wgmma /)).toHaveLength(10);
});

test.each(
  sampleSweep(
    [
      ['gives wrong results', wrongResults, /attention error \d.*, tolerance 0.04/],
      ['crashes', crash, /its process exited with SIGILL/],
    ],
    2,
  ),
)('a WGMMA variant that %s falls back to MMA, with a start-up note', async (_, edit, reason) => {
  const { stdout, calls } = await serveWithEdits({ wgmma: edit });
  expect(stdout.match(/^Note .*WGMMA variant failed the self-test: (.*)/m)[1]).toMatch(reason);
  expect(stdout).toMatch(/cuda, bf16, fused kernels.* MMA variant passed the self-test/s);
  expect(filterMatching(calls, /^kernel pagedAttentionM64@mma /)).toHaveLength(10);
  expect(filterMatching(calls, /wgmma/)).toEqual([]);
});

test("if every variant fails, the provider's kernels are selected", async () => {
  const { stdout, calls } = await serveWithEdits({ wgmma: wrongResults, mma: wrongResults });
  expect(stdout).toMatch(/ONNX Runtime kernels.*WGMMA variant failed.* MMA variant failed.*fused kernels are off/s);
  expect(filterMatching(calls, /flash_fwd/)).toHaveLength(10);
  expect(filterMatching(calls, /pagedAttention/)).toEqual([]);
});

test.runIf(IS_FULL_SWEEP)('a module that NODE_OPTIONS preloads does not reach the self-test', async () => {
  const preload = join(createTempDirectory(), 'preload.cjs');
  writeFileSync(preload, "if (process.argv[1]?.includes('self-test')) process.exit(1);");
  const server = await startDryServer(model, ['--no-cuda-graphs'], { NODE_OPTIONS: `--require ${preload}` });
  expect(server.stdout).toContain('WGMMA variant passed');
  await server.stop();
});

/** The shared libraries that the server and its child processes initialize while it starts. */
async function listLoadedLibraries(flags, cacheDirectory) {
  const logDirectory = createTempDirectory();
  const logging = { LD_DEBUG: 'libs', LD_DEBUG_OUTPUT: join(logDirectory, 'log') };
  const env = { NODE_OPTIONS: '', XDG_CACHE_HOME: cacheDirectory, ...logging };
  const server = await startDryServer(model, ['--no-cuda-graphs', ...flags], env);
  expect(server.stdout).toContain(flags.includes('--no-fused-kernels') ? 'ONNX Runtime kernels' : 'fused kernels,');
  await server.stop();
  const logs = readdirSync(logDirectory).map((name) => readFileSync(join(logDirectory, name), 'utf8'));
  return logs.join('').match(/(?<=calling init: ).*/g);
}

test.runIf(IS_FULL_SWEEP)('NVRTC is loaded only to compile kernels that the disk cache lacks', async () => {
  const cacheDirectory = createTempDirectory();
  const loadsNvrtc = async (...flags) => {
    const libraries = await listLoadedLibraries(flags, cacheDirectory);
    expect(filterMatching(libraries, /cudnn|onnxruntime-node/)).toEqual([]);
    return filterMatching(libraries, /libnvrtc/).length > 0;
  };
  expect(await loadsNvrtc()).toBe(true);
  expect(await loadsNvrtc('--no-fused-kernels')).toBe(false);
  expect(await loadsNvrtc('--fused-kernels')).toBe(false);

  const kernelDirectory = join(cacheDirectory, 'reprise/kernels');
  const paths = readdirSync(kernelDirectory).map((name) => join(kernelDirectory, name));
  // The attention, row and sampling modules.
  expect(paths).toHaveLength(3);
  const [path] = paths;
  const entry = readFileSync(path);
  writeFileSync(path, entry.with(entry.length >> 1, entry[entry.length >> 1] ^ 1));
  expect(await loadsNvrtc()).toBe(true);
  expect(readFileSync(path)).toEqual(entry);
});

test.runIf(IS_FULL_SWEEP)('a cache directory that cannot be written does not disable the fused kernels', async () => {
  const env = { NODE_OPTIONS: '', XDG_CACHE_HOME: join(model, 'config.json') };
  const server = await startDryServer(model, ['--no-cuda-graphs'], env);
  expect(server.stdout).toContain('fused kernels,');
  await server.stop();
});
