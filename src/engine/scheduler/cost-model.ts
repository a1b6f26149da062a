import type { Sequence } from '../sequence.ts';

/** The approximate position at which attention costs as much as the linear layers. It is higher in large models. */
export const ATTENTION_CROSSOVER_POSITION = 2048;

/**
 * The relative cost of computing the positions from `start` to `end`. Attention makes later positions more expensive.
 */
export function estimateCost(start: number, end: number): number {
  return (end - start) * (ATTENTION_CROSSOVER_POSITION + (start + end) / 2);
}

/** The cost of the uncomputed tokens of an admitted sequence. */
export function estimateRemainingCost({ nextPosition, uncomputedTokens }: Sequence): number {
  return estimateCost(nextPosition, nextPosition + uncomputedTokens);
}
