import { countSequencePages } from '../../common/cache-groups.ts';
import type { HostLoad } from '../../kv-cache/host-tier/host-load.ts';
import type { HostSave } from '../../kv-cache/host-tier/host-save.ts';
import type { HostTier } from '../../kv-cache/host-tier/host-tier.ts';
import type { EndReason } from '../../kv-cache/kv-allocation.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { RemoteReset } from '../../kv-cache/offload/deletion.ts';
import { type DeleteRequest, type DurabilityCheck, MIN_LOAD_TOKENS } from '../../kv-cache/offload/protocol.ts';
import { createRawPageLayout, selectSavedPositions } from '../../kv-cache/offload/select-checkpoints.ts';
import type { TierStats } from '../../kv-cache/offload/tier.ts';
import { PUBLIC_SCOPE } from '../../kv-cache/scope.ts';
import type { Runner } from '../../runner/runner.ts';
import type { LoadedTokens } from '../engine.ts';
import type { RequestState } from '../request-state.ts';
import type { Sequence } from '../sequence.ts';
import { COPY_POLL_MS, flushPageCopies, type KvConnector, type RecomputeCost } from './kv-connector.ts';
import { getLoadEndPosition } from './kv-transfer-client.ts';

/** While other sequences run, a load takes a step, which costs about as much as computing the smaller of these. */
const [MIN_BUSY_LOAD_TOKENS, MIN_BUSY_LOAD_PAGES] = [256, 4];
/** A step's own transfers share the bus with the tier's, so each step starts only about as many as end within it. */
const ASYNCHRONOUS_BYTES_PER_STEP = 2 ** 29;
const COPIED_PAGES_PER_COMPUTED_PAGE = 8;
/** A synchronous copy delays the next step. */
const SYNCHRONOUS_BYTES_PER_STEP = 2 ** 27;
/** A call blocks when a CUDA stream's queue is full. The queue has the loads, the saves before them and other saves. */
const MAX_PENDING_PAGES = 320;
/** The pages for this many steps, up to this fraction of the pool, are evicted and saved before they are needed. */
const [FREE_RESERVE_STEPS, MAX_FREE_RESERVE_FRACTION] = [2, 1 / 32];
/** Host memory is committed for the pages that this many steps can evict. */
const LOOKAHEAD_STEPS = 4;

interface SequenceTransfers {
  readonly save: HostSave;
  load: HostLoad | undefined;
  /** The length that has been passed to `save`. */
  savedLength: number;
}

/** Loads prefixes from the host tier, and saves evicted pages there. `next` handles the slower tiers. */
export class HostTierConnector implements KvConnector {
  private readonly runner: Runner;
  private readonly kvCache: KvCacheManager;
  private readonly tier: HostTier;
  private readonly next: KvConnector;
  private readonly freeReservePageCount: number;
  private readonly lookaheadPageCount: number;
  private readonly transfers = new Map<Sequence, SequenceTransfers>();
  /** The keys of `transfers` that may have something to save. A decode step within a page visits no sequence. */
  private readonly changedSequences = new Set<Sequence>();
  private readonly pendingFlushes: (() => void)[] = [];
  /** With cache groups, a sequence takes its last checkpoint only after `onSequenceReleased`. */
  private readonly pendingSelections: (() => void)[] = [];

  constructor(runner: Runner, kvCache: KvCacheManager, tier: HostTier, next: KvConnector) {
    this.runner = runner;
    this.kvCache = kvCache;
    this.tier = tier;
    this.next = next;
    const { isAsynchronous, maxBatchTokens } = runner.limits;
    const reserveCount = countSequencePages(kvCache, FREE_RESERVE_STEPS * maxBatchTokens);
    const maxReserveCount = isAsynchronous ? Math.floor(MAX_FREE_RESERVE_FRACTION * kvCache.pageCount) : 0;
    this.freeReservePageCount = Math.min(reserveCount, maxReserveCount);
    this.lookaheadPageCount = countSequencePages(kvCache, LOOKAHEAD_STEPS * maxBatchTokens);
  }

  getPollDelayMs(): number | undefined {
    return this.tier.isBusy ? COPY_POLL_MS : (this.next.getPollDelayMs() ?? this.tier.getIdleDelayMs());
  }

  onRequestAdded(request: RequestState): void {
    this.next.onRequestAdded(request);
  }

  onSequenceAdmitted(sequence: Sequence, cost: RecomputeCost, onLoaded: (loadedTokens: LoadedTokens) => void): void {
    const { kvCache, tier, next } = this;
    const { allocation, request } = sequence;
    const { scope } = allocation;
    // A public prefix is pinned in the pool. Without prefix caching, a scope is private to one request.
    if (scope === undefined || scope === PUBLIC_SCOPE || !kvCache.isPrefixCachingEnabled || request.isStale) {
      next.onSequenceAdmitted(sequence, cost, onLoaded);
      return;
    }
    const isDeleted = () => request.isStale || allocation.scope === undefined;
    const save = tier.startSave({ scope, tokens: sequence.tokens.subarray(0, sequence.length), allocation, isDeleted });
    const transfers: SequenceTransfers = { save, load: undefined, savedLength: 0 };
    this.transfers.set(sequence, transfers);
    this.changedSequences.add(sequence);
    if (!allocation.groups) allocation.onPageFilled = () => this.changedSequences.add(sequence);
    const continueLoad = (host: number) => {
      const hostTokens = host > 0 ? { host } : {};
      if (host > 0 && allocation.groups) kvCache.leases.extendLeases(request);
      if (!this.transfers.has(sequence)) onLoaded(hostTokens);
      else next.onSequenceAdmitted(sequence, cost, (loadedTokens) => onLoaded({ ...hostTokens, ...loadedTokens }));
    };
    const minBusyTokenCount = Math.min(MIN_BUSY_LOAD_TOKENS, MIN_BUSY_LOAD_PAGES * kvCache.pageSize);
    const loadRequest = {
      scope,
      tokens: sequence.tokens.subarray(0, getLoadEndPosition(sequence)),
      allocation,
      minTokenCount: Math.max(MIN_LOAD_TOKENS, cost.hasRunningSequences ? minBusyTokenCount : 0),
      onLoaded: continueLoad,
    };
    if (cost.mayLoad) transfers.load = tier.startLoad(loadRequest);
    if (!transfers.load) continueLoad(0);
  }

  onSequenceReleased(sequence: Sequence, endReason: EndReason): void {
    const transfers = this.transfers.get(sequence);
    this.transfers.delete(sequence);
    this.changedSequences.delete(sequence);
    transfers?.load?.finish();
    this.next.onSequenceReleased(sequence, endReason);
    if (!transfers) return;
    transfers.save.summary = sequence.toSummary(endReason);
    if (transfers.save.isDeleted!()) this.tier.cancelSave(transfers.save);
    else this.savePrefix(sequence, transfers, sequence.allocation.length);
  }

  onToolCall(requestId: number): void {
    this.tier.recordToolCall(requestId);
  }

  onStepStart(openRequests: ReadonlyMap<number, RequestState>): void {
    this.next.onStepStart(openRequests);
    this.tier.completeCopies();
  }

  /** The step has been launched by now, so this work and the copies overlap it. */
  onStepEnd(submittedTokenCount: number): void {
    const { kvCache, tier } = this;
    // With fewer available pages, the reserve would take the prefixes that were used last.
    if (tier.hasMemory && kvCache.availablePageCount >= 2 * this.freeReservePageCount)
      kvCache.pages.evictAhead(this.freeReservePageCount);
    for (const sequence of this.changedSequences) {
      const transfers = this.transfers.get(sequence)!;
      const { length, groups } = sequence.allocation;
      // With cache groups, the prompt's checkpoints are saved once, after its prefill.
      if (groups && (!sequence.hasOutputTokens || length === 0)) continue;
      this.changedSequences.delete(sequence);
      const end = groups ? length : length - (length % kvCache.pageSize);
      if (end > transfers.savedLength) this.savePrefix(sequence, transfers, end);
    }
    while (this.pendingSelections.length > 0) this.pendingSelections.shift()!();
    flushPageCopies(kvCache, this.runner);
    tier.advance(this.getMaxPendingPages(submittedTokenCount), this.lookaheadPageCount);
    if (this.pendingFlushes.length > 0 && !tier.isBusy) for (const flush of this.pendingFlushes.splice(0)) flush();
    this.next.onStepEnd(submittedTokenCount);
  }

  onCacheDeleted(deleteRequest: DeleteRequest): void {
    this.tier.deletePages(deleteRequest);
    this.next.onCacheDeleted(deleteRequest);
  }

  /** Nothing in the host tier is durable, and its deletions are synchronous, so a `check` does not wait for it. */
  flush(check: DurabilityCheck | undefined, onFlushed: (error?: string) => void): void {
    if (check) this.next.flush(check, onFlushed);
    else this.pendingFlushes.push(() => this.next.flush(check, onFlushed));
  }

  getTierStats(): readonly TierStats[] {
    return [this.tier.getStats(), ...this.next.getTierStats()];
  }

  takeRemoteResets(): readonly RemoteReset[] {
    return this.next.takeRemoteResets();
  }

  close(onClosed: () => void): void {
    this.next.close(onClosed);
  }

  private savePrefix(sequence: Sequence, transfers: SequenceTransfers, end: number): void {
    const { kvCache } = this;
    const { save } = transfers;
    const { groups } = sequence.allocation;
    const tokens = sequence.tokens.subarray(0, end);
    transfers.savedLength = end;
    this.tier.markChanged(save);
    if (!groups) {
      if (end >= MIN_LOAD_TOKENS) save.addPositions(tokens, [end]);
      return;
    }
    const { checkpointPositions, promptTokenIds } = sequence.request;
    const range = { start: groups.resumePosition, end, promptLength: promptTokenIds.length, checkpointPositions };
    this.pendingSelections.push(() => {
      const checkpoints = kvCache.checkpoints!.listCheckpoints({ scope: save.scope, tokens });
      const layout = createRawPageLayout(kvCache, this.tier.pageBytes);
      save.addPositions(tokens, selectSavedPositions(layout, checkpoints, range));
    });
  }

  private getMaxPendingPages(computedTokenCount: number): number {
    const { isAsynchronous, pageSize } = this.runner.limits;
    const bytes = isAsynchronous ? ASYNCHRONOUS_BYTES_PER_STEP : SYNCHRONOUS_BYTES_PER_STEP;
    const pageCount = bytes / this.tier.pageBytes + (COPIED_PAGES_PER_COMPUTED_PAGE * computedTokenCount) / pageSize;
    return Math.min(MAX_PENDING_PAGES, Math.ceil(pageCount));
  }
}
