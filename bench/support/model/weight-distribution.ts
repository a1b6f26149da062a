import { listAttentionMixers, type ModelSpec, type Norm } from '../../../src/model/model-spec.ts';
import type { UniformDistribution } from '../../../src/model/weights/random-values.ts';
import type { StoredTensor } from '../../../src/model/weights/stored-tensor.ts';

/** Keeps activations and logits near unit scale, and makes every norm weight, bias and scalar affect the output. */
export function getWeightDistribution(tensor: StoredTensor, spec: ModelSpec): UniformDistribution {
  const { name, shape } = tensor;
  if (/[._]bias$/.test(name) && !name.endsWith('.dt_bias')) return { mean: 0, deviation: 0.2 };
  // Together these give Gated DeltaNet's heads memories of about 10 to 1,000 tokens.
  if (name.endsWith('.A_log')) return { mean: -1.5, deviation: 1 };
  if (name.endsWith('.dt_bias')) return { mean: -3.5, deviation: 0.5 };
  if (name.endsWith('.sinks')) return { mean: 2, deviation: 1 };
  // Gemma 4's router divides by the square root of the hidden size, which a trained scale makes up for.
  if (name.endsWith('.router.scale')) return { mean: shape[0]! ** 0.5, deviation: 0.2 * shape[0]! ** 0.5 };
  if (shape.length > 1) {
    const isTransposed =
      (spec.architecture === 'gpt2' && name.includes('.h.')) || (spec.architecture === 'gpt_oss' && shape.length === 3);
    return { mean: 0, deviation: shape.at(isTransposed ? -2 : -1)! ** -0.5 };
  }
  // Gemma 4 does not scale attention scores, so a trained key norm has a small gain instead.
  const isUnscaledKeyNorm = listAttentionMixers(spec).some(
    ({ keyNorm, attentionScale }) => keyNorm?.weight === tensor && attentionScale === 1,
  );
  const gain = isUnscaledKeyNorm ? shape[0]! ** -0.5 : 1;
  const weightOffset = listNorms(spec).find(({ weight }) => weight === tensor)?.weightOffset ?? 0;
  return { mean: gain - weightOffset, deviation: 0.2 * gain };
}

/**
 * In a deep random model, attention's average over the context outweighs the last token, so greedy decoding repeats a
 * few tokens, which speculation predicts. These gains let the last token dominate, unless the LM head is the embedding.
 * They also make the logits as peaked as a trained model's, which affects the cost of top-p sampling.
 */
export function getVariedOutputGain(tensor: StoredTensor, { tokenEmbedding, lmHead, hiddenSize }: ModelSpec): number {
  if (lmHead === tokenEmbedding) return 1;
  if (tensor === tokenEmbedding) return hiddenSize ** 0.5;
  if (tensor === lmHead) return 8;
  return tensor.name.endsWith('.o_proj.weight') ? 0.5 : 1;
}

/** Finds the norms at any depth of a `ModelSpec`. */
function listNorms(value: unknown): Norm[] {
  if (typeof value !== 'object' || value === null || ArrayBuffer.isView(value)) return [];
  return 'epsilon' in value ? [value as Norm] : Object.values(value).flatMap(listNorms);
}
