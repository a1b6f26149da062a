import type { SamplingParams } from '../runner.ts';

export function hasPenalties({ repetitionPenalty, presencePenalty, frequencyPenalty }: SamplingParams): boolean {
  return repetitionPenalty !== 1 || presencePenalty !== 0 || frequencyPenalty !== 0;
}

export function masksStopTokens({ minTokens, stopTokenIds }: SamplingParams, outputLength: number): boolean {
  return outputLength < minTokens && stopTokenIds.length > 0;
}

/** Applies the logit bias, the penalties and `minTokens` for one choice. */
export class LogitsProcessor {
  /** If true, a token outside the runner's top-k candidates cannot become more likely than the last of them. */
  readonly onlyDecreasesLogits: boolean;
  private readonly params: SamplingParams;
  private readonly hasPenalties: boolean;
  /** A bit for each token that has a penalty: those of the output and, for the repetition penalty, of the prompt. */
  private readonly penalizedBits: Int32Array;
  private hasPenalizedTokens = false;
  /** How often each token was sampled. Undefined without a presence or a frequency penalty. */
  private readonly outputCounts: Map<number, number> | undefined;
  private outputLength = 0;

  constructor(params: SamplingParams, promptTokenIds: Int32Array, vocabularySize: number) {
    this.params = params;
    const { repetitionPenalty, presencePenalty, frequencyPenalty, logitBias } = params;
    this.hasPenalties = hasPenalties(params);
    this.penalizedBits = new Int32Array(this.hasPenalties ? Math.ceil(vocabularySize / 32) : 0);
    this.outputCounts = presencePenalty !== 0 || frequencyPenalty !== 0 ? new Map() : undefined;
    const offsets = [-presencePenalty, -frequencyPenalty, ...logitBias.values()];
    this.onlyDecreasesLogits = repetitionPenalty >= 1 && offsets.every((offset) => offset <= 0);
    if (repetitionPenalty !== 1) for (const token of promptTokenIds) this.markPenalized(token);
  }

  get isActive(): boolean {
    return this.hasPenalizedTokens || this.params.logitBias.size > 0 || this.masksStopTokens;
  }

  recordToken(token: number): void {
    this.outputLength++;
    if (this.hasPenalties) this.markPenalized(token);
    this.outputCounts?.set(token, (this.outputCounts.get(token) ?? 0) + 1);
  }

  processLogit(token: number, logit: number): number {
    const { params } = this;
    if (this.masksStopTokens && params.stopTokenIds.includes(token)) return -Infinity;
    let result = params.logitBias.size > 0 ? logit + (params.logitBias.get(token) ?? 0) : logit;
    if (this.hasPenalizedTokens && this.penalizedBits[token >>> 5]! & (1 << token)) {
      result = result > 0 ? result / params.repetitionPenalty : result * params.repetitionPenalty;
      const count = this.outputCounts?.get(token);
      if (count) result -= params.presencePenalty + count * params.frequencyPenalty;
    }
    return Math.fround(result);
  }

  /** Writes the changed logits to `target`, which must be a copy of `rawLogits`. */
  processLogits(rawLogits: Float32Array, target: Float32Array): void {
    const { penalizedBits, params } = this;
    const processToken = (token: number) => {
      target[token] = this.processLogit(token, rawLogits[token]!);
    };
    for (let word = 0; word < penalizedBits.length; word++) {
      for (let bits = penalizedBits[word]!; bits !== 0; bits &= bits - 1)
        processToken(32 * word + 31 - Math.clz32(bits & -bits));
    }
    for (const token of params.logitBias.keys()) processToken(token);
    for (const token of params.stopTokenIds) processToken(token);
  }

  private get masksStopTokens(): boolean {
    return masksStopTokens(this.params, this.outputLength);
  }

  private markPenalized(token: number): void {
    this.penalizedBits[token >>> 5]! |= 1 << token;
    this.hasPenalizedTokens = true;
  }
}
