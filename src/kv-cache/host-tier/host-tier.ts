import type { CopyFence, HostPool, PageCopy } from '../../common/page-layout.ts';
import type { EvictionPolicyName } from '../eviction/create-eviction-policy.ts';
import { KvCacheManager } from '../kv-cache-manager.ts';
import { type Deletion, getDeletedHead } from '../offload/deletion.ts';
import type { DeleteRequest, Prefix } from '../offload/protocol.ts';
import type { TierStats } from '../offload/tier.ts';
import type { WriteBackTier } from '../page-access.ts';
import { isTenantScope } from '../scope.ts';
import { HostLoad, type HostLoadRequest, listLoadPositions } from './host-load.ts';
import { MEMORY_CHECK_INTERVAL_MS } from './host-page-committer.ts';
import { HostSave, type HostSaveRequest } from './host-save.ts';
import type { CopyBatch } from './prefix-copy.ts';
import { WriteBackStore } from './write-back-store.ts';

export interface HostTierOptions {
  readonly eviction?: EvictionPolicyName;
  readonly maxRetentionMs?: number;
  /** See `HostPageCommitter`. */
  readonly getSpareBytes?: () => number;
}

interface PendingCopies {
  readonly direction: 'load' | 'save';
  readonly pageCount: number;
  readonly fence: CopyFence;
  readonly onComplete?: () => void;
}

/**
 * A write-back cache for the pool's pages in host memory. Its index, `cache`, is a second prefix cache with the capacity
 * of both, which sees every sequence. A lookup is a synchronous match, and a page moves in one copy with no staging, hash
 * or checksum. It handles page numbers only.
 */
export class HostTier implements WriteBackTier {
  readonly cache: KvCacheManager;
  private readonly pool: KvCacheManager;
  private readonly hostPool: HostPool;
  private readonly store: WriteBackStore;
  private readonly getWallTimeMs: () => number;
  private readonly loads = new Set<HostLoad>();
  private readonly saves = new Set<HostSave>();
  /** The part of `saves` that the next `advance` updates. */
  private readonly changedSaves = new Set<HostSave>();
  /** Oldest first. */
  private readonly pendingCopies: PendingCopies[] = [];
  private readonly pendingPageCounts = { load: 0, save: 0 };
  private readonly setEntry = ({ from, to }: PageCopy) => this.store.setEntry(to, from);
  private readonly totals = { hits: 0, loadedTokens: 0, savedBytes: 0, loadedBytes: 0, declinedLoads: 0 };

  constructor(pool: KvCacheManager, hostPool: HostPool, options: HostTierOptions, getWallTimeMs = () => Date.now()) {
    const { eviction, maxRetentionMs, getSpareBytes } = options;
    const { pageSize, cacheGroups } = pool;
    const geometry = { pageCount: pool.pageCount + hostPool.pageCount, pageSize, cacheGroups };
    this.pool = pool;
    this.getWallTimeMs = getWallTimeMs;
    this.hostPool = hostPool;
    this.cache = new KvCacheManager(geometry, { prefixCache: true, eviction, maxRetentionMs }, getWallTimeMs);
    this.store = new WriteBackStore(pool, this.cache, hostPool, getSpareBytes);
    pool.pages.writeBackTier = this;
  }

  get pageBytes(): number {
    return this.hostPool.pageBytes;
  }

  get hasMemory(): boolean {
    return this.store.committer.committedCount > 0;
  }

  get hasUnsavedPages(): boolean {
    return this.store.hasUnsavedPages;
  }

  savePages(pages: Iterable<number>): void {
    this.startCopies('save', this.store.takeRequiredSaves(pages));
  }

  /** Whether `advance` has work, now or when a copy or a commit of memory ends. */
  get isBusy(): boolean {
    if (this.pendingCopies.length > 0 || this.loads.size > 0 || this.store.committer.isBusy) return true;
    return this.changedSaves.values().some((save) => save.hasPendingPositions || save.summary);
  }

  /** The delay until `advance` is due while the tier is not busy, if there is one. */
  getIdleDelayMs(): number | undefined {
    const expiryDelayMs = this.cache.getExpiryDelayMs();
    return this.store.committer.mayRelease
      ? Math.min(MEMORY_CHECK_INTERVAL_MS, expiryDelayMs ?? Infinity)
      : expiryDelayMs;
  }

  getStats(): TierStats {
    const { store, pageBytes } = this;
    const { committedCount, failureCount } = store.committer;
    return {
      name: 'host',
      usedBytes: store.usedHostPageCount * pageBytes,
      capacityBytes: (failureCount > 0 ? committedCount : this.hostPool.pageCount) * pageBytes,
      pendingDeleteCount: 0,
      failures: failureCount,
      corruptEntries: 0,
      ...this.totals,
    };
  }

  /** Returns undefined, without calling `request.onLoaded`, if the tier has too little to add. */
  startLoad(request: HostLoadRequest): HostLoad | undefined {
    const positions = listLoadPositions(this.cache, request);
    if (positions.length === 0) return undefined;
    if (positions.at(-1)! - request.allocation.length < request.minTokenCount) {
      this.totals.declinedLoads++;
      return undefined;
    }
    // The saves that make room in the pool must not evict the checkpoint that is being loaded.
    const prefix = this.cache.trackPrefix(request.scope, request.tokens, positions.at(-1)!);
    this.cache.reservations.reserve(prefix);
    const onLoaded = (tokenCount: number) => {
      this.cache.reservations.release(prefix);
      this.loads.delete(load);
      this.totals.hits += Number(tokenCount > 0);
      this.totals.loadedTokens += tokenCount;
      request.onLoaded(tokenCount);
    };
    const load = new HostLoad(this.pool, this.cache, { ...request, onLoaded }, positions);
    this.loads.add(load);
    return load;
  }

  startSave(request: HostSaveRequest): HostSave {
    const save = new HostSave(this.pool, this.cache, request);
    this.saves.add(save);
    this.markChanged(save);
    return save;
  }

  /** Must be called when `save` gets positions or its summary. Has no effect on a cancelled save. */
  markChanged(save: HostSave): void {
    if (this.saves.has(save)) this.changedSaves.add(save);
  }

  cancelSave(save: HostSave): void {
    save.close();
    this.saves.delete(save);
    this.changedSaves.delete(save);
    this.store.onEntriesReleased();
  }

  /** The eviction policy learns of a sequence only when its save is closed. */
  recordToolCall(requestId: number): void {
    for (const save of this.saves) {
      if (save.summary?.requestId === requestId) save.summary = { ...save.summary, endReason: 'toolCall' };
    }
    this.cache.recordToolCall(requestId);
  }

  /** Commits the loads whose copies have ended. */
  completeCopies(): void {
    while (this.pendingCopies[0]?.fence.isComplete()) {
      const { direction, pageCount, onComplete } = this.pendingCopies.shift()!;
      this.pendingPageCounts[direction] -= pageCount;
      onComplete?.();
    }
  }

  /**
   * Starts copies, so that up to `maxPageCount` pages are in flight in each direction. From when the pool has fewer than
   * `lookaheadPageCount` free pages, that many host pages are committed ahead. The pool's own page copies must have been
   * executed.
   */
  advance(maxPageCount: number, lookaheadPageCount: number): void {
    const { store, pendingPageCounts } = this;
    this.cache.expire();
    store.committer.collectResults();
    for (const save of this.changedSaves) this.updateSave(save);
    store.deleteLostEntries();
    for (const load of this.loads) {
      const availableCount = Math.min(maxPageCount - pendingPageCounts.load, store.maxLoadPageCount);
      const batch = availableCount > 0 ? load.takeBatch(availableCount) : undefined;
      if (batch) this.startLoadBatch(load, batch);
    }
    if (store.hasUnsavedPages) this.startCopies('save', store.takeSaves(maxPageCount - pendingPageCounts.save));
    this.updateMemory(lookaheadPageCount);
  }

  /** Applies a deletion that this server has applied to the pool. */
  deletePages(request: DeleteRequest): void {
    if (!('tokens' in request)) {
      this.closeSaves((scope) => isTenantScope(scope, request.tenant));
      this.cache.reset(request.tenant);
      return;
    }
    this.closeSaves((scope) => scope === request.scope);
    this.cache.deletePrefix({ scope: request.scope, tokens: getDeletedHead(request, this.cache.pageSize) });
  }

  applyRemoteDeletion({ tenant, prefix: deleted }: Deletion): void {
    if (!deleted) {
      this.deletePages({ tenant });
      return;
    }
    // A pending save may have the prefix even if `cache` does not.
    this.closeSaves((scope) => scope === deleted.scope);
    const prefix = this.cache.findPrefixByDigest(deleted.scope, deleted.tokenCount, deleted.digest);
    if (prefix) this.cache.deletePrefix(prefix);
  }

  private updateSave(save: HostSave): void {
    if (save.isDeleted?.()) {
      this.cancelSave(save);
      return;
    }
    this.changedSaves.delete(save);
    save.update(this.setEntry);
    if (!save.summary) return;
    // The sequence may have recomputed pages that the tier has.
    this.linkPoolPages(save, 0, save.tokens.length);
    this.cancelSave(save);
  }

  /** Releases the pages of `save` until the next `advance`. */
  private suspendSave(save: HostSave): void {
    save.close();
    this.markChanged(save);
  }

  /** A referenced page cannot be deleted. The saves of ended sequences are dropped, since nothing marks them as stale. */
  private closeSaves(matchesScope: (scope: string) => boolean): void {
    for (const save of this.saves) {
      if (!matchesScope(save.scope)) continue;
      if (save.summary) this.cancelSave(save);
      else this.suspendSave(save);
    }
  }

  private startLoadBatch(load: HostLoad, batch: CopyBatch): void {
    const { saves, loads } = this.store.takeLoads(batch.copies);
    this.startCopies('save', saves);
    // Without `loads`, the load ends after its earlier batches.
    this.startCopies('load', loads ?? [], () => {
      if (load.isFinished) return;
      const { allocation } = load.request;
      const start = allocation.length;
      if (loads) load.completeBatch(batch);
      else load.finish();
      this.linkPoolPages(load.request, start, allocation.length);
    });
  }

  /** Tells the store which of the full pages of `prefix`, from position `start` to `end`, the pool has too. */
  private linkPoolPages({ scope, tokens }: Prefix, start: number, end: number): void {
    const { pool, cache, store } = this;
    if (store.isUnused || pool.cacheGroups?.hasFullAttention === false) return;
    const firstIndex = Math.floor(start / pool.pageSize);
    const poolMatch = pool.findPages(scope, tokens, firstIndex, end);
    const { pages: entries, length } = cache.findPages(scope, tokens, firstIndex, poolMatch.length);
    const count = Math.floor(length / pool.pageSize) - firstIndex;
    for (let offset = 0; offset < count; offset++) store.linkEntry(entries[offset]!, poolMatch.pages[offset]!);
  }

  private updateMemory(lookaheadPageCount: number): void {
    const { cache, store } = this;
    const { committer, usedHostPageCount } = store;
    const nowMs = this.getWallTimeMs();
    const needsMemory = usedHostPageCount > 0 || this.pool.freePageCount < lookaheadPageCount;
    const unsavedCount = cache.pageCount - cache.freePageCount - usedHostPageCount;
    committer.update(needsMemory ? Math.min(unsavedCount, lookaheadPageCount) : 0, nowMs);
    if (committer.excessPageCount === 0) return;
    for (const save of this.saves) this.suspendSave(save);
    committer.update(0, nowMs);
  }

  private startCopies(direction: 'load' | 'save', copies: readonly PageCopy[], onComplete?: () => void): void {
    const pageCount = copies.length;
    if (pageCount === 0 && !onComplete) return;
    this.hostPool[direction](copies);
    this.pendingPageCounts[direction] += pageCount;
    this.totals[direction === 'load' ? 'loadedBytes' : 'savedBytes'] += pageCount * this.pageBytes;
    this.pendingCopies.push({ direction, pageCount, fence: this.hostPool.createFence(), onComplete });
  }
}
