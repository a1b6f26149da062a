import type { CacheGroups, PoolGeometry } from '../common/cache-groups.ts';
import type { PackedLogprobs } from '../common/packed-logprobs.ts';
import type { PageCopy } from '../common/page-layout.ts';
import { CacheExpirer } from './cache-expirer.ts';
import { loadLogprobs, storeLogprobs } from './cached-logprobs.ts';
import { CheckpointAccess } from './checkpoints/checkpoint-access.ts';
import { GroupedPrefixCache } from './checkpoints/grouped-prefix-cache.ts';
import { createEvictionPolicy, type EvictionPolicyName } from './eviction/create-eviction-policy.ts';
import type { PrefixReservations } from './eviction/prefix-reservations.ts';
import type { AllocationRequest, CachedPages, KvAllocation, SequenceSummary } from './kv-allocation.ts';
import type { KvCacheStats } from './kv-cache-stats.ts';
import { KvEventLog, type KvPageEvent } from './kv-event-log.ts';
import { DormantLeases } from './leases/dormant-leases.ts';
import type { LeaseQuota } from './leases/lease-admission-controller.ts';
import { LeaseManager } from './leases/lease-manager.ts';
import { LeaseRegistry } from './leases/lease-registry.ts';
import type { RemoteReset } from './offload/deletion.ts';
import type { Prefix } from './offload/protocol.ts';
import { PageAccess } from './page-access.ts';
import { PrefixCache } from './prefix-cache.ts';
import {
  type AppliedReset,
  applyRemoteReset,
  deletePrefix,
  findPrefixByDigest,
  listPinnedPrefixes,
} from './prefix-deletion.ts';
import { matchPrefix } from './prefix-match.ts';
import { isTenantScope } from './scope.ts';
import { type DeletionListener, PrefixPageCounter, TrackedPrefix } from './tracked-prefix.ts';
import { type CachedScope, listScopes, snapshotTree, type TreeSnapshot } from './tree-snapshot.ts';

export type { TrackedPrefix };

export interface KvCacheOptions extends LeaseQuota {
  /** Whether requests reuse each other's KV. */
  readonly prefixCache: boolean;
  readonly eviction?: EvictionPolicyName;
  /** The maximum time that an unused prefix stays cached. */
  readonly maxRetentionMs?: number;
}

/** The part of `RunnerLimits` that describes the pool. */
interface PoolLimits extends PoolGeometry {
  readonly pageCount: number;
  readonly canCopySlots?: boolean;
}

/**
 * The only entry point to the KV cache: the page pool and the radix tree are private to it. It handles page
 * numbers only; the runner owns the memory. Prefixes are matched in prefix-match.ts, and pages are evicted in
 * eviction/evict-page.ts.
 */
export class KvCacheManager {
  readonly pageCount: number;
  readonly pageSize: number;
  readonly cacheGroups: CacheGroups | undefined;
  readonly isPrefixCachingEnabled: boolean;
  /** Undefined unless the model has cache groups. */
  readonly checkpoints: CheckpointAccess | undefined;
  readonly pages: PageAccess;
  readonly leases: LeaseManager;
  private readonly cache: PrefixCache;
  private readonly leaseRegistry: LeaseRegistry;
  private readonly dormantLeases = new DormantLeases();
  private readonly expirer: CacheExpirer;
  private readonly getWallTimeMs: () => number;

  constructor(
    { pageCount, pageSize, cacheGroups, canCopySlots }: PoolLimits,
    options: KvCacheOptions,
    getWallTimeMs = () => Date.now(),
  ) {
    this.pageCount = pageCount;
    this.pageSize = pageSize;
    this.cacheGroups = cacheGroups;
    this.isPrefixCachingEnabled = options.prefixCache;
    this.getWallTimeMs = getWallTimeMs;
    // The policy orders only full-attention pages.
    const hasCachedPages = options.prefixCache && cacheGroups?.hasFullAttention !== false;
    const policy = createEvictionPolicy(pageCount, pageSize, hasCachedPages ? options.eviction : 'lru');
    this.cache = cacheGroups
      ? new GroupedPrefixCache(pageCount, pageSize, policy, cacheGroups)
      : new PrefixCache(pageCount, pageSize, policy);
    if (canCopySlots && !cacheGroups) this.cache.enablePacking();
    this.checkpoints = this.cache instanceof GroupedPrefixCache ? new CheckpointAccess(this.cache) : undefined;
    this.pages = new PageAccess(this.cache);
    this.leaseRegistry = new LeaseRegistry(this.cache.tree);
    this.leases = new LeaseManager(this.cache, this.leaseRegistry, this.dormantLeases, options, getWallTimeMs);
    this.expirer = new CacheExpirer(this.cache, this.leaseRegistry, this.dormantLeases, options.maxRetentionMs);
  }

  // Prefix matching and page allocation. `PrefixCache` states the contract of each method.

  getMatchLength(scope: string | undefined, tokens: Int32Array, maxLength: number): number {
    return this.cache.getMatchLength(scope, tokens, maxLength);
  }

  get reservations(): PrefixReservations {
    return this.cache.tree.reservations;
  }

  /** The longest cached prefix of `tokens` in `scope`, up to `maxLength`. */
  trackPrefix(scope: string, tokens: Int32Array, maxLength: number): TrackedPrefix {
    const prefix = new TrackedPrefix(this.cache.tree, scope);
    prefix.extend(tokens, maxLength);
    return prefix;
  }

  setDeletionListener(listener: DeletionListener): void {
    this.cache.deletionListener = listener;
  }

  createPageCounter(): PrefixPageCounter {
    return new PrefixPageCounter(this.cache.tree, this);
  }

  getMissingPageCount(request: AllocationRequest, headroomPageCount: number): number {
    return this.cache.getMissingPageCount(request, headroomPageCount);
  }

  allocate(request: AllocationRequest, headroomPageCount = 0): KvAllocation | undefined {
    return this.cache.allocate(request, headroomPageCount);
  }

  growAllocation(allocation: KvAllocation, tokenCount: number): boolean {
    return this.cache.growAllocation(allocation, tokenCount);
  }

  shrinkAllocation(allocation: KvAllocation, pageCount: number): void {
    this.cache.shrinkAllocation(allocation, pageCount);
  }

  /**
   * With cache groups, every step must be prepared: this allocates its window blocks and recurrent states, from `start`
   * to `end`. Until `finishStep`, any length from `minCommitLength` on can be committed. If pages are missing, the step
   * is shortened. Returns its end, which is `start` only if `minCommitLength` is too, or if a step is unfinished.
   * At most one step may be unfinished, and `start` must be a length that it can commit.
   */
  prepareStep(allocation: KvAllocation, end: number, minCommitLength = end, start = allocation.length): number {
    const { groups, scope } = allocation;
    const windowEnd = groups?.window?.extend(end) ?? end;
    if (windowEnd <= start) return start;
    const plan = scope === undefined ? undefined : groups?.plan;
    return groups?.state?.prepareStep(start, windowEnd, minCommitLength, plan) ?? windowEnd;
  }

  /** Frees the recurrent states of the oldest unfinished step that were neither committed nor kept as checkpoints. */
  finishStep({ groups }: KvAllocation): void {
    groups?.state?.finishStep();
  }

  takePageCopies(): PageCopy[] {
    return this.cache.takePageCopies();
  }

  commit(allocation: KvAllocation, tokens: Int32Array, length: number): void {
    this.cache.commit(allocation, tokens, length);
  }

  free(allocation: KvAllocation, tokens: Int32Array, summary?: SequenceSummary): void {
    this.cache.free(allocation, tokens, summary);
  }

  /** Tells the eviction policy that a freed sequence of the request ended in a tool call. */
  recordToolCall(requestId: number): void {
    this.cache.policy.recordToolCall?.(requestId);
  }

  getContinuation(
    allocation: KvAllocation,
    tokens: Int32Array,
    length: number,
    maxTokenCount: number,
  ): readonly number[] {
    return this.cache.getContinuation(allocation, tokens, length, maxTokenCount);
  }

  findLastPage(scope: string, tokens: Int32Array, length: number): number | undefined {
    return this.cache.findLastPage(scope, tokens, length);
  }

  findPages(
    scope: string,
    tokens: Int32Array,
    firstIndex: number,
    maxLength: number,
    allocation?: KvAllocation,
  ): CachedPages {
    return this.cache.findPages(scope, tokens, firstIndex, maxLength, allocation);
  }

  get freePageCount(): number {
    return this.cache.pool.freeCount;
  }

  get availablePageCount(): number {
    return this.cache.availablePageCount;
  }

  /** Copies the cached logprobs of `tokens` from position `start` on to `target`, and returns where they end. */
  loadLogprobs(scope: string, tokens: Int32Array, start: number, target: PackedLogprobs): number {
    return loadLogprobs(matchPrefix(this.cache.tree.getRoot(scope), 0, tokens, tokens.length), start, target);
  }

  /** Caches `logprobs` for the committed tokens of `allocation`. */
  storeLogprobs(allocation: KvAllocation, tokens: Int32Array, logprobs: PackedLogprobs): void {
    if (allocation.scope === undefined) return;
    storeLogprobs(this.cache.matchAllocation(allocation, tokens, allocation.length), logprobs);
  }

  // Deletion and expiry. prefix-deletion.ts states the contract of its functions.

  /**
   * Deletes the leases and scopes of `tenant`, or all of them, including public prefixes. If `dormantLeaseTenants` is given,
   * it selects the dormant leases to delete instead.
   */
  reset(tenant?: string, dormantLeaseTenants?: readonly string[]): void {
    this.leaseRegistry.releaseAll(tenant);
    this.cache.deleteScopes((scope) => tenant === undefined || isTenantScope(scope, tenant));
    this.dormantLeases.deleteWhere(
      (lease) => dormantLeaseTenants?.includes(lease.tenant) ?? lease.tenant === (tenant ?? lease.tenant),
    );
  }

  applyRemoteReset(reset: RemoteReset): AppliedReset {
    return applyRemoteReset(this.cache, this.leaseRegistry, this.dormantLeases, reset);
  }

  /** `scope` must have no leases. */
  deleteScope(scope: string): void {
    this.cache.deleteScopes((other) => other === scope);
  }

  deletePrefix(prefix: Prefix): number {
    // An evicted prefix cannot be compared with `prefix`, so the whole scope matches.
    this.cache.deletionListener?.(({ scope }) => scope === prefix.scope);
    return deletePrefix(this.cache.tree, prefix);
  }

  findPrefixByDigest(scope: string, tokenCount: number, digest: string): Prefix | undefined {
    return findPrefixByDigest(this.cache.tree, scope, tokenCount, digest);
  }

  /** The longest leased prefixes that start with `prefix`. */
  listLeasedPrefixes(prefix: Prefix): Prefix[] {
    return listPinnedPrefixes(this.cache.tree, prefix);
  }

  /** Advances the eviction policy's clock, releases expired leases and enforces `maxRetentionMs`. */
  expire(): void {
    this.expirer.expire(this.getWallTimeMs());
  }

  /** The delay until `expire` is next due, or undefined if nothing can expire. */
  getExpiryDelayMs(): number | undefined {
    return this.expirer.getDelayMs(this.getWallTimeMs());
  }

  // Observability.

  getStats(): KvCacheStats {
    const { pool, tree } = this.cache;
    return {
      activePages: pool.activeCount,
      cachedPages: pool.pageCount - pool.activeCount - pool.freeCount,
      freePages: pool.freeCount,
      packedPages: tree.packer?.slots.pageCount ?? 0,
      packedTokens: tree.packer?.slots.usedSlotCount ?? 0,
      leasedPages: tree.pinnedPageCount,
      liveLeases: this.leaseRegistry.size,
      evictedTokens: tree.evictedTokens,
      checkpointCount: tree.checkpoints?.count ?? 0,
      checkpointPages: tree.checkpoints?.pageCount ?? 0,
      evictedCheckpoints: tree.checkpoints?.evictedCount ?? 0,
    };
  }

  listScopes(tenant?: string): CachedScope[] {
    return listScopes(this.cache.tree, tenant);
  }

  snapshotTree(maxNodeCount: number, tenant?: string): TreeSnapshot {
    return snapshotTree(this.cache.tree, this.leaseRegistry.list(tenant), maxNodeCount, tenant);
  }

  /** Starts a new event log, which begins with the current contents of the cache. */
  startPageEventLog(): void {
    this.cache.tree.eventLog = new KvEventLog(this.cache.tree, this.pageSize);
  }

  /** Undefined until `startPageEventLog` is called. */
  takePageEvents(): KvPageEvent[] | undefined {
    return this.cache.tree.eventLog?.takeEvents();
  }

  /** For the tests' invariant checks only. */
  getInternalsForTesting() {
    const { pool, tree, policy, pageCopies } = this.cache;
    return { pool, tree, policy, pageCopies, leases: this.leaseRegistry };
  }
}
