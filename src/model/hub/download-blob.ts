import { createHash } from 'node:crypto';
import { createReadStream, statSync } from 'node:fs';
import { mkdir, open, rename, rm } from 'node:fs/promises';
import { dirname } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import lockfile from 'proper-lockfile';
import { SetupError } from '../../common/errors.ts';
import { runWithRetries, TransientError } from './retry.ts';

export interface RemoteFile {
  readonly path: string;
  readonly byteCount: number;
  /** SHA-256 for a file in LFS, else Git's SHA-1 object id. */
  getHash(): string;
  /** Streams the file from `offset`, or from 0 if the server ignores range requests. */
  open(offset: number): Promise<{ offset: number; chunks: AsyncIterable<Uint8Array> }>;
}

export type ProgressCallback = (doneBytes: number) => void;

const LOCK_POLL_INTERVAL_MS = 250;

const getFileSize = (path: string) => statSync(path, { throwIfNoEntry: false })?.size;

/** Downloads `file` to `blobPath`, which appears only once it is complete and verified. Safe across processes. */
export async function downloadBlob(file: RemoteFile, blobPath: string, lockPath: string, onProgress: ProgressCallback) {
  // Node.js cannot take huggingface_hub's file lock, so the two use different partial files.
  const partialPath = `${blobPath}.reprise.incomplete`;
  const isDone = () => getFileSize(blobPath) === file.byteCount;
  while (!isDone()) {
    await Promise.all([blobPath, lockPath].map((path) => mkdir(dirname(path), { recursive: true })));
    const release = await tryLock(lockPath);
    if (!release) {
      onProgress(getFileSize(partialPath) ?? 0);
      await sleep(LOCK_POLL_INTERVAL_MS);
      continue;
    }
    try {
      if (isDone()) break;
      await fetchAndVerify(file, partialPath, onProgress);
      await rename(partialPath, blobPath);
    } finally {
      await release().catch(() => {});
    }
  }
  onProgress(file.byteCount);
}

/**
 * A lock becomes stale seconds after its holder dies. If a live holder loses it, the checksum still protects the file.
 */
async function tryLock(path: string) {
  try {
    return await lockfile.lock(path, { realpath: false, onCompromised: () => {} });
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ELOCKED') throw error;
    return undefined;
  }
}

/** Completes the partial file at `path`, and deletes it if its hash is wrong. The caller holds a lock on it. */
export async function fetchAndVerify(file: RemoteFile, path: string, onProgress: ProgressCallback): Promise<void> {
  const isResumed = Boolean(getFileSize(path));
  await runWithRetries(() => fetchRemainingBytes(file, path, onProgress), {
    getProgress: () => getFileSize(path) ?? 0,
  });
  if (await matchesHash(file, path)) return;
  await rm(path);
  // The corrupt bytes may be from an earlier run.
  if (isResumed) return fetchAndVerify(file, path, onProgress);
  throw new SetupError(`The download of ${file.path} does not match its checksum and was discarded. Try again.`);
}

async function fetchRemainingBytes(file: RemoteFile, path: string, onProgress: ProgressCallback): Promise<void> {
  const partialFile = await open(path, 'a');
  try {
    const { size } = await partialFile.stat();
    if (size >= file.byteCount) return;
    const { offset, chunks } = await file.open(size);
    await partialFile.truncate(offset);
    let doneBytes = offset;
    for await (const chunk of chunks) {
      await partialFile.appendFile(chunk);
      doneBytes += chunk.length;
      if (doneBytes > file.byteCount) return;
      onProgress(doneBytes);
    }
    if (doneBytes < file.byteCount) {
      throw new TransientError(
        `The download of ${file.path} ended after ${doneBytes} of ${file.byteCount} bytes. Run again to resume it.`,
      );
    }
  } finally {
    await partialFile.close();
  }
}

export async function matchesHash(file: Omit<RemoteFile, 'open'>, path: string): Promise<boolean> {
  const expected = file.getHash();
  const hash = expected.length === 64 ? createHash('sha256') : createHash('sha1').update(`blob ${file.byteCount}\0`);
  for await (const chunk of createReadStream(path, { highWaterMark: 2 ** 20 })) hash.update(chunk);
  return hash.digest('hex') === expected;
}
