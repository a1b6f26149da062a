// Batch invariance fixes the order of a token's additions by absolute KV position. Each partition has its own online
// softmax, a segment's partitions are merged in order, and then the segments are. A thread block can merge any prefix
// of that order, and the combine kernel merges the rest with the same arithmetic.

/** Macros of native/cuda/kv-partitions.cuh. All are powers of two. */
export const PARTITION_SIZES = {
  /** In the first segment, and in a window no longer than a segment. A partition is a short stream's serial work. */
  FIRST_PARTITION_SIZE: 128,
  /** Each partition costs a merge. Each sequence reads the partition in which its shared prefix ends. */
  MIN_PARTITION_SIZE: 256,
  /** A range that is spread over the GPU writes a partial result for each segment. */
  MIN_SEGMENT_SIZE: 1024,
  /** Sizes grow with the position, so that a token's partial results grow only with its logarithm. */
  PARTITIONS_PER_DOUBLING: 64,
  SEGMENTS_PER_DOUBLING: 8,
} as const;

const { FIRST_PARTITION_SIZE, MIN_PARTITION_SIZE, MIN_SEGMENT_SIZE, PARTITIONS_PER_DOUBLING, SEGMENTS_PER_DOUBLING } =
  PARTITION_SIZES;

/** The partitions and segments of a layer. Their sizes stop growing at its window size. */
export class KvPartitions {
  private readonly windowSize: number;

  constructor(windowSize: number) {
    this.windowSize = windowSize;
  }

  getPartitionStart(position: number): number {
    return position & -this.getPartitionSize(position);
  }

  getPartitionEnd(position: number): number {
    return (position | (this.getPartitionSize(position) - 1)) + 1;
  }

  getSegmentStart(position: number): number {
    return position & -this.getSegmentSize(position);
  }

  /**
   * The end of a work tile that starts at `start`, in a range that ends at `end`. The tile is at most `maxLength` long,
   * or one partition. Only a token's first tile can span segments, and it then ends with a segment or with the token's KV.
   */
  getTileEnd(start: number, end: number, maxLength: number, isFirstTile: boolean, isLastRange: boolean): number {
    const limit = Math.min(end, start + maxLength);
    const segmentEnd = (start | (this.getSegmentSize(start) - 1)) + 1;
    if (limit === end && (end <= segmentEnd || (isFirstTile && isLastRange))) return end;
    if (limit >= segmentEnd) return isFirstTile ? this.getSegmentStart(limit) : segmentEnd;
    return Math.min(end, Math.max(this.getPartitionEnd(start), this.getPartitionStart(limit)));
  }

  /** The partial results that a work tile writes: one, or one for each partition if it continues another's segment. */
  countSplits(start: number, end: number, isFirstTile: boolean): number {
    if (isFirstTile || this.getSegmentStart(start) === start) return 1;
    return Math.ceil((end - this.getPartitionStart(start)) / this.getPartitionSize(start));
  }

  private getPartitionSize(position: number): number {
    const minSize =
      Math.min(position, this.windowSize - 1) < MIN_SEGMENT_SIZE ? FIRST_PARTITION_SIZE : MIN_PARTITION_SIZE;
    return this.getGrownSize(position, minSize, PARTITIONS_PER_DOUBLING);
  }

  private getSegmentSize(position: number): number {
    return this.getGrownSize(position, MIN_SEGMENT_SIZE, SEGMENTS_PER_DOUBLING);
  }

  private getGrownSize(position: number, minSize: number, countPerDoubling: number): number {
    const powerOfTwo = 1 << (31 - Math.clz32(Math.min(position, this.windowSize - 1) | 1));
    return Math.max(minSize, (powerOfTwo / countPerDoubling) | 0);
  }
}
