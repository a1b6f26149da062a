import type { Attention, DecoderLayer, HyperConnection, Norm, Projection } from './model-spec.ts';
import type { Weight } from './weights/quantized-weight.ts';

/**
 * A multi-token-prediction (MTP) head. From a token and the hidden state of the position before it, it predicts the
 * next token. Its own hidden state then stands in for the model's, so it can run again on its prediction.
 *
 *     x = input(embeddingNorm(embeddings), hiddenNorm(hiddenState))
 *     logits = lmHead(finalNorm(layer(x)))
 *
 * A hidden state is the output of `finalNorm`, or with hyper-connections the streams that `finalConnection` reads. It
 * is zero before the first token. `hiddenNorm` normalizes each stream on its own.
 */
export interface MtpHead {
  readonly embeddingNorm: Norm;
  readonly hiddenNorm: Norm;
  /**
   * Projects the concatenation of its arguments to `hiddenSize`. With `embeddingProjection`, it instead projects each
   * stream of the hidden state.
   */
  readonly input: Projection;
  /** Only with hyper-connections. Its result is added to every stream. */
  readonly embeddingProjection?: Projection;
  /** It has full attention, and no n-gram embedding. */
  readonly layer: DecoderLayer & { readonly mixer: Attention };
  readonly finalNorm?: Norm;
  readonly finalConnection?: HyperConnection;
  /** A quantized copy of the model's unquantized LM head, which finds the candidates for that one to choose from. */
  readonly lmHead?: Weight;
}

/** The number of elements in a hidden state. */
export function getHiddenStateSize({ hiddenNorm }: MtpHead): number {
  return hiddenNorm.weight.shape[0]!;
}
