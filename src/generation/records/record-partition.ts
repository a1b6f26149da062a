import pLimit from 'p-limit';
import { RequestError } from '../../common/errors.ts';
import type { RecordStore } from '../../common/storage/record-store.ts';
import { decodeNodes, encodeNodes, type RecordFile } from './record-files.ts';
import { countNodeBytes, listNodes, RecordGraph, type RecordNode } from './record-graph.ts';

/** Leaves part of libuv's thread pool to other tenants. */
const COMPACTION_CONCURRENCY = 2;
/** A deletion waits for at most one batch of a sweep. */
const FILES_PER_SWEEP_BATCH = 32;

export interface RecordPartitionOptions {
  readonly now: () => number;
  readonly store?: Pick<RecordStore<RecordFile>, 'put' | 'delete'>;
  readonly maxBytes: number;
}

interface LiveRecord {
  readonly root: RecordNode;
  readonly expiresAtMs: number;
}

/**
 * One tenant's records, each the root of a graph whose nodes they share. A put or a deletion commits with one atomic
 * write to the record's own file. Other files are compacted after that, or at the next start if the process ends first.
 */
export class RecordPartition {
  private readonly tenant: string;
  private readonly options: RecordPartitionOptions;
  private readonly graph = new RecordGraph();
  /** Least recently used first. */
  private readonly records = new Map<string, LiveRecord>();
  /** The ids of files that must be rewritten or deleted to match the graph. */
  private readonly staleFileIds = new Set<string>();
  /** Deletions and compactions run one at a time, so that a failed deletion finds every node still in its file. */
  private readonly runExclusively = pLimit(1);

  constructor(tenant: string, options: RecordPartitionOptions, files: readonly RecordFile[] = []) {
    this.tenant = tenant;
    this.options = options;
    const nodesByHash = decodeNodes(files);
    for (const { id, rootHash = '', expiresAtMs } of files) {
      const root = nodesByHash.get(rootHash);
      if (root) this.records.set(id, { root: this.graph.retain(root), expiresAtMs });
    }
    for (const { id, rootHash, nodes, needsMigration } of files) {
      const hasGarbage = () => rootHash !== undefined || this.graph.listOwnedNodes(id).length < nodes.length;
      if (needsMigration || (!this.records.has(id) && hasGarbage())) this.staleFileIds.add(id);
    }
  }

  get(id: string): RecordNode | undefined {
    const record = this.records.get(id);
    if (!record || record.expiresAtMs <= this.options.now()) return undefined;
    this.records.delete(id);
    this.records.set(id, record);
    return record.root;
  }

  /** `id` must be new. `root` may refer to nodes of records that have been deleted since: those are stored again. */
  async put(id: string, root: RecordNode, expiresAtMs: number): Promise<void> {
    const { graph } = this;
    const nodes = listNodes(root, (node) => graph.has(node));
    const newNodes = nodes.filter((node) => !graph.has(node));
    this.checkSize(root, newNodes);
    // The file omits these nodes, so they must outlast a concurrent deletion.
    const sharedNodes = nodes.filter((node) => graph.has(node)).map((node) => graph.retain(node));
    let evictedFileIds: Set<string>;
    try {
      await this.writeFile(id, newNodes, { root, expiresAtMs });
      evictedFileIds = this.insert(id, { root, expiresAtMs });
    } finally {
      for (const node of sharedNodes) this.release(node);
    }
    // The record is stored even if compaction fails, and `sweep` retries it.
    if (evictedFileIds.size > 0) await this.runExclusively(() => this.compact(evictedFileIds)).catch(() => {});
  }

  /** Resolves to false if there is no such record. If its own file cannot be written, the record stays. */
  delete(id: string): Promise<boolean> {
    return this.runExclusively(async () => {
      if (!this.get(id)) return false;
      const record = this.records.get(id)!;
      const fileIds = this.remove(id);
      try {
        await this.rewriteFile(id);
      } catch (error) {
        this.records.set(id, { ...record, root: this.graph.retain(record.root) });
        throw error;
      }
      fileIds.delete(id);
      await this.compact(fileIds);
      return true;
    });
  }

  /** Removes expired records and compacts files. The store counts failures, and the next sweep tries again. */
  async sweep(signal: AbortSignal): Promise<void> {
    const nowMs = this.options.now();
    for (const [id, { expiresAtMs }] of this.records) if (expiresAtMs <= nowMs) this.remove(id);
    const fileIds = [...this.staleFileIds];
    while (fileIds.length > 0 && !signal.aborted) {
      const batch = fileIds.splice(0, FILES_PER_SWEEP_BATCH);
      await this.runExclusively(() => this.compact(batch)).catch(() => {});
    }
  }

  private checkSize(root: RecordNode, newNodes: readonly RecordNode[]): void {
    const { maxBytes } = this.options;
    const sumBytes = (nodes: readonly RecordNode[]) => nodes.reduce((sum, node) => sum + countNodeBytes(node), 0);
    if (this.graph.byteCount + sumBytes(newNodes) <= maxBytes) return;
    const byteCount = sumBytes(listNodes(root));
    if (byteCount <= maxBytes) return;
    const message = `This conversation takes ${byteCount} bytes, and a tenant may store ${maxBytes}. Set 'store' to false.`;
    throw new RequestError('invalid_request', message, 'store');
  }

  /** Evicts other records to stay within `maxBytes`. Returns the ids of the files that have become stale. */
  private insert(id: string, { root, expiresAtMs }: LiveRecord): Set<string> {
    const { graph } = this;
    const previousBytes = graph.byteCount;
    const storedRoot = graph.retain(root, id);
    // Migrated records may exceed the limit. They are evicted gradually, not all by the first put.
    const targetBytes = Math.max(this.options.maxBytes, previousBytes - (graph.byteCount - previousBytes));
    const fileIds = new Set<string>();
    for (const evictedId of this.records.keys()) {
      if (graph.byteCount <= targetBytes) break;
      for (const fileId of this.remove(evictedId)) fileIds.add(fileId);
    }
    this.records.set(id, { root: storedRoot, expiresAtMs });
    return fileIds;
  }

  /** Changes memory only. Returns the ids of the files that have become stale. */
  private remove(id: string): Set<string> {
    const { root } = this.records.get(id)!;
    this.records.delete(id);
    this.staleFileIds.add(id);
    return this.release(root).add(id);
  }

  private release(node: RecordNode): Set<string> {
    const ownerIds = this.graph.release(node);
    for (const id of ownerIds) this.staleFileIds.add(id);
    return ownerIds;
  }

  /** Tries every file, and then throws if any failed. */
  private async compact(fileIds: Iterable<string>): Promise<void> {
    const errors: unknown[] = [];
    const compactFile = (id: string) => this.rewriteFile(id).catch((error) => errors.push(error));
    await pLimit(COMPACTION_CONCURRENCY).map(fileIds, compactFile);
    if (errors.length > 0) throw errors[0];
  }

  private async rewriteFile(id: string): Promise<void> {
    if (!this.staleFileIds.delete(id)) return;
    try {
      await this.writeFile(id, this.graph.listOwnedNodes(id), this.records.get(id));
    } catch (error) {
      this.staleFileIds.add(id);
      throw error;
    }
  }

  private async writeFile(id: string, nodes: readonly RecordNode[], record: LiveRecord | undefined): Promise<void> {
    const { tenant, options } = this;
    const key = JSON.stringify([tenant, id]);
    if (!record && nodes.length === 0) return options.store?.delete(key);
    const header = { tenant, id, expiresAtMs: record?.expiresAtMs ?? 0, rootHash: record?.root.hash };
    await options.store?.put(key, { ...header, nodes: encodeNodes(nodes) });
  }
}
