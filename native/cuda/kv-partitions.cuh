// Batch invariance fixes the order of a token's additions by absolute KV position. Each partition has its own online
// softmax, a segment's partitions are merged in order, and then the segments are. src/runner/attention/kv-partitions.ts
// has the same sizes, and the reasons for them.

__device__ inline int getGrownSize(int position, int windowSize, int minSize, int countPerDoubling) {
  return max(minSize, (1 << 31 - __clz(min(position, windowSize - 1) | 1)) / countPerDoubling);
}

__device__ inline int getPartitionSize(int position, int windowSize) {
  const int minSize = min(position, windowSize - 1) < MIN_SEGMENT_SIZE ? FIRST_PARTITION_SIZE : MIN_PARTITION_SIZE;
  return getGrownSize(position, windowSize, minSize, PARTITIONS_PER_DOUBLING);
}

__device__ inline int getPartitionEnd(int position, int windowSize) {
  return (position | getPartitionSize(position, windowSize) - 1) + 1;
}

__device__ inline int getSegmentSize(int position, int windowSize) {
  return getGrownSize(position, windowSize, MIN_SEGMENT_SIZE, SEGMENTS_PER_DOUBLING);
}

// A thread's merged result for the KV before its current partition, in a block in which THREAD_COUNT threads have one.
// Level 0 has the earlier partitions of the current segment, and level 1 the earlier segments. The first levels are in
// registers, the next at SHARED_OFFSET in shared memory, and the rest in global memory.
template <int THREAD_COUNT, int REGISTER_LEVEL_COUNT, int SHARED_LEVEL_COUNT, int SHARED_OFFSET, int LEVEL>
struct SavedResult {
  static constexpr bool IS_IN_REGISTERS = LEVEL < REGISTER_LEVEL_COUNT,
                        IS_IN_SHARED_MEMORY = LEVEL < REGISTER_LEVEL_COUNT + SHARED_LEVEL_COUNT;
  // A row has its pairs of columns, and then its statistics.
  static constexpr int ROW_LENGTH = ROW_PAIR_COUNT + 1, LEVEL_LENGTH = 2 * ROW_LENGTH * THREAD_COUNT;
  float2 registers[IS_IN_REGISTERS ? 2 * ROW_LENGTH : 1] = {};

  static constexpr int STRIDE = IS_IN_REGISTERS ? 1 : THREAD_COUNT;

  // The row's elements are STRIDE apart.
  __device__ float2* getRow(const AttentionParams& params, int r) {
    if constexpr (IS_IN_REGISTERS) return registers + r * ROW_LENGTH;
    float2* const sharedLevels = reinterpret_cast<float2*>(dynamicSharedMemory + SHARED_OFFSET);
    float2* const globalLevels = reinterpret_cast<float2*>(params.workspace->partials);
    float2* const level = IS_IN_SHARED_MEMORY ? sharedLevels + (LEVEL - REGISTER_LEVEL_COUNT) * LEVEL_LENGTH
                                              : globalLevels + (2 * blockIdx.x + LEVEL) * LEVEL_LENGTH;
    return level + getPinnedThreadIndex() + r * ROW_LENGTH * STRIDE;
  }

  template <class Row>
  __device__ void saveRow(const AttentionParams& params, int r, const Row& row) {
    float2* const elements = getRow(params, r);
    forEachPair(row, [&](int n, float2 pair) { elements[n * STRIDE] = pair; });
    elements[ROW_PAIR_COUNT * STRIDE] = {row.stats.max, row.stats.sum};
  }

  // Returns saved row `r` merged with `later`, or the values of `later` unless `isSaved`.
  template <class Row>
  __device__ auto mergeRow(const AttentionParams& params, int r, bool isSaved, Row later) {
    const float2* const elements = getRow(params, r);
    MergeWeights weights{0, 1};
    if (isSaved) {
      const float2 stats = elements[ROW_PAIR_COUNT * STRIDE];
      weights = mergeStats({stats.x, stats.y}, later.stats);
    }
    return createRowResult(later.stats, [=](int n) {
      // Registers hold zeros or this row's own values, so a weight of 0 is enough.
      const float2 saved = isSaved || IS_IN_REGISTERS ? elements[n * STRIDE] : float2{}, pair = later.getPair(n);
      return float2{weights.apply(saved.x, pair.x), weights.apply(saved.y, pair.y)};
    });
  }
};

template <int... LAYOUT>
struct SavedResults {
  SavedResult<LAYOUT..., 0> partitions;
  SavedResult<LAYOUT..., 1> segments;
};
