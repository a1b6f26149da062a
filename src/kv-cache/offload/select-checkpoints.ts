import type { PoolGeometry } from '../../common/cache-groups.ts';
import { getPageBytes, type PageLayout } from '../../common/page-layout.ts';
import type { CheckpointInfo } from '../checkpoints/checkpoint-access.ts';
import { MIN_LOAD_TOKENS } from './protocol.ts';

/** A sequence saves all its optional checkpoints if together they are this small. */
const SMALL_SAVE_BYTES = 64 * 2 ** 20;
/** Otherwise the last one precedes the prompt's end by a typical question, and each distance is a multiple of the last. */
const [MIN_DISTANCE_FROM_END, DISTANCE_FACTOR] = [256, 4];
/** Beyond the first, they add at most this fraction to the full-attention pages that the sequence saves. */
const MAX_OPTIONAL_FRACTION = 0.5;

/** What the sequence that is saved has computed or reused. */
export interface SavedRange {
  /** The position at which it resumed in the pool. */
  readonly start: number;
  readonly end: number;
  readonly promptLength: number;
  /** The positions at which its request expects later prompts to fork. */
  readonly checkpointPositions: readonly number[];
}

/** The sizes of a model's blocks and states in a tier that stores the pool's pages of `pageBytes` as they are. */
export function createRawPageLayout({ pageSize, cacheGroups }: PoolGeometry, pageBytes: number): PageLayout {
  const { hasFullAttention, slidingWindow, recurrent } = cacheGroups!;
  const rows = Number(hasFullAttention) + (slidingWindow?.pagesPerBlock ?? 0);
  const groups = {
    fullPageBytes: hasFullAttention ? pageBytes : 0,
    windowSize: slidingWindow?.windowSize,
    statePageBytes: recurrent && new Array<number>(recurrent.pagesPerState).fill(pageBytes),
  };
  return { pageSize, segments: [{ rows, slotBytes: pageBytes / pageSize }], groups };
}

/**
 * Returns the positions at which to save a sequence, in ascending order. A checkpoint can be as large as thousands of
 * tokens of KV, so those of earlier turns are left to expire, and few are saved that are not at a known fork.
 */
export function selectSavedPositions(
  layout: PageLayout,
  checkpoints: readonly CheckpointInfo[],
  range: SavedRange,
): number[] {
  const { start, checkpointPositions } = range;
  const [required, optional]: [number[], number[]] = [[], []];
  for (const { position, isLeased, isFork } of checkpoints) {
    // A load cannot pass a lease without its checkpoint, however short it is.
    if (position < MIN_LOAD_TOKENS && !isLeased) continue;
    if (isLeased || (isFork && (position >= start || checkpointPositions.includes(position)))) required.push(position);
    else if (position > start) optional.push(position);
  }
  const positions = new Set([...required, ...selectOptionalPositions(layout, optional, range)]);
  return [...positions].sort((first, second) => first - second);
}

function selectOptionalPositions(
  layout: PageLayout,
  positions: readonly number[],
  range: SavedRange,
): readonly number[] {
  const { pageSize, groups } = layout;
  const { fullPageBytes, windowSize, statePageBytes } = groups!;
  const { start, end, promptLength } = range;
  const blockCount = Math.ceil(end / pageSize) - Math.floor(start / pageSize);
  if (!statePageBytes && blockCount * getPageBytes(layout) <= SMALL_SAVE_BYTES) {
    // Adjacent windows cover every block, so a later prompt can resume at any token.
    const stride = pageSize * Math.max(1, Math.floor((windowSize! - 1) / pageSize));
    const firstIndex = Math.floor(start / stride) + 1;
    return Array.from(
      { length: Math.floor(end / stride) - firstIndex + 1 },
      (_, index) => (firstIndex + index) * stride,
    );
  }
  const stateBytes = statePageBytes?.reduce((sum, bytes) => sum + bytes) ?? 0;
  const checkpointBytes = stateBytes + Math.ceil((windowSize ?? 0) / pageSize) * getPageBytes(layout);
  if (positions.length * checkpointBytes <= SMALL_SAVE_BYTES) return positions;

  const selected: number[] = [];
  let minDistance = MIN_DISTANCE_FROM_END;
  for (const position of positions.toReversed()) {
    if (promptLength - position < minDistance) continue;
    selected.push(position);
    minDistance = DISTANCE_FACTOR * (promptLength - position);
  }
  const maxCount = Math.floor((MAX_OPTIONAL_FRACTION * blockCount * fullPageBytes) / checkpointBytes);
  return selected.slice(0, Math.max(1, maxCount));
}
