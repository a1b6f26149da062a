import { countCheckpointPages, countFullPages } from '../../common/cache-groups.ts';
import type { TrackedPrefix } from '../../kv-cache/kv-cache-manager.ts';
import { getRequiredLeases } from '../../kv-cache/leases/lease.ts';
import { PUBLIC_SCOPE } from '../../kv-cache/scope.ts';
import type { RequestState } from '../request-state.ts';
import type { Sequence } from '../sequence.ts';
import { findFairnessVictim, getHeadroomPageCount } from './admission-policy.ts';
import { PrefillCostEstimator } from './prefill-cost-estimator.ts';
import type { SchedulerState } from './scheduler-state.ts';
import { SessionTracker } from './session-tracker.ts';
import { type HoldPolicy, type Holds, MAX_RANKED_SEQUENCES, type Tenant } from './waiting-queue.ts';

/** A request is held for at most this multiple of its recomputation time, for itself and each request held before it. */
const HOLD_COST_MULTIPLE = 6;
/** Beyond this time, which is well below the SDKs' timeout of ten minutes, `LONG_HOLD_COST_MULTIPLE` applies instead. */
const LONG_HOLD_MS = 120_000;
/** Under thrashing the request would wait for half as long anyway, so a fixed limit would only bring thrashing back. */
const LONG_HOLD_COST_MULTIPLE = 2;
/** A shorter prompt, as a fraction of the pool, is not tracked as a session. */
const MIN_HISTORY_FRACTION = 1 / 256;
/** A held request keeps its reservation if this fraction of it is cached. A smaller rest would displace a whole history. */
const MIN_RESERVED_FRACTION = 0.5;
/** The weight of one observation in `recomputedFraction`. */
const RECOMPUTED_FRACTION_WEIGHT = 0.25;

const NO_HOLDS: Holds = { sequences: new Set(), expiryMs: Infinity };

interface TenantState {
  readonly tracker: SessionTracker;
  /** The waiting sequences that have a `continuedLength`, oldest first. */
  readonly continuations: Set<Sequence>;
  /** A moving average of the fraction of an evicted history that no tier restores. */
  recomputedFraction: number;
  /** At index n, when the tenant last had more than n continuations waiting or running. */
  readonly concurrencyTimesMs: number[];
}

interface WaitingState {
  readonly prefix: TrackedPrefix;
  /** The tokens that it repeats from a recent history, or 0. */
  readonly continuedLength: number;
  /** Its match with a public prefix. Measured only if it has `continuedLength`. */
  readonly publicLength: number;
  /** Set when it is first held. */
  deadlineMs: number | undefined;
}

type ControllerConfig = Pick<SchedulerState, 'limits' | 'kvCache' | 'connector' | 'running' | 'outputs' | 'getTimeMs'>;

const getCachedLength = ({ prefix, publicLength }: WaitingState) => Math.max(prefix.resumableLength, publicLength);

/**
 * Load control against thrashing. A refault is a request whose session's recent history was evicted. It is held while
 * admitting it would evict the working set: the histories of its tenant's sessions that are about to continue. Any
 * other request is never held. The cached prefix of a waiting request is reserved.
 */
export class WorkingSetController implements HoldPolicy {
  /** A history is tracked for `poolPrefillMs`, which is how long it stays cached under thrashing. */
  readonly prefillCost: PrefillCostEstimator;
  private readonly config: ControllerConfig;
  private readonly poolTokens: number;
  private readonly tenantStates = new Map<Tenant, TenantState>();
  private readonly waitingStates = new Map<Sequence, WaitingState>();
  /** The `continuedLength` of the requests that have one. */
  private readonly continuedLengths = new WeakMap<RequestState, number>();
  private nextSweepMs = 0;

  constructor(config: ControllerConfig) {
    this.config = config;
    this.poolTokens = config.kvCache.pageCount * config.kvCache.pageSize;
    this.prefillCost = new PrefillCostEstimator(this.poolTokens);
    config.kvCache.setDeletionListener((isDeleted) => {
      for (const { tracker } of this.tenantStates.values()) tracker.deleteHistories(isDeleted);
    });
  }

  onSequenceQueued(sequence: Sequence): void {
    const { kvCache, getTimeMs } = this.config;
    const { request, tokens, length } = sequence;
    const tracker = request.hasStarted ? undefined : this.tenantStates.get(request.tenant)?.tracker;
    tracker?.removeExpiredHistories(getTimeMs(), this.prefillCost.poolPrefillMs);
    const continuedLength = tracker?.takeHistories(sequence, getTimeMs()) ?? 0;
    if (continuedLength > 0) {
      this.continuedLengths.set(request, continuedLength);
      this.tenantStates.get(request.tenant)!.continuations.add(sequence);
    }
    const prefix = kvCache.trackPrefix(request.scope!, tokens, length);
    const publicLength =
      prefix.resumableLength < continuedLength ? kvCache.getMatchLength(PUBLIC_SCOPE, tokens, length) : 0;
    this.waitingStates.set(sequence, { prefix, continuedLength, publicLength, deadlineMs: undefined });
    kvCache.reservations.reserve(prefix);
  }

  onSequenceDequeued(sequence: Sequence): void {
    this.config.kvCache.reservations.release(this.waitingStates.get(sequence)!.prefix);
    this.waitingStates.delete(sequence);
    this.tenantStates.get(sequence.request.tenant)?.continuations.delete(sequence);
  }

  /** `sequence` matched `poolLength` tokens in the pool when it was admitted, and the tiers have loaded any others. */
  onSequenceLoaded({ request, allocation }: Sequence, poolLength: number): void {
    const continuedLength = this.continuedLengths.get(request) ?? 0;
    if (poolLength >= continuedLength) return;
    const state = this.tenantStates.get(request.tenant)!;
    const fraction = Math.max(0, continuedLength - allocation.length) / (continuedLength - poolLength);
    state.recomputedFraction += RECOMPUTED_FRACTION_WEIGHT * (fraction - state.recomputedFraction);
  }

  onSequenceFinished(sequence: Sequence): void {
    const { kvCache, connector, getTimeMs } = this.config;
    const { request, tokens, length, choice, hasOutputTokens } = sequence;
    const isTooShort = request.promptTokenIds.length < MIN_HISTORY_FRACTION * this.poolTokens;
    if (!hasOutputTokens || choice > 0 || isTooShort || request.isStale) return;
    const { tracker, concurrencyTimesMs } = this.tenantStates.getOrInsertComputed(request.tenant, () => ({
      tracker: new SessionTracker(this.poolTokens),
      continuations: new Set(),
      recomputedFraction: connector.getTierStats().length > 0 ? 0 : 1,
      concurrencyTimesMs: [],
    }));
    const isContinuation = this.continuedLengths.has(request);
    if (isContinuation) concurrencyTimesMs[this.countContinuations(request.tenant)] = getTimeMs();
    const prefix = kvCache.trackPrefix(request.scope!, tokens, length);
    tracker.addHistory(sequence, prefix, isContinuation, getTimeMs());
    this.sweepHistories(getTimeMs());
  }

  selectHolds(sequences: readonly Sequence[]): Holds {
    const { reservations } = this.config.kvCache;
    // The rest of a long queue keeps the reservations from its arrival, so that it does not slow down steps.
    for (const sequence of sequences.slice(0, MAX_RANKED_SEQUENCES)) {
      const { prefix, continuedLength } = this.waitingStates.get(sequence)!;
      if (continuedLength > 0) continue;
      prefix.extend(sequence.tokens, sequence.length);
      reservations.reserve(prefix);
    }
    const continuations = this.tenantStates.get(sequences[0]!.request.tenant)?.continuations;
    if (!continuations?.size) return NO_HOLDS;
    const refaults = new Set<Sequence>();
    for (const sequence of continuations) {
      const state = this.waitingStates.get(sequence)!;
      state.prefix.extend(sequence.tokens, sequence.length);
      const isEvicted = getCachedLength(state) < state.continuedLength;
      if (isEvicted && getRequiredLeases(sequence.request).length === 0) refaults.add(sequence);
    }
    const holds = refaults.size > 0 ? this.holdRefaults(refaults, sequences) : NO_HOLDS;
    for (const sequence of continuations) {
      const { prefix } = this.waitingStates.get(sequence)!;
      const isReserved = !holds.sequences.has(sequence) || prefix.length >= MIN_RESERVED_FRACTION * sequence.length;
      if (isReserved) reservations.reserve(prefix);
      else reservations.release(prefix);
    }
    return holds;
  }

  /** The oldest refaults that fit beside the working set are not held. */
  private holdRefaults(refaults: ReadonlySet<Sequence>, sequences: readonly Sequence[]): Holds {
    const { kvCache, running, limits, outputs, getTimeMs } = this.config;
    const nowMs = getTimeMs();
    const { tenant } = sequences[0]!.request;
    const { tracker, recomputedFraction } = this.tenantStates.get(tenant)!;
    tracker.removeExpiredHistories(nowMs, this.prefillCost.poolPrefillMs);
    const poolRestoreMs = recomputedFraction * this.prefillCost.poolPrefillMs;
    const histories = tracker.listActiveHistories(nowMs, poolRestoreMs);
    const others = sequences.filter((sequence) => !refaults.has(sequence));
    const residents = others.filter((sequence) => this.waitingStates.get(sequence)!.continuedLength > 0);
    const pageCounter = kvCache.createPageCounter();
    let idlePageCount = 0;
    for (const { prefix } of [...histories, ...residents.map((sequence) => this.waitingStates.get(sequence)!)]) {
      prefix.update();
      idlePageCount += pageCounter.addPrefix(prefix);
    }
    if (idlePageCount === 0 || poolRestoreMs === 0) return NO_HOLDS;

    const [oldestRefault] = refaults;
    if (this.areAllClientsBlocked(tenant, refaults.size, nowMs))
      this.waitingStates.get(oldestRefault!)!.deadlineMs = nowMs;

    const availablePageCount = kvCache.availablePageCount - getHeadroomPageCount(running, limits);
    let sparePageCount = availablePageCount - idlePageCount;
    for (const sequence of others) sparePageCount -= this.countNewPages(sequence);
    const priorities = [...histories, ...others].map(({ priority }) => priority);
    const maxPriority = priorities.reduce((max, priority) => Math.max(max, priority));
    const heldSequences = new Set<Sequence>();
    const heldCostsMs: number[] = [];
    let expiryMs = Math.min(...histories.map((history) => history.expiryMs));
    for (const sequence of refaults) {
      const state = this.waitingStates.get(sequence)!;
      const pageCount = this.countNewPages(sequence) + pageCounter.countPrefix(state.prefix);
      // If other tenants' sequences take its pages, it must be admissible in order to preempt them.
      if (pageCount > availablePageCount && findFairnessVictim(running, tenant)) state.deadlineMs = nowMs;
      if (pageCount > sparePageCount && sequence.priority >= maxPriority) {
        const costMs = ((state.continuedLength - getCachedLength(state)) / this.poolTokens) * poolRestoreMs;
        const deadlineMs = state.deadlineMs ?? sequence.request.arrivalTimeMs + getMaxHoldMs(costMs, heldCostsMs);
        heldCostsMs.push(costMs);
        if (nowMs < deadlineMs) {
          if (state.deadlineMs === undefined) outputs.totals.heldRequests++;
          state.deadlineMs = deadlineMs;
          heldSequences.add(sequence);
          expiryMs = Math.min(expiryMs, deadlineMs);
          continue;
        }
      }
      sparePageCount -= pageCount;
    }
    return { sequences: heldSequences, expiryMs };
  }

  /**
   * Whether the refaults alone reach the tenant's recent concurrency. A client that alternates between sessions sends
   * its next request only after a response, so no session would continue during the hold.
   */
  private areAllClientsBlocked(tenant: Tenant, refaultCount: number, nowMs: number): boolean {
    const lastExceededMs = this.tenantStates.get(tenant)!.concurrencyTimesMs[refaultCount] ?? -Infinity;
    return nowMs - lastExceededMs > this.prefillCost.poolPrefillMs && this.countContinuations(tenant) === refaultCount;
  }

  /** The tenant's waiting and running requests that continue a session. */
  private countContinuations(tenant: Tenant): number {
    const runningContinuations = this.config.running.filter(
      ({ request, choice }) => request.tenant === tenant && choice === 0 && this.continuedLengths.has(request),
    );
    return this.tenantStates.get(tenant)!.continuations.size + runningContinuations.length;
  }

  /** The histories of a tenant that has become idle would otherwise keep evicted nodes in memory. */
  private sweepHistories(nowMs: number): void {
    if (nowMs < this.nextSweepMs) return;
    const { poolPrefillMs } = this.prefillCost;
    this.nextSweepMs = nowMs + poolPrefillMs;
    for (const { tracker } of this.tenantStates.values()) tracker.removeExpiredHistories(nowMs, poolPrefillMs);
  }

  private countNewPages(sequence: Sequence): number {
    const { kvCache } = this.config;
    const cachedLength = getCachedLength(this.waitingStates.get(sequence)!);
    const fullPageCount = countFullPages(kvCache, sequence.length) - countFullPages(kvCache, cachedLength);
    return fullPageCount + countCheckpointPages(kvCache, sequence.length);
  }
}

/**
 * Staggers the deadlines, so that one session rotates in at a time however many wait. A cheap request does not wait for
 * the full cost of expensive ones.
 */
function getMaxHoldMs(costMs: number, earlierCostsMs: readonly number[]): number {
  const totalCostMs = earlierCostsMs.reduce((sum, otherMs) => sum + Math.min(otherMs, costMs), costMs);
  return Math.max(Math.min(LONG_HOLD_MS, HOLD_COST_MULTIPLE * totalCostMs), LONG_HOLD_COST_MULTIPLE * totalCostMs);
}
