import type { Sequence } from '../sequence.ts';
import { canScheduleBefore, isComputingSharedPrefix } from './admission-policy.ts';
import type { Batch } from './batch.ts';
import { estimateCost } from './cost-model.ts';
import { PrefillFairQueue } from './prefill-fair-queue.ts';
import type { SchedulerState } from './scheduler-state.ts';
import type { SequenceAdmitter } from './sequence-admitter.ts';
import { countByTenant, groupByTenant, type Tenant } from './waiting-queue.ts';

/** The prefill work of one tenant in the current step. */
interface TenantPrefills {
  /** Admitted sequences with an unfinished prefill, in order of admission. */
  readonly partialPrefills: Sequence[];
  /** Waiting sequences, in order of priority. */
  readonly candidates: readonly Sequence[];
  /** The maximum number of `candidates` to admit. */
  readonly admissionQuota: number;
  /** The number of sequences that are already in the batch, which a large prefill chunk would delay. */
  readonly batchedSequenceCount: number;
}

/** Divides a step's prefill budget between tenants, and between their partial prefills and waiting prompts. */
export class PrefillScheduler {
  readonly fairQueue = new PrefillFairQueue();
  /** The waiting sequence whose allocation failed. Only a tenant with fewer running sequences may be admitted before it. */
  blockedSequence: Sequence | undefined;
  private readonly state: SchedulerState;
  private readonly admitter: SequenceAdmitter;

  constructor(state: SchedulerState, admitter: SequenceAdmitter) {
    this.state = state;
    this.admitter = admitter;
  }

  /**
   * Visits tenants in order of least prefill time. Those with the fewest running sequences may admit new ones first.
   */
  schedulePrefills(batch: Batch, partialPrefills: readonly Sequence[], maxAdmissions: number): void {
    const rankedSequences = maxAdmissions > 0 ? this.state.waiting.rankSequences(this.state.running) : [];
    const fairQuotas = countByTenant(rankedSequences.slice(0, maxAdmissions));
    const candidatesByTenant = groupByTenant(rankedSequences);
    const partialPrefillsByTenant = groupByTenant(partialPrefills);
    const tenants = new Set([...candidatesByTenant.keys(), ...partialPrefillsByTenant.keys()]);
    for (const tenant of this.fairQueue.sortTenants(tenants)) {
      const prefills: TenantPrefills = {
        partialPrefills: partialPrefillsByTenant.get(tenant) ?? [],
        candidates: candidatesByTenant.get(tenant) ?? [],
        admissionQuota: this.takeAdmissionQuota(tenant, fairQuotas.get(tenant) ?? 0),
        batchedSequenceCount: batch.entries.length,
      };
      const initialCost = batch.cost;
      this.admitCandidates(batch, prefills);
      const addChunk = (sequence: Sequence) => this.addPrefillChunk(batch, prefills, sequence);
      this.fairQueue.scheduleChunks(batch, tenant, prefills.partialPrefills, addChunk);
      this.fairQueue.addPendingCost(batch, tenant, batch.cost - initialCost);
    }
  }

  /** The tenant of `blockedSequence` is unblocked for a retry. Other tenants are capped at its running count. */
  private takeAdmissionQuota(tenant: Tenant, fairQuota: number): number {
    if (!this.blockedSequence) return fairQuota;
    const blockedTenant = this.blockedSequence.request.tenant;
    if (tenant === blockedTenant) {
      this.blockedSequence = undefined;
      return Math.max(1, fairQuota);
    }
    const counts = countByTenant(this.state.running);
    return Math.min(fairQuota, (counts.get(blockedTenant) ?? 0) - (counts.get(tenant) ?? 0));
  }

  /**
   * A prompt that fits in this step is scheduled ahead of `partialPrefills`, for which half of the token budget is
   * reserved. One longer prompt may join `partialPrefills`, if they leave some budget or if it is much cheaper.
   */
  private admitCandidates(batch: Batch, prefills: TenantPrefills): void {
    const { partialPrefills, candidates, admissionQuota, batchedSequenceCount } = prefills;
    const backlogTokens = partialPrefills.reduce((sum, sequence) => sum + sequence.uncomputedTokens, 0);
    const maxPosition = partialPrefills.reduce((max, sequence) => Math.max(max, sequence.nextPosition), 0);
    const maxRunning = Math.min(this.state.maxRunning, this.state.running.length + admissionQuota);
    const initialTokenCount = batch.tokenCount;
    const prefillingSequences = [...partialPrefills];
    const inFlightPrefills = this.state.running.filter(
      (other) => other.inFlightEntry && other.allocation.length < other.length - 1,
    );
    const isFifo = this.state.admission === 'arrival';
    let isPrefillBudgetExhausted = false;
    for (const sequence of candidates) {
      if (this.state.running.length >= maxRunning || (batch.remainingTokens <= 0 && prefillingSequences.length > 0))
        return;
      sequence.request.promptScorer?.loadCached(this.state.kvCache, sequence.request.scope);
      const matchLength = this.state.waiting.getMatchLength(sequence);
      const isComputingPrefix = (other: Sequence) => isComputingSharedPrefix(other, sequence, matchLength);
      if (prefillingSequences.some(isComputingPrefix) || inFlightPrefills.some(isComputingPrefix)) {
        if (isFifo) return;
        continue;
      }
      const tokenBudget = this.getTokenBudget(batch, batchedSequenceCount, Math.max(maxPosition, matchLength));
      const remainingTokens = tokenBudget - batch.tokenCount;
      const reservedTokens = Math.min(backlogTokens, Math.max(0, Math.ceil((tokenBudget - initialTokenCount) / 2)));
      const fitsInStep = sequence.length - matchLength <= remainingTokens - reservedTokens;
      isPrefillBudgetExhausted ||= !fitsInStep && prefillingSequences.length > 0 && remainingTokens <= backlogTokens;
      if (!fitsInStep && isPrefillBudgetExhausted) {
        if (isFifo) return;
        // Prompts that fit in this step have already used the budget that a cheaper prompt would get.
        if (prefillingSequences.length > partialPrefills.length) continue;
        const cost = estimateCost(matchLength, sequence.length);
        if (!partialPrefills.every((other) => canScheduleBefore(cost, other))) continue;
      }
      const error = this.admitter.checkAdmission(sequence);
      if (error) {
        this.state.waiting.remove(sequence);
        batch.rejections.push({ sequence, error });
        continue;
      }
      if (!this.admitter.admitSequence(sequence)) {
        // Admitting later sequences could starve this one.
        this.blockedSequence = sequence;
        return;
      }
      if (!fitsInStep) {
        partialPrefills.push(sequence);
        return;
      }
      batch.tokenBudget = tokenBudget;
      prefillingSequences.push(sequence);
      batch.addSequence(sequence);
    }
  }

  /** Returns the cost of the chunk. */
  private addPrefillChunk(batch: Batch, { batchedSequenceCount }: TenantPrefills, sequence: Sequence): number {
    const initialCost = batch.cost;
    const tokenBudget = this.getTokenBudget(batch, batchedSequenceCount, sequence.nextPosition);
    if (tokenBudget <= batch.tokenCount) return 0;
    batch.tokenBudget = tokenBudget;
    batch.addSequence(sequence);
    return batch.cost - initialCost;
  }

  getTokenBudget(batch: Batch, batchedSequenceCount: number, prefillPosition: number): number {
    return Math.min(batch.tokenBudget, this.state.tokenBudget.getMaxTokens(batchedSequenceCount, prefillPosition));
  }
}
