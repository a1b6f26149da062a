import type { TokenLogprobs } from '../../common/sampling-options.ts';
import { NON_FINITE_LOGITS, type SamplerOutput, type SamplingParams, type SamplingRequest } from '../runner.ts';
import type { HostLogits } from './host-logits.ts';
import { computeLogprobs, isFiniteRow } from './logprobs.ts';
import { Sampler } from './sampler.ts';
import { TokenDistribution } from './token-distribution.ts';

interface ChoiceState {
  readonly sampler: Sampler;
  /** `sampler` has recorded the output tokens before this position. */
  length: number;
}

/** Samples a step's rows from logits in host memory. */
export class HostSampler {
  private readonly distribution: TokenDistribution;
  private readonly choices = new WeakMap<SamplingParams, ChoiceState>();

  constructor(vocabularySize: number) {
    this.distribution = new TokenDistribution(vocabularySize);
  }

  sample(logits: HostLogits, requests: readonly SamplingRequest[]): SamplerOutput {
    const samples = new Int32Array(requests.reduce((sum, { rowCount }) => sum + rowCount, 0));
    const logprobs: TokenLogprobs[] = [];
    let firstSample = 0;
    for (const request of requests) {
      const { firstRow, rowCount, tokens, position, topLogprobs } = request;
      for (let index = 0; index < rowCount; index++) {
        const token = this.sampleRow(logits, request, index);
        samples[firstSample + index] = token;
        if (token >= 0 && topLogprobs !== undefined) {
          logprobs[firstSample + index] = computeLogprobs(logits, firstRow + index, token, topLogprobs);
        }
        if (token !== tokens[position + index]) break;
      }
      firstSample += rowCount;
    }
    return { tokens: samples, getLogprobs: (sampleIndex) => logprobs[sampleIndex]! };
  }

  private sampleRow(logits: HostLogits, request: SamplingRequest, index: number): number {
    const { params, tokens } = request;
    const [row, position] = [request.firstRow + index, request.position + index];
    if (!isFiniteRow(logits, row)) return NON_FINITE_LOGITS;
    if (!params) return tokens[position]!;
    return this.getSampler(params, tokens, position).sample(logits, row, position, request.masks?.[index]);
  }

  /** The choice's sampler, after the tokens before `position`. It is rebuilt if the engine discarded some samples. */
  private getSampler(params: SamplingParams, tokens: Int32Array, position: number): Sampler {
    let state = this.choices.get(params);
    if (!state || state.length > position) {
      const length = params.promptLength;
      state = { sampler: new Sampler(params, tokens.subarray(0, length), this.distribution), length };
      this.choices.set(params, state);
    }
    while (state.length < position) state.sampler.recordToken(tokens[state.length++]!);
    return state.sampler;
  }
}
