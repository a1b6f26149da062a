import { isGreedy } from '../common/sampling-options.ts';
import type { AllocationRequest, EndReason, KvAllocation, SequenceSummary } from '../kv-cache/kv-allocation.ts';
import type { SamplingParams } from '../runner/runner.ts';
import type { RequestState } from './request-state.ts';
import type { BatchEntry } from './scheduler/batch.ts';
import type { NgramPredictor } from './spec-decode/ngram-proposer.ts';
import type { GrammarMask } from './structured-output/grammar-mask.ts';

/** Only `Scheduler` changes it: waiting → loadingKv → running → finished, or → preempted → loadingKv again. */
export type SequenceStatus =
  /** In the waiting queue, and never admitted. */
  | 'waiting'
  /** Admitted, while the `KvConnector` loads KV into `allocation`. It is left out of every batch. */
  | 'loadingKv'
  | 'running'
  /** In the waiting queue again, after its pages were freed. */
  | 'preempted'
  | 'finished';

/** The allocation of every sequence that is neither `loadingKv` nor `running`. */
export const EMPTY_ALLOCATION: KvAllocation = Object.freeze({
  scope: undefined,
  pages: [],
  length: 0,
  groups: undefined,
  deferredTokens: undefined,
  onPageFilled: undefined,
});

const INITIAL_OUTPUT_CAPACITY = 64;

/**
 * `length` tokens, of which the first `allocation.length` have KV. Prefill, decode and resuming after preemption all
 * compute the difference.
 */
export class Sequence {
  readonly request: RequestState;
  status: SequenceStatus = 'waiting';
  /** The prompt and the output are the first `length` entries. The uncollected steps' draft tokens follow them. */
  tokens: Int32Array;
  length: number;
  allocation = EMPTY_ALLOCATION;
  /** Its entry in the last submitted step that has one, until that step is collected. */
  inFlightEntry: BatchEntry | undefined = undefined;
  /** The choice index. It is assigned, with `samplingParams` and `mask`, when the first token is sampled. */
  choice = 0;
  samplingParams: SamplingParams | undefined = undefined;
  mask: GrammarMask | undefined = undefined;
  /** Belongs to `NgramProposer`. */
  ngramPredictor: NgramPredictor | undefined = undefined;

  // Copies of what a decode step needs from `request`. A step's host time is mostly cache misses, one for each object.
  readonly requestId: number;
  readonly priority: number;
  /** See `ScheduledSequence.temperature`. */
  readonly temperature: number;
  readonly topLogprobs: number | undefined;
  readonly stopTokenIds: readonly number[];
  private readonly promptLength: number;
  private readonly maxLength: number;

  constructor(request: RequestState) {
    const { promptTokenIds, maxTokens, priority = 0, sampling, topLogprobs, stopTokenIds } = request.params;
    this.request = request;
    this.tokens = new Int32Array(promptTokenIds.length + INITIAL_OUTPUT_CAPACITY);
    this.tokens.set(promptTokenIds);
    this.length = promptTokenIds.length;
    this.requestId = request.id;
    this.priority = priority;
    this.temperature = isGreedy(sampling) ? 1 : sampling.temperature;
    this.topLogprobs = topLogprobs;
    this.stopTokenIds = stopTokenIds;
    this.promptLength = promptTokenIds.length;
    this.maxLength = promptTokenIds.length + maxTokens;
  }

  /** False until the prompt has been prefilled and the first token sampled. */
  get hasOutputTokens(): boolean {
    return this.length > this.promptLength;
  }

  /**
   * The first position whose logits are needed. It and all later positions must be computed even if they are cached.
   */
  get firstLogitsPosition(): number {
    if (this.hasOutputTokens) return this.length - 1;
    return this.request.promptScorer?.nextPosition ?? this.length - 1;
  }

  /** How many tokens it could reuse once `other` has computed them, which may include their logprobs. */
  getMaxMatchLength(other: Sequence): number {
    return this.request.promptScorer?.canReuse(other.request.promptScorer) ? this.length - 1 : this.firstLogitsPosition;
  }

  /** Where its next entry starts. Draft tokens in flight may be rejected, so their positions are computed again. */
  get nextPosition(): number {
    return this.inFlightEntry ? Math.min(this.inFlightEntry.end, this.length) : this.allocation.length;
  }

  /** The samples in flight that its next entry takes as input. 0 if they may include its last token. */
  get sampledInputCount(): number {
    const sampleCount = this.inFlightEntry?.sampleCount ?? 0;
    return sampleCount < this.remainingOutputTokens ? sampleCount : 0;
  }

  /** The number of tokens, from `nextPosition` on, that the scheduler may add to a batch. */
  get uncomputedTokens(): number {
    return this.length + this.sampledInputCount - this.nextPosition;
  }

  /** Whether only its newest tokens remain to be computed. */
  get isDecoding(): boolean {
    if (this.inFlightEntry && this.inFlightEntry.end >= this.length) return true;
    return this.status === 'running' && this.hasOutputTokens && this.uncomputedTokens <= 1;
  }

  get remainingOutputTokens(): number {
    return this.maxLength - this.length;
  }

  toAllocationRequest(): AllocationRequest {
    const { request, tokens, length, firstLogitsPosition } = this;
    const { scope, checkpointPositions } = request;
    const leasePositions = this.hasOutputTokens ? undefined : request.leasePositions;
    return {
      scope,
      tokens,
      tokenCount: length,
      maxMatchLength: firstLogitsPosition,
      checkpointPositions,
      leasePositions,
    };
  }

  toSummary(endReason: EndReason): SequenceSummary {
    const { requestId, promptLength, length } = this;
    return { requestId, promptLength, outputTokenCount: length - promptLength, endReason };
  }

  appendToken(token: number): void {
    this.ensureCapacity(this.length + 1);
    this.tokens[this.length++] = token;
  }

  setDraftTokens(draftTokens: ArrayLike<number>, position: number): void {
    this.ensureCapacity(position + draftTokens.length);
    // For a few elements, a loop is faster than the call of `set`.
    for (let index = 0; index < draftTokens.length; index++) this.tokens[position + index] = draftTokens[index]!;
  }

  ensureCapacity(tokenCount: number): void {
    if (tokenCount <= this.tokens.length) return;
    const resized = new Int32Array(2 * tokenCount);
    resized.set(this.tokens);
    this.tokens = resized;
  }
}
