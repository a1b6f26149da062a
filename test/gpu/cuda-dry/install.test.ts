import * as fs from 'node:fs';
import { delimiter, join } from 'node:path';
import { beforeEach, describe, expect, test, vi } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { CUDA_PROVIDER, isWheelInstalled, PACKAGE_CUDA_DIRECTORY } from '../../../src/runner/gpu/cuda/cuda-wheels.ts';
import {
  compileLibrary,
  createHostEnv,
  createPackage,
  DRIVER_ONLY_ENV,
  PINS,
  STUB_DIRECTORY,
  startMockIndex,
  WHEEL_DIRECTORY,
} from '../../support/cuda-dry/fresh-host.ts';
import { MOCK_ID, startMockHub } from '../../support/mock-hub.ts';
import { runNode, runProgram } from '../../support/serve-process.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const ALL_KEYS = ['nvrtc', 'runtime', 'cublas', 'curand', 'provider'];
const LIBRARY_KEYS = ['runtime', 'cublas', 'curand'];
const SERVE_FLAGS = ['--port', '0', '--kv-tokens', '2048'];
const NO_FUSED_KERNELS = { REPRISE_FUSED_KERNELS: '0' };
const model = writeTinyCheckpoint('llama');
const emptyPackage = createPackage();
const providerPackage = createPackage({ installedKeys: ['provider'] });
/** Lacks only the three small wheels, so most tests download little. */
const compilerPackage = createPackage({ installedKeys: ['nvrtc', 'provider'] });

let index;
let hostEnv;
beforeEach(async () => {
  index = await startMockIndex();
  hostEnv = createHostEnv(index);
});

const runInPackage = (root, args, env) =>
  runProgram(process.execPath, args, { cwd: root, env: { ...hostEnv, ...env } });
const runServe = (root, env, flags = []) =>
  runInPackage(root, ['bin/reprise.js', 'serve', model, ...SERVE_FLAGS, ...flags], env);
const runDoctor = async (root, env) => (await runInPackage(root, ['bin/reprise.js', 'doctor'], env).exited).stdout;
const getInstallDirectory = async (root) => (await runDoctor(root)).match(/ will fetch .* into (.*)/)[1];

const listDownloadedKeys = () => index.downloads.map(({ key }) => key);
const listInstalledKeys = (directory) => ALL_KEYS.filter((key) => isWheelInstalled(PINS[key], directory));
const formatFileNames = (keys) => keys.map((key) => PINS[key].fileName).join(', ');
const readWheel = (key) => fs.readFileSync(join(WHEEL_DIRECTORY, PINS[key].fileName));

/** Checks that `server` completes a prompt on `device`, stops it, and returns its output. */
async function expectCompletion(server, device = 'cuda') {
  const { client } = await server.waitUntilReady();
  const { usage } = await client.completions.create({ model: 'any', prompt: 'Hello', max_tokens: 3, ignore_eos: true });
  expect(usage.completion_tokens).toBe(3);
  expect(server.output.stdout).toMatch(new RegExp(`^Device +${device},`, 'm'));
  server.child.kill('SIGTERM');
  return server.exited;
}

/** Checks that `server` exits with status 1 and, progress aside, one line, and returns that line. */
async function expectErrorLine(server) {
  const { status, stdout, stderr } = await server.exited;
  const line = stderr.replace(/^Downloading .*\n/gm, '');
  expect(line).toMatch(/^error: .*\n$/);
  expect(stderr).not.toContain('index-password');
  expect({ status, stdout }).toEqual({ status: 1, stdout: '' });
  return line;
}

/** A toolkit whose NVRTC creates the file `markerPath` when it is loaded. */
function createHostToolkit() {
  const root = createTempDirectory();
  const [libraryDirectory, markerPath] = [join(root, 'lib64'), join(root, 'loaded')];
  fs.mkdirSync(libraryDirectory);
  const source = `#include <fcntl.h>\n__attribute__((constructor)) void mark(void) { creat("${markerPath}", 0600); }`;
  for (const { name } of PINS.nvrtc.files.filter((file) => file.name.includes('.so'))) {
    compileLibrary(join(libraryDirectory, name), [`-Wl,-soname,${name}`, '-xc', '-'], source);
  }
  const LD_LIBRARY_PATH = hostEnv.LD_LIBRARY_PATH + delimiter + libraryDirectory;
  return { markerPath, env: { CUDA_HOME: root, LD_LIBRARY_PATH } };
}

test('a clone goes from `npm start` to a response through the fused graph, with the pinned NVRTC only', async () => {
  const root = createPackage({ isClone: true });
  const [hub, toolkit] = [await startMockHub(model), createHostToolkit()];
  const logPath = join(createTempDirectory(), 'calls.log');
  const env = { ...hostEnv, ...hub.env, ...toolkit.env, REPRISE_FUSED_KERNELS: '1', CUDA_STUB_LOG: logPath };
  const runNpmStart = () => runProgram('npm', ['start', '--', MOCK_ID, ...SERVE_FLAGS], { cwd: root, env });

  const { stdout, stderr } = await expectCompletion(runNpmStart());
  expect(stdout).toContain('cuda, bf16, fused kernels');
  expect(fs.readFileSync(logPath, 'utf8')).toMatch(/^kernel pagedAttention/m);
  expect(listDownloadedKeys()).toEqual(ALL_KEYS);
  expect(listInstalledKeys(join(root, 'build/cuda'))).toEqual(ALL_KEYS);
  // One total covers all the wheels, and the model follows them.
  expect(stderr).toMatch(
    /^Downloading 0% of (\S+ MiB), nvidia-cuda-nvrtc\n.*100% of \1, onnxruntime-gpu\n.*safetensors/s,
  );

  const requestCounts = [index.requestCount, hub.requests.length];
  const restart = await expectCompletion(runNpmStart());
  expect(restart).toMatchObject({ stdout: expect.stringContaining('fused kernels'), stderr: '' });
  expect([index.requestCount, hub.requests.length]).toEqual(requestCounts);
  expect(fs.existsSync(toolkit.markerPath)).toBe(false);
}, 180_000);

test('two servers of an installed package share one download into the user cache', async () => {
  const directory = await getInstallDirectory(emptyPackage);
  await Promise.all([1, 2].map(() => expectCompletion(runServe(emptyPackage, NO_FUSED_KERNELS))));
  expect(listDownloadedKeys()).toEqual(ALL_KEYS);
  expect(directory.replace(hostEnv.XDG_CACHE_HOME, '')).toMatch(/^\/reprise\/cuda\/[0-9a-f]{12}$/);
  expect(listInstalledKeys(directory)).toEqual(ALL_KEYS);
  expect(fs.existsSync(join(emptyPackage, 'build/cuda'))).toBe(false);
});

describe('what is downloaded', () => {
  test.each([
    ['no GPU', { CUDA_STUB_DEVICES: '0' }, []],
    ['a driver for CUDA 12', { CUDA_STUB_DRIVER_VERSION: '12080' }, []],
    ['a GPU that the provider has no kernels for', { CUDA_STUB_CAPABILITY: '100' }, []],
    ['--device cpu', {}, ['--device', 'cpu']],
    ['a CPU-only flag', {}, ['--dtype', 'f32']],
  ])('with %s, nothing', async (_, env, flags) => {
    await expectCompletion(runServe(emptyPackage, env, flags), 'cpu');
    expect(index.requestCount).toBe(0);
  });

  const ortLibrary = join(PACKAGE_CUDA_DIRECTORY, 'libonnxruntime.so.1');
  function createToolkit(...names) {
    const root = createTempDirectory();
    for (const name of names) fs.cpSync(join(STUB_DIRECTORY, name), join(root, 'lib64', name));
    return root;
  }

  test.each([
    ['only a driver', {}, ALL_KEYS],
    ['a GPU before Ampere', { CUDA_STUB_CAPABILITY: '75' }, ALL_KEYS],
    ["libraries on the loader's path", { LD_LIBRARY_PATH: STUB_DIRECTORY }, ['nvrtc', 'provider']],
    ['--ort-library and libraries beside it', { REPRISE_ORT_LIBRARY: ortLibrary }, ['nvrtc']],
    [
      'a toolkit with cuRAND and half of cuBLAS',
      { CUDA_HOME: createToolkit('libcurand.so.10', 'libcublasLt.so.13') },
      ['nvrtc', 'runtime', 'cublas', 'provider'],
    ],
  ])('with %s, doctor lists the wheels and fetches none', async (_, env, expectedKeys) => {
    const report = await runDoctor(emptyPackage, env);
    expect(report.match(/\S+\.whl/g).join(', ')).toBe(formatFileNames(expectedKeys));
    expect(report).toContain('will use the GPU');
    expect(index.requestCount).toBe(0);
  });

  test('a deleted or truncated library is downloaded again', async () => {
    const directory = await getInstallDirectory(compilerPackage);
    await expectCompletion(runServe(compilerPackage, NO_FUSED_KERNELS));
    fs.rmSync(join(directory, 'libcudart.so.13'));
    fs.truncateSync(join(directory, 'libcublasLt.so.13'), 4096);
    await expectCompletion(runServe(compilerPackage, NO_FUSED_KERNELS));
    expect(listDownloadedKeys()).toEqual([...LIBRARY_KEYS, 'runtime', 'cublas']);
  });

  test('setup:cuda installs into the package, without a GPU', async () => {
    const root = createPackage({ installedKeys: ['nvrtc', 'provider'] });
    const { status } = await runInPackage(root, ['bin/setup-cuda.js'], { CUDA_STUB_DEVICES: '0' }).exited;
    expect(status).toBe(0);
    expect(listInstalledKeys(join(root, 'build/cuda'))).toEqual(ALL_KEYS);
    expect(listDownloadedKeys()).toEqual(LIBRARY_KEYS);
  });
});

describe('offline', () => {
  test.each([
    ['an unreachable index', {}, 'ECONNREFUSED'],
    ['HF_HUB_OFFLINE', { HF_HUB_OFFLINE: '1' }, 'HF_HUB_OFFLINE is set'],
    ['PIP_NO_INDEX', { PIP_NO_INDEX: '1' }, 'PIP_NO_INDEX'],
  ])('with %s, one line names the cause, the wheels and their directory', async (_, env, cause) => {
    if (cause === 'ECONNREFUSED') index.server.close();
    const line = await expectErrorLine(runServe(emptyPackage, env));
    const directory = await getInstallDirectory(emptyPackage);
    expect(line).toContain(cause);
    expect(line).toContain(`put ${formatFileNames(ALL_KEYS)} in ${directory}, or use --device cpu.`);
    expect(index.requestCount).toBe(0);
  });

  test('a model with experts needs NVRTC even without the fused kernels', async () => {
    const args = ['bin/reprise.js', 'serve', writeTinyCheckpoint('granitemoe'), ...SERVE_FLAGS];
    const env = { ...NO_FUSED_KERNELS, LD_LIBRARY_PATH: STUB_DIRECTORY, PIP_NO_INDEX: '1' };
    const line = await expectErrorLine(runInPackage(providerPackage, args, env));
    expect(line).toContain('NVRTC, which quantized weights and experts need on CUDA, is not installed.');
    expect(line).toContain(`put ${PINS.nvrtc.fileName} in `);
  });

  test('selectDevice does not fall back to the CPU', async () => {
    const script = "(await import('./src/runner/load-runner.ts')).selectDevice({})";
    const { status, stderr } = await runInPackage(emptyPackage, ['--input-type=module', '-e', script]).exited;
    expect(stderr).toContain(`put ${formatFileNames(ALL_KEYS)} in `);
    expect(status).toBe(1);
  });

  test('manually copied wheels are verified and used, and a missing NVRTC is only a note', async () => {
    const env = { PIP_NO_INDEX: '1', REPRISE_FUSED_KERNELS: '1' };
    const directory = await getInstallDirectory(providerPackage);
    fs.mkdirSync(directory, { recursive: true });
    for (const key of LIBRARY_KEYS) fs.writeFileSync(join(directory, PINS[key].fileName), readWheel(key));
    const corruptPath = join(directory, PINS.cublas.fileName);
    fs.writeFileSync(corruptPath, readWheel('cublas').fill(1, 1000, 1010));
    const line = await expectErrorLine(runServe(providerPackage, env));
    expect(line).toContain(`${corruptPath} does not match its checksum.`);
    expect(line).toContain(`put ${formatFileNames(['nvrtc', 'cublas'])} in `);

    fs.writeFileSync(corruptPath, readWheel('cublas'));
    const { stdout } = await expectCompletion(runServe(providerPackage, env));
    expect(stdout).toContain('ONNX Runtime kernels');
    expect(stdout).toContain('The sampling kernels are off, so the host samples: the pinned NVRTC is not installed.');
    expect(stdout.match(/^Note .*PIP_NO_INDEX.*/m)[0]).toContain(`put ${PINS.nvrtc.fileName} in ${directory}`);
    expect(index.requestCount).toBe(0);
  });
});

describe('a failed download', () => {
  const PARTIAL_BYTES = 5000;
  const runSmallInstall = (env) => runServe(compilerPackage, { ...NO_FUSED_KERNELS, ...env });

  /** Sends the first PARTIAL_BYTES of cuBLAS and no more, then calls `onSent`. */
  function truncateCublas(onSent) {
    index.intercept = (key, { headers }, response) => {
      if (key !== 'cublas') return false;
      const body = readWheel(key).subarray(0, headers.range ? 0 : PARTIAL_BYTES);
      response.writeHead(headers.range ? 206 : 200).write(body, () => onSent(response));
      return true;
    };
  }

  function waitForPartialFile(installDirectory) {
    const partialPath = join(installDirectory, '.install', `${PINS.cublas.fileName}.download`);
    return vi.waitFor(() => expect(fs.statSync(partialPath).size).toBe(PARTIAL_BYTES), { timeout: 30_000 });
  }

  async function expectRecovery(range) {
    Object.assign(index, { downloads: [], intercept: () => false });
    await expectCompletion(runSmallInstall());
    expect(index.downloads).toEqual([{ key: 'cublas', range }, { key: 'curand' }]);
  }

  test('that is corrupt is discarded and fetched again', async () => {
    index.intercept = (key, _, response) => key === 'cublas' && response.end(readWheel(key).fill(1, 1000, 1010));
    const line = await expectErrorLine(runSmallInstall());
    expect(line).toContain(`${PINS.cublas.fileName} does not match its checksum`);
    expect(line).toContain(`put ${formatFileNames(['cublas', 'curand'])} in `);
    await expectRecovery(undefined);
  });

  test('that is interrupted resumes', async () => {
    const directory = await getInstallDirectory(compilerPackage);
    // `fetch` discards unread chunks when the connection fails, so it is closed only once they are on disk.
    truncateCublas((response) => waitForPartialFile(directory).then(() => response.socket?.end()));
    expect(await expectErrorLine(runSmallInstall())).toContain(
      'nvidia-cublas was interrupted. Run again to resume it.',
    );
    await expectRecovery(`bytes=${PARTIAL_BYTES}-`);
  });

  test('whose process is killed resumes', async () => {
    truncateCublas(() => {});
    const directory = await getInstallDirectory(compilerPackage);
    const server = runSmallInstall();
    await waitForPartialFile(directory);
    server.child.kill('SIGKILL');
    await server.exited;
    await expectRecovery(`bytes=${PARTIAL_BYTES}-`);
  });

  test('that cannot be extracted is kept, and installed later without the index', async () => {
    const directory = await getInstallDirectory(compilerPackage);
    // Renaming a file onto a directory fails, here after libcublasLt has been moved.
    const blockedPath = join(directory, 'libcublas.so.13');
    fs.mkdirSync(blockedPath, { recursive: true });
    expect(await expectErrorLine(runSmallInstall())).toContain(`Cannot write to ${directory} (EISDIR`);
    fs.rmdirSync(blockedPath);
    await expectErrorLine(runSmallInstall({ PIP_NO_INDEX: '1' }));
    expect(listInstalledKeys(directory)).toEqual(['runtime', 'cublas']);
  });

  test('for lack of disk space gives one line', async () => {
    const args = ['-c', 'ulimit -f 8 && exec "$@"', 'sh', process.execPath, 'src/cli/main.ts', 'serve', model];
    const server = runProgram('sh', [...args, ...SERVE_FLAGS], { cwd: providerPackage, env: hostEnv });
    expect(await expectErrorLine(server)).toMatch(/Cannot write to .*EFBIG/);
  });
});

test("the real pinned libraries resolve the real provider's symbols", async () => {
  const script = `
    const importModule = (path) => import(${JSON.stringify(resolvePackagePath('.'))} + '/' + path);
    const { detectCuda } = await importModule('src/runner/gpu/cuda/cuda-diagnostics.ts');
    detectCuda();
    // The libraries now resolve by soname, as they do on the engine's thread.
    const { setup } = detectCuda();
    console.log(setup.runtimeLibrary);
    const addon = (await importModule('src/native/addon.ts')).loadAddon(setup.ortLibrary);
    const provider = { name: 'CUDA', memoryName: 'Cuda', options: {} };
    // Only ONNX Runtime can initialize the provider. It does so before it rejects this model.
    try {
      new addon.Session(new Uint8Array(1), { threads: 1, config: {}, provider });
    } catch (error) {
      console.error(error.message);
    }
    addon.openLibrary(${JSON.stringify(join(PACKAGE_CUDA_DIRECTORY, CUDA_PROVIDER))});`;
  const { status, stdout, stderr } = await runNode(['--input-type=module', '-e', script], DRIVER_ONLY_ENV).exited;
  expect({ status, stderr }).toEqual({ status: 0, stderr: expect.stringContaining('protobuf parsing failed') });
  expect(stdout.trim()).toBe(fs.realpathSync(join(PACKAGE_CUDA_DIRECTORY, 'libcudart.so.13')));
});
