export interface SamplingOptions {
  /** 0 is greedy. */
  readonly temperature: number;
  readonly topP: number;
  /** 0 disables the filter. */
  readonly topK: number;
  readonly minP: number;
  readonly repetitionPenalty: number;
  readonly presencePenalty: number;
  readonly frequencyPenalty: number;
  readonly logitBias: ReadonlyMap<number, number>;
  /** Any integer. Each random number is a function of the seed, the choice index and the position. */
  readonly seed: number;
}

/** Computed from the raw logits, before temperature, penalties and bias. */
export interface TokenLogprobs {
  readonly logprob: number;
  readonly top: readonly { readonly token: number; readonly logprob: number }[];
}

export const GREEDY_SAMPLING: SamplingOptions = {
  temperature: 0,
  topP: 1,
  topK: 0,
  minP: 0,
  repetitionPenalty: 1,
  presencePenalty: 0,
  frequencyPenalty: 0,
  logitBias: new Map(),
  seed: 0,
};

/** Dividing by a lower temperature overflows the runner's floats, and would not change the sampled token. */
const MIN_SAMPLING_TEMPERATURE = 1e-5;

export function isGreedy({ temperature }: SamplingOptions): boolean {
  return temperature < MIN_SAMPLING_TEMPERATURE;
}
