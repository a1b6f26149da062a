import { formatCount } from './format.ts';

/**
 * The cache groups of a model with sliding-window or recurrent layers. All groups allocate from one pool of equally
 * sized pages. A block is `pageSize` consecutive positions, starting at a multiple of `pageSize`.
 */
export interface CacheGroups {
  /** Whether some layer attends to every position. Those layers together take one page per block. */
  readonly hasFullAttention: boolean;
  readonly slidingWindow?: {
    /** The number of positions that a token attends to, including its own. The maximum over the layers. */
    readonly windowSize: number;
    /** The pages that the sliding-window layers together take per block. */
    readonly pagesPerBlock: number;
  };
  readonly recurrent?: {
    /** The pages that one state of all recurrent layers takes. */
    readonly pagesPerState: number;
  };
}

export interface PoolGeometry {
  readonly pageSize: number;
  /** Undefined if every layer has full attention. */
  readonly cacheGroups?: CacheGroups;
}

/** The maximum number of blocks that one token's window overlaps. */
export function getWindowBlockCount(windowSize: number, pageSize: number): number {
  return Math.ceil((windowSize - 1) / pageSize) + 1;
}

/** The index of the first block that the token at `position` attends to. */
export function getFirstWindowBlock(windowSize: number, pageSize: number, position: number): number {
  return Math.floor(Math.max(0, position + 1 - windowSize) / pageSize);
}

/** The pages that the full-attention layers take for `tokenCount` tokens. */
export function countFullPages({ pageSize, cacheGroups }: PoolGeometry, tokenCount: number): number {
  return cacheGroups?.hasFullAttention === false ? 0 : Math.ceil(tokenCount / pageSize);
}

/** An upper bound on the pages of a checkpoint at `position`: its window and its recurrent state. */
export function countCheckpointPages({ pageSize, cacheGroups }: PoolGeometry, position: number): number {
  const { slidingWindow, recurrent } = cacheGroups ?? {};
  const blockCount = slidingWindow
    ? Math.min(Math.ceil(position / pageSize), getWindowBlockCount(slidingWindow.windowSize, pageSize))
    : 0;
  return blockCount * (slidingWindow?.pagesPerBlock ?? 0) + (recurrent?.pagesPerState ?? 0);
}

/** An upper bound on the pages of one sequence's checkpoints at `positions`, whose windows may overlap. */
export function countPathCheckpointPages(geometry: PoolGeometry, positions: readonly number[]): number {
  let [total, previousPosition] = [0, 0];
  for (const position of positions.toSorted((first, second) => first - second)) {
    if (position === previousPosition) continue;
    // The block in which the previous checkpoint ends may be a copy, so it counts again.
    const unsharedTokens = position - (previousPosition - (previousPosition % geometry.pageSize));
    total += countCheckpointPages(geometry, unsharedTokens);
    previousPosition = position;
  }
  return total;
}

/**
 * The pool size that a sequence of `tokenCount` tokens needs in order to run alone. Resuming from a checkpoint briefly
 * holds a second copy of one window block and of the recurrent state.
 */
export function countSequencePages(geometry: PoolGeometry, tokenCount: number): number {
  const copiedPageCount = countCheckpointPages(geometry, 1);
  return countFullPages(geometry, tokenCount) + countCheckpointPages(geometry, tokenCount) + copiedPageCount;
}

/** The length of the longest sequence that fits in `pageCount` pages, up to `maxLength`. */
export function getMaxSequenceLength(geometry: PoolGeometry, pageCount: number, maxLength: number): number {
  let [minBlockCount, maxBlockCount] = [0, Math.ceil(maxLength / geometry.pageSize)];
  while (minBlockCount < maxBlockCount) {
    const blockCount = Math.ceil((minBlockCount + maxBlockCount) / 2);
    if (countSequencePages(geometry, blockCount * geometry.pageSize) <= pageCount) minBlockCount = blockCount;
    else maxBlockCount = blockCount - 1;
  }
  return Math.min(maxLength, minBlockCount * geometry.pageSize);
}

/** The sliding-window pages of a sequence, from the first block that its next token attends to. */
export interface WindowPageTable {
  readonly firstBlockIndex: number;
  /** Each entry has `pagesPerBlock` pages. They cover at least the last token of the step. */
  readonly blocks: readonly { readonly pages: readonly number[] }[];
}

/** Where one step reads and writes a sequence's recurrent state. Each `pages` has `pagesPerState` entries. */
export interface RecurrentStateTable {
  /** The state before the step's first token. Undefined at position 0, where it is zero. Sequences may share it. */
  readonly initialPages: readonly number[] | undefined;
  /**
   * The states to write, in ascending `position`: each is the state after that many tokens of the sequence. The last
   * is at the end of the step, and only its `pages` may be `initialPages`.
   */
  readonly outputs: readonly { readonly position: number; readonly pages: readonly number[] }[];
}

/**
 * `pageCount` of the pool's pages, in tokens. With cache groups, the pool's capacity is what one sequence could fill
 * beside its window and its state, and a page counts as its share of that.
 */
export function convertPagesToTokens(pool: PoolGeometry & { readonly pageCount: number }, pageCount: number): number {
  const capacity = getMaxSequenceLength(pool, pool.pageCount, pool.pageCount * pool.pageSize);
  return Math.round(capacity * (pageCount / pool.pageCount));
}

/** For example, "full attention, a sliding window of 1,024 tokens". */
export function describeCacheGroups({ hasFullAttention, slidingWindow, recurrent }: CacheGroups): string {
  const names = [
    hasFullAttention && 'full attention',
    slidingWindow && `a sliding window of ${formatCount(slidingWindow.windowSize)} tokens`,
    recurrent && 'recurrent state',
  ];
  return names.filter(Boolean).join(', ');
}
