import { isGreedy } from '../../common/sampling-options.ts';
import { NO_ALLOWED_TOKEN, type SamplingParams } from '../runner.ts';
import type { HostLogits } from './host-logits.ts';
import { createStreamKey, getKeyedUniform } from './keyed-random.ts';
import { LogitsProcessor } from './logits-processor.ts';
import { isTokenAllowed, type TokenDistribution } from './token-distribution.ts';
import { applyPenaltiesToTopK, getTopKCandidates, sampleFromTopK, type TopKCandidates } from './top-k-candidates.ts';

/** Samples the tokens of one choice, in order. It reads the full logits only if the runner's top-k do not suffice. */
export class Sampler {
  /** Scratch space, shared with other samplers. */
  private readonly distribution: TokenDistribution;
  private readonly options: SamplingParams;
  private readonly isGreedy: boolean;
  private readonly logitsProcessor: LogitsProcessor;
  private readonly streamKey: number;

  constructor(params: SamplingParams, promptTokenIds: Int32Array, distribution: TokenDistribution) {
    this.distribution = distribution;
    this.options = params;
    this.isGreedy = isGreedy(params);
    this.logitsProcessor = new LogitsProcessor(params, promptTokenIds, distribution.logits.length);
    this.streamKey = createStreamKey(params.seed, params.choice);
  }

  /** Counts an output token for the penalties and `minTokens`. */
  recordToken(token: number): void {
    this.logitsProcessor.recordToken(token);
  }

  /** Samples the token at `position` from `row`, which has the logits of the preceding position. */
  sample(output: HostLogits, row: number, position: number, mask?: Uint32Array): number {
    return (
      this.sampleFromCandidates(output, row, position, mask) ?? this.sampleFromFullLogits(output, row, position, mask)
    );
  }

  private sampleFromCandidates(
    output: HostLogits,
    row: number,
    position: number,
    mask?: Uint32Array,
  ): number | undefined {
    const { logitsProcessor, options } = this;
    if (mask && !this.isGreedy) return undefined;
    if (logitsProcessor.isActive && !logitsProcessor.onlyDecreasesLogits) return undefined;
    let candidates = getTopKCandidates(output, row);
    if (logitsProcessor.isActive) {
      const maxCount = this.isGreedy ? (mask ? candidates.count : 1) : options.topK || candidates.count;
      candidates = applyPenaltiesToTopK(candidates, logitsProcessor, maxCount);
    }
    if (this.isGreedy) return findFirstAllowed(candidates, mask);

    const result = sampleFromTopK(candidates, options, getKeyedUniform(this.streamKey, position, 0));
    if (typeof result === 'number') return result;
    if (result.kind === 'needsFullLogits') return undefined;
    // Rejection sampling: the sample is from the unfiltered distribution, so a filtered token is resampled.
    const logits = output.readLogits(row);
    this.distribution.applyFilters(logits, this.distribution.loadTokens(logits)!, options);
    const candidateIds = new Set(output.candidateIds.subarray(candidates.start, candidates.start + candidates.count));
    return this.distribution.findToken(result.tailWeight, candidateIds) ?? this.sampleFromDistribution(position);
  }

  private sampleFromFullLogits(output: HostLogits, row: number, position: number, mask?: Uint32Array): number {
    // Work on a copy, because other choices and the logprobs may need the raw logits.
    const rawLogits = output.readLogits(row);
    const { logits } = this.distribution;
    logits.set(rawLogits);
    this.logitsProcessor.processLogits(rawLogits, logits);
    const maxToken = this.distribution.loadTokens(logits, mask);
    if (maxToken === undefined) return NO_ALLOWED_TOKEN;
    if (this.isGreedy) return maxToken;
    this.distribution.applyFilters(logits, maxToken, this.options);
    return this.sampleFromDistribution(position);
  }

  private sampleFromDistribution(position: number): number {
    const { distribution } = this;
    return distribution.findToken(getKeyedUniform(this.streamKey, position, 1) * distribution.sumWeights())!;
  }
}

function findFirstAllowed({ ids, logits, start, count }: TopKCandidates, mask?: Uint32Array): number | undefined {
  for (let index = start; index < start + count && logits[index]! > -Infinity; index++) {
    if (!mask || isTokenAllowed(mask, ids[index]!)) return ids[index];
  }
  return undefined;
}
