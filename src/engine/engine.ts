import type { RequestErrorCode } from '../common/errors.ts';
import type { PackedLogprobs } from '../common/packed-logprobs.ts';
import type { SamplingOptions, TokenLogprobs } from '../common/sampling-options.ts';
import type { KvCacheStats } from '../kv-cache/kv-cache-stats.ts';
import type { KvPageEvent } from '../kv-cache/kv-event-log.ts';
import type { LeaseGrant, LeaseInfo, LeaseRequest } from '../kv-cache/leases/lease.ts';
import type { RemoteReset } from '../kv-cache/offload/deletion.ts';
import type { TierName, TierStats } from '../kv-cache/offload/tier.ts';
import type { CachedScope, TreeSnapshot } from '../kv-cache/tree-snapshot.ts';
import type { RunnerLimits } from '../runner/runner.ts';
import type { GrammarConstraint } from './structured-output/grammar-constraint.ts';

export type { CachedScope, LeaseInfo, LeaseRequest, SamplingOptions, TokenLogprobs, TreeSnapshot };

/** The inference API of the engine, for the HTTP thread. No method blocks; promises resolve between steps. */
export interface Engine {
  readonly limits: RunnerLimits;
  /** Resolves to the cause if the engine crashes. By then, every open request has received `failed`. */
  readonly crashed: Promise<Error>;
  /**
   * Queues a request, or throws a `RequestError`: `invalid_request`, `context_length_exceeded`, `queue_full` or
   * `engine_failed`. Unless the request is canceled, `listener` receives one `finished` per choice, or one `failed`.
   */
  submit(request: EngineRequest, listener: (event: EngineEvent) => void): EngineHandle;
  /** The statistics after the most recent step. */
  getStats(): EngineStats;
  /** Resolves once every earlier request that is rejected on arrival has received `failed`. */
  waitForPendingCommands(): Promise<void>;
  close(): Promise<void>;
}

/**
 * Management and inspection of the KV cache. An optional `tenant` defaults to all tenants. A lease change or a deletion
 * rejects with `storage_failed` if a restart could undo it. A dormant lease is stored in the data directory, but has
 * not been granted since start-up.
 */
export interface CacheAdmin {
  /**
   * Deletes prefixes and leases from every tier; without `tenant`, public prefixes too. Running requests continue.
   * If `dormantLeaseTenants` is given, the dormant leases of all other tenants are retained.
   */
  resetCache(tenant?: string, dormantLeaseTenants?: readonly string[]): Promise<void>;
  /** Prefills a prefix that every scope can reuse, and pins it until a full reset. Rejects if it does not fit. */
  pinPublicPrefix(tokens: Int32Array, checkpointPositions?: readonly number[]): Promise<void>;
  /** Whether the tenant has a live or dormant lease with this `id`. */
  hasLease(tenant: string, id: string): Promise<boolean>;
  listLeases(tenant?: string): Promise<LeaseInfo[]>;
  listDormantLeases(tenant?: string): Promise<LeaseInfo[]>;
  /** Makes a live or dormant lease expire `ttlMs` from now. Resolves to undefined if there is no such lease. */
  renewLease(tenant: string, id: string, ttlMs: number): Promise<LeaseInfo | undefined>;
  /** Resolves to whether the lease existed. Its prefix stays cached until it is evicted. */
  releaseLease(tenant: string, id: string): Promise<boolean>;
  /**
   * Releases the lease, and deletes the unshared part of its prefix and all continuations from the pool, every tier and
   * every replica. `otherPrefixes`, in the tenant's default scope, are deleted likewise, even if there is no such
   * lease.
   */
  deleteLeaseAndPrefix(tenant: string, id: string, otherPrefixes?: readonly Int32Array[]): Promise<boolean>;
  /** Resolves once the lease's record is on disk and the writes of its pages to the tiers have been attempted. */
  persistLease(tenant: string, id: string): Promise<void>;
  /** Resolves once every earlier save, lease change and deletion has been applied to the tiers or has failed. */
  flushTiers(): Promise<void>;
  listScopes(tenant?: string): Promise<CachedScope[]>;
  /** The largest nodes, segments and leases. kv-cache/tree-snapshot.ts states how `maxNodeCount` limits each. */
  snapshotTree(maxNodeCount: number, tenant?: string): Promise<TreeSnapshot>;
  /** The number of resets and prefix deletions that applied to `tenant`, or to any tenant. Later calls observe them. */
  getDeletionCount(tenant?: string): number;
  /** Replaces any previous listener. `listener` receives every full page in the pool, and then each change. */
  subscribeToPageEvents(listener: (events: readonly KvPageEvent[]) => void): void;
  /** Replaces any previous listener. `listener` receives other replicas' resets, starting with undelivered ones. */
  subscribeToRemoteResets(listener: (reset: RemoteReset) => void): void;
}

export interface EngineHandle {
  /** Stops one choice, or all. Computed tokens stay cached, and the listener receives no more events for the choice. */
  cancel(choice?: number): void;
  /** Tells the eviction policy that a choice, which has finished or was canceled, ended in a tool call. */
  reportToolCall(choice: number): void;
}

export interface EngineRequest {
  /** Not empty. An id outside the vocabulary, here or in `stopTokenIds` or `logitBias`, is an `invalid_request`. */
  readonly promptTokenIds: Int32Array;
  /**
   * The key for fair scheduling and for the queue and lease quotas. The default, '', is for a server without tenants.
   */
  readonly tenant?: string;
  /** Requests share cached prefixes only within one scope of one tenant. */
  readonly cacheScope: string;
  /** Orders the requests of one tenant: a lower value is admitted sooner and preempted later. The default is 0. */
  readonly priority?: number;
  readonly choiceCount: number;
  /** Clamped so that the sequence fits in `maxModelLength` and in the pool. With 0, the prompt is only prefilled. */
  readonly maxTokens: number;
  /** `stopTokenIds` are masked until this many tokens have been sampled. */
  readonly minTokens: number;
  /** Sampling one of these finishes the choice. It is still emitted as a token. */
  readonly stopTokenIds: readonly number[];
  readonly sampling: SamplingOptions;
  /** If set, each token's logprob is emitted with this many alternatives, at most 20. */
  readonly topLogprobs?: number;
  /** Such a request reuses only the tokens whose logprobs an earlier one has computed. */
  readonly includePromptLogprobs?: boolean;
  /** If a named lease does not fit, the request receives `failed` instead of `started`. */
  readonly leases?: readonly LeaseRequest[];
  /**
   * The lengths of the prompt's prefixes that later prompts are likely to share, in any order. A model with cache
   * groups takes a checkpoint at each, in addition to those at leases, forks, intervals and the ends of the sequence.
   */
  readonly checkpointPositions?: readonly number[];
  /** The grammar that the output of every choice must match. */
  readonly constraint?: GrammarConstraint;
}

/** The number of tokens loaded from each tier. */
export type LoadedTokens = Partial<Record<TierName, number>>;

/** The first event of a request, emitted once it is admitted and any KV load has finished. */
interface StartedEvent extends LeaseGrant {
  readonly type: 'started';
  readonly cachedTokens: number;
  /** The tokens after `cachedTokens` that match a cached prefix, but are recomputed for lack of a checkpoint. */
  readonly missingCheckpointTokens?: number;
  /** The tokens after those that have cached KV, but are recomputed for their prompt logprobs. */
  readonly missingLogprobsTokens?: number;
  /** The part of `cachedTokens` that came from the tiers. Absent if all of it was in the pool. */
  readonly loadedTokens?: Readonly<LoadedTokens>;
  /** Includes the time spent loading KV. */
  readonly queueMs: number;
}

export type EngineEvent =
  | StartedEvent
  /** It precedes all tokens, and has an entry for each prompt token, of which the first is unused. */
  | { readonly type: 'promptLogprobs'; readonly logprobs: PackedLogprobs }
  | { readonly type: 'token'; readonly choice: number; readonly token: number; readonly logprobs?: TokenLogprobs }
  | { readonly type: 'finished'; readonly choice: number; readonly reason: 'stop' | 'length' }
  /** To be thrown as a `RequestError`. `code` defaults to `engine_failed`. */
  | { readonly type: 'failed'; readonly message: string; readonly code?: RequestErrorCode };

export interface EngineStats extends KvCacheStats {
  readonly runningSequences: number;
  readonly waitingSequences: number;
  /** The part of `waitingSequences` that admission control holds. */
  readonly heldSequences: number;
  /** The configured tiers, fastest first. */
  readonly tiers: readonly TierStats[];
  /** This and the following fields are totals since start-up. */
  readonly steps: number;
  readonly promptTokens: number;
  readonly reusedTokens: number;
  /** Prefilled prompt tokens, plus the tokens that were recomputed after a preemption. */
  readonly computedTokens: number;
  readonly generatedTokens: number;
  readonly draftedTokens: number;
  readonly acceptedDraftTokens: number;
  readonly preemptions: number;
  readonly heldRequests: number;
}
