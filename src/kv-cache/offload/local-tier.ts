import { LRUCache } from 'lru-cache';
import { getSweepIntervalMs } from './tier.ts';

/** A tier's LRU index that enforces `capacityBytes` and `retentionMs`. */
export abstract class LocalTier<Entry extends { readonly length: number }> {
  readonly capacityBytes: number;
  protected readonly retentionMs: number | undefined;
  protected readonly index: LRUCache<string, Entry>;

  constructor(capacityBytes: number, retentionMs: number | undefined) {
    this.capacityBytes = capacityBytes;
    this.retentionMs = retentionMs;
    this.index = new LRUCache({
      maxSize: capacityBytes,
      sizeCalculation: (entry) => Math.max(1, entry.length),
      ttl: retentionMs,
      dispose: (entry, key, reason) => this.onEntryRemoved(key, entry, reason === 'set'),
    });
    if (retentionMs !== undefined) setInterval(() => this.index.purgeStale(), getSweepIntervalMs(retentionMs)).unref();
  }

  get usedBytes(): number {
    return this.index.calculatedSize;
  }

  async touch(keys: readonly string[]): Promise<boolean[]> {
    for (const key of keys.toReversed()) {
      const entry = this.index.get(key);
      if (entry) this.insert(key, entry, 0);
    }
    return keys.map((key) => this.index.has(key));
  }

  async listKeys(prefix: string, infix = ''): Promise<string[]> {
    return [...this.index.keys()].filter((key) => key.startsWith(prefix) && key.includes(infix));
  }

  async remove(keys: readonly string[]): Promise<void> {
    for (const key of keys) this.index.delete(key);
  }

  protected insert(key: string, entry: Entry, ageMs: number): void {
    const ttl = this.retentionMs === undefined ? undefined : Math.ceil(this.retentionMs - ageMs);
    if (entry.length <= this.capacityBytes && (ttl === undefined || ttl > 0)) {
      this.index.set(key, entry, { ttl });
    } else {
      this.index.delete(key);
      this.onEntryRemoved(key, entry, false);
    }
  }

  /** Called when an entry leaves the index. `isReplaced` means that a new entry has the same key. */
  protected abstract onEntryRemoved(key: string, entry: Entry, isReplaced: boolean): void;
}
