import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { basename, delimiter, dirname, join, resolve } from 'node:path';
import { getErrorSummary, requireAddon } from '../../../native/addon.ts';

/** Returns the loader's message if `nameOrPath` does not load. */
export function tryLoadLibrary(nameOrPath: string): string | undefined {
  const addon = requireAddon();
  try {
    addon.openLibrary(nameOrPath);
    return undefined;
  } catch (error) {
    return getErrorSummary(error);
  }
}

const loadLibrary = (nameOrPath: string) => tryLoadLibrary(nameOrPath) === undefined;

/**
 * Loads all of `names`, given in dependency order, from the loader's path or else from one of `directories`, and
 * returns that source. The loader then resolves the provider's dependencies to them by soname.
 */
export function loadLibraryGroup(names: readonly string[], directories: readonly string[]): string | undefined {
  // A library cannot be unloaded. Trying the dependent first loads nothing when the group is incomplete.
  if (names.toReversed().every(loadLibrary)) return "the loader's path";
  return directories.find((directory) => {
    const paths = names.map((name) => resolve(directory, name));
    return paths.every(existsSync) && paths.every(loadLibrary);
  });
}

/** A soname resolves here once its library is loaded from any directory, but another process needs the path. */
export function findLoadedLibrary(soname: string): string | undefined {
  const paths = readFileSync('/proc/self/maps', 'utf8').match(/\/.*?(?=( \(deleted\))?$)/gm) ?? [];
  return paths.find((path) => `${basename(path)}.`.startsWith(`${soname}.`));
}

function listEntryPaths(directory: string): string[] {
  try {
    return readdirSync(directory).map((name) => join(directory, name));
  } catch {
    return [];
  }
}

/** Where the toolkit, conda and pip (for example, with PyTorch) install CUDA's libraries, outside the loader's path. */
export function listHostLibraryDirectories(cudaMajor: number): string[] {
  const { CUDA_HOME, VIRTUAL_ENV, CONDA_PREFIX, PATH = '' } = process.env;
  const pathEntries = PATH.split(delimiter).filter((entry) => entry.startsWith('/'));
  const prefixes = [VIRTUAL_ENV, CONDA_PREFIX, ...pathEntries.map(dirname), join(homedir(), '.local')];
  const libDirectories = [...new Set(prefixes)].flatMap((prefix) => (prefix ? [join(prefix, 'lib')] : []));
  const pipDirectories = libDirectories
    .flatMap(listEntryPaths)
    .filter((path) => /\/python3[^/]*$/.test(path))
    .flatMap((python) => ['site-packages', 'dist-packages'].map((name) => join(python, name, 'nvidia')))
    .flatMap(listEntryPaths)
    .map((directory) => join(directory, 'lib'));
  const toolkits = [CUDA_HOME, `/usr/local/cuda-${cudaMajor}`, '/usr/local/cuda'];
  return [...toolkits.flatMap((root) => (root ? [join(root, 'lib64')] : [])), ...pipDirectories, ...libDirectories];
}
