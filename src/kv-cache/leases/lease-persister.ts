import { isRevokedByReset, type RemoteReset } from '../offload/deletion.ts';
import type { LeaseChange } from '../offload/lease-store.ts';
import { getLeaseKey, type StoredLease } from '../offload/stored-leases.ts';
import { getPrefixTokens } from '../radix-node.ts';
import type { DormantLeases } from './dormant-leases.ts';
import { type Lease, toLeaseInfo } from './lease.ts';
import type { LeaseRegistry } from './lease-registry.ts';

/** Every hit renews the unnamed leases on its path. A renewal is written once it adds this fraction of the TTL. */
const MIN_RENEWAL_FRACTION = 0.1;

/** The lease records of the data directory. */
export interface LeaseRecordStore {
  /** The records that existed at start-up. */
  readonly storedLeases: readonly StoredLease[];
  /** Other replicas' resets, which revoke some of `storedLeases`. */
  readonly remoteResets: readonly RemoteReset[];
  /** Written to each new record. */
  readonly vocabularySize: number;
  write(change: LeaseChange): void;
}

/** Maintains a stored record of each lease whose prefix has been computed. */
export class LeasePersister {
  private readonly registry: LeaseRegistry;
  private readonly dormantLeases: DormantLeases;
  private readonly vocabularySize: number;
  private readonly writeChange: (change: LeaseChange) => void;
  private readonly dirtyLeases = new Set<Lease>();
  /** By record key: the lease that the record describes, and the stored expiry. */
  private readonly records = new Map<string, { readonly lease: Lease; readonly expiresAtMs: number }>();

  constructor(registry: LeaseRegistry, dormantLeases: DormantLeases, store: LeaseRecordStore) {
    this.registry = registry;
    this.dormantLeases = dormantLeases;
    this.vocabularySize = store.vocabularySize;
    this.writeChange = (change) => store.write(change);
    registry.subscribe((lease) => this.dirtyLeases.add(lease));
    dormantLeases.subscribe(this.writeChange);
    for (const lease of store.storedLeases) dormantLeases.add(lease);
    dormantLeases.deleteWhere((lease) => store.remoteResets.some((reset) => isRevokedByReset(reset, lease)));
  }

  writeChanges(): void {
    for (const lease of this.dirtyLeases) {
      const { tenant } = lease.owner;
      if (tenant === undefined) continue;
      // The record of a replaced lease remains until the record of its replacement overwrites it.
      if (this.registry.find(tenant, lease.id)) this.writeRecord(lease, lease.named ? 0 : MIN_RENEWAL_FRACTION);
      else if (this.records.delete(getLeaseKey(tenant, lease.id))) this.writeChange({ tenant, leaseId: lease.id });
    }
    this.dirtyLeases.clear();
  }

  /** Also writes the renewals that were below `MIN_RENEWAL_FRACTION`. */
  writeAll(): void {
    this.writeChanges();
    for (const { lease } of this.records.values()) this.writeRecord(lease, 0);
  }

  private writeRecord(lease: Lease, minRenewalFraction: number): void {
    const { id, node, tokenCount, createdAtMs, expiresAtMs, ttlMs, checkpointPositions } = lease;
    if (!this.registry.isLive(lease) || node?.end !== tokenCount) return;
    const tenant = lease.owner.tenant!;
    const key = getLeaseKey(tenant, id);
    const previous = this.records.get(key);
    if (previous?.lease === lease) {
      const addedMs = expiresAtMs - previous.expiresAtMs;
      if (expiresAtMs === previous.expiresAtMs || (addedMs > 0 && addedMs < minRenewalFraction * ttlMs)) return;
    }
    const dormant = this.dormantLeases.find(tenant, id);
    // A lease that was truncated by a canceled prefill must not replace the record of the full prefix.
    if (dormant && dormant.tokenCount > tokenCount) return;
    this.dormantLeases.markRestored(tenant, id);
    this.records.set(key, { lease, expiresAtMs });
    if (dormant?.createdAtMs === createdAtMs && dormant.expiresAtMs === expiresAtMs) return;
    const stored = {
      ...toLeaseInfo(lease),
      tokens: getPrefixTokens(node),
      vocabularySize: this.vocabularySize,
      ...(checkpointPositions.length > 0 && { checkpointPositions }),
    };
    this.writeChange({ tenant, leaseId: id, lease: stored });
  }
}
