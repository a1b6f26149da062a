import type { EndReason } from '../../kv-cache/kv-allocation.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import { EMPTY_ALLOCATION, type Sequence } from '../sequence.ts';
import { AdaptiveTokenBudget } from './adaptive-token-budget.ts';
import { findFairnessVictim } from './admission-policy.ts';
import { Batch } from './batch.ts';
import { estimateRemainingCost } from './cost-model.ts';
import { PageReclaimer } from './page-reclaimer.ts';
import { PrefillScheduler } from './prefill-scheduler.ts';
import { prepareCacheGroups } from './prepare-cache-groups.ts';
import { sortPreemptionOrder } from './request-priority.ts';
import type { SchedulerConfig } from './scheduler-state.ts';
import { SequenceAdmitter } from './sequence-admitter.ts';
import { WaitingQueue } from './waiting-queue.ts';
import { WorkingSetController } from './working-set-controller.ts';

/** Continuous batching with chunked prefill: decides which sequences have KV pages and what each step computes. */
export class Scheduler {
  /** The `running` and `loadingKv` sequences, in order of admission and priority. The last is preempted first. */
  readonly running: Sequence[] = [];
  /** The `waiting` and `preempted` sequences. */
  readonly waiting: WaitingQueue;
  readonly admitter: SequenceAdmitter;
  /** True if the last `schedule` found that nothing can run or be admitted until a KV load progresses or a hold ends. */
  isStalled = false;
  private readonly config: SchedulerConfig;
  private readonly kvCache: KvCacheManager;
  private readonly maxRunning: number;
  private readonly tokenBudget = new AdaptiveTokenBudget();
  private readonly prefills: PrefillScheduler;
  private readonly workingSet: WorkingSetController | undefined;
  private readonly pageReclaimer: PageReclaimer;
  /** Victims that have a step in flight. They are left out of this batch, so that preempting them next loses no KV. */
  private readonly deferredVictims = new Set<Sequence>();
  /** The sequences that have been preempted at least once. */
  private readonly preemptedSequences = new WeakSet<Sequence>();

  constructor(config: SchedulerConfig) {
    const { kvCache, limits } = config;
    this.config = config;
    this.kvCache = kvCache;
    const { running, tokenBudget } = this;
    const hasWorkingSet = config.admission === 'working-set' && kvCache.isPrefixCachingEnabled;
    this.workingSet = hasWorkingSet ? new WorkingSetController({ ...config, running }) : undefined;
    this.waiting = new WaitingQueue(kvCache, config.admission, this.workingSet);
    this.pageReclaimer = new PageReclaimer(kvCache, this.running, limits.maxBatchTokens);
    this.maxRunning = Math.min(limits.maxBatchSequences, limits.maxLogitsRows, limits.maxBatchTokens);
    const { maxRunning, waiting, pageReclaimer } = this;
    const clearStall = () => this.clearStall();
    const state = { ...config, running, maxRunning, waiting, tokenBudget, pageReclaimer, clearStall };
    this.admitter = new SequenceAdmitter(state, this.workingSet);
    this.prefills = new PrefillScheduler(state, this.admitter);
  }

  /** Whether a KV load or a hold is in progress, either of which explains an empty batch. */
  get isAwaitingEvent(): boolean {
    return this.waiting.heldCount > 0 || this.running.some(({ status }) => status === 'loadingKv');
  }

  /** Builds the next batch: one token per decoding sequence, then prefill chunks, then draft tokens. */
  schedule(): Batch {
    const { limits, draftPlanner } = this.config;
    if (this.deferredVictims.size > 0) this.deferredVictims.clear();
    sortPreemptionOrder(this.running, this.preemptedSequences);
    this.waiting.updateHolds();
    const { blockedSequence } = this.prefills;
    if (blockedSequence && this.waiting.isHeld(blockedSequence)) this.prefills.blockedSequence = undefined;
    this.preemptForFairness();
    const batch = new Batch(limits);
    const partialPrefills: Sequence[] = [];
    // Preemption removes from the end of `running`, so it never removes a sequence that this loop has passed.
    for (const sequence of this.running) {
      if (this.deferredVictims.has(sequence) || !this.allocateOrPreempt(sequence)) continue;
      if (sequence.isDecoding) batch.addSequence(sequence);
      else partialPrefills.push(sequence);
    }
    const decodeCount = batch.entries.length;
    batch.tokenBudget = this.prefills.getTokenBudget(batch, decodeCount, 0);
    const [waitingCount, wasBlocked] = [this.waiting.size, this.prefills.blockedSequence !== undefined];
    const maxAdmissions = this.deferredVictims.size > 0 ? 0 : this.maxRunning - this.running.length;
    if (partialPrefills.length > 0 || waitingCount > 0)
      this.prefills.schedulePrefills(batch, partialPrefills, maxAdmissions);
    const hasQueueChanged =
      this.waiting.size < waitingCount || wasBlocked !== (this.prefills.blockedSequence !== undefined);
    this.isStalled = batch.tokenCount === 0 && !(this.waiting.size > 0 && hasQueueChanged) && this.isAwaitingEvent;
    draftPlanner?.addDrafts(batch, decodeCount);
    if (limits.cacheGroups) prepareCacheGroups(batch, this.kvCache, this.waiting);
    if (batch.entries.length === 0) this.prefills.fairQueue.chargePendingCosts(batch, 0);
    return batch;
  }

  /** `elapsedMs` is the device's time for `batch`, and `hostMs` the time of the work that overlap hides. */
  recordStepTime(batch: Batch, elapsedMs: number, hostMs: number): void {
    this.tokenBudget.recordStep(batch.tokenCount, batch.cost, elapsedMs);
    this.workingSet?.prefillCost.recordStep(batch, elapsedMs);
    this.prefills.fairQueue.chargePendingCosts(batch, elapsedMs / batch.cost);
    this.config.draftPlanner?.recordStepTime(elapsedMs, hostMs);
    // The next batch may have been empty only because this step was in flight.
    this.clearStall();
  }

  /** To be called for every command and at the end of a load, which may make a sequence schedulable. */
  clearStall(): void {
    this.isStalled = false;
  }

  addSequence(sequence: Sequence): void {
    this.waiting.add(sequence);
  }

  /** Removes a sequence with any status. Its computed tokens stay cached. */
  finishSequence(sequence: Sequence, endReason: EndReason): void {
    if (sequence.status === 'running' || sequence.status === 'loadingKv') {
      this.freeSequence(sequence, endReason);
      this.workingSet?.onSequenceFinished(sequence);
    } else {
      this.waiting.remove(sequence);
    }
    if (sequence === this.prefills.blockedSequence) this.prefills.blockedSequence = undefined;
    sequence.status = 'finished';
  }

  /** To be called when the runner has discarded its uncollected steps. */
  preemptAll(): void {
    for (const sequence of this.running.toReversed()) this.preempt(sequence);
    this.prefills.fairQueue.discardPendingCosts();
    this.clearStall();
  }

  /**
   * Returns false if `victim` must first finish its step in flight, or its load. An interrupted load may keep nothing,
   * so only a sequence's first is interrupted.
   */
  private tryPreempt(victim: Sequence): boolean {
    const isReloading = victim.status === 'loadingKv' && this.preemptedSequences.has(victim);
    if (victim.inFlightEntry || isReloading) this.deferredVictims.add(victim);
    else this.preempt(victim);
    return victim.status === 'preempted';
  }

  private preempt(sequence: Sequence): void {
    this.freeSequence(sequence, 'preempted');
    sequence.status = 'preempted';
    this.preemptedSequences.add(sequence);
    this.waiting.add(sequence);
    this.config.outputs.totals.preemptions++;
  }

  private freeSequence(sequence: Sequence, endReason: EndReason): void {
    this.config.connector.onSequenceReleased(sequence, endReason);
    this.running.splice(this.running.indexOf(sequence), 1);
    this.kvCache.free(sequence.allocation, sequence.tokens, sequence.toSummary(endReason));
    sequence.allocation = EMPTY_ALLOCATION;
    sequence.inFlightEntry = undefined;
  }

  /** `admissionQuota` and `blockedSequence` prevent the preempted tenant from reacquiring what this frees. */
  private preemptForFairness(): void {
    if (this.running.length === this.maxRunning) {
      const victims = this.waiting.tenants.values().map((tenant) => findFairnessVictim(this.running, tenant));
      const victim = victims.find((sequence) => sequence !== undefined);
      if (victim) this.tryPreempt(victim);
    }
    const blocked = this.prefills.blockedSequence;
    while (blocked) {
      const victim = findFairnessVictim(this.running, blocked.request.tenant);
      if (!victim || this.admitter.ensurePagesAvailable(blocked) || !this.tryPreempt(victim)) return;
    }
  }

  /** Allocates the pages that an admitted sequence needs for this step. Returns false if it cannot be scheduled. */
  private allocateOrPreempt(sequence: Sequence): boolean {
    const end = this.pageReclaimer.getMaxStepEnd(sequence);
    while (!this.kvCache.growAllocation(sequence.allocation, end)) {
      if (this.pageReclaimer.reclaimPages(1, estimateRemainingCost(sequence))) continue;
      // Collecting its step frees the window blocks and states that it has passed, which may be enough.
      if (sequence.inFlightEntry) return false;
      if (!this.tryPreempt(this.running.at(-1)!) || sequence.status === 'preempted') return false;
    }
    return true;
  }
}
