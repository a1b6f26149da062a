// What the attention kernels do with a work tile. Its rows pack all the query heads of one KV head (GQA packing) for all
// its tokens, so the keys and values are read once for all of them, even across sequences.

// A work tile and one of the KV heads.
struct Task {
  WorkTile tile;
  int kvHead;

  __device__ Task(const AttentionParams& params, unsigned index)
      : tile(params.workQueues->tiles[index / KV_HEAD_COUNT]), kvHead(index % KV_HEAD_COUNT) {}

  template <class Fragment, class Row>
  __device__ void writeRow(const AttentionParams& params, int r, const Row& row, bool continuesSegment) const {
    Fragment::writeRow(params, tile, kvHead, r, row, continuesSegment,
                       [&](int token) { return params.tokenMetadata[token].splits; });
  }
};

// Such a tile lacks the segment's earlier partitions, so only the combine kernel can merge its own in order.
__device__ inline bool isSegmentContinued(const WorkTile& tile, int segmentStart) {
  return tile.splitIndex > 0 && tile.kvStart > segmentStart;
}

// The end of the partitions from `position` on that `tile` merges with each other.
__device__ inline int getMergeEnd(const AttentionParams& params, const WorkTile& tile, int position) {
  const int segmentSize = getSegmentSize(position, params.scalars.intArgument), segmentStart = position & -segmentSize;
  return isSegmentContinued(tile, segmentStart) ? position : min(segmentStart + segmentSize, tile.kvEnd);
}

// Merges the partition that has `position` with the tile's earlier ones, and saves or writes the result.
template <class Fragment, class Saved>
__device__ inline void finishPartition(const AttentionParams& params, Task task, int position, const Fragment& fragment,
                                       Saved& saved) {
  WorkTile& tile = task.tile;
  if constexpr (!BATCH_INVARIANCE)
    return fragment.forEachRow(tile, [&](int r, const auto& row) { task.writeRow<Fragment>(params, r, row, true); });
  const int windowSize = params.scalars.intArgument, size = getPartitionSize(position, windowSize),
            segmentSize = getSegmentSize(position, windowSize), start = position & -size,
            segmentStart = position & -segmentSize;
  const bool continuesSegment = isSegmentContinued(tile, segmentStart);
  if (continuesSegment) tile.splitIndex += start - (tile.kvStart & -size) >> 31 - __clz(size);
  const bool hasEarlierPartitions = !continuesSegment && start > max(segmentStart, tile.kvStart),
             hasEarlierSegments = segmentStart > tile.kvStart,
             isWritten = continuesSegment || start + size >= tile.kvEnd;
  fragment.forEachRow(tile, [&](int r, const auto& partition) {
    // A shortcut for the tiles of a small step, whose time is mostly latency. With two slices, MMA would spill.
    constexpr bool HAS_SHORTCUT = USE_WGMMA || SLICE_COUNT == 1;
    if (HAS_SHORTCUT && isWritten && !hasEarlierPartitions && !hasEarlierSegments)
      return task.writeRow<Fragment>(params, r, partition, continuesSegment);
    const auto segment = saved.partitions.mergeRow(params, r, hasEarlierPartitions, partition);
    if (!isWritten && start + size < segmentStart + segmentSize) return saved.partitions.saveRow(params, r, segment);
    const auto total = saved.segments.mergeRow(params, r, hasEarlierSegments, segment);
    if (!isWritten) return saved.segments.saveRow(params, r, total);
    task.writeRow<Fragment>(params, r, total, !HAS_SHORTCUT && continuesSegment);
  });
}
