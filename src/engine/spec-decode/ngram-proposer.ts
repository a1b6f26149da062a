import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { Sequence } from '../sequence.ts';
import { DraftProposal, LEARNING_RATE, MAX_ACCEPTANCE_RATE, MAX_DRAFT_TOKENS } from './draft-proposal.ts';
import { NgramIndex } from './ngram-index.ts';

/** The n-gram index is sized for at most this many output tokens. A longer output only overwrites old entries. */
const MAX_INDEXED_OUTPUT_TOKENS = 2048;
/** By source: the prefix cache, then n-gram matches of 3, 4-7, 8-15 and at least 16 tokens. */
const PRIOR_ACCEPTANCE_RATES = [0.6, 0.3, 0.5, 0.7, 0.88];
const PREFIX_CACHE_SOURCE = 0;
/** The samples of a step in flight, and a draft after them. */
const MAX_PREDICTIONS = 2 * MAX_DRAFT_TOKENS + 1;

/**
 * Prompt lookup decoding: drafts from an n-gram match in the sequence, or from its continuation in the prefix cache.
 */
export class NgramProposer {
  private readonly kvCache: KvCacheManager;
  private readonly proposal = new DraftProposal(false);

  constructor(kvCache: KvCacheManager) {
    this.kvCache = kvCache;
  }

  /** The tokens of a decoding sequence from position `start` on whose probability is at least `minProbability`. */
  propose(sequence: Sequence, start: number, minProbability: number): DraftProposal {
    const { allocation, tokens, length } = sequence;
    sequence.ngramPredictor ??= new NgramPredictor(
      length + Math.min(sequence.remainingOutputTokens, MAX_INDEXED_OUTPUT_TOKENS),
    );
    const predictor = sequence.ngramPredictor;
    const continuation = this.kvCache.getContinuation(allocation, tokens, length, start - length + MAX_DRAFT_TOKENS);
    predictor.update(tokens, length, continuation);
    predictor.fillProposal(this.proposal, start - length, minProbability);
    return this.proposal;
  }

  /** The first `count` tokens of the latest proposal for `sequence`, which was from position `start` on. */
  listTokens(sequence: Sequence, start: number, count: number): number[] {
    const predictor = sequence.ngramPredictor!;
    const tokens = new Array<number>(count);
    for (let index = 0; index < count; index++)
      tokens[index] = predictor.getToken(sequence.tokens, start - sequence.length + index);
    return tokens;
  }
}

/**
 * Predicts the next tokens of one sequence. It also compares the predictions that were too unlikely to draft with the
 * sampled tokens, so that drafting stops and restarts without wasting computation.
 */
export class NgramPredictor {
  private readonly acceptanceRates = [...PRIOR_ACCEPTANCE_RATES];
  private readonly index: NgramIndex;
  /** The position of the first prediction, from which offsets count. */
  private position = 0;
  /** The predictions, if they come from the prefix cache. */
  private continuation: readonly number[] | undefined = undefined;
  private predictionCount = 0;

  constructor(expectedLength: number) {
    this.index = new NgramIndex(expectedLength);
  }

  /** Learns from the tokens since the previous call, and selects the source of those after the first `length`. */
  update(tokens: Int32Array, length: number, continuation: readonly number[]): void {
    const { acceptanceRates, index } = this;
    for (let offset = 0; offset < Math.min(this.predictionCount, length - this.position); offset++) {
      const source = this.getSource(offset);
      const isCorrect = tokens[this.position + offset] === this.getToken(tokens, offset);
      acceptanceRates[source]! += LEARNING_RATE * (Number(isCorrect) - acceptanceRates[source]!);
      if (!isCorrect) break;
    }
    this.position = length;
    index.findMatch(tokens, length);
    const ngramRate = index.matchLength > 0 ? acceptanceRates[getNgramSource(index.matchLength)]! : -1;
    const usesCache = continuation.length > 0 && acceptanceRates[PREFIX_CACHE_SOURCE]! > ngramRate;
    this.continuation = usesCache ? continuation : undefined;
    this.predictionCount = usesCache ? continuation.length : index.matchLength > 0 ? MAX_PREDICTIONS : 0;
  }

  /** Offers the predictions from `firstOffset` on whose cumulative probability is at least `minProbability`. */
  fillProposal(proposal: DraftProposal, firstOffset: number, minProbability: number): void {
    const endOffset = Math.min(this.predictionCount, firstOffset + MAX_DRAFT_TOKENS);
    proposal.length = 0;
    for (let offset = 0, probability = 1; offset < endOffset; offset++) {
      probability *= Math.min(this.acceptanceRates[this.getSource(offset)]!, MAX_ACCEPTANCE_RATE);
      if (probability < minProbability) return;
      if (offset >= firstOffset) proposal.probabilities[proposal.length++] = probability;
    }
  }

  getToken(tokens: Int32Array, offset: number): number {
    if (this.continuation) return this.continuation[offset]!;
    const { matchEnd } = this.index;
    // A copy that reaches the end of the sequence wraps around, which predicts periodic text.
    return tokens[matchEnd + (offset % (this.position - matchEnd))]!;
  }

  /** An index into `acceptanceRates`. */
  private getSource(offset: number): number {
    return this.continuation ? PREFIX_CACHE_SOURCE : getNgramSource(this.index.matchLength + offset);
  }
}

function getNgramSource(matchLength: number): number {
  return Math.min(31 - Math.clz32(matchLength), PRIOR_ACCEPTANCE_RATES.length - 1);
}
