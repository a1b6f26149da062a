import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { FileRecordStore } from '../../common/storage/record-store.ts';
import { createDeletion, type Deletion, type KeySpace, type RemoteReset } from './deletion.ts';
import { getTenantTag } from './page-keys.ts';
import type { DeleteRequest } from './protocol.ts';

/** The log keeps this many of the latest prefix deletions, and each tenant's latest reset. */
export const MAX_PREFIX_DELETIONS = 4096;
const MAX_KEY_SPACES = 16;
const REPLICA_RECORD_ID = 'replica';

/** Stored format: do not rename the fields. */
export interface LogEntry {
  readonly deletion: Deletion;
  /** The time of another replica's reset. 0 if the entry revokes no lease here. */
  readonly cutoffMs: number;
  /** Whether the pool and the local tiers have applied it. */
  isApplied: boolean;
  /** Whether its pages are removed from Redis, and the log in Redis contains it. */
  isPublished: boolean;
  readonly expiresAtMs: null;
}

export interface SeenKeySpace extends KeySpace {
  readonly seenAtMs: number;
}

/** Stored format. The record exists once the data directory has been used with Redis. */
interface ReplicaRecord {
  readonly joinedAtMs: number;
  readonly keySpaces: readonly SeenKeySpace[];
  readonly expiresAtMs: null;
}

/** The deletions known to this replica, with their progress. It is persisted if there is a data directory. */
export class DeletionLog {
  readonly keySpace: KeySpace;
  private readonly options: { readonly dataDirectory?: string; readonly hasRemote?: boolean };
  readonly entries = new Map<string, LogEntry>();
  /** Entries that are not yet both applied and published. */
  private readonly pendingEntries = new Set<LogEntry>();
  /** This replica's entries that are not on disk. */
  private readonly volatileEntries = new WeakSet<LogEntry>();
  private readonly entryStore: FileRecordStore<LogEntry> | undefined;
  private readonly replicaStore: FileRecordStore<ReplicaRecord> | undefined;
  private replica: ReplicaRecord | undefined;
  private latestCreatedAtMs = 0;

  constructor(keySpace: KeySpace, options: { readonly dataDirectory?: string; readonly hasRemote?: boolean } = {}) {
    this.keySpace = keySpace;
    this.options = options;
    if (options.dataDirectory) {
      this.entryStore = new FileRecordStore(join(options.dataDirectory, 'records', 'deletions'));
      this.replicaStore = new FileRecordStore(join(options.dataDirectory, 'records', 'replica'));
      this.replica = this.replicaStore.load().get(REPLICA_RECORD_ID);
      for (const entry of this.entryStore.load().values()) this.insert(entry);
    }
    if (options.hasRemote) this.replica ??= { joinedAtMs: Date.now(), keySpaces: [], expiresAtMs: null };
    this.addKeySpaces([{ ...keySpace, seenAtMs: Date.now() }]);
  }

  get failureCount(): number {
    return (this.entryStore?.failureCount ?? 0) + (this.replicaStore?.failureCount ?? 0);
  }

  get pending(): LogEntry[] {
    return [...this.pendingEntries];
  }

  get resets(): RemoteReset[] {
    return [...this.entries.values()]
      .filter(({ cutoffMs }) => cutoffMs > 0)
      .map(({ deletion, cutoffMs }) => ({ tenant: deletion.tenant, cutoffMs }));
  }

  /** Records a deletion that was requested on this server. */
  addLocal(deleteRequest: DeleteRequest): LogEntry {
    const otherKeySpaces = this.replica?.keySpaces.filter(
      ({ fingerprint }) => fingerprint !== this.keySpace.fingerprint,
    );
    // A hybrid clock: a deletion sorts after every known one, whatever the skew between replicas.
    const createdAtMs = Math.max(Date.now(), this.latestCreatedAtMs + 1);
    const deletion = createDeletion(deleteRequest, [this.keySpace, ...(otherKeySpaces ?? [])], createdAtMs);
    const entry = { deletion, cutoffMs: 0, isApplied: false, isPublished: !this.replica, expiresAtMs: null };
    this.volatileEntries.add(entry);
    return this.insert(entry);
  }

  /** Records deletions that were read from Redis. Returns the entries to apply. */
  addRemote(deletions: readonly Deletion[]): LogEntry[] {
    const entries = deletions.map((deletion) => {
      // A reset from before this replica joined the Redis server does not apply to its leases.
      const revokesLeases = !deletion.prefix && deletion.createdAtMs >= this.replica!.joinedAtMs;
      const cutoffMs = revokesLeases ? Math.min(deletion.createdAtMs, Date.now()) : 0;
      return this.insert({ deletion, cutoffMs, isApplied: false, isPublished: true, expiresAtMs: null });
    });
    if (deletions.filter(({ prefix }) => prefix).length < MAX_PREFIX_DELETIONS / 2) return entries;
    // This replica is so far behind that it may have missed trimmed deletions. Delete every page, but keep leases.
    const deletion = { id: randomUUID(), createdAtMs: 0 };
    return [this.insert({ deletion, cutoffMs: 0, isApplied: false, isPublished: true, expiresAtMs: null }), ...entries];
  }

  /** Keeps the `MAX_KEY_SPACES` most recently seen. A deletion computes page keys for each of them. */
  addKeySpaces(seen: readonly SeenKeySpace[]): void {
    if (!this.replica) return;
    const known = this.replica.keySpaces;
    const oldestFirst = [...known, ...seen].sort((first, second) => first.seenAtMs - second.seenAtMs);
    const latest = [...new Map(oldestFirst.map((keySpace) => [keySpace.fingerprint, keySpace])).values()];
    const keySpaces = latest.sort((first, second) => second.seenAtMs - first.seenAtMs).slice(0, MAX_KEY_SPACES);
    this.replica = { ...this.replica, keySpaces };
    if (keySpaces.every(({ fingerprint }) => known.some((other) => other.fingerprint === fingerprint))) return;
    // The store counts a failure, which only makes later deletions less selective.
    this.replicaStore?.put(REPLICA_RECORD_ID, this.replica).catch(() => {});
  }

  /** Records an entry's progress, and resolves once that is on disk or has failed. */
  async update(entry: LogEntry, progress: Partial<Pick<LogEntry, 'isApplied' | 'isPublished'>>): Promise<void> {
    const { id, createdAtMs } = entry.deletion;
    if (this.entries.get(id) !== entry) return;
    this.insert(Object.assign(entry, progress));
    // A completed entry is kept only so that it can be republished if Redis loses it.
    if (!this.pendingEntries.has(entry) && (!this.replica || createdAtMs === 0)) return this.remove(entry);
    if (!this.options.hasRemote) this.trim();
    await this.entryStore?.put(id, entry).then(
      () => this.volatileEntries.delete(entry),
      () => {},
    );
  }

  /** Whether a restart now would lose the deletion. */
  isVolatile(entry: LogEntry): boolean {
    return this.pendingEntries.has(entry) && this.volatileEntries.has(entry);
  }

  /** Whether a pending deletion may cover `key`. */
  isKeyPending(key: string): boolean {
    for (const { deletion } of this.pendingEntries) {
      if (deletion.tenant === undefined || key.includes(getTenantTag(deletion.tenant))) return true;
    }
    return false;
  }

  /** Drops superseded resets and the oldest prefix deletions. Returns their ids. */
  trim(): string[] {
    const newestFirst = [...this.entries.values()].sort(
      ({ deletion: first }, { deletion: second }) =>
        second.createdAtMs - first.createdAtMs || (first.id < second.id ? -1 : 1),
    );
    const resetTenants = new Set<string | undefined>();
    let prefixCount = 0;
    const obsolete = newestFirst.filter((entry) => {
      const { tenant, prefix } = entry.deletion;
      const isSuperseded = prefix ? ++prefixCount > MAX_PREFIX_DELETIONS : resetTenants.has(tenant);
      if (!prefix) resetTenants.add(tenant);
      return isSuperseded && entry.isApplied && (entry.isPublished || !this.options.hasRemote);
    });
    for (const entry of obsolete) void this.remove(entry);
    return obsolete.map(({ deletion }) => deletion.id);
  }

  async flush(): Promise<void> {
    await Promise.all([this.entryStore?.flush(), this.replicaStore?.flush()]);
  }

  private insert(entry: LogEntry): LogEntry {
    this.entries.set(entry.deletion.id, entry);
    this.latestCreatedAtMs = Math.max(this.latestCreatedAtMs, entry.deletion.createdAtMs);
    if (entry.isApplied && entry.isPublished) this.pendingEntries.delete(entry);
    else this.pendingEntries.add(entry);
    return entry;
  }

  private async remove(entry: LogEntry): Promise<void> {
    this.entries.delete(entry.deletion.id);
    this.pendingEntries.delete(entry);
    // If the delete fails, the record is reapplied after a restart, which causes only cache misses.
    if (!this.volatileEntries.has(entry)) await this.entryStore?.delete(entry.deletion.id).catch(() => {});
  }
}
