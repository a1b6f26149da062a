import type { PageLayout } from '../../common/page-layout.ts';
import type { CheckpointPart } from './checkpoint-parts.ts';
import type { Deletion, RemoteReset } from './deletion.ts';
import type { LeaseChange } from './lease-store.ts';
import type { StoredLease } from './stored-leases.ts';
import type { TierConfig, TierName, TierStats } from './tier.ts';

export interface TransferConfig {
  readonly tierConfig: TierConfig;
  readonly fingerprint: string;
  readonly layout: PageLayout;
  /** Shared memory from `allocateStaging`. */
  readonly staging: Uint8Array;
}

export interface Prefix {
  readonly scope: string;
  readonly tokens: Int32Array;
}

export interface SaveJob extends Prefix {
  /** With cache groups, the checkpoints to save, in ascending order. */
  readonly checkpointPositions?: readonly number[];
}

export interface LoadJob extends Prefix {
  /** The range to load. The pool already has the tokens before `startPosition`. */
  readonly startPosition: number;
  readonly endPosition: number;
  /** In ascending order. With cache groups, a load passes one of these only after loading the checkpoint there. */
  readonly leasePositions?: readonly number[];
  /** With cache groups, the number of tokens whose full-attention pages are in the pool. They need not be loaded. */
  readonly matchLength?: number;
  /** Prefill time per token. `Infinity` until it has been measured. */
  readonly prefillMsPerToken: number;
}

/** Deletes a prefix after its first `retainedLength` tokens, with its descendants. */
export type PrefixDeleteRequest = Prefix & { readonly retainedLength: number };

/** Deletes all pages, one tenant's pages, or a prefix. */
export type DeleteRequest = { readonly tenant?: string } | PrefixDeleteRequest;

/**
 * The changes that must be durable before a caller acknowledges them: the record of `leaseId` if given, otherwise the
 * deletions of `tenant`, otherwise all deletions.
 */
export interface DurabilityCheck {
  readonly tenant?: string;
  readonly leaseId?: string;
}

/** Another replica's deletion. A reset revokes the leases that were created before `cutoffMs`. */
export interface RemoteDeletion {
  readonly deletion: Deletion;
  readonly cutoffMs: number;
}

export type TransferJob =
  | ({ readonly type: 'save' } & SaveJob)
  | ({ readonly type: 'load' } & LoadJob)
  | { readonly type: 'delete'; readonly deleteRequest: DeleteRequest }
  /** Applies other replicas' deletions to the local tiers, after the pool has applied them. */
  | { readonly type: 'applyDeletions'; readonly deletionIds: readonly string[] }
  | ({ readonly type: 'storeLease' } & LeaseChange)
  /** `flush` and `close` complete after every earlier job except loads. A failed `check` completes with an error. */
  | { readonly type: 'flush'; readonly check?: DurabilityCheck }
  | { readonly type: 'close' };

/** Messages from the engine thread. The worker responds to each job with `done`. */
export type ToTransferWorker =
  | (TransferJob & { readonly id: number })
  | { readonly type: 'copied'; readonly offset: number; readonly succeeded: boolean };

/** A copy between the staging memory at `offset` and the page that contains job `id`'s tokens up to `end`. */
export type CopyRequest = {
  readonly id: number;
  readonly offset: number;
  readonly end: number;
  /** With cache groups, it is instead a copy of this part of the checkpoint at `end`. */
  readonly part?: CheckpointPart;
} & (
  | { readonly type: 'copyOut' }
  | { readonly type: 'copyIn'; readonly tier: TierName; readonly isFirstPart?: boolean; readonly isLastPart?: boolean }
);

export type CopyInRequest = Extract<CopyRequest, { type: 'copyIn' }>;

/** Messages to the engine thread. The engine responds to each `CopyRequest` with `copied`. */
export type FromTransferWorker =
  | CopyRequest
  | { readonly type: 'done'; readonly id: number; readonly stats: readonly TierStats[]; readonly error?: string }
  /** The engine responds with an `applyDeletions` job. */
  | { readonly type: 'deletions'; readonly deletions: readonly RemoteDeletion[] }
  | { readonly type: 'stats'; readonly stats: readonly TierStats[] };

export interface TransferReadyMessage {
  readonly stats: readonly TierStats[];
  /** Start-up warnings for the operator. */
  readonly notes: readonly string[];
  /** The leases persisted by the previous process. Absent without a data directory. */
  readonly storedLeases?: readonly StoredLease[];
  /** The latest resets by other replicas, whether or not an earlier run applied them. */
  readonly remoteResets?: readonly RemoteReset[];
}

/** The engine thread's connection to the transfer worker. */
export interface TransferChannel extends TransferReadyMessage {
  readonly staging: Uint8Array;
  send(message: ToTransferWorker): void;
  /** Returns the next message without blocking, or `undefined`. */
  poll(): FromTransferWorker | undefined;
}

/** Resolves to whether the engine made the copy. */
export type RequestCopy = (request: CopyRequest) => Promise<boolean>;

/** Below this many tokens, a tier round trip costs more than it saves. */
export const MIN_LOAD_TOKENS = 16;
