import { type Checkpoint, listBlocks } from '../checkpoints/checkpoint.ts';
import { FORK_PROBABILITY } from '../checkpoints/checkpoint-plan.ts';
import type { RadixNode } from '../radix-node.ts';
import type { RadixTree } from '../radix-tree.ts';

/** Comparing a sample keeps eviction in constant time, although every density changes with each allocation. */
const SAMPLE_SIZE = 16;
/** Added to every age, as a fraction of the pool's tokens, because even a new checkpoint is not hit at once. */
const MIN_AGE_FRACTION = 1 / 128;
/**
 * The newest checkpoints, up to this fraction of the pool, count as forks. Otherwise, in a full pool, a prompt's interval
 * checkpoints would evict each other before a second request could hit one.
 */
const NEWEST_FRACTION = 1 / 8;
/** A multiplicative hash of the clock chooses where each sample starts. */
const HASH_MULTIPLIER = 0x9e3779b1;
/** A waiting request's prefix is worth more than any other, but can be evicted. */
const RESERVED_DENSITY = Number.MAX_VALUE;

/**
 * Returns a checkpoint that saves less recomputation per page than `leaf`, the eviction policy's victim, or undefined.
 * Without `leaf`, it returns undefined only if no checkpoint holds an evictable page.
 */
export function selectCheckpointVictim(tree: RadixTree, leaf: RadixNode | undefined): Checkpoint | undefined {
  const { pool, pageSize, reservations } = tree;
  const { evictable, tick: now, evictedCount, addedPageCount } = tree.checkpoints!;
  const poolTokens = pool.pageCount * pageSize;
  // The policy may choose a young leaf, which must not make all older checkpoints look worthless.
  let minDensity = leaf ? pageSize / Math.max(now - leaf.lastCheckpointTick, poolTokens) : Infinity;
  if (leaf && reservations.hasLastPage(leaf)) minDensity = RESERVED_DENSITY;
  let victim: Checkpoint | undefined;
  const firstIndex = Math.imul(now + evictedCount, HASH_MULTIPLIER) >>> 8;
  for (let offset = 0; offset < evictable.length && (offset < SAMPLE_SIZE || (!leaf && !victim)); offset++) {
    const checkpoint = evictable[(firstIndex + offset) % evictable.length]!;
    const isNew = addedPageCount - checkpoint.creationPageCount <= NEWEST_FRACTION * pool.pageCount;
    const reuseProbability = isNew ? FORK_PROBABILITY : checkpoint.reuseProbability;
    let density = getHitDensity(checkpoint, reuseProbability, now + MIN_AGE_FRACTION * poolTokens);
    if (reservations.hasCheckpoint(checkpoint)) density = Math.max(density, RESERVED_DENSITY);
    if (density >= minDensity) continue;
    minDensity = density;
    victim = checkpoint;
  }
  return victim;
}

/** The expected tokens saved, per page and per unit of age. Infinity if evicting `checkpoint` can free nothing. */
function getHitDensity(checkpoint: Checkpoint, reuseProbability: number, now: number): number {
  const { position, lastAccessTick } = checkpoint;
  let pageCount = 0;
  for (const { pages, refCount, pinCounts, checkpointCount } of listBlocks(checkpoint)) {
    if (refCount === 0 && !pinCounts) pageCount += pages.length / checkpointCount;
  }
  const savedTokens = position - getFallbackPosition(checkpoint);
  return (reuseProbability * savedTokens) / pageCount / (now - lastAccessTick);
}

/**
 * The previous checkpoint's position, or a later fork at which a more recent prompt took another branch. Otherwise each
 * abandoned branch, such as reasoning that the next turn omits, would be credited with the whole conversation before it.
 */
function getFallbackPosition(checkpoint: Checkpoint): number {
  for (let { node } = checkpoint; node.parent; node = node.parent) {
    const previous = node.checkpoints?.findLast(({ position }) => position < checkpoint.position);
    if (previous) return previous.position;
    if (node.parent.mostRecentChild !== node) return node.start;
  }
  return 0;
}
