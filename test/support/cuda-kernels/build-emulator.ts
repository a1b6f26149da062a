// The stub CUDA driver also runs this, outside Vitest.
import { execFileSync } from 'node:child_process';
import { hash } from 'node:crypto';
import { existsSync, mkdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { generateSource } from '../../../src/runner/gpu/cuda/kernel-module.ts';

const FLAGS = '-std=c++17 -mf16c -fno-strict-aliasing -fno-exceptions -fPIC -fno-gnu-unique -pipe'.split(' ');
/** Most kernels take longer to optimize than to run. */
const KERNEL_OPTIMIZATION = '-Og';
/** Without libstdc++, whose symbols are slow to read. */
const LINK_FLAGS = '-shared -nodefaultlibs -lm -lc -lgcc'.split(' ');
const readSource = (name) => readFileSync(join(import.meta.dirname, name), 'utf8');
const HEADERS = ['primitives', 'vote', 'wgmma'].map((name) => readSource(`emulated-${name}.h`)).join('\n');
const RUNTIME = readSource('emulator-runtime.cc');

export const getKernelNames = ({ launches }) => [...new Set(launches.map(({ name }) => name))];

const getBuildPath = (source, extension) =>
  resolvePackagePath(`build/emulator/${hash('sha256', `${FLAGS}${KERNEL_OPTIMIZATION}${source}`)}.${extension}`);

/** Parallel tests share the build directory, so `path` appears only once it is complete. */
function writeAtomically(path, write) {
  mkdirSync(dirname(path), { recursive: true });
  write(`${path}.${process.pid}`);
  renameSync(`${path}.${process.pid}`, path);
}

function compile(outputPath, args, input) {
  writeAtomically(outputPath, (path) =>
    execFileSync(process.env.CXX ?? 'c++', [...FLAGS, '-o', path, ...args], { input }),
  );
}

/** Parsing them would take half of each build. Returns the header's path. */
function precompileSystemHeaders() {
  const source = HEADERS.match(/^#include <.*>\n/gm).join('');
  const header = getBuildPath(source, 'h');
  if (!existsSync(header)) writeAtomically(header, (path) => writeFileSync(path, source));
  if (!existsSync(`${header}.gch`)) compile(`${header}.gch`, [KERNEL_OPTIMIZATION, '-x', 'c++-header', header]);
  return header;
}

/** Returns the object file's path. */
function compileRuntime(type) {
  const source = [`#define BF16 ${Number(type === 'bf16')}`, HEADERS, RUNTIME].join('\n');
  const objectPath = getBuildPath(source, 'o');
  if (!existsSync(objectPath)) compile(objectPath, ['-O3', '-c', '-x', 'c++', '-'], source);
  return objectPath;
}

/**
 * Compiles the kernels of `module` for the CPU, and returns the library's path. It exports `NAMEGrid(parameter,
 * blockCount, threadCount)` for each kernel. `edit` is a [text, replacement] pair that injects a fault into the source.
 */
export function buildEmulator(module, edit) {
  const source = generateSource(module, HEADERS);
  if (edit && !source.includes(edit[0])) throw new Error(`The kernels do not contain ${JSON.stringify(edit[0])}`);
  const entries = getKernelNames(module).map(
    (name) => `extern "C" void ${name}Grid(void* p, unsigned b, unsigned t) { launch(callKernel<${name}>, p, b, t); }`,
  );
  const editedSource = edit ? source.replaceAll(...edit) : source;
  const input = [editedSource, '#pragma GCC visibility pop', ...entries].join('\n');
  const library = getBuildPath(input + RUNTIME, 'so');
  if (existsSync(library)) return library;
  // The runtime comes first, so that the linker keeps its optimized copies of inline functions.
  const inputs = [compileRuntime(module.spec.type), '-include', precompileSystemHeaders(), '-x', 'c++', '-'];
  compile(library, [KERNEL_OPTIMIZATION, ...inputs, ...LINK_FLAGS], input);
  return library;
}

/** Returns the path of a cuBLASLt that runs on the CPU. */
export function buildCublasStub() {
  const source = readSource('../cuda-dry/cublas-stub.c');
  const library = getBuildPath(source, 'so');
  const args = ['-O2', '-mf16c', '-shared', '-fPIC', '-x', 'c', '-'];
  if (!existsSync(library))
    writeAtomically(library, (path) => execFileSync(process.env.CC ?? 'cc', ['-o', path, ...args], { input: source }));
  return library;
}
