import { countFullPages, countPathCheckpointPages } from '../../common/cache-groups.ts';
import { getCommonPrefixLength } from '../../common/radix.ts';
import type { AllocationRequest } from '../kv-allocation.ts';
import type { PrefixCache } from '../prefix-cache.ts';
import { getPinnedLength, type Lease, type LeaseRequester, listUnpinnedPositions } from './lease.ts';
import type { LeaseRegistry } from './lease-registry.ts';

interface RequesterLeases {
  leases: Lease[];
  /** The number of leading public pages of the prompt, which do not count against the quota. */
  readonly publicPageCount: number;
}

/** The granted leases whose prefixes are not fully computed yet, and the pages that are reserved for them. */
export class PendingLeases {
  private readonly cache: PrefixCache;
  private readonly registry: LeaseRegistry;
  private readonly byRequester = new Map<LeaseRequester, RequesterLeases>();

  constructor(cache: PrefixCache, registry: LeaseRegistry) {
    this.cache = cache;
    this.registry = registry;
  }

  add(requester: LeaseRequester, leases: Lease[], publicPageCount: number): void {
    this.byRequester.set(requester, { leases, publicPageCount });
    this.extendLeases(requester);
  }

  has(requester: LeaseRequester): boolean {
    return this.byRequester.has(requester);
  }

  /** Extends the pending leases of `requester` over the part of its prompt that has been committed. */
  extendLeases(requester: LeaseRequester): void {
    const pending = this.byRequester.get(requester);
    if (!pending) return;
    pending.leases = pending.leases.filter((lease) => {
      if (!this.registry.isLive(lease)) return false;
      this.registry.extend(lease, requester.promptTokenIds);
      if (getPinnedLength(lease) < lease.tokenCount) return true;
      // The last checkpoint may come from an earlier request, while this one recomputes the others.
      if (this.cache.cacheGroups && listUnpinnedPositions(lease).length > 0) return true;
      if (!lease.named) this.registry.releaseRedundantLeases(lease);
      return false;
    });
    if (pending.leases.length === 0) this.byRequester.delete(requester);
  }

  /** Truncates the pending leases of a finished request to the tokens that were computed. */
  finalizeLeases(requester: LeaseRequester): void {
    for (const lease of this.byRequester.get(requester)?.leases ?? []) {
      if (lease.node) {
        lease.tokenCount = lease.node.end;
        lease.checkpointPositions = lease.checkpointPositions.filter((position) => position < lease.tokenCount);
      } else if (this.registry.isLive(lease)) {
        this.registry.release(lease);
      }
    }
    this.byRequester.delete(requester);
  }

  /** The number of pages that pending leases have yet to pin. */
  countReservedPages(includesRequester: (requester: LeaseRequester) => boolean = () => true): number {
    let total = 0;
    for (const [requester, { leases }] of this.byRequester) {
      if (!includesRequester(requester)) continue;
      const liveLeases = leases.filter((lease) => this.registry.isLive(lease));
      total +=
        this.countUnpinnedPages(requester, liveLeases) +
        countPathCheckpointPages(this.cache, liveLeases.flatMap(listUnpinnedPositions));
    }
    return total;
  }

  /** The reserved pages, without the full pages that `request` will share with a pending lease. */
  countUnsharedReservedPages({ scope, tokens, maxMatchLength }: AllocationRequest): number {
    let sharedPageCount = 0;
    for (const [requester, { leases }] of this.byRequester) {
      if (requester.scope !== scope) continue;
      const sharedLength = getCommonPrefixLength(tokens.subarray(0, maxMatchLength), requester.promptTokenIds);
      const hits = leases.filter((lease) => this.registry.isLive(lease) && lease.tokenCount <= sharedLength);
      sharedPageCount = Math.max(sharedPageCount, this.countUnpinnedPages(requester, hits) - 1);
    }
    return this.countReservedPages() - sharedPageCount;
  }

  /** The tree pages that pending `leases` have yet to pin. They are on one path, so the longest covers the others. */
  private countUnpinnedPages(requester: LeaseRequester, leases: readonly Lease[]): number {
    const { cache, registry } = this;
    const { publicPageCount } = this.byRequester.get(requester)!;
    // With cache groups a pending lease pins only up to a checkpoint, but other leases may pin more of its path.
    const pathLength = cache.cacheGroups
      ? registry.matchLeases(requester.scope!, requester.promptTokenIds).pinnedLength
      : 0;
    const countPages = (lease: Lease) => {
      const pinnedLength = Math.max(getPinnedLength(lease), pathLength);
      const pinnedPageCount = Math.max(Math.floor(pinnedLength / cache.pageSize), publicPageCount);
      return countFullPages(cache, Math.max(1, lease.tokenCount - pinnedPageCount * cache.pageSize));
    };
    return Math.max(0, ...leases.map(countPages));
  }
}
