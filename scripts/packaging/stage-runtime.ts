import { execFileSync } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, readFileSync, symlinkSync } from 'node:fs';
import { basename, dirname, join, relative } from 'node:path';
import { SetupError } from '../../src/common/errors.ts';
import { resolvePackagePath } from '../../src/common/package-path.ts';
import { isWheelInstalled, PACKAGE_CUDA_DIRECTORY, type Wheel } from '../../src/runner/gpu/cuda/cuda-wheels.ts';

const RUNTIME_FILES = ['package.json', 'models/catalogue.json', 'build/reprise.node', 'native/cuda'];
const ORT_BINARIES = 'node_modules/onnxruntime-node/bin';

function listRuntimePackages(): string[] {
  const { packages }: { packages: Record<string, { dev?: boolean }> } = JSON.parse(
    readFileSync(resolvePackagePath('package-lock.json'), 'utf8'),
  );
  return Object.keys(packages).filter((path) => path && !packages[path]!.dev && existsSync(resolvePackagePath(path)));
}

function isNeeded(path: string): boolean {
  if (/^(licen[cs]e|notice|copying)/i.test(basename(path))) return true;
  if (/\/zeromq\/build\/(darwin|win32|linux\/arm64)$/.test(path)) return false;
  // Nested packages are listed on their own.
  if (basename(path) === 'node_modules' || path === resolvePackagePath(ORT_BINARIES)) return false;
  return !(path.startsWith(resolvePackagePath('node_modules')) && /\.([cm]?ts|map|md)$/.test(path));
}

/** Copies `paths` of the checkout into `directory`, without the dependencies' types, source maps and docs. */
export function copyFromCheckout(paths: readonly string[], directory: string): void {
  for (const path of paths)
    cpSync(resolvePackagePath(path), join(directory, path), { recursive: true, filter: isNeeded });
}

function copyNode(directory: string): void {
  if (String(Reflect.get(process.config.variables, 'node_shared')) === 'true') {
    throw new SetupError('This Node.js is split into shared libraries and cannot be copied. Use an official build.');
  }
  mkdirSync(directory);
  execFileSync('strip', ['-o', join(directory, 'node'), process.execPath]);
  const licensePaths = ['../LICENSE', '../share/doc/nodejs/LICENSE'].map((path) =>
    join(dirname(process.execPath), path),
  );
  for (const licensePath of licensePaths.filter(existsSync)) cpSync(licensePath, join(directory, 'LICENSE'));
}

function listWheelPaths(wheel: Wheel): string[] {
  if (!isWheelInstalled(wheel, PACKAGE_CUDA_DIRECTORY)) {
    throw new SetupError(`${wheel.project} is not installed in build/cuda. Run "npm run setup:cuda".`);
  }
  return [...wheel.files.map(({ name }) => name), wheel.stampName].map((name) => `build/cuda/${name}`);
}

/** Fills `directory` with Reprise's runtime dependencies: Node.js, the addon, the npm packages and `wheels`. */
export function stageRuntime(directory: string, wheels: readonly Wheel[]): void {
  copyFromCheckout([...RUNTIME_FILES, ...wheels.flatMap(listWheelPaths), ...listRuntimePackages()], directory);
  copyNode(join(directory, 'bin'));
  // The CUDA build also runs on the CPU, so it replaces the library that onnxruntime-node ships.
  const link = join(directory, ORT_BINARIES, 'napi-v6/linux/x64');
  mkdirSync(dirname(link), { recursive: true });
  symlinkSync(relative(dirname(link), join(directory, 'build/cuda')), link);
}
