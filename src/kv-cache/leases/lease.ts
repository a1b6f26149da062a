import type { Checkpoint } from '../checkpoints/checkpoint.ts';
import type { RadixNode } from '../radix-node.ts';
import { parseScope } from '../scope.ts';

/** A request to keep the first `tokenCount` tokens of a prompt cached. */
export interface LeaseRequest {
  readonly tokenCount: number;
  /** Counted from the admission of the request. With Infinity, the lease never expires. */
  readonly ttlMs: number;
  /** A named lease is not renewed by hits, and replaces the tenant's lease with the same name. */
  readonly name?: string;
  /** With cache groups, positions before `tokenCount` whose checkpoints the lease also keeps, if the quota allows. */
  readonly checkpointPositions?: readonly number[];
  /** The lease's values before a restart. `expiresAtMs` is capped by `ttlMs`. */
  readonly restored?: Pick<LeaseInfo, 'id' | 'createdAtMs' | 'expiresAtMs'>;
}

/** The part of an inference request that lease admission depends on. Its identity is the key of its pending leases. */
export interface LeaseRequester {
  /** Undefined for the prefill of a public prefix. */
  readonly tenant: string | undefined;
  readonly scope: string | undefined;
  readonly promptTokenIds: Int32Array;
  readonly leaseRequests: readonly LeaseRequest[];
  /** Whether the request has been admitted before, in which case its leases are already granted. */
  readonly hasStarted: boolean;
}

export interface LeaseGrant {
  /** The number of leading prompt tokens that a lease or a public prefix already pinned. May include the last token. */
  readonly leasedTokens: number;
  /** The length of the longest existing lease that is a prefix of the prompt, or 0. */
  readonly hitLeaseTokens: number;
  /** One entry per `LeaseRequest`: the lease, or undefined if it was not granted. */
  readonly grantedLeases: readonly (LeaseInfo | undefined)[];
}

export interface LeaseInfo {
  /** The name, or a random id. Unique within the tenant. */
  readonly id: string;
  readonly named: boolean;
  readonly tenant: string;
  readonly cacheScope: string;
  readonly tokenCount: number;
  readonly ttlMs: number;
  /** Both are wall-clock times. `expiresAtMs` may be Infinity. */
  readonly createdAtMs: number;
  readonly expiresAtMs: number;
}

/** A pin on a prefix, with an expiry time. Unlike a `KvAllocation`, it outlives the request that created it. */
export interface Lease {
  readonly id: string;
  readonly named: boolean;
  readonly owner: TenantLeases;
  readonly scope: string;
  tokenCount: number;
  readonly createdAtMs: number;
  ttlMs: number;
  expiresAtMs: number;
  /** The logical time of the most recent `LeaseRequest` for this lease. */
  lastRequestedTick: number;
  /** The pinned node, which ends before `tokenCount` until the prefix is computed. Undefined if nothing is pinned. */
  node: RadixNode | undefined;
  /** The requested `checkpointPositions` that fit in the quota. */
  checkpointPositions: readonly number[];
  /** With cache groups, the pinned checkpoints, by position. Once the prefix is computed, the last is at `tokenCount`. */
  checkpoints: readonly Checkpoint[];
}

/** The leases of one tenant or, if `tenant` is undefined, the public prefixes. */
export interface TenantLeases {
  readonly tenant: string | undefined;
  readonly leases: Map<string, Lease>;
  /** The number of distinct pages that `leases` pin. */
  pageCount: number;
}

export function toLeaseInfo(lease: Lease): LeaseInfo {
  const { id, named, tokenCount, ttlMs, createdAtMs, expiresAtMs } = lease;
  const { tenant = '', cacheScope } = parseScope(lease.scope);
  return { id, named, tenant, cacheScope, tokenCount, ttlMs, createdAtMs, expiresAtMs };
}

/** With cache groups, the positions at which a lease needs checkpoints. */
export function listLeasePositions({
  tokenCount,
  checkpointPositions = [],
}: Pick<LeaseRequest, 'tokenCount' | 'checkpointPositions'>): number[] {
  return [...checkpointPositions, tokenCount];
}

/** With cache groups, the positions whose checkpoints `lease` has yet to pin. */
export function listUnpinnedPositions(lease: Lease): number[] {
  const isPinned = (position: number) => lease.checkpoints.some((checkpoint) => checkpoint.position === position);
  return listLeasePositions(lease).filter((position) => position > 0 && !isPinned(position));
}

export function getPinnedLength(lease: Lease): number {
  return lease.node?.end ?? 0;
}

/** Whether the request is rejected if this lease cannot be granted. */
export function isRequiredLease({ tenant }: LeaseRequester, { name }: LeaseRequest): boolean {
  return name !== undefined || tenant === undefined;
}

/** The required leases that have not been granted yet. */
export function getRequiredLeases(requester: LeaseRequester): LeaseRequest[] {
  return requester.hasStarted ? [] : requester.leaseRequests.filter((request) => isRequiredLease(requester, request));
}
