/** Logits rows, in the order of `ModelRunnerInput.sequences`. The runner's next step overwrites the arrays. */
export interface HostLogits {
  readonly candidateCount: number;
  /** `[rows, candidateCount]`: the top-k token ids by descending logit. The lower id wins a tie. */
  readonly candidateIds: Int32Array;
  readonly candidateLogits: Float32Array;
  /** Per row, the sum over the vocabulary of `exp(logit - maxLogit)`. Not finite after a NaN or an overflow. */
  readonly sumExp: Float32Array;
  /** Per row, the sum over the vocabulary of `exp((logit - maxLogit) / temperature)`. */
  readonly temperatureScaledSumExp: Float32Array;
  /** A row's full logits, valid until the next call. Callers may overwrite them. On a GPU, each call synchronizes. */
  readLogits(row: number): Float32Array;
}
