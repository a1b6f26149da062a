import {
  closeSync,
  constants,
  existsSync,
  fsyncSync,
  mkdirSync,
  openSync,
  readdirSync,
  readFileSync,
  writeSync,
} from 'node:fs';
import { join } from 'node:path';
import { SetupError } from '../errors.ts';
import { FILE_MODE, getErrorCode } from './private-files.ts';
import { type Expiring, FileRecordStore, type RecordStore } from './record-store.ts';

/** Version 2 has the entries and keys of version 1, and records that a reader of version 1 would misread. */
export const DIRECTORY_VERSION = '2';
/** A new directory's marker file is empty. */
const UPGRADABLE_VERSIONS = ['', '1'];
const MARKER_FILE = 'reprise-format';
/** The server deletes files in these subdirectories, so it must have created them. */
const SUBDIRECTORIES = ['pages', 'records'];

/** The `--data-dir` directory, locked by one server at a time. The OS releases the lock when the process exits. */
export class DataDirectory {
  readonly path: string;
  private readonly retentionMs?: number;
  private readonly markerFd: number;
  private readonly stores: FileRecordStore<Expiring>[] = [];

  /** `tryLock` takes an exclusive, non-blocking lock on a file descriptor, and returns whether it succeeded. */
  constructor(path: string, tryLock: (fd: number) => boolean, retentionMs?: number) {
    this.path = path;
    this.retentionMs = retentionMs;
    const markerPath = join(path, MARKER_FILE);
    try {
      mkdirSync(path, { recursive: true, mode: 0o700 });
      const foreignName = existsSync(markerPath)
        ? undefined
        : readdirSync(path).find((name) => SUBDIRECTORIES.includes(name));
      if (foreignName)
        throw this.createError(`contains "${foreignName}", which Reprise did not create. Use an empty directory`);
      this.markerFd = openSync(markerPath, constants.O_RDWR | constants.O_CREAT, FILE_MODE);
    } catch (error) {
      throw this.toSetupError(error);
    }
    try {
      this.lockAndUpgrade(tryLock);
    } catch (error) {
      closeSync(this.markerFd);
      throw this.toSetupError(error);
    }
  }

  get recordFailureCount(): number {
    return this.stores.reduce((sum, { failureCount }) => sum + failureCount, 0);
  }

  openRecordStore<Value extends Expiring>(kind: string): RecordStore<Value> {
    const store = new FileRecordStore<Value>(join(this.path, 'records', kind), { retentionMs: this.retentionMs });
    this.stores.push(store);
    return store;
  }

  async close(): Promise<void> {
    await Promise.all(this.stores.map((store) => store.flush()));
    closeSync(this.markerFd);
  }

  private lockAndUpgrade(tryLock: (fd: number) => boolean): void {
    if (!tryLock(this.markerFd)) {
      throw this.createError(
        'is in use by another server. Use one directory per server, and share pages with --remote-cache',
      );
    }
    const version = readFileSync(this.markerFd, 'utf8').trim();
    if (version === DIRECTORY_VERSION) return;
    if (!UPGRADABLE_VERSIONS.includes(version)) {
      throw this.createError(
        `has format version ${JSON.stringify(version.slice(0, 16))}; this release reads 1 and 2. Use another directory, or empty it`,
      );
    }
    // Overwrite in place, which needs no free space and keeps the lock. Sync before any record is converted.
    writeSync(this.markerFd, `${DIRECTORY_VERSION}\n`, 0);
    fsyncSync(this.markerFd);
  }

  private toSetupError(error: unknown): SetupError {
    if (error instanceof SetupError) return error;
    return this.createError(
      getErrorCode(error) === 'EEXIST' ? 'is a file' : `cannot be used (${(error as Error).message})`,
    );
  }

  private createError(reason: string): SetupError {
    return new SetupError(`The data directory ${this.path} ${reason}.`);
  }
}
