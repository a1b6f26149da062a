import { existsSync, statSync } from 'node:fs';
import { mkdir, open, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { SetupError } from '../../../common/errors.ts';
import {
  fetchAndVerify,
  matchesHash,
  type ProgressCallback,
  type RemoteFile,
} from '../../../model/hub/download-blob.ts';
import type { Environment } from '../../../model/hub/hub-environment.ts';
import type { DownloadProgress } from '../../../model/locate-model.ts';
import { getErrorSummary, requireAddon } from '../../../native/addon.ts';
import { CUDA_WHEELS, isWheelInstalled, sumWheelBytes, type Wheel } from '../cuda/cuda-wheels.ts';
import { extractWheel } from './extract-wheel.ts';
import { PackageIndex } from './package-index.ts';

const LOCK_POLL_INTERVAL_MS = 100;
/** The subdirectory for locks, partial downloads and files being extracted. */
const WORK_DIRECTORY = '.install';

export interface InstallOptions {
  readonly directory: string;
  readonly env: Environment;
  /** The byte counts cover all the wheels to download. */
  readonly onProgress?: (progress: DownloadProgress) => void;
}

export interface InstallFailure {
  /** The wheels that are still missing. */
  readonly wheels: readonly Wheel[];
  /** One or more full sentences, on one line. */
  readonly cause: string;
}

/**
 * Installs each of `wheels` that `directory` lacks, from an archive that the user put there or else from pip's index.
 * The hashes are pinned, so neither source is trusted.
 */
export async function installWheels(
  wheels: readonly Wheel[],
  { directory, env, onProgress }: InstallOptions,
): Promise<InstallFailure | undefined> {
  const listMissing = () => wheels.filter((wheel) => !isWheelInstalled(wheel, directory));
  const warnings: string[] = [];
  let cause = '';
  try {
    for (const wheel of listMissing()) {
      const path = join(directory, wheel.fileName);
      if (!existsSync(path)) continue;
      if (await matchesHash(describeFile(wheel), path)) await installLocalWheel(wheel, path, directory);
      else warnings.push(`${path} does not match its checksum.`);
    }
    const downloads = listMissing();
    const totalBytes = sumWheelBytes(downloads);
    for (const [index, wheel] of downloads.entries()) {
      const completedBytes = sumWheelBytes(downloads.slice(0, index));
      const onBytes = (bytes: number) =>
        onProgress?.({ file: wheel.project, doneBytes: completedBytes + bytes, totalBytes });
      await installRemoteWheel(wheel, directory, env, onBytes).catch((error: unknown) => {
        // The GPU can serve without NVRTC, so the other wheels are still useful.
        if (wheel !== CUDA_WHEELS.nvrtc) throw error;
        cause = formatCause(error, directory);
      });
    }
  } catch (error) {
    cause = formatCause(error, directory);
  }
  const missing = listMissing();
  if (missing.length === 0) return undefined;
  return { wheels: missing, cause: [...warnings, cause || 'Their files were changed during the install.'].join(' ') };
}

function describeFile({ fileName, byteCount, sha256 }: Wheel): Omit<RemoteFile, 'open'> {
  return { path: fileName, byteCount, getHash: () => sha256 };
}

const getWorkPath = (wheel: Wheel, directory: string, suffix: string) =>
  join(directory, WORK_DIRECTORY, `${wheel.fileName}.${suffix}`);

function installLocalWheel(wheel: Wheel, path: string, directory: string): Promise<void> {
  return installOnce(wheel, directory, () =>
    extractWheel(wheel, path, directory, getWorkPath(wheel, directory, 'staging')),
  );
}

function installRemoteWheel(
  wheel: Wheel,
  directory: string,
  env: Environment,
  onBytes: ProgressCallback,
): Promise<void> {
  const path = getWorkPath(wheel, directory, 'download');
  async function install() {
    await downloadWheel(wheel, path, env, onBytes);
    await extractWheel(wheel, path, directory, getWorkPath(wheel, directory, 'staging'));
    await rm(path);
  }
  function reportOtherProcessProgress() {
    const byteCount = statSync(path, { throwIfNoEntry: false })?.size;
    if (byteCount) onBytes(Math.min(byteCount, wheel.byteCount));
  }
  return installOnce(wheel, directory, install, reportOtherProcessProgress);
}

/** Completes and verifies the file at `path`. If it is complete already, the index is not needed. */
export async function downloadWheel(
  wheel: Wheel,
  path: string,
  env: Environment,
  onBytes: ProgressCallback,
): Promise<void> {
  let index: PackageIndex | undefined;
  const open = (offset: number) => {
    index ??= new PackageIndex(env);
    return index.openWheel(wheel, offset);
  };
  try {
    await fetchAndVerify({ ...describeFile(wheel), open }, path, onBytes);
  } finally {
    await index?.close();
  }
}

/** Runs `install` unless another process installs `wheel` first. The kernel releases a killed process's lock. */
async function installOnce(wheel: Wheel, directory: string, install: () => Promise<void>, onWait?: () => void) {
  await mkdir(join(directory, WORK_DIRECTORY), { recursive: true });
  const lockFile = await open(getWorkPath(wheel, directory, 'lock'), 'a');
  try {
    while (!requireAddon().tryLock(lockFile.fd)) {
      onWait?.();
      await sleep(LOCK_POLL_INTERVAL_MS);
    }
    if (!isWheelInstalled(wheel, directory)) await install();
  } finally {
    await lockFile.close();
  }
}

/** Rethrows an error that the operator cannot fix. */
function formatCause(error: unknown, directory: string): string {
  if (error instanceof SetupError) return error.message;
  const isFileSystemError = (error as NodeJS.ErrnoException).syscall || getErrorSummary(error).includes('has no locks');
  if (!isFileSystemError) throw error;
  return `Cannot write to ${directory} (${getErrorSummary(error)}). Check its permissions and free space.`;
}
