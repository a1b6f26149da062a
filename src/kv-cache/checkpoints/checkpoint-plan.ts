import type { AllocationRequest } from '../kv-allocation.ts';

/** The `reuseProbability` of a position where prompts are known to fork, of one near a prompt's end, and of the rest. */
export const FORK_PROBABILITY = 1;
const NEAR_END_PROBABILITY = 1 / 8;
const INTERVAL_PROBABILITY = 1 / 32;

/** Interval checkpoints bound the recomputed part of any shared prefix by the larger of these two. */
const MAX_RECOMPUTED_TOKENS = 512;
const MAX_RECOMPUTED_FRACTION = 0.1;
/** A long prompt usually ends in a short question, so these distances from its end get checkpoints too. */
const DISTANCES_FROM_END = [64, 256, 1024];

function getNextInterval(interval: number, minDistance: number): number {
  return Math.max(interval + minDistance, Math.floor(interval / (1 - MAX_RECOMPUTED_FRACTION)));
}

/** The positions at which one running sequence has yet to take checkpoints. */
export class CheckpointPlan {
  /** Their checkpoints are never skipped for lack of memory. */
  readonly leasePositions: readonly number[];
  /** The newest waiting request that has been compared with the sequence to find their fork. */
  lastComparedRequestId = -1;
  private readonly probabilities = new Map<number, number>();
  private readonly startPosition: number;
  private readonly minIntervalDistance: number;
  private nextInterval = 0;

  /** The sequence resumes at `startPosition`, and its tokens diverge from the radix tree at `matchLength`. */
  constructor(request: AllocationRequest, startPosition: number, matchLength: number) {
    const { checkpointPositions = [], leasePositions = [], tokenCount, tokensPerSymbol = 1 } = request;
    this.minIntervalDistance = MAX_RECOMPUTED_TOKENS / tokensPerSymbol;
    this.leasePositions = leasePositions;
    this.startPosition = startPosition;
    for (const position of [...checkpointPositions, matchLength]) this.add(position, FORK_PROBABILITY);
    // A tenant's lease may end where a public checkpoint lets the sequence resume.
    for (const position of leasePositions) {
      if (position > 0 && position >= startPosition) this.probabilities.set(position, FORK_PROBABILITY);
    }
    for (const position of DISTANCES_FROM_END.map((distance) => tokenCount - distance / tokensPerSymbol)) {
      if (position - startPosition >= this.minIntervalDistance) this.add(position, NEAR_END_PROBABILITY);
    }
  }

  /** Whether a planned fork or the start is at `position`, or precedes it by less than `maxDistance`. */
  hasForkBefore(position: number, maxDistance: number): boolean {
    const isNearby = (other: number) => other <= position && position - other < maxDistance;
    for (const [other, probability] of this.probabilities) {
      if (probability === FORK_PROBABILITY && isNearby(other)) return true;
    }
    return isNearby(this.startPosition);
  }

  addFork(position: number): void {
    this.add(position, FORK_PROBABILITY);
  }

  /** Skips each optional position up to `end` that is less than `minGap` after `start` or after the previous one. */
  thin(start: number, end: number, minGap: number): void {
    let previous = start;
    for (const position of this.listPositions(end).sort((first, second) => first - second)) {
      if (position - previous >= minGap || this.leasePositions.includes(position)) previous = position;
      else this.skip(position);
    }
  }

  skip(position: number): void {
    this.probabilities.delete(position);
  }

  /** Replaces the positions up to `position`, which a load has passed, with that one. */
  skipTo(position: number): void {
    for (const other of this.listPositions(position)) this.skip(other);
    this.add(position, FORK_PROBABILITY);
  }

  /** The planned positions up to `end`, in no order. */
  listPositions(end: number): number[] {
    for (; this.nextInterval <= end; this.nextInterval = getNextInterval(this.nextInterval, this.minIntervalDistance)) {
      this.add(this.nextInterval, INTERVAL_PROBABILITY);
    }
    const positions: number[] = [];
    for (const position of this.probabilities.keys()) if (position <= end) positions.push(position);
    return positions;
  }

  /** Removes `position` from the plan, and returns its `reuseProbability`. */
  take(position: number): number {
    const probability = this.probabilities.get(position)!;
    this.probabilities.delete(position);
    return probability;
  }

  private add(position: number, probability: number): void {
    if (position <= this.startPosition) return;
    this.probabilities.set(position, Math.max(probability, this.probabilities.get(position) ?? 0));
  }
}
