export const EMBEDDING_MODEL = 'Xenova/all-MiniLM-L6-v2';
export const EMBEDDING_DIMENSIONS = 384;
/** The model's maximum length, including `[CLS]` and `[SEP]`. */
export const MAX_EMBEDDING_TOKENS = 512;

export interface Embedding {
  /** Normalized to unit length, so that a dot product is the cosine similarity. */
  readonly vector: Float32Array;
  readonly tokenCount: number;
  /** Every out-of-vocabulary word, such as an emoji, maps to the same `[UNK]` token. */
  readonly hasUnknownTokens: boolean;
}

export interface Embedder {
  /** Resolves to undefined if `text` exceeds `maxTokens`, unless `truncates` is set. Rejects with a `RequestError`. */
  embed(text: string, maxTokens: number, options?: { readonly truncates?: boolean }): Promise<Embedding | undefined>;
  close(): Promise<void>;
}

export function dotProduct(first: Float32Array, second: Float32Array): number {
  let sum = 0;
  for (let index = 0; index < first.length; index++) sum += first[index]! * second[index]!;
  return sum;
}
