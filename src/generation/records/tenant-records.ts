import type { RecordStore } from '../../common/storage/record-store.ts';
import { convertFlatRecord, type FlatRecord, type RecordFile } from './record-files.ts';
import type { RecordNode } from './record-graph.ts';
import { RecordPartition, type RecordPartitionOptions } from './record-partition.ts';

export const RECORD_BYTES_PER_TENANT = 128 * 2 ** 20;

export interface TenantRecordsOptions {
  readonly now: () => number;
  readonly store?: RecordStore<RecordFile | FlatRecord>;
  readonly importFlatRecord: (record: FlatRecord) => RecordNode;
  readonly bytesPerTenant?: number;
  readonly maxRetentionMs?: number;
}

/**
 * Keeps the responses that clients refer to later, and persists them in `store`. A record that has expired or belongs
 * to another tenant is treated as nonexistent. Each tenant has its own partition, so none can evict or detect another's
 * records.
 */
export class TenantRecords {
  private readonly partitions = new Map<string, RecordPartition>();
  private readonly partitionOptions: RecordPartitionOptions;
  private readonly maxRetentionMs: number;
  private readonly closeController = new AbortController();
  private runningSweep: Promise<unknown> | undefined;

  constructor({ now, store, importFlatRecord, bytesPerTenant, maxRetentionMs }: TenantRecordsOptions) {
    this.partitionOptions = { now, store, maxBytes: bytesPerTenant ?? RECORD_BYTES_PER_TENANT };
    this.maxRetentionMs = maxRetentionMs ?? Infinity;
    const files = Array.from(store?.load().values() ?? [], (file) =>
      'nodes' in file ? file : convertFlatRecord(file, importFlatRecord(file)),
    );
    for (const [tenant, tenantFiles] of Map.groupBy(files, (file) => file.tenant)) {
      this.partitions.set(tenant, new RecordPartition(tenant, this.partitionOptions, tenantFiles));
    }
  }

  /** Rejects, and stores nothing, if the record does not reach the disk or is larger than a tenant's limit. */
  put(tenant: string, id: string, root: RecordNode, expiresAtMs: number): Promise<void> {
    const { partitions, partitionOptions, maxRetentionMs } = this;
    const partition = partitions.getOrInsertComputed(tenant, () => new RecordPartition(tenant, partitionOptions));
    return partition.put(id, root, Math.min(expiresAtMs, partitionOptions.now() + maxRetentionMs));
  }

  get(tenant: string, id: string): RecordNode | undefined {
    return this.partitions.get(tenant)?.get(id);
  }

  /** Resolves to false if there is no such record, and otherwise once the nodes that only it referenced are deleted. */
  async delete(tenant: string, id: string): Promise<boolean> {
    return (await this.partitions.get(tenant)?.delete(id)) ?? false;
  }

  /** Deletes expired records, and files left behind by a crash or a failed write. It never rejects. */
  async sweep(): Promise<void> {
    const sweepPartitions = async () => {
      for (const partition of this.partitions.values()) await partition.sweep(this.closeController.signal);
    };
    this.runningSweep ??= sweepPartitions().finally(() => {
      this.runningSweep = undefined;
    });
    await this.runningSweep;
  }

  /** Stops sweeping. Call it before the store is closed. */
  async close(): Promise<void> {
    this.closeController.abort();
    await this.runningSweep;
  }
}
