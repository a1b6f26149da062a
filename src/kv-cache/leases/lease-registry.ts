import { randomUUID } from 'node:crypto';
import { type Checkpoint, findLastCheckpoint } from '../checkpoints/checkpoint.ts';
import { type MatchResult, matchPrefix, truncateMatch } from '../prefix-match.ts';
import type { RadixNode } from '../radix-node.ts';
import type { RadixTree } from '../radix-tree.ts';
import { PUBLIC_SCOPE } from '../scope.ts';
import { ExpiryQueue } from './expiry-queue.ts';
import { getPinnedLength, type Lease, type LeaseRequest, listLeasePositions, type TenantLeases } from './lease.ts';

/** A hit renews every lease on its path, so without this limit a moving breakpoint would accumulate one per turn. */
const MAX_UNNAMED_LEASES_PER_PATH = 24;
/** Leases on one path share pages and windows, but each pins its own recurrent state, worth thousands of tokens. */
const MAX_RECURRENT_LEASES_PER_PATH = 8;

export interface LeaseMatch {
  /** The number of leading tokens of the prompt that are pinned. */
  readonly pinnedLength: number;
  /** The fully computed leases that are prefixes of the prompt, longest first. */
  readonly hits: readonly Lease[];
}

/** The live leases, indexed by tenant, node and expiry, and their pins in the tree. It enforces no quota. */
export class LeaseRegistry {
  private readonly tree: RadixTree;
  /** Has no empty entries. The key `undefined` is for the public prefixes. */
  private readonly leasesByTenant = new Map<string | undefined, TenantLeases>();
  /** By `Lease.node`. Has no empty entries. */
  private readonly leasesByNode = new Map<RadixNode, Lease[]>();
  private readonly expiryQueue = new ExpiryQueue();
  private changeListener: ((lease: Lease) => void) | undefined;
  private tick = 0;

  constructor(tree: RadixTree) {
    this.tree = tree;
  }

  get size(): number {
    return this.expiryQueue.size;
  }

  get nextExpiryMs(): number {
    return this.expiryQueue.first?.expiresAtMs ?? Infinity;
  }

  /** `listener` is called whenever a lease is extended, renewed or released. */
  subscribe(listener: (lease: Lease) => void): void {
    this.changeListener = listener;
  }

  find(tenant: string | undefined, id: string): Lease | undefined {
    return this.leasesByTenant.get(tenant)?.leases.get(id);
  }

  isLive(lease: Lease): boolean {
    return lease.owner.leases.get(lease.id) === lease;
  }

  getLeaseCount(tenant: string | undefined): number {
    return this.leasesByTenant.get(tenant)?.leases.size ?? 0;
  }

  getPageCount(tenant: string | undefined): number {
    return this.leasesByTenant.get(tenant)?.pageCount ?? 0;
  }

  /** The leases of `tenant`, or of all tenants. Public prefixes are excluded. */
  list(tenant?: string): Lease[] {
    return [...this.leasesByTenant.values()]
      .filter((owner) => owner.tenant !== undefined && owner.tenant === (tenant ?? owner.tenant))
      .flatMap(({ leases }) => [...leases.values()]);
  }

  /** Has no side effects. */
  matchLeases(scope: string, tokens: Int32Array): LeaseMatch {
    const root = this.tree.getRoot(scope);
    const hits: Lease[] = [];
    if (!root.isPinned) return { pinnedLength: 0, hits };
    const match = matchPrefix(root, 0, tokens, tokens.length);
    let pinnedLength = 0;
    for (let node = match.node; node.parent; node = node.parent) {
      if (node.isPinned) pinnedLength ||= Math.min(node.end, match.length);
      if (node.pinCount > 0 && node.end <= match.length) hits.push(...(this.leasesByNode.get(node) ?? []));
    }
    return { pinnedLength, hits: hits.filter((lease) => getPinnedLength(lease) === lease.tokenCount) };
  }

  /** The new lease pins nothing until `extend` is called. */
  create(tenant: string | undefined, scope: string, request: LeaseRequest, nowMs: number): Lease {
    const { tokenCount, ttlMs, name, restored } = request;
    const replaced = name === undefined ? undefined : this.find(tenant, name);
    if (replaced) this.release(replaced);
    const owner = this.leasesByTenant.getOrInsertComputed(tenant, () => ({ tenant, leases: new Map(), pageCount: 0 }));
    const lease: Lease = {
      id: name ?? restored?.id ?? randomUUID(),
      named: name !== undefined,
      owner,
      scope,
      tokenCount,
      createdAtMs: restored?.createdAtMs ?? nowMs,
      ttlMs,
      expiresAtMs: Math.min(nowMs + ttlMs, restored?.expiresAtMs ?? Infinity),
      lastRequestedTick: ++this.tick,
      node: undefined,
      checkpointPositions: [],
      checkpoints: [],
    };
    owner.leases.set(lease.id, lease);
    this.expiryQueue.add(lease);
    return lease;
  }

  markRequested(lease: Lease): void {
    lease.lastRequestedTick = ++this.tick;
  }

  /**
   * Pins as much of the lease's prefix as is cached. `tokens` starts with that prefix. With cache groups, pages are of
   * no use without a checkpoint, so the pin ends at the last of the lease's checkpoints that exists.
   */
  extend(lease: Lease, tokens: Int32Array): void {
    const pinnedLength = getPinnedLength(lease);
    const match = matchPrefix(lease.node ?? this.tree.getRoot(lease.scope), pinnedLength, tokens, lease.tokenCount);
    const checkpoints = this.tree.checkpoints ? findCheckpoints(match, listLeasePositions(lease)) : [];
    let length = this.tree.checkpoints ? (checkpoints.at(-1)?.position ?? 0) : match.length;
    // A public page must never be evictable, because other scopes may list it.
    if (lease.scope === PUBLIC_SCOPE) length = Math.max(length, Math.min(match.length, lease.tokenCount - 1));
    if (length > pinnedLength || checkpoints.length > lease.checkpoints.length) {
      this.movePin(lease, truncateMatch(match, length), checkpoints);
    }
    this.changeListener?.(lease);
  }

  renew(lease: Lease, ttlMs: number, nowMs: number): void {
    this.expiryQueue.remove(lease);
    lease.ttlMs = ttlMs;
    lease.expiresAtMs = nowMs + ttlMs;
    this.expiryQueue.add(lease);
    this.changeListener?.(lease);
  }

  /**
   * Limits the unnamed leases on the path of `lease`. Among the shorter leases that expire no later than
   * it, the least recently requested are released.
   */
  releaseRedundantLeases(lease: Lease): void {
    const redundant: Lease[] = [];
    for (let node = lease.node; node; node = node.parent) {
      for (const other of this.leasesByNode.get(node) ?? []) {
        const isShorter = other.tokenCount === node.end && other.tokenCount < lease.tokenCount;
        const expiresFirst = other.ttlMs <= lease.ttlMs && other.expiresAtMs <= lease.expiresAtMs;
        if (!other.named && isShorter && expiresFirst) redundant.push(other);
      }
    }
    redundant.sort((first, second) => second.lastRequestedTick - first.lastRequestedTick);
    const maxCount = lease.checkpoints[0]?.state ? MAX_RECURRENT_LEASES_PER_PATH : MAX_UNNAMED_LEASES_PER_PATH;
    for (const other of redundant.slice(maxCount - 1)) this.release(other);
  }

  release(lease: Lease): void {
    const { owner } = lease;
    this.movePin(lease, undefined);
    owner.leases.delete(lease.id);
    if (owner.leases.size === 0) this.leasesByTenant.delete(owner.tenant);
    this.expiryQueue.remove(lease);
    this.changeListener?.(lease);
  }

  /** Releases the leases of `tenant`, or all leases, including public prefixes. */
  releaseAll(tenant?: string): void {
    const publicLeases = tenant === undefined ? [...(this.leasesByTenant.get(undefined)?.leases.values() ?? [])] : [];
    for (const lease of [...this.list(tenant), ...publicLeases]) this.release(lease);
  }

  expire(nowMs: number): void {
    while (this.nextExpiryMs <= nowMs) this.release(this.expiryQueue.first!);
  }

  /** Moves the pin of `lease` down its path to `target`, or removes it. */
  private movePin(lease: Lease, target: MatchResult | undefined, checkpoints: readonly Checkpoint[] = []): void {
    const { tree, leasesByNode } = this;
    const previousPageCount = tree.pinnedPageCount;
    const previousNode = lease.node;
    for (const previous of lease.checkpoints) tree.pinnedPageCount += tree.checkpoints!.changePinCount(previous, -1);
    for (const checkpoint of checkpoints) tree.pinnedPageCount += tree.checkpoints!.changePinCount(checkpoint, 1);
    lease.checkpoints = checkpoints;
    lease.node = target && tree.pin(target);
    if (lease.node) leasesByNode.getOrInsert(lease.node, []).push(lease);
    if (previousNode) {
      tree.unpin(previousNode);
      const leases = leasesByNode.get(previousNode)!;
      leases.splice(leases.indexOf(lease), 1);
      if (leases.length === 0) leasesByNode.delete(previousNode);
    }
    lease.owner.pageCount += tree.pinnedPageCount - previousPageCount;
  }
}

/** The checkpoints on `match` that are at one of `positions`, in ascending order. */
function findCheckpoints(match: MatchResult, positions: readonly number[]): Checkpoint[] {
  return positions
    .toSorted((first, second) => first - second)
    .flatMap((position) => {
      const checkpoint = findLastCheckpoint(match.node, Math.min(position, match.length));
      return checkpoint?.position === position ? checkpoint : [];
    });
}
