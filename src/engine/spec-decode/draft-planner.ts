import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { RunnerLimits, StepCostModel } from '../../runner/runner.ts';
import type { Batch, BatchEntry } from '../scheduler/batch.ts';
import { DraftCandidates } from './draft-candidates.ts';
import { type DraftProposal, LEARNING_RATE, MAX_ACCEPTANCE_RATE, MAX_DRAFT_TOKENS } from './draft-proposal.ts';
import { MtpProposer } from './mtp-proposer.ts';
import { NgramProposer } from './ngram-proposer.ts';

/** Each draft token needs a recurrent state to roll back to. They may displace this fraction of the pool. */
const MAX_STATE_POOL_FRACTION = 1 / 16;
/** The host's time between drained steps, as a fraction of a step, until it has been measured. */
const PRIOR_HOST_FRACTION = 0.05;
/** Tokens are proposed down to this fraction of the probability at which the previous step's selection ended. */
const CUTOFF_FRACTION = 0.9;

interface Selection {
  /** The number of ranked candidates. An overlapped step skips those of the MTP head. */
  readonly rankCount: number;
  /** Expected tokens per unit of cost. */
  readonly throughput: number;
}

/** Chooses the draft tokens that maximize a step's expected tokens per unit of cost. */
export class DraftPlanner {
  private readonly kvCache: KvCacheManager;
  private readonly costModel: StepCostModel;
  private readonly ngramProposer: NgramProposer;
  private readonly mtpProposer: MtpProposer | undefined;
  private readonly maxStepDraftTokens: number;
  private readonly isAsynchronous: boolean;
  private readonly candidates: DraftCandidates;
  /** By entry index. */
  private readonly draftLengths: Int32Array;
  private hostFraction = PRIOR_HOST_FRACTION;
  /** While proposals exceed a step's room, it saves ranking those that have no chance. */
  private cutoffProbability = 0;

  constructor(kvCache: KvCacheManager, limits: RunnerLimits) {
    const { costModel, maxModelDraftLength, cacheGroups } = limits;
    this.isAsynchronous = limits.isAsynchronous;
    this.kvCache = kvCache;
    this.costModel = costModel;
    this.ngramProposer = new NgramProposer(kvCache);
    this.mtpProposer = maxModelDraftLength > 0 ? new MtpProposer(maxModelDraftLength) : undefined;
    this.candidates = new DraftCandidates(limits.maxBatchSequences);
    this.draftLengths = new Int32Array(limits.maxBatchSequences);
    const pagesPerState = cacheGroups?.recurrent?.pagesPerState ?? 0;
    this.maxStepDraftTokens = Math.ceil((MAX_STATE_POOL_FRACTION * kvCache.pageCount) / pagesPerState);
  }

  /** `hostMs` is the time for which the device would have been idle if the step had been drained. */
  recordStepTime(elapsedMs: number, hostMs: number): void {
    if (elapsedMs > 0) this.hostFraction += LEARNING_RATE * (Math.min(1, hostMs / elapsedMs) - this.hostFraction);
  }

  /** Adds draft tokens to the first `decodeCount` entries of `batch`, and decides whether the next step may overlap it. */
  addDrafts(batch: Batch, decodeCount: number): void {
    const minProbability = Math.max(this.cutoffProbability, this.getBreakEvenProbability(batch.tokenCount));
    this.cutoffProbability = 0;
    const maxTokenCount = Math.min(batch.remainingDraftTokens, this.maxStepDraftTokens);
    if (minProbability >= MAX_ACCEPTANCE_RATE || maxTokenCount <= 0) return;
    const { candidates, draftLengths } = this;
    candidates.clear();
    for (let entryIndex = 0; entryIndex < decodeCount; entryIndex++) {
      const entry = batch.entries[entryIndex]!;
      const { sequence, end } = entry;
      const maxLength = Math.min(
        sequence.length + sequence.remainingOutputTokens - 1 - end,
        sequence.mask?.maxDraftLength ?? MAX_DRAFT_TOKENS,
      );
      const isTruncated = end < entry.start + sequence.uncomputedTokens;
      if (maxLength > 0 && !isTruncated)
        candidates.addProposal(entryIndex, this.propose(entry, minProbability), maxLength);
    }
    const ranking = candidates.rankTokens(maxTokenCount);
    if (ranking.length === 0) return;
    const rankCount = this.selectTokens(batch, ranking);
    const lastIndex = ranking[Math.min(rankCount, ranking.length - 1)]!;
    if (rankCount < candidates.count) this.cutoffProbability = CUTOFF_FRACTION * candidates.probabilities[lastIndex]!;
    draftLengths.fill(0);
    for (let rank = 0; rank < rankCount; rank++) draftLengths[candidates.entryIndices[ranking[rank]!]!]!++;
    for (let entryIndex = 0; entryIndex < decodeCount; entryIndex++) {
      const length = draftLengths[entryIndex]!;
      if (length > 0)
        this.scheduleDraft(batch, batch.entries[entryIndex]!, length, candidates.modelFlags[entryIndex] === 1);
    }
  }

  /** The proposal with the most expected tokens. */
  private propose({ sequence, end }: BatchEntry, minProbability: number): DraftProposal {
    const lookup = this.ngramProposer.propose(sequence, end, minProbability);
    const head = this.mtpProposer?.propose(sequence, minProbability);
    return head && head.expectedTokens > lookup.expectedTokens ? head : lookup;
  }

  /**
   * Returns how many tokens of `ranking` to draft. Draining the pipeline leaves the device idle while the host works, but
   * overlap makes drafts worth less.
   */
  private selectTokens(batch: Batch, ranking: Int32Array): number {
    const drained = this.selectPrefix(ranking, batch.tokenCount, false);
    if (!this.isAsynchronous || drained.rankCount === 0) return drained.rankCount;
    const overlapped = this.selectPrefix(ranking, batch.tokenCount, true);
    batch.allowsOverlap = overlapped.throughput * (1 + this.hostFraction) >= drained.throughput;
    return batch.allowsOverlap ? overlapped.rankCount : drained.rankCount;
  }

  /** The prefix of `ranking` with the highest throughput in a step that has `tokenCount` other tokens. */
  private selectPrefix(ranking: Int32Array, tokenCount: number, isOverlapped: boolean): Selection {
    const { draftPassFraction = 0 } = this.costModel;
    const { entryIndices, modelFlags, overlappedGains, probabilities } = this.candidates;
    const modelDraftLengths = this.draftLengths.fill(0);
    let rankCount = 0;
    let throughput = tokenCount / this.estimateCost(tokenCount);
    let expectedTokens = tokenCount;
    let passCount = 0;
    for (let rank = 0, rowCount = tokenCount; rank < ranking.length; rank++) {
      const index = ranking[rank]!;
      const entryIndex = entryIndices[index]!;
      if (modelFlags[entryIndex]) {
        if (isOverlapped) continue;
        // One pass of the MTP head drafts a token for every sequence.
        passCount = Math.max(passCount, ++modelDraftLengths[entryIndex]!);
      }
      expectedTokens += (isOverlapped ? overlappedGains : probabilities)[index]!;
      // An overlapped next step computes the position of every draft token again.
      rowCount += isOverlapped ? 2 : 1;
      const cost = this.estimateCost(rowCount) * (1 + passCount * draftPassFraction);
      if (expectedTokens <= throughput * cost) continue;
      rankCount = rank + 1;
      throughput = expectedTokens / cost;
    }
    return { rankCount, throughput };
  }

  private scheduleDraft(batch: Batch, entry: BatchEntry, length: number, isFromModel: boolean): void {
    const { sequence, end } = entry;
    // The head starts from a known token. If this step is drained, the next can use it.
    if (isFromModel && (sequence.inFlightEntry || (this.isAsynchronous && batch.allowsOverlap))) return;
    if (!this.kvCache.growAllocation(sequence.allocation, end + length)) return;
    if (isFromModel) {
      batch.addModelDraft(entry, length);
      this.mtpProposer!.recordDraft(sequence, end, length);
    } else {
      batch.addDraft(entry, this.ngramProposer.listTokens(sequence, end, length));
    }
  }

  /** A less likely token would lower the throughput of a step of `tokenCount` tokens. */
  private getBreakEvenProbability(tokenCount: number): number {
    const marginalFraction = this.estimateCost(tokenCount + 1) / this.estimateCost(tokenCount) - 1;
    return Math.max(this.costModel.minAcceptanceProbability, tokenCount * marginalFraction);
  }

  private estimateCost(tokenCount: number): number {
    const { points } = this.costModel;
    let index = 1;
    while (index < points.length - 1 && points[index]!.tokenCount < tokenCount) index++;
    const low = points[index - 1]!;
    const high = points[index]!;
    return low.cost + ((high.cost - low.cost) * (tokenCount - low.tokenCount)) / (high.tokenCount - low.tokenCount);
  }
}
