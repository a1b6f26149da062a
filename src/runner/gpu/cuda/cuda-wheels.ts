import { createHash } from 'node:crypto';
import { existsSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { getUserCacheDirectory } from '../../../common/cache-directory.ts';
import { resolvePackagePath } from '../../../common/package-path.ts';
import pins from './cuda-wheels.json' with { type: 'json' };

export interface WheelFile {
  /** The path inside the wheel. */
  readonly entry: string;
  /** The file name after extraction. */
  readonly name: string;
  readonly byteCount: number;
}

export interface Wheel {
  readonly project: string;
  readonly fileName: string;
  readonly byteCount: number;
  readonly sha256: string;
  /** The file that holds `sha256` once all of `files` are extracted. */
  readonly stampName: string;
  /** The files to extract. Each library follows those that it depends on. */
  readonly files: readonly WheelFile[];
}

/** In download order. The provider's version is onnxruntime-node's, and its libraries do not depend on Python. */
export const CUDA_WHEELS: Readonly<Record<keyof typeof pins, Wheel>> = pins;
/** The wheels of the libraries that the provider links against. */
export const LIBRARY_WHEELS = [CUDA_WHEELS.runtime, CUDA_WHEELS.cublas, CUDA_WHEELS.curand];
export const PINNED_CUDA_MAJOR = 13;
export const SUPPORTS_PINNED_WHEELS = process.platform === 'linux' && process.arch === 'x64';
export const PACKAGE_CUDA_DIRECTORY = resolvePackagePath('build/cuda');
export const CUDA_PROVIDER = 'libonnxruntime_providers_cuda.so';

/** An installed package may be read-only or replaced by npm, so only a clone, which has a lock file, uses its own. */
export function getInstallDirectory(): string {
  if (existsSync(resolvePackagePath('package-lock.json'))) return PACKAGE_CUDA_DIRECTORY;
  const hashes = Object.values(CUDA_WHEELS).map(({ sha256 }) => sha256);
  const digest = createHash('sha256').update(hashes.join()).digest('hex').slice(0, 12);
  return join(getUserCacheDirectory(process.env), 'cuda', digest);
}

/** The directories that may hold extracted wheels, in search order. */
export function listWheelDirectories(): string[] {
  return [...new Set([PACKAGE_CUDA_DIRECTORY, getInstallDirectory()])];
}

/** Compares sizes, not hashes: hashing would slow every start, and a bundle's provider is pruned in place. */
export function isWheelInstalled({ sha256, stampName, files }: Wheel, directory: string): boolean {
  try {
    const isComplete = files.every(({ name, byteCount }) => statSync(join(directory, name)).size === byteCount);
    return isComplete && readFileSync(join(directory, stampName), 'utf8') === sha256;
  } catch {
    return false;
  }
}

export function findWheelDirectory(wheel: Wheel): string | undefined {
  return listWheelDirectories().find((directory) => isWheelInstalled(wheel, directory));
}

export function listWheelLibraries({ files }: Wheel): string[] {
  return files.map(({ name }) => name).filter((name) => name.includes('.so'));
}

export function sumWheelBytes(wheels: readonly Wheel[]): number {
  return wheels.reduce((sum, { byteCount }) => sum + byteCount, 0);
}

/** Whether the GPU can run without `wheels`, on the provider's kernels. */
export function isOnlyNvrtc(wheels: readonly Wheel[]): boolean {
  return wheels.every((wheel) => wheel === CUDA_WHEELS.nvrtc);
}

/**
 * A one-line message with the alternatives to downloading `wheels`. `cause` is one or more full sentences. With
 * `requiredSummary` as its first sentence, the GPU cannot run without them even if they are only NVRTC.
 */
export function formatMissingWheels(
  wheels: readonly Wheel[],
  directory: string,
  cause: string,
  requiredSummary?: string,
): string {
  const [summary, ending] =
    isOnlyNvrtc(wheels) && !requiredSummary
      ? ['NVRTC, which the fused kernels and sampling on the GPU need, is not installed.', '']
      : [requiredSummary ?? 'The CUDA libraries are not installed.', ', or use --device cpu'];
  const fileNames = wheels.map(({ fileName }) => fileName).join(', ');
  return `${summary} ${cause} Alternatively, put ${fileNames} in ${directory}${ending}.`;
}
