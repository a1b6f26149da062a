/** Interpolates linearly between the two nearest ranks. `sorted` is in ascending order. NaN if it is empty. */
export function computeQuantile(sorted: Float64Array, fraction: number): number {
  const rank = fraction * (sorted.length - 1);
  const lower = sorted[Math.floor(rank)]!;
  return lower + (sorted[Math.ceil(rank)]! - lower) * (rank % 1);
}

/** For an even count, the mean of the two middle values. NaN if `values` is empty. */
export const computeMedian = (values: readonly number[]) => computeQuantile(Float64Array.from(values).sort(), 0.5);
