import {
  countFullPages,
  countPathCheckpointPages,
  countSequencePages,
  getMaxSequenceLength,
} from '../../common/cache-groups.ts';
import { RequestError } from '../../common/errors.ts';
import type { AllocationRequest } from '../kv-allocation.ts';
import type { PrefixCache } from '../prefix-cache.ts';
import { PUBLIC_SCOPE } from '../scope.ts';
import {
  getRequiredLeases,
  isRequiredLease,
  type Lease,
  type LeaseGrant,
  type LeaseRequest,
  type LeaseRequester,
  toLeaseInfo,
} from './lease.ts';
import type { LeaseRegistry } from './lease-registry.ts';
import type { PendingLeases } from './pending-leases.ts';

export interface LeaseQuota {
  /** The fraction of the pool that all leases and public prefixes may pin. The default is `DEFAULT_LEASE_SHARE`. */
  readonly leaseShare?: number;
  /** The fraction of the pool that one tenant may pin. The default is `leaseShare / 2`; for tenant '', `leaseShare`. */
  readonly tenantLeaseShare?: number;
}

export type AdmissionOptions = LeaseQuota & { readonly prefixCache: boolean };

export const DEFAULT_LEASE_SHARE = 0.5;
export const MAX_LEASES_PER_TENANT = 4096;

/**
 * Grants leases within `leaseShare` and `tenantLeaseShare`, and rejects a request that does not fit in the unleased
 * pages.
 *
 * In each method, `request` describes the requester's own sequence. `unallocatedRequests` describes the admitted
 * sequences that currently lack pages: they must still fit after a new lease is granted.
 */
export class LeaseAdmissionController {
  private readonly cache: PrefixCache;
  private readonly registry: LeaseRegistry;
  private readonly options: AdmissionOptions;
  private readonly pendingLeases: PendingLeases;

  constructor(cache: PrefixCache, registry: LeaseRegistry, pendingLeases: PendingLeases, options: AdmissionOptions) {
    this.cache = cache;
    this.registry = registry;
    this.pendingLeases = pendingLeases;
    this.options = options;
  }

  /** Returns an error if the sequence cannot run even alone, or if a required lease does not fit. No side effects. */
  checkAdmission(
    requester: LeaseRequester,
    request: AllocationRequest,
    unallocatedRequests: Iterable<AllocationRequest>,
  ): RequestError | undefined {
    return this.checkCapacity(requester, request) ?? this.checkRequiredLeases(requester, request, unallocatedRequests);
  }

  /** Whether `request` will still fit in the pool once all granted leases have been computed. */
  fitsWithLeases(request: AllocationRequest): boolean {
    return this.getPageSurplus(request, this.pendingLeases.countReservedPages()) >= 0;
  }

  /** Renews the unnamed leases that the prompt hits, and creates the requested leases that fit. */
  grantLeases(
    requester: LeaseRequester,
    request: AllocationRequest,
    unallocatedRequests: Iterable<AllocationRequest>,
    nowMs: number,
  ): LeaseGrant {
    const { registry } = this;
    const { tenant, scope, promptTokenIds, leaseRequests } = requester;
    if (!this.options.prefixCache || scope === undefined) {
      return { leasedTokens: 0, hitLeaseTokens: 0, grantedLeases: leaseRequests.map(() => undefined) };
    }
    const { pinnedLength, hits } = registry.matchLeases(scope, promptTokenIds);
    const leasedTokens = Math.max(pinnedLength, registry.matchLeases(PUBLIC_SCOPE, promptTokenIds).pinnedLength);
    for (const hit of hits) if (!hit.named) registry.renew(hit, hit.ttlMs, nowMs);
    const hitLeaseTokens = hits[0]?.tokenCount ?? 0;
    if (leaseRequests.length === 0) return { leasedTokens, hitLeaseTokens, grantedLeases: [] };

    const pageBudget = this.getPageBudget(requester, unallocatedRequests);
    const accepted = leaseRequests.filter((leaseRequest) => isRequiredLease(requester, leaseRequest));
    const maxLeaseCount = this.getRemainingLeaseCount(tenant);
    // The limit depends on the quota before this request, so it is computed before any lease is created.
    const getMaxLength = this.createLeaseLengthLimit(requester, request, pageBudget);
    const created: Lease[] = [];
    const requestedPositions: (readonly number[])[] = [];
    const grantedLeases = leaseRequests.map((leaseRequest) => {
      const existing = [...hits, ...created].find((lease) => isEquivalentLease(lease, leaseRequest));
      if (existing) {
        registry.markRequested(existing);
        return toLeaseInfo(existing);
      }
      if (!isRequiredLease(requester, leaseRequest)) {
        const leases = [...accepted, leaseRequest];
        if (leaseRequest.tokenCount === 0 || leases.length > maxLeaseCount) return undefined;
        if (getMaxTokenCount(leases) > getMaxLength(leases)) return undefined;
        accepted.push(leaseRequest);
      }
      const lease = registry.create(tenant, scope, leaseRequest, nowMs);
      created.push(lease);
      requestedPositions.push(leaseRequest.checkpointPositions ?? []);
      return toLeaseInfo(lease);
    });
    // Further checkpoints take only the quota that the leases leave, so they never cause one to be denied.
    for (const [index, lease] of created.entries()) {
      for (const position of requestedPositions[index]!) {
        const leases = [...accepted, { tokenCount: position, ttlMs: lease.ttlMs }];
        if (getMaxTokenCount(leases) > getMaxLength(leases)) continue;
        accepted.push(leases.at(-1)!);
        lease.checkpointPositions = [...lease.checkpointPositions, position];
      }
    }
    this.pendingLeases.add(requester, created, this.countPublicPages(request));
    return { leasedTokens, hitLeaseTokens, grantedLeases };
  }

  private checkCapacity(requester: LeaseRequester, request: AllocationRequest): RequestError | undefined {
    // With cache groups a sequence allocates as it runs, so a pending lease could take pages that it needs later.
    const countsPendingLeases = this.cache.cacheGroups && !requester.hasStarted;
    const pageSurplus = this.getPageSurplus(
      request,
      countsPendingLeases ? this.pendingLeases.countUnsharedReservedPages(request) : 0,
    );
    if (pageSurplus >= 0) return undefined;
    const { tokenCount } = request;
    const limit = getMaxSequenceLength(
      this.cache,
      countSequencePages(this.cache, tokenCount) + pageSurplus,
      tokenCount,
    );
    // The first two sentences are OpenAI's: coding agents match them to compact their history.
    return new RequestError(
      'context_length_exceeded',
      `This model's maximum context length is ${limit} tokens. However, your messages resulted in ${tokenCount} tokens. ` +
        "Please reduce the length of the messages. The limit is lower for now, because leases hold part of this server's KV cache.",
    );
  }

  private checkRequiredLeases(
    requester: LeaseRequester,
    request: AllocationRequest,
    unallocatedRequests: Iterable<AllocationRequest>,
  ): RequestError | undefined {
    const required = getRequiredLeases(requester);
    if (required.length === 0) return undefined;
    const tokenCount = getMaxTokenCount(required);
    const createError = (reason: string) =>
      new RequestError('invalid_request', `A prefix of ${tokenCount} tokens cannot be kept in the cache: ${reason}.`);
    if (!this.options.prefixCache) return createError('the prefix cache is off');
    if (required.length > this.getRemainingLeaseCount(requester.tenant)) {
      return createError(`a tenant may have at most ${MAX_LEASES_PER_TENANT} leases`);
    }
    const pageBudget = this.getPageBudget(requester, unallocatedRequests);
    const maxLength = this.createLeaseLengthLimit(requester, request, pageBudget)(required);
    return tokenCount > maxLength ? createError(`the lease quota allows at most ${maxLength} tokens`) : undefined;
  }

  /** The number of pages that new leases of `tenant` may pin. */
  private getPageBudget({ tenant }: LeaseRequester, unallocatedRequests: Iterable<AllocationRequest>): number {
    const { pool, tree } = this.cache;
    const { leaseShare = DEFAULT_LEASE_SHARE, tenantLeaseShare = tenant ? leaseShare / 2 : leaseShare } = this.options;
    const tenantFraction = tenant === undefined ? leaseShare : tenantLeaseShare;
    const reservedPageCount = this.pendingLeases.countReservedPages();
    const tenantPageCount =
      this.registry.getPageCount(tenant) + this.pendingLeases.countReservedPages((other) => other.tenant === tenant);
    let pageBudget = Math.min(
      Math.floor(leaseShare * pool.pageCount) - tree.pinnedPageCount - reservedPageCount,
      Math.floor(tenantFraction * pool.pageCount) - tenantPageCount,
    );
    // Every admitted sequence must be able to resume.
    for (const other of unallocatedRequests) {
      pageBudget += Math.min(0, this.getPageSurplus(other, reservedPageCount + pageBudget));
    }
    return pageBudget;
  }

  /** Returns a function that gives the longest prefix of the prompt that can be leased with `leases`' checkpoints. */
  private createLeaseLengthLimit(
    { scope, promptTokenIds }: LeaseRequester,
    request: AllocationRequest,
    pageBudget: number,
  ): (leases: readonly LeaseRequest[]) => number {
    const { cache } = this;
    const { pinnedLength, hits } = this.registry.matchLeases(scope!, promptTokenIds);
    const sharedPageCount = Math.max(Math.floor(pinnedLength / cache.pageSize), this.countPublicPages(request));
    // The requester must be able to resume too, and would copy its lease's last page.
    const copiedPageCount = countFullPages(cache, 1);
    const extraPageCount = this.pendingLeases.countReservedPages() + copiedPageCount;
    const getSurplus = (checkpointPageCount: number) =>
      this.getPageSurplus(request, extraPageCount + checkpointPageCount);
    if (!cache.cacheGroups) {
      const fits = pageBudget > 0 && getSurplus(0) >= 0;
      const maxLength = fits ? (sharedPageCount + pageBudget) * cache.pageSize : pinnedLength;
      return () => maxLength;
    }
    const pinnedPositions = new Set(hits.flatMap(({ checkpoints }) => checkpoints.map(({ position }) => position)));
    return (leases) => {
      const positions = leases.map(({ tokenCount }) => tokenCount);
      // Such leases take no pages. Otherwise all checkpoints count, because the other leases may expire first.
      if (positions.every((position) => pinnedPositions.has(position))) return pinnedLength;
      const checkpointPageCount = countPathCheckpointPages(cache, positions);
      const remainingPageCount = pageBudget - checkpointPageCount;
      if (remainingPageCount < copiedPageCount || getSurplus(checkpointPageCount) < 0) return 0;
      return copiedPageCount === 0 ? Infinity : (sharedPageCount + remainingPageCount) * cache.pageSize;
    };
  }

  /** The pages left after the leases, `extraPageCount` and `request`. If negative, it is the exact deficit. */
  private getPageSurplus(request: AllocationRequest, extraPageCount: number): number {
    const { cache } = this;
    const unleasedPageCount = cache.pool.pageCount - cache.tree.pinnedPageCount - extraPageCount;
    const surplus = unleasedPageCount - countSequencePages(cache, request.tokenCount);
    return surplus >= 0 ? surplus : surplus + cache.countPinnedMatchPages(request);
  }

  private countPublicPages(request: AllocationRequest): number {
    const pages = this.cache.getMatchedPages(request);
    const firstPrivateIndex = pages.findIndex((page) => !this.cache.tree.isPublicPage(page));
    return firstPrivateIndex < 0 ? pages.length : firstPrivateIndex;
  }

  private getRemainingLeaseCount(tenant: string | undefined): number {
    return MAX_LEASES_PER_TENANT - this.registry.getLeaseCount(tenant);
  }
}

function getMaxTokenCount(leases: readonly LeaseRequest[]): number {
  return Math.max(...leases.map(({ tokenCount }) => tokenCount));
}

function isEquivalentLease(lease: Lease, { name, tokenCount, ttlMs }: LeaseRequest): boolean {
  return name === undefined && !lease.named && lease.tokenCount === tokenCount && lease.ttlMs === ttlMs;
}
