import { chmodSync, constants, mkdirSync } from 'node:fs';
import { type FileHandle, open, rename, rm } from 'node:fs/promises';

export const FILE_MODE = 0o600;
const DIRECTORY_MODE = 0o700;
/** Marks a file that is being written. One found at start-up is left over from a crash. */
export const PARTIAL_SUFFIX = '.partial';

export function createPrivateDirectory(path: string): void {
  mkdirSync(path, { recursive: true, mode: DIRECTORY_MODE });
  chmodSync(path, DIRECTORY_MODE);
}

export async function withFile<Result>(path: string, flags: number, callback: (file: FileHandle) => Promise<Result>) {
  const file = await open(path, flags, FILE_MODE);
  try {
    return await callback(file);
  } finally {
    await file.close();
  }
}

/** Replaces `path` atomically. Writes to the same path must not overlap. */
export async function replaceFile(
  path: string,
  writeContent: (file: FileHandle) => Promise<void>,
  flags = 0,
): Promise<void> {
  const partialPath = path + PARTIAL_SUFFIX;
  try {
    await withFile(partialPath, constants.O_WRONLY | constants.O_CREAT | constants.O_TRUNC | flags, writeContent);
    await rename(partialPath, path);
  } catch (error) {
    await rm(partialPath, { force: true });
    throw error;
  }
}

export function getErrorCode(error: unknown): string | undefined {
  return (error as NodeJS.ErrnoException).code;
}
