import { FileRecordStore } from '../../common/storage/record-store.ts';
import { getLeaseKey, type LeaseRecord, loadLeases, type StoredLease, toLeaseRecord } from './stored-leases.ts';

/** Writes a lease's record, or deletes it if `lease` is absent. */
export interface LeaseChange {
  readonly tenant: string;
  readonly leaseId: string;
  readonly lease?: StoredLease;
}

/** The lease records of a data directory. A change that fails is kept, and retried at the next flush. */
export class LeaseStore {
  private readonly syncedStore: FileRecordStore<LeaseRecord>;
  /** For breakpoint leases, which can change on every request. */
  private readonly unsyncedStore: FileRecordStore<LeaseRecord>;
  /** The latest change to each record, until it is on disk. */
  private readonly pendingChanges = new Map<
    string,
    { readonly change: LeaseChange; readonly error: Promise<string | undefined> }
  >();

  constructor(directory: string, retentionMs?: number) {
    this.syncedStore = new FileRecordStore(directory, { retentionMs });
    this.unsyncedStore = new FileRecordStore(directory, { synced: false });
  }

  get failureCount(): number {
    return this.syncedStore.failureCount + this.unsyncedStore.failureCount;
  }

  load(): StoredLease[] {
    return loadLeases(this.syncedStore);
  }

  /** Resolves to an error message if the change fails. */
  write(change: LeaseChange): Promise<string | undefined> {
    const { tenant, leaseId, lease } = change;
    const key = getLeaseKey(tenant, leaseId);
    const store = lease?.named === false ? this.unsyncedStore : this.syncedStore;
    const error: Promise<string | undefined> = Promise.resolve(this.pendingChanges.get(key)?.error)
      .then(() => (lease ? store.put(key, toLeaseRecord(lease)) : store.delete(key)))
      .then(
        () => void (this.pendingChanges.get(key)?.error === error && this.pendingChanges.delete(key)),
        ({ message }: Error) => message,
      );
    this.pendingChanges.set(key, { change, error });
    return error;
  }

  /** Resolves to an error message if a change that `filter` selects is not on disk, even after a retry. */
  async flush(filter: (change: LeaseChange) => boolean = () => true): Promise<string | undefined> {
    const flushRecord = async (key: string) => {
      if (!(await this.pendingChanges.get(key)?.error)) return undefined;
      const latest = this.pendingChanges.get(key);
      return latest && this.write(latest.change);
    };
    const keys = [...this.pendingChanges].filter(([, { change }]) => filter(change)).map(([key]) => key);
    return (await Promise.all(keys.map(flushRecord))).find(Boolean);
  }
}
