import { COMPLETED_FENCE, type HostPool } from '../../common/page-layout.ts';
import type { EvictionPolicyName } from '../../kv-cache/eviction/create-eviction-policy.ts';
import { HostLoad, type HostLoadRequest, listLoadPositions } from '../../kv-cache/host-tier/host-load.ts';
import { HostSave } from '../../kv-cache/host-tier/host-save.ts';
import { HostTier } from '../../kv-cache/host-tier/host-tier.ts';
import { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';

/** A load reuses the host pages of its earlier batches, so it has several, as in a server. */
const BATCH_PAGES = 64;

/** A tier whose copies take no time, for one sequence at a time. */
export interface SimulatedTier {
  /** Loads the sequence's longest prefix. */
  startSequence(request: HostLoadRequest): HostSave;
  saveEvictedPages?(): void;
  /** `save` has its summary and its positions. */
  finishSequence(save: HostSave): void;
}

/** The server's host tier, without memory. */
export class SimulatedHostTier implements SimulatedTier {
  private readonly tier: HostTier;

  constructor(pool: KvCacheManager, pageCount: number, eviction: EvictionPolicyName, getTimeMs: () => number) {
    this.tier = new HostTier(pool, createNullHostPool(pageCount), { eviction }, getTimeMs);
  }

  startSequence(request: HostLoadRequest): HostSave {
    const save = this.tier.startSave(request);
    this.tier.startLoad(request);
    this.runUntilIdle();
    return save;
  }

  saveEvictedPages(): void {
    if (this.tier.hasUnsavedPages) this.runUntilIdle();
  }

  finishSequence(save: HostSave): void {
    this.tier.markChanged(save);
    this.runUntilIdle();
  }

  private runUntilIdle(): void {
    const { tier } = this;
    do {
      tier.completeCopies();
      tier.advance(BATCH_PAGES, Infinity);
    } while (tier.isBusy);
  }
}

/** A write-through LRU cache, which also has copies of the pool's pages. */
export class SimulatedDiskTier implements SimulatedTier {
  private readonly pool: KvCacheManager;
  private readonly cache: KvCacheManager;

  constructor(pool: KvCacheManager, pageCount: number) {
    const { pageSize, cacheGroups } = pool;
    this.pool = pool;
    this.cache = new KvCacheManager({ pageCount, pageSize, cacheGroups }, { prefixCache: true, eviction: 'lru' });
  }

  startSequence(request: HostLoadRequest): HostSave {
    const { pool, cache } = this;
    const save = new HostSave(pool, cache, request);
    save.update(() => {});
    const positions = listLoadPositions(cache, request);
    const load = positions.length > 0 ? new HostLoad(pool, cache, request, positions) : undefined;
    while (load && !load.isFinished) {
      const batch = load.takeBatch(Infinity);
      if (batch) load.completeBatch(batch);
    }
    return save;
  }

  finishSequence(save: HostSave): void {
    save.update(() => {});
    save.close();
  }
}

export function createNullHostPool(pageCount: number): HostPool {
  const results: { slot: number; isCommitted: boolean }[] = [];
  return {
    pageCount,
    pageBytes: 1,
    save() {},
    load() {},
    createFence: () => COMPLETED_FENCE,
    submit: (slot, isCommitted) => results.push({ slot, isCommitted }),
    takeResults: () => results.splice(0),
    close() {},
  };
}
