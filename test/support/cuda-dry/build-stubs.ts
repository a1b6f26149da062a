import { execFileSync } from 'node:child_process';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { delimiter, join, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';

const BODY_PATHS = ['stub-bodies.c', 'cublas-stub.c'].map((name) => join(import.meta.dirname, name));
const EMULATE_CUBIN_PATH = fileURLToPath(new URL('./emulate-cubin.ts', import.meta.url));
const DRIVER = 'libcuda.so.1';
/** Searched for the functions that the addon looks up by name, in addition to those that the provider links against. */
const ADDON_SOURCE = ['cuda.cc', 'cuda-calls.h', 'cuda-launch.h', 'host-arena.cc']
  .map((name) => readFileSync(new URL(`../../../native/binding/${name}`, import.meta.url), 'utf8'))
  .join('');

const runProgram = (program, ...args) => execFileSync(program, args, { encoding: 'utf8', maxBuffer: 2 ** 26 });
const quoteForShell = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
const matchAllGroups = (text, pattern) => Array.from(text.matchAll(pattern), (match) => match.slice(1));

/** The CUDA functions that are called, grouped by the library that must export them. */
function listRequiredFunctions(provider) {
  const neededLibraries = matchAllGroups(runProgram('readelf', '-d', provider), /NEEDED.*\[(lib(?:cu|nv).*)\]/g).flat();
  const libraries = new Map([DRIVER, ...neededLibraries].map((name) => [name, new Set()]));
  for (const [name, library = DRIVER] of matchAllGroups(
    runProgram('nm', '-Du', provider),
    / U ((?:__)?cu\w+)(?:@(\S+))?$/gm,
  )) {
    libraries.get(library).add(name);
  }
  const runtime = neededLibraries.find((name) => name.startsWith('libcudart.'));
  for (const [name] of matchAllGroups(ADDON_SOURCE, /"(cu(?:da)?[A-Z]\w+)"/g)) {
    libraries.get(name.startsWith('cuda') ? runtime : DRIVER).add(name);
  }
  return libraries;
}

/**
 * Builds stub CUDA libraries for the provider in `libraryDirectory`, and returns the environment variables under
 * which a process uses them. stub-bodies.c reads further variables: a log file, and the GPU to simulate.
 */
export function buildCudaStubs(libraryDirectory, outputDirectory) {
  const directory = resolve(outputDirectory);
  mkdirSync(directory, { recursive: true });
  const compileLibrary = (name, ...args) =>
    runProgram(process.env.CC ?? 'cc', '-shared', '-fPIC', `-Wl,-soname,${name}`, '-o', join(directory, name), ...args);
  const libraries = listRequiredFunctions(join(libraryDirectory, 'libonnxruntime_providers_cuda.so'));

  // The bodies share their state, so they live in one library, and the loader finds them there through the others.
  const bodiesName = 'libstub-bodies.so';
  compileLibrary(bodiesName, '-O1', ...BODY_PATHS);
  const implementedNames = new Set(
    matchAllGroups(runProgram('nm', '-D', join(directory, bodiesName)), / T (\w+)$/gm).flat(),
  );
  for (const [library, names] of libraries) {
    const [source, versions] = ['c', 'map'].map((extension) => join(directory, `${library}.${extension}`));
    const stubs = [...names].filter((name) => !implementedNames.has(name));
    const lines = stubs.map((name) => `int ${name}(void) { stubLog("${name}\\n"); return 0; }`);
    writeFileSync(source, ['void stubLog(const char*, ...);', ...lines, ''].join('\n'));
    writeFileSync(versions, `${library} { global: *; };`);
    compileLibrary(
      library,
      source,
      `-Wl,--version-script,${versions},--no-as-needed,-rpath,$ORIGIN`,
      join(directory, bodiesName),
    );
  }
  return {
    LD_LIBRARY_PATH: [directory, process.env.LD_LIBRARY_PATH].filter(Boolean).join(delimiter),
    // Compiled kernels are shared between tests, and stay out of the user's cache.
    XDG_CACHE_HOME: fileURLToPath(new URL('../../../build/test-cache', import.meta.url)),
    // The process under test may have no compiler on its PATH.
    CUDA_STUB_EMULATOR: `PATH=${[process.env.PATH, process.execPath, EMULATE_CUBIN_PATH].map(quoteForShell).join(' ')}`,
  };
}
