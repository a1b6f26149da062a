// A host with only the stub driver, a copy of the package that pins wheels built here, and an index of them.

import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { basename, delimiter, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { createZipArchive, ZipEntry } from 'node:zlib';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { CUDA_WHEELS, LIBRARY_WHEELS, PACKAGE_CUDA_DIRECTORY } from '../../../src/runner/gpu/cuda/cuda-wheels.ts';
import { startHttpServer } from '../http-server.ts';
import { createTempDirectory } from '../tiny-models.ts';
import { STUB_ENV } from './dry-server.ts';

const PACKAGE_PATHS = ['package.json', 'models/catalogue.json', 'bin', 'native', 'src'];
const BUILD_OUTPUTS = ['build/reprise.node'];

export const STUB_DIRECTORY = STUB_ENV.LD_LIBRARY_PATH.split(delimiter)[0];
export const WHEEL_DIRECTORY = createTempDirectory();

export const compileLibrary = (path, args, input) =>
  execFileSync(process.env.CC ?? 'cc', ['-shared', '-fPIC', '-o', path, ...args], { input });

function createDriverEnv() {
  const directory = createTempDirectory();
  for (const name of ['libcuda.so.1', 'libstub-bodies.so'])
    fs.cpSync(join(STUB_DIRECTORY, name), join(directory, name));
  const auditModule = join(directory, 'hide-host-cuda.so');
  const macros = [`-DTEST_ROOT="${tmpdir()}"`, `-DPACKAGE_ROOT="${PACKAGE_CUDA_DIRECTORY}"`];
  compileLibrary(auditModule, [...macros, join(import.meta.dirname, 'hide-host-cuda.c')]);
  return { ...STUB_ENV, LD_LIBRARY_PATH: directory, LD_AUDIT: auditModule };
}

export const DRIVER_ONLY_ENV = createDriverEnv();

/** The provider and NVRTC are real. The other libraries are stubs. */
const getSourcePath = (wheel, name) =>
  join(LIBRARY_WHEELS.includes(wheel) && name.includes('.so') ? STUB_DIRECTORY : PACKAGE_CUDA_DIRECTORY, name);

/** Writes an uncompressed substitute for `wheel`, and returns its pin. */
async function buildWheel(wheel) {
  const files = wheel.files.map((file) => ({ ...file, byteCount: fs.statSync(getSourcePath(wheel, file.name)).size }));
  const entries = files.map(({ entry, name }) =>
    ZipEntry.createStream(entry, fs.createReadStream(getSourcePath(wheel, name)), { method: 'store' }),
  );
  const path = join(WHEEL_DIRECTORY, wheel.fileName);
  const hash = createHash('sha256');
  await pipeline(
    createZipArchive(entries).on('data', (chunk) => hash.update(chunk)),
    fs.createWriteStream(path),
  );
  return { ...wheel, files, byteCount: fs.statSync(path).size, sha256: hash.digest('hex') };
}

/** The same keys as CUDA_WHEELS. */
export const PINS = Object.fromEntries(
  await Promise.all(Object.entries(CUDA_WHEELS).map(async ([key, wheel]) => [key, await buildWheel(wheel)])),
);

/** A built copy of the package that pins PINS. Its build/cuda holds only the wheels of `installedKeys`. */
export function createPackage({ isClone = false, installedKeys = [] } = {}) {
  const root = createTempDirectory();
  for (const path of [...PACKAGE_PATHS, ...BUILD_OUTPUTS]) {
    fs.cpSync(resolvePackagePath(path), join(root, path), { recursive: true });
  }
  fs.writeFileSync(join(root, 'src/runner/gpu/cuda/cuda-wheels.json'), JSON.stringify(PINS));
  fs.symlinkSync(resolvePackagePath('node_modules'), join(root, 'node_modules'));
  if (isClone) {
    // With a lock file newer than node_modules, `npm start` would reinstall the linked dependencies.
    fs.cpSync(resolvePackagePath('package-lock.json'), join(root, 'package-lock.json'));
    fs.utimesSync(join(root, 'package-lock.json'), 0, 0);
  }
  const builtAt = new Date(Date.now() + 1000);
  for (const path of BUILD_OUTPUTS) fs.utimesSync(join(root, path), builtAt, builtAt);
  const directory = join(root, 'build/cuda');
  for (const key of installedKeys) {
    fs.mkdirSync(directory, { recursive: true });
    for (const { name } of PINS[key].files)
      fs.symlinkSync(getSourcePath(CUDA_WHEELS[key], name), join(directory, name));
    fs.writeFileSync(join(directory, PINS[key].stampName), PINS[key].sha256);
  }
  return root;
}

/**
 * Serves the wheels of PINS until the test ends. `downloads` lists the requests for wheels by key. A test may set
 * `intercept(key, request, response)` and return true from it to respond to such a request itself.
 */
export async function startMockIndex() {
  const index = { requestCount: 0, downloads: [], intercept: () => false };
  const { server, url } = await startHttpServer((request, response) => {
    index.requestCount++;
    const name = basename(request.url);
    const [key, { project, fileName }] = Object.entries(PINS).find(([, pin]) =>
      [pin.project, pin.fileName].includes(name),
    );
    if (name === project) return response.end(`<a href="/files/${fileName}">${fileName}</a>`);
    const { range } = request.headers;
    index.downloads.push({ key, range });
    if (index.intercept(key, request, response)) return;
    const start = Number(range?.match(/\d+/)[0] ?? 0);
    fs.createReadStream(join(WHEEL_DIRECTORY, fileName), { start }).pipe(response.writeHead(range ? 206 : 200));
  });
  return Object.assign(index, { server, url });
}

/** The hosts share their cubins, so that each module is compiled once. */
const KERNEL_DIRECTORY = createTempDirectory();

function createCacheDirectory() {
  const directory = createTempDirectory();
  fs.mkdirSync(join(directory, 'reprise'));
  fs.symlinkSync(KERNEL_DIRECTORY, join(directory, 'reprise/kernels'));
  return directory;
}

/** The environment of a user without downloads, whose pip uses `index`. */
export function createHostEnv(index) {
  const inherited = Object.entries(process.env).filter(
    ([name]) => !/^(npm_|INIT_CWD$|PIP_|HF_|TRANSFORMERS_)|_proxy$/i.test(name),
  );
  return {
    ...Object.fromEntries(inherited),
    ...DRIVER_ONLY_ENV,
    XDG_CACHE_HOME: createCacheDirectory(),
    PIP_CONFIG_FILE: '/dev/null',
    PIP_INDEX_URL: `${index.url.replace('//', '//user:index-password@')}/simple`,
    npm_config_update_notifier: 'false',
  };
}
