import type { AttentionModule } from '../gpu/cuda/attention-module.ts';
import { type KvPartitions, PARTITION_SIZES } from './kv-partitions.ts';

const { FIRST_PARTITION_SIZE, MIN_SEGMENT_SIZE } = PARTITION_SIZES;
/**
 * Up to this KV length each thread block gets one work tile. Above it, two smaller tiles balance the blocks better. A block
 * that has its multiprocessor to itself takes up to a segment.
 */
const MAX_SINGLE_WAVE_LENGTH = 512;
/** For this many tokens, a partial result for each partition costs little beside reading the partition. */
const MAX_FINE_SPLIT_TOKENS = 4;
/** A tile of more tokens may exceed its target length by this factor, to end with a partition or a segment. */
const COARSE_SPLIT_SLACK = 1.25;

/** Consecutive tokens of the batch, which all attend to the KV positions [start, end) through the same pages. */
export interface KvRange {
  readonly tokenCount: number;
  readonly start: number;
  readonly end: number;
  /** The preceding shared range. It ends at `start`, or earlier if the positions between are before the window. */
  readonly parent: KvRange | undefined;
  /** True for a prefix that several sequences share. False for the last range of its tokens. */
  readonly isShared: boolean;
  /** An index into `AttentionModule.tileShapes`. */
  readonly tileShapeIndex: 0 | 1;
  /** The number of splits that its tokens have up to `end`. `splitRanges` sets it. */
  endSplit: number;
}

/** The positions [start, start + length) of a range. Each of the range's query tiles has one work tile for them. */
export interface KvSlice<Range extends KvRange> {
  readonly range: Range;
  readonly start: number;
  readonly length: number;
  readonly splitIndex: number;
}

/** The target lengths of the work tiles that have one shape. */
function getTargetLengths(module: AttentionModule, ranges: readonly KvRange[], shapeIndex: number, splitScale: number) {
  const { residentTileCount } = module.tileShapes[shapeIndex]!;
  let [work, firstTileCount] = [0, 0];
  for (const { tileShapeIndex, tokenCount, start, end, parent } of ranges) {
    // In shared blocks, M64 tiles run last: they fill the blocks that M128 tiles leave idle, but not the reverse. Their
    // positions count alike, being bound by memory about as much as M128's by arithmetic.
    if (module.sharesBlocks ? tileShapeIndex > shapeIndex : tileShapeIndex !== shapeIndex) continue;
    const queryTileCount = Math.ceil(tokenCount / module.tileShapes[tileShapeIndex]!.maxTokens);
    work += queryTileCount * (end - start);
    if (!parent && tileShapeIndex === shapeIndex) firstTileCount += queryTileCount;
  }
  const workPerBlock = work / residentTileCount;
  const getLength = (singleWaveLength: number) => Math.min(workPerBlock, Math.max(singleWaveLength, workPerBlock / 2));
  const scaleLength = (length: number) =>
    splitScale * Math.max(1 + shapeIndex, Math.ceil(length / module.kvTileSize)) * module.kvTileSize;
  return {
    fine: scaleLength(getLength(module.sharesBlocks ? MIN_SEGMENT_SIZE : MAX_SINGLE_WAVE_LENGTH)),
    // With batch invariance, a tile that continues a segment writes a partial result for each partition.
    coarse: scaleLength(COARSE_SPLIT_SLACK * getLength(MIN_SEGMENT_SIZE)),
    // Only a token's first tile can merge segments. If all such tiles start at once, they can run until the kernel ends.
    first: firstTileCount <= residentTileCount ? scaleLength(workPerBlock) : 0,
  };
}

/**
 * Divides `ranges`, in which a parent precedes its children, into slices of about equal cost (split-KV). With
 * `partitions`, slices end only where batch invariance allows. A larger `splitScale` gives longer slices.
 */
export function splitRanges<Range extends KvRange>(
  module: AttentionModule,
  ranges: readonly Range[],
  partitions: KvPartitions | undefined,
  splitScale: number,
): KvSlice<Range>[] {
  const targetLengths = module.tileShapes.map((_, index) => getTargetLengths(module, ranges, index, splitScale));
  const alignment = partitions ? FIRST_PARTITION_SIZE : module.kvTileSize;
  const slices: KvSlice<Range>[] = [];
  for (const range of ranges) {
    const { fine, coarse, first } = targetLengths[range.tileShapeIndex]!;
    const length = range.end - range.start;
    const maxLength =
      partitions && range.tokenCount > MAX_FINE_SPLIT_TOKENS
        ? coarse
        : Math.ceil(length / Math.ceil(length / fine) / alignment) * alignment;
    let splitIndex = range.parent?.endSplit ?? 0;
    for (let start = range.start, end = start; start < range.end; start = end) {
      const isFirst = splitIndex === 0;
      end = partitions
        ? partitions.getTileEnd(start, range.end, Math.max(maxLength, isFirst ? first : 0), isFirst, !range.isShared)
        : Math.min(start + maxLength, range.end);
      slices.push({ range, start, length: end - start, splitIndex });
      splitIndex += partitions ? partitions.countSplits(start, end, isFirst) : 1;
    }
    range.endSplit = splitIndex;
  }
  return slices;
}
