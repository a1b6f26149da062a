import type { SamplingOptions } from '../../common/sampling-options.ts';
import type { HostLogits } from './host-logits.ts';
import type { LogitsProcessor } from './logits-processor.ts';

/** The most likely tokens of one row, in descending order, at `[start, start + count)` of `ids` and `logits`. */
export interface TopKCandidates {
  readonly ids: ArrayLike<number>;
  readonly logits: ArrayLike<number>;
  readonly start: number;
  readonly count: number;
  /** The sum of `getWeight` over the full vocabulary, if it is known. */
  readonly totalWeight: number | undefined;
}

/** Why `sampleFromTopK` returned no token. */
export type TopKFallback =
  /** The candidates do not determine which tokens pass the filters. */
  | { readonly kind: 'needsFullLogits' }
  /** All candidates pass the filters, and the sample is at cumulative weight `tailWeight` among the other tokens. */
  | { readonly kind: 'inTail'; readonly tailWeight: number };

export function getTopKCandidates(output: HostLogits, row: number): TopKCandidates {
  const count = output.candidateCount;
  const totalWeight = output.temperatureScaledSumExp[row];
  return { ids: output.candidateIds, logits: output.candidateLogits, start: row * count, count, totalWeight };
}

/**
 * Applies a processor with `onlyDecreasesLogits`, and returns up to `maxCount` candidates that are still certain to be
 * the most likely tokens of the row.
 */
export function applyPenaltiesToTopK(
  { ids, logits, start, count }: TopKCandidates,
  processor: LogitsProcessor,
  maxCount: number,
): TopKCandidates {
  const minLogit = logits[start + count - 1]!;
  const lastId = ids[start + count - 1]!;
  const sortedIds: number[] = [];
  const sortedLogits: number[] = [];
  for (let index = start; index < start + count; index++) {
    if (sortedIds.length >= maxCount && logits[index]! < sortedLogits[maxCount - 1]!) break;
    const id = ids[index]!;
    const logit = processor.processLogit(id, logits[index]!);
    // Ties rank by id, so a token outside the candidates cannot precede the last of them.
    if (logit < minLogit || (logit === minLogit && id > lastId)) continue;
    let rank = sortedIds.length;
    for (; rank > 0; rank--) {
      const previous = sortedLogits[rank - 1]!;
      if (previous > logit || (previous === logit && sortedIds[rank - 1]! < id)) break;
      sortedIds[rank] = sortedIds[rank - 1]!;
      sortedLogits[rank] = previous;
    }
    sortedIds[rank] = id;
    sortedLogits[rank] = logit;
  }
  const resultCount = Math.min(sortedIds.length, maxCount);
  return { ids: sortedIds, logits: sortedLogits, start: 0, count: resultCount, totalWeight: undefined };
}

/** Inverse transform sampling at a temperature above 0. `uniform` is in [0, 1). */
export function sampleFromTopK(
  candidates: TopKCandidates,
  options: SamplingOptions,
  uniform: number,
): number | TopKFallback {
  const filteredWeight = sumFilteredWeights(candidates, options);
  const totalWeight = filteredWeight === 'allPass' ? candidates.totalWeight : filteredWeight;
  if (typeof totalWeight !== 'number') return { kind: 'needsFullLogits' };
  const targetWeight = uniform * totalWeight;
  let cumulativeWeight = 0;
  for (let rank = 0; rank < candidates.count; rank++) {
    cumulativeWeight += getWeight(candidates, rank, options.temperature);
    if (targetWeight < cumulativeWeight) return candidates.ids[candidates.start + rank]!;
  }
  return { kind: 'inTail', tailWeight: targetWeight - cumulativeWeight };
}

/** The unnormalized probability `exp((logit - max logit) / temperature)`. */
function getWeight({ logits, start }: TopKCandidates, rank: number, temperature: number): number {
  return Math.exp((logits[start + rank]! - logits[start]!) / temperature);
}

/** The total weight of the tokens that pass top-k, top-p and min-p, if the cutoff is within `candidates`. */
function sumFilteredWeights(
  candidates: TopKCandidates,
  { temperature, topK, topP, minP }: SamplingOptions,
): number | 'allPass' | 'unknown' {
  if (topK === 0 && topP >= 1 && minP === 0) return 'allPass';
  const containsTopK = topK > 0 && topK <= candidates.count;
  const count = containsTopK ? topK : candidates.count;
  let { totalWeight } = candidates;
  if (topK > 0 && topP < 1) {
    if (!containsTopK) return 'unknown';
    totalWeight = 0;
    for (let rank = 0; rank < count; rank++) totalWeight += getWeight(candidates, rank, temperature);
  }
  if (topP < 1 && totalWeight === undefined) return 'unknown';
  const topPWeight = topP < 1 ? topP * totalWeight! : Infinity;
  let cumulativeWeight = 0;
  for (let rank = 0; rank < count; rank++) {
    const weight = getWeight(candidates, rank, temperature);
    if (weight < minP) return cumulativeWeight;
    cumulativeWeight += weight;
    if (cumulativeWeight >= topPWeight) return cumulativeWeight;
  }
  return containsTopK ? cumulativeWeight : 'allPass';
}
