/** A prompt that is prefilled ahead of the requests that will share it. Only a model with cache groups has positions. */
export interface PreloadedPrefix {
  readonly promptTokenIds: Int32Array;
  /** Where later prompts are likely to diverge from it. Absent for a prefix that is always leased. */
  readonly checkpointPositions?: readonly number[];
  /** The checkpoints that a lease on the whole prefix must keep, besides the one at its end. */
  readonly leasedPositions?: readonly number[];
}

/** Returns the distinct `positions` from 1 to `maxPosition`, in ascending order. */
export function normalizePositions(positions: readonly number[], maxPosition: number): number[] {
  return [...new Set(positions)]
    .filter((position) => position > 0 && position <= maxPosition)
    .sort((first, second) => first - second);
}
