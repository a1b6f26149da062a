import type { EndReason } from '../../kv-cache/kv-allocation.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { RemoteReset } from '../../kv-cache/offload/deletion.ts';
import type { DeleteRequest, DurabilityCheck } from '../../kv-cache/offload/protocol.ts';
import type { TierStats } from '../../kv-cache/offload/tier.ts';
import type { Runner } from '../../runner/runner.ts';
import type { LoadedTokens } from '../engine.ts';
import type { RequestState } from '../request-state.ts';
import type { Sequence } from '../sequence.ts';

/** How often an idle engine checks whether its page copies have ended. */
export const COPY_POLL_MS = 1;

/** The scheduler's inputs to the decision between loading KV and recomputing it. */
export interface RecomputeCost {
  /** False if the sequence must run without waiting for a load. */
  readonly mayLoad: boolean;
  /** Whether other sequences are running, in which case a load takes at least one step. */
  readonly hasRunningSequences: boolean;
  /** Infinity until it has been measured. */
  readonly prefillMsPerToken: number;
}

/** Connects the KV pool to external KV storage. All methods are called on the engine thread, and must not block. */
export interface KvConnector {
  /** The delay after which an idle engine must step, if any: only a step notices the end of a copy on the device. */
  getPollDelayMs(): number | undefined;
  onRequestAdded(request: RequestState): void;
  /**
   * `sequence` has been allocated its pages. The connector may load and commit KV into `sequence.allocation`, and must
   * call `onLoaded` once, synchronously if it loads nothing. The sequence is not scheduled until then.
   */
  onSequenceAdmitted(sequence: Sequence, cost: RecomputeCost, onLoaded: (loadedTokens: LoadedTokens) => void): void;
  /** The pages of `sequence` are about to be freed. A pending `onLoaded` must be called before this returns. */
  onSequenceReleased(sequence: Sequence, endReason: EndReason): void;
  /** The request, whose sequences have been released, ended in a tool call. */
  onToolCall(requestId: number): void;
  /** Called before scheduling, even if there are no requests. */
  onStepStart(openRequests: ReadonlyMap<number, RequestState>): void;
  /** `submittedTokenCount` is the size of the step that is still running, or 0. */
  onStepEnd(submittedTokenCount: number): void;
  /** The deletion has been applied to the pool, and must be applied to external storage. */
  onCacheDeleted(deleteRequest: DeleteRequest): void;
  /** Calls `onFlushed` when all earlier writes have ended, with an error if the changes in `check` are not durable. */
  flush(check: DurabilityCheck | undefined, onFlushed: (error?: string) => void): void;
  getTierStats(): readonly TierStats[];
  /** The resets by other replicas since the previous call. */
  takeRemoteResets(): readonly RemoteReset[];
  /** Calls `onClosed` when all earlier writes have ended. */
  close(onClosed: () => void): void;
}

/** For an engine without external KV storage. */
export const NO_OP_KV_CONNECTOR: KvConnector = {
  getPollDelayMs: () => undefined,
  onRequestAdded() {},
  onSequenceAdmitted: (_sequence, _cost, onLoaded) => onLoaded({}),
  onSequenceReleased() {},
  onToolCall() {},
  onStepStart() {},
  onStepEnd() {},
  onCacheDeleted() {},
  flush: (_check, onFlushed) => onFlushed(),
  getTierStats: () => [],
  takeRemoteResets: () => [],
  close: (onClosed) => onClosed(),
};

/** A step in which every sequence is loading has no forward pass, but its page copies must precede the loads. */
export function flushPageCopies(kvCache: KvCacheManager, runner: Runner): void {
  const pageCopies = kvCache.takePageCopies();
  if (pageCopies.length === 0) return;
  kvCache.pages.prepareWrites(() => pageCopies.map(({ to }) => to));
  runner.copyPages(pageCopies);
}
