import { createHash } from 'node:crypto';
import { constants, readdirSync, readFileSync, rmSync } from 'node:fs';
import { type FileHandle, open, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';
import { RequestError } from '../errors.ts';
import { serializeJson } from '../json/json-chunks.ts';
import { asBuffer, createHeader, decodeEntry, HEADER_BYTES } from './entry.ts';
import { createPrivateDirectory, getErrorCode, PARTIAL_SUFFIX, replaceFile, withFile } from './private-files.ts';

/** A crash-safe key-value store. The caller keeps the records in memory, and calls `load` only at start-up. */
export interface RecordStore<Value> {
  load(): Map<string, Value>;
  /**
   * Each resolves once the change is on the disk. Otherwise it rejects with a `storage_failed` RequestError and the
   * previous record stays, so the caller changes its own copy only on success. Changes to one id apply in call order.
   * `value` is serialized by `serializeJson` while it is written, so it must not be mutated.
   */
  put(id: string, value: Value): Promise<void>;
  delete(id: string): Promise<void>;
}

/** `expiresAtMs` is null for a record that never expires. */
export interface Expiring {
  readonly expiresAtMs: number | null;
}

/** Stored format: do not rename the fields. */
interface Envelope<Value> {
  readonly id: string;
  readonly savedMs: number;
  readonly value: Value;
}

function decodeRecord<Value>(name: string, entry: Uint8Array): Envelope<Value> | undefined {
  const payload = decodeEntry(name, entry);
  try {
    const record = payload && JSON.parse(asBuffer(payload).toString());
    return typeof record?.id === 'string' && record.value ? record : undefined;
  } catch {
    return undefined;
  }
}

/** Bounds the serialization work between yields to the event loop. */
const BYTES_PER_WRITE = 2 ** 19;

async function writeRecord(file: FileHandle, name: string, envelope: Envelope<unknown>): Promise<void> {
  let batch: Buffer[] = [Buffer.alloc(HEADER_BYTES)];
  let [payloadBytes, writtenBytes, checksum] = [0, 0, 0];
  for (const chunk of serializeJson(envelope)) {
    const bytes = typeof chunk === 'string' ? Buffer.from(chunk) : chunk;
    for (let start = 0; start < bytes.length; start += BYTES_PER_WRITE) {
      const part = bytes.subarray(start, start + BYTES_PER_WRITE);
      batch.push(part);
      checksum = crc32(part, checksum);
      payloadBytes += part.length;
      if (payloadBytes - writtenBytes < BYTES_PER_WRITE) continue;
      await file.writeFile(Buffer.concat(batch));
      [batch, writtenBytes] = [[], payloadBytes];
    }
  }
  const header = createHeader(name, payloadBytes, checksum);
  if (writtenBytes === 0) return file.writeFile(Buffer.concat(batch.with(0, header)));
  await file.writeFile(Buffer.concat(batch));
  await file.write(header, 0, HEADER_BYTES, 0);
}

/** Stores each record in its own file. Values must be JSON-serializable. */
export class FileRecordStore<Value extends Expiring> implements RecordStore<Value> {
  private readonly directory: string;
  /** Failed writes, plus corrupt records found by `load`. */
  failureCount = 0;
  /** The latest pending change, by file name. */
  private readonly pendingChanges = new Map<string, Promise<void>>();

  private lastTimestampMs = 0;
  private readonly synced: boolean;
  private readonly retentionMs: number | undefined;

  /** With `synced: false`, changes survive a process crash but may not survive a power failure. */
  constructor(directory: string, options: { synced?: boolean; retentionMs?: number } = {}) {
    this.directory = directory;
    this.synced = options.synced ?? true;
    this.retentionMs = options.retentionMs;
    createPrivateDirectory(directory);
  }

  load(): Map<string, Value> {
    const records: Envelope<Value>[] = [];
    for (const file of readdirSync(this.directory, { withFileTypes: true })) {
      if (!file.isFile()) continue;
      const path = join(this.directory, file.name);
      const record = decodeRecord<Value>(file.name, readFileSync(path));
      if (record) {
        records.push(record);
      } else {
        if (!file.name.endsWith(PARTIAL_SUFFIX)) this.failureCount++;
        rmSync(path);
      }
    }
    records.sort((a, b) => a.savedMs - b.savedMs);
    return new Map(records.map(({ id, value, savedMs }) => [id, this.applyRetentionLimit(value, savedMs)]));
  }

  put(id: string, value: Value): Promise<void> {
    const envelope: Envelope<Value> = { id, savedMs: this.getNextTimestampMs(), value };
    return this.enqueueChange(id, (path, name) =>
      replaceFile(path, async (file) => {
        await writeRecord(file, name, envelope);
        if (this.synced) await file.datasync();
      }),
    );
  }

  delete(id: string): Promise<void> {
    return this.enqueueChange(id, (path) => rm(path, { force: true }));
  }

  /** Waits for the changes in progress. A failure is reported to the caller of `put` or `delete` only. */
  async flush(): Promise<void> {
    await Promise.allSettled(this.pendingChanges.values());
  }

  /** Strictly increasing, so that `load` returns records in write order. */
  private getNextTimestampMs(): number {
    this.lastTimestampMs = Math.max(Date.now(), this.lastTimestampMs + 0.001);
    return this.lastTimestampMs;
  }

  /** The process that saved the record may have had a longer retention limit, or none. */
  private applyRetentionLimit(value: Value, savedMs: number): Value {
    const maxExpiresAtMs = Math.ceil(savedMs + (this.retentionMs ?? Infinity));
    return (value.expiresAtMs ?? Infinity) > maxExpiresAtMs ? { ...value, expiresAtMs: maxExpiresAtMs } : value;
  }

  private enqueueChange(id: string, operation: (path: string, name: string) => Promise<void>): Promise<void> {
    const name = createHash('sha256').update(id).digest('hex');
    const path = join(this.directory, name);
    const apply = () => (this.synced ? this.applyAndSync(path, () => operation(path, name)) : operation(path, name));
    const pendingChange = Promise.resolve(this.pendingChanges.get(name))
      .then(apply, apply)
      .catch((error) => {
        this.failureCount++;
        const reason = getErrorCode(error) ?? 'unknown error';
        throw new RequestError('storage_failed', `The server could not write to its data directory (${reason}).`);
      })
      .finally(() => this.pendingChanges.get(name) === pendingChange && this.pendingChanges.delete(name));
    this.pendingChanges.set(name, pendingChange);
    return pendingChange;
  }

  /** The directory is synced after the change is visible, so a failed sync must roll the change back. */
  private async applyAndSync(path: string, apply: () => Promise<void>): Promise<void> {
    await using previousFile = await openIfExists(path);
    await apply();
    try {
      await withFile(this.directory, constants.O_RDONLY, (directory) => directory.sync());
    } catch (error) {
      if (previousFile) await replaceFile(path, async (file) => file.writeFile(await previousFile.readFile()));
      else await rm(path, { force: true });
      throw error;
    }
  }
}

async function openIfExists(path: string): Promise<FileHandle | undefined> {
  try {
    return await open(path);
  } catch (error) {
    if (getErrorCode(error) === 'ENOENT') return undefined;
    throw error;
  }
}
