import type { RequestError } from '../../common/errors.ts';
import type { AllocationRequest } from '../kv-allocation.ts';
import type { Prefix } from '../offload/protocol.ts';
import type { PrefixCache } from '../prefix-cache.ts';
import { getPrefixTokens } from '../radix-node.ts';
import { createScopeKey } from '../scope.ts';
import type { DormantLeases } from './dormant-leases.ts';
import { type LeaseGrant, type LeaseInfo, type LeaseRequester, toLeaseInfo } from './lease.ts';
import { type AdmissionOptions, LeaseAdmissionController } from './lease-admission-controller.ts';
import { LeasePersister, type LeaseRecordStore } from './lease-persister.ts';
import type { LeaseRegistry } from './lease-registry.ts';
import { PendingLeases } from './pending-leases.ts';

/** The lease operations of a `KvCacheManager`. */
export class LeaseManager {
  private readonly registry: LeaseRegistry;
  private readonly dormantLeases: DormantLeases;
  private readonly pendingLeases: PendingLeases;
  private readonly admission: LeaseAdmissionController;
  private readonly getWallTimeMs: () => number;
  private persister: LeasePersister | undefined;

  constructor(
    cache: PrefixCache,
    registry: LeaseRegistry,
    dormantLeases: DormantLeases,
    options: AdmissionOptions,
    getWallTimeMs: () => number,
  ) {
    this.registry = registry;
    this.dormantLeases = dormantLeases;
    this.pendingLeases = new PendingLeases(cache, registry);
    this.admission = new LeaseAdmissionController(cache, registry, this.pendingLeases, options);
    this.getWallTimeMs = getWallTimeMs;
  }

  // Lease admission. `LeaseAdmissionController` and `PendingLeases` state the contract of each method.

  checkAdmission(
    requester: LeaseRequester,
    request: AllocationRequest,
    unallocatedRequests: Iterable<AllocationRequest>,
  ): RequestError | undefined {
    return this.admission.checkAdmission(requester, request, unallocatedRequests);
  }

  fitsWithLeases(request: AllocationRequest): boolean {
    return this.admission.fitsWithLeases(request);
  }

  grantLeases(
    requester: LeaseRequester,
    request: AllocationRequest,
    unallocatedRequests: Iterable<AllocationRequest>,
  ): LeaseGrant {
    return this.admission.grantLeases(requester, request, unallocatedRequests, this.getWallTimeMs());
  }

  hasPendingLeases(requester: LeaseRequester): boolean {
    return this.pendingLeases.has(requester);
  }

  extendLeases(requester: LeaseRequester): void {
    this.pendingLeases.extendLeases(requester);
  }

  finalizeLeases(requester: LeaseRequester): void {
    this.pendingLeases.finalizeLeases(requester);
  }

  // Lease management. Methods that take an `id` apply to live and dormant leases.

  get hasPublicPrefix(): boolean {
    return this.registry.getLeaseCount(undefined) > 0;
  }

  hasLease(tenant: string, id: string): boolean {
    return Boolean(this.registry.find(tenant, id) ?? this.dormantLeases.find(tenant, id));
  }

  listLeases(tenant?: string): LeaseInfo[] {
    return this.registry.list(tenant).map(toLeaseInfo);
  }

  listDormantLeases(tenant?: string): LeaseInfo[] {
    return this.dormantLeases.list(tenant);
  }

  renewLease(tenant: string, id: string, ttlMs: number): LeaseInfo | undefined {
    const lease = this.registry.find(tenant, id);
    if (!lease) return this.dormantLeases.renew(tenant, id, ttlMs, this.getWallTimeMs());
    this.registry.renew(lease, ttlMs, this.getWallTimeMs());
    return toLeaseInfo(lease);
  }

  /** Returns whether the lease existed. */
  releaseLease(tenant: string, id: string): boolean {
    const lease = this.registry.find(tenant, id);
    if (lease) this.registry.release(lease);
    return this.dormantLeases.delete(tenant, id) || lease !== undefined;
  }

  /** The prefixes of the live lease and of the dormant lease with this `id`, if they exist. */
  getLeasePrefixes(tenant: string, id: string): Prefix[] {
    const prefixes: Prefix[] = [];
    const node = this.registry.find(tenant, id)?.node;
    if (node) prefixes.push({ scope: node.scope, tokens: getPrefixTokens(node) });
    const dormant = this.dormantLeases.find(tenant, id);
    if (dormant) prefixes.push({ scope: createScopeKey(tenant, dormant.cacheScope), tokens: dormant.tokens });
    return prefixes;
  }

  /** The longest match of `prefix` with an unexpired dormant lease. */
  getDormantMatchLength(prefix: Prefix): number {
    return this.dormantLeases.getMatchLength(prefix, this.getWallTimeMs());
  }

  /** Loads the leases in `store` as dormant leases, and writes later changes to it. */
  enableLeasePersistence(store: LeaseRecordStore): void {
    this.persister = new LeasePersister(this.registry, this.dormantLeases, store);
  }

  persistChangedLeases(): void {
    this.persister?.writeChanges();
  }

  persistAllLeases(): void {
    this.persister?.writeAll();
  }
}
