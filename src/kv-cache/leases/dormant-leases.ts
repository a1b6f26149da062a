import { getCommonPrefixLength } from '../../common/radix.ts';
import type { LeaseChange } from '../offload/lease-store.ts';
import type { Prefix } from '../offload/protocol.ts';
import { getLeaseKey, type StoredLease } from '../offload/stored-leases.ts';
import { createScopeKey } from '../scope.ts';
import type { LeaseInfo } from './lease.ts';

/**
 * The leases that have a record in the data directory but pin no pages. Every stored lease is dormant at start-up,
 * until it is granted again, expires or is deleted.
 */
export class DormantLeases {
  /** A lower bound on the earliest expiry. */
  nextExpiryMs = Infinity;
  private readonly leases = new Map<string, StoredLease>();
  private changeListener: ((change: LeaseChange) => void) | undefined;

  /** `listener` is called whenever a lease is renewed or deleted. */
  subscribe(listener: (change: LeaseChange) => void): void {
    this.changeListener = listener;
  }

  add(lease: StoredLease): void {
    this.leases.set(getLeaseKey(lease.tenant, lease.id), lease);
    this.nextExpiryMs = Math.min(this.nextExpiryMs, lease.expiresAtMs);
  }

  find(tenant: string, id: string): StoredLease | undefined {
    return this.leases.get(getLeaseKey(tenant, id));
  }

  /** The leases of `tenant`, or of all tenants. */
  list(tenant?: string): LeaseInfo[] {
    return [...this.leases.values()].filter((lease) => lease.tenant === (tenant ?? lease.tenant)).map(omitTokens);
  }

  /** The length of the longest common prefix of `tokens` and an unexpired lease in `scope`. */
  getMatchLength({ scope, tokens }: Prefix, nowMs: number): number {
    return this.leases
      .values()
      .filter((lease) => lease.expiresAtMs > nowMs && createScopeKey(lease.tenant, lease.cacheScope) === scope)
      .reduce((maxLength, lease) => Math.max(maxLength, getCommonPrefixLength(tokens, lease.tokens)), 0);
  }

  /** Removes the lease but keeps its record, which now belongs to a live lease. */
  markRestored(tenant: string, id: string): void {
    this.leases.delete(getLeaseKey(tenant, id));
  }

  renew(tenant: string, id: string, ttlMs: number, nowMs: number): LeaseInfo | undefined {
    const previous = this.find(tenant, id);
    if (!previous) return undefined;
    const lease = { ...previous, ttlMs, expiresAtMs: nowMs + ttlMs };
    this.add(lease);
    this.changeListener?.({ tenant, leaseId: id, lease });
    return omitTokens(lease);
  }

  delete(tenant: string, id: string): boolean {
    const wasDormant = this.leases.delete(getLeaseKey(tenant, id));
    if (wasDormant) this.changeListener?.({ tenant, leaseId: id });
    return wasDormant;
  }

  deleteWhere(predicate: (lease: StoredLease) => boolean): void {
    for (const lease of this.leases.values()) if (predicate(lease)) this.delete(lease.tenant, lease.id);
  }

  expire(nowMs: number): void {
    if (nowMs < this.nextExpiryMs) return;
    this.deleteWhere(({ expiresAtMs }) => expiresAtMs <= nowMs);
    this.nextExpiryMs = this.leases.values().reduce((minMs, lease) => Math.min(minMs, lease.expiresAtMs), Infinity);
  }
}

function omitTokens({ tokens, vocabularySize, checkpointPositions, ...info }: StoredLease): LeaseInfo {
  return info;
}
