import { isDeepStrictEqual } from 'node:util';
import { getCommonPrefixLength } from '../common/radix.ts';
import type { KvCacheManager } from '../kv-cache/kv-cache-manager.ts';
import type { Prefix } from '../kv-cache/offload/protocol.ts';
import { createScopeKey } from '../kv-cache/scope.ts';
import type { CachedScope, LeaseInfo, TreeSnapshot } from './engine.ts';
import type { KvConnector } from './kv-connector/kv-connector.ts';
import type { RequestState } from './request-state.ts';

export type CacheRpcMethod = keyof CacheRpcHandlers;

/** Tokens can merge across the end of a prefix, so a deletion ignores up to this many of its last tokens. */
const BOUNDARY_TOKENS = 16;

/** The engine-thread side of `CacheAdmin`. Every public method is an RPC. */
export class CacheRpcHandlers {
  private readonly kvCache: KvCacheManager;
  private readonly connector: KvConnector;
  private readonly requests: ReadonlyMap<number, RequestState>;

  constructor(kvCache: KvCacheManager, connector: KvConnector, requests: ReadonlyMap<number, RequestState>) {
    this.kvCache = kvCache;
    this.connector = connector;
    this.requests = requests;
  }

  /** Its response shows that all earlier commands have been handled. */
  ping(): void {}

  resetCache(tenant: string | undefined, dormantLeaseTenants?: readonly string[]): void {
    this.kvCache.reset(tenant, dormantLeaseTenants);
    // Otherwise, a sequence that resumes or forks later would save its pages to the tiers again.
    for (const request of this.requests.values()) {
      if (request.hasStarted && request.tenant === (tenant ?? request.tenant)) request.markStale();
    }
    this.connector.onCacheDeleted({ tenant });
  }

  hasLease(tenant: string, id: string): boolean {
    return this.kvCache.leases.hasLease(tenant, id);
  }

  listLeases(tenant: string | undefined): LeaseInfo[] {
    return this.kvCache.leases.listLeases(tenant);
  }

  listDormantLeases(tenant: string | undefined): LeaseInfo[] {
    return this.kvCache.leases.listDormantLeases(tenant);
  }

  renewLease(tenant: string, id: string, ttlMs: number): LeaseInfo | undefined {
    return this.kvCache.leases.renewLease(tenant, id, ttlMs);
  }

  releaseLease(tenant: string, id: string): boolean {
    return this.kvCache.leases.releaseLease(tenant, id);
  }

  deleteLeaseAndPrefix(tenant: string, id: string, otherPrefixes: readonly Int32Array[] = []): boolean {
    const prefixes = [
      ...otherPrefixes.map((tokens) => ({ scope: createScopeKey(tenant, ''), tokens })),
      ...this.kvCache.leases.getLeasePrefixes(tenant, id),
    ];
    const hadLease = this.kvCache.leases.releaseLease(tenant, id);
    for (const [index, prefix] of prefixes.entries()) {
      const isDuplicate = prefixes.slice(0, index).some((other) => isDeepStrictEqual(other, prefix));
      if (!isDuplicate) this.deletePrefix(prefix);
    }
    return hadLease;
  }

  listScopes(tenant: string | undefined): CachedScope[] {
    return this.kvCache.listScopes(tenant);
  }

  snapshotTree(maxNodeCount: number, tenant: string | undefined): TreeSnapshot {
    return this.kvCache.snapshotTree(maxNodeCount, tenant);
  }

  startPageEventLog(): void {
    this.kvCache.startPageEventLog();
  }

  /** Deletes from the pool and the tiers. The tiers also retain the leading tokens that a dormant lease shares. */
  private deletePrefix({ scope, tokens }: Prefix): void {
    const length = tokens.length - Math.min(BOUNDARY_TOKENS, tokens.length >> 2);
    if (length === 0) return;
    const prefix = { scope, tokens: tokens.slice(0, length) };
    const dormantLength = Math.min(this.kvCache.leases.getDormantMatchLength(prefix), length - 1);
    const retainedLength = Math.max(this.kvCache.deletePrefix(prefix), dormantLength);
    for (const request of this.requests.values()) {
      if (request.scope === scope && getCommonPrefixLength(prefix.tokens, request.promptTokenIds) > retainedLength) {
        request.markStale(prefix);
      }
    }
    this.connector.onCacheDeleted({ ...prefix, retainedLength });
  }
}
