import { constants, existsSync, readdirSync, rmSync, statSync } from 'node:fs';
import { utimes } from 'node:fs/promises';
import { join } from 'node:path';
import {
  createPrivateDirectory,
  getErrorCode,
  PARTIAL_SUFFIX,
  replaceFile,
  withFile,
} from '../../common/storage/private-files.ts';
import { LocalTier } from './local-tier.ts';
import type { Tier } from './tier.ts';

/** A file's mtime records its last access to this precision. It is read only at start-up. */
const MTIME_PRECISION_MS = 60_000;

interface StoredFile {
  readonly length: number;
  mtimeMs: number;
}

/** Stores each entry in its own file. Files are not synced: a torn write fails the entry's checksum. */
export class DiskTier extends LocalTier<StoredFile> implements Tier {
  private readonly directory: string;
  readonly name = 'disk';
  /** Bypassing the OS page cache uses much less CPU time, and leaves the memory for the model. */
  private directFlag = constants.O_DIRECT ?? 0;
  private isClosed = false;

  /** Pages of other fingerprints stay until evicted or deleted, since a later start may have that fingerprint again. */
  constructor(directory: string, capacityBytes: number, retentionMs?: number) {
    super(capacityBytes, retentionMs);
    this.directory = directory;
    createPrivateDirectory(directory);
    const files = readdirSync(directory, { withFileTypes: true })
      .filter((file) => file.isFile())
      .map(({ name }) => ({ name, stats: statSync(join(directory, name)) }));
    for (const { name, stats } of files.sort((a, b) => a.stats.mtimeMs - b.stats.mtimeMs)) {
      if (name.endsWith(PARTIAL_SUFFIX)) rmSync(join(directory, name));
      else this.insert(name, { length: stats.size, mtimeMs: stats.mtimeMs }, Math.max(0, Date.now() - stats.mtimeMs));
    }
  }

  override async touch(keys: readonly string[]): Promise<boolean[]> {
    const nowMs = Date.now();
    const precisionMs = Math.min(MTIME_PRECISION_MS, (this.retentionMs ?? Infinity) / 10);
    for (const key of keys) {
      const file = this.index.peek(key);
      if (!file || nowMs - file.mtimeMs < precisionMs) continue;
      file.mtimeMs = nowMs;
      utimes(join(this.directory, key), nowMs / 1000, nowMs / 1000).catch(() => {});
    }
    return super.touch(keys);
  }

  async read(key: string, target: Uint8Array): Promise<number> {
    if (!this.index.has(key)) return 0;
    try {
      const path = join(this.directory, key);
      return (await this.withDirectIo((flag) => withFile(path, constants.O_RDONLY | flag, (file) => file.read(target))))
        .bytesRead;
    } catch (error) {
      this.index.delete(key);
      if (getErrorCode(error) === 'ENOENT') return 0;
      throw error;
    }
  }

  async write(key: string, bytes: Uint8Array, ageMs = 0): Promise<void> {
    const mtimeMs = Date.now() - ageMs;
    const write = (flag: number) =>
      replaceFile(
        join(this.directory, key),
        async (file) => {
          await file.writeFile(bytes);
          if (ageMs > 0) await file.utimes(mtimeMs / 1000, mtimeMs / 1000);
        },
        flag,
      );
    try {
      await this.withDirectIo(write);
    } catch (error) {
      // The disk filled up before `capacityBytes`, or the directory was deleted. Recover so the next write succeeds.
      if (getErrorCode(error) === 'ENOSPC' || getErrorCode(error) === 'EDQUOT') this.evictBytes(2 * bytes.length);
      if (getErrorCode(error) === 'ENOENT') createPrivateDirectory(this.directory);
      throw error;
    }
    this.insert(key, { length: bytes.length, mtimeMs }, ageMs);
  }

  /** Unlike eviction, removal must report failure and survive a power failure. */
  override async remove(keys: readonly string[]): Promise<void> {
    for (const key of keys) rmSync(join(this.directory, key), { force: true });
    await super.remove(keys);
    if (keys.length === 0 || !existsSync(this.directory)) return;
    await withFile(this.directory, constants.O_RDONLY, (directory) => directory.sync());
  }

  async close(): Promise<void> {
    this.isClosed = true;
    this.index.clear();
  }

  protected onEntryRemoved(key: string, _file: StoredFile, isReplaced: boolean): void {
    if (isReplaced || this.isClosed) return;
    try {
      rmSync(join(this.directory, key));
    } catch {
      // The file is already deleted, or the next start-up will index it.
    }
  }

  private evictBytes(bytes: number): void {
    for (let remainingBytes = bytes; remainingBytes > 0;) remainingBytes -= this.index.pop()?.length ?? remainingBytes;
  }

  /** Falls back to buffered I/O on file systems that do not support `O_DIRECT`. */
  private async withDirectIo<Result>(operation: (flag: number) => Promise<Result>): Promise<Result> {
    const flag = this.directFlag;
    try {
      return await operation(flag);
    } catch (error) {
      if (flag === 0 || getErrorCode(error) !== 'EINVAL') throw error;
      this.directFlag = 0;
      return operation(0);
    }
  }
}
