// A warp's query rows: their scores, online softmax and output, one KV tile at a time.

constexpr float SOFTMAX_SCALE_LOG2 = ATTENTION_SCALE * LOG2_E;

// The fragments of a head of 512 do not fit in a thread's registers. Two warpgroups then have the same query rows, and
// each has one slice of the head's columns.
constexpr int SLICE_SIZE = HEAD_SIZE / SLICE_COUNT, WARPGROUP_SIZE = 128;

// The compiler would derive values from `threadIdx.x` before the KV loop, and spill them.
__device__ inline unsigned getPinnedThreadIndex() {
  unsigned thread = threadIdx.x;
  pinRegister(thread);
  return thread;
}

__device__ inline unsigned getSliceIndex(unsigned thread = threadIdx.x) {
  return SLICE_COUNT > 1 ? thread / WARPGROUP_SIZE : 0;
}

// Dynamic shared memory has the KV pipeline's tiles, the slices' partial scores, 16 bytes of queue state, and any
// `SavedResult`.
constexpr int PARTIAL_SCORE_BYTES = SLICE_COUNT > 1 ? M64_THREAD_COUNT * KV_TILE_SIZE / 2 * sizeof(float) : 0,
              QUEUE_STATE_OFFSET = KV_PIPELINE_BYTES + PARTIAL_SCORE_BYTES;

// Adds the other slice's partial scores. Addition is commutative, so both slices get the same bits.
__device__ inline void addPartialScores(float (&scores)[KV_TILE_SIZE / 8][4]) {
  float4* const partialScores = reinterpret_cast<float4*>(dynamicSharedMemory + KV_PIPELINE_BYTES);
  UNROLL
  for (int n = 0; n < KV_TILE_SIZE / 8; n++) {
    partialScores[n * M64_THREAD_COUNT + threadIdx.x] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
  }
  synchronizeWarps<2, 4>(threadIdx.x % WARPGROUP_SIZE / 32);
  UNROLL
  for (int n = 0; n < KV_TILE_SIZE / 8; n++) {
    const float4 other = partialScores[n * M64_THREAD_COUNT + (threadIdx.x ^ WARPGROUP_SIZE)];
    scores[n][0] += other.x, scores[n][1] += other.y, scores[n][2] += other.z, scores[n][3] += other.w;
  }
}

constexpr int ROW_PAIR_COUNT = SLICE_SIZE / 8;

// A lane's part of one row's unnormalized output. `getPair(n)` computes two of its columns on demand, since the
// accumulators leave no registers for a whole row.
template <class GetPair>
struct RowResult {
  SoftmaxStats stats;
  GetPair getPair;
};

template <class GetPair>
__device__ inline RowResult<GetPair> createRowResult(SoftmaxStats stats, GetPair getPair) {
  return {stats, getPair};
}

// The compiler does not move a load above a store that might alias it, so a batch's loads come first.
template <class Row, class Store>
__device__ inline void forEachPair(const Row& row, Store store) {
  // The MMA variant has the fewest registers to spare.
  constexpr int MAX_BATCH_SIZE = USE_WGMMA || SLICE_SIZE <= 128 ? 8 : FP8_KV ? 2 : 4,
                BATCH_SIZE = ROW_PAIR_COUNT % 8 ? ROW_PAIR_COUNT : MAX_BATCH_SIZE;
  UNROLL
  for (int first = 0; first < ROW_PAIR_COUNT; first += BATCH_SIZE) {
    float2 pairs[BATCH_SIZE];
    UNROLL
    for (int i = 0; i < BATCH_SIZE; i++) pairs[i] = row.getPair(first + i);
    UNROLL
    for (int i = 0; i < BATCH_SIZE; i++) store(first + i, pairs[i]);
  }
}

// A lane's part of one KV tile's scores, and of its softmax weights as the A operand of PV.
typedef float TileScores[KV_TILE_SIZE / 8][4];
typedef Half2 TileWeights[KV_TILE_SIZE / 16][4];

__device__ inline void packWeights(TileWeights& weights, const TileScores& scores) {
  UNROLL
  for (int i = 0; i < KV_TILE_SIZE / 4; i++)
    weights[i / 4][i % 4] = packHalf2(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
}

// The statistics of a lane's two rows. A sum has only this lane's columns.
struct LaneStats {
  SoftmaxStats rows[2] = {{EMPTY_MAX, 0}, {EMPTY_MAX, 0}};
};

// One lane's fragments and online softmax state, for two query rows of a work tile that THREAD_COUNT threads share.
// Accumulator element `i` belongs to row `i / 2`.
template <int THREAD_COUNT>
struct QueryFragment {
  Half2 queries[SLICE_SIZE / 16][4];
  float accumulators[SLICE_SIZE / 8][4];
  LaneStats stats;
  // Each row attends to the `windowSize` positions that end with this one. A work tile needs no mask of its own, since it
  // ends with a KV tile or after these.
  int lastPositions[2];
  const int& windowSize;

  // The thread's index among the tile's threads that have its slice.
  __device__ static unsigned getRowThreadIndex(unsigned thread = threadIdx.x) {
    return thread % (THREAD_COUNT / SLICE_COUNT);
  }

  __device__ static int getRow(int r, unsigned thread = threadIdx.x) {
    return getRowThreadIndex(thread) / 32 * 16 + thread % 32 / 4 + 8 * r;
  }

  __device__ QueryFragment(const AttentionParams& params, const WorkTile& tile, int kvHead)
      : windowSize(params.scalars.intArgument) {
    const unsigned thread = getPinnedThreadIndex();
    UNROLL
    for (int r = 0; r < 2; r++) {
      // Padding rows repeat the last token, and are not written.
      const int token = tile.firstToken + min(getRow(r, thread) / GQA_GROUP_SIZE, tile.tokenCount - 1);
      const int head = kvHead * GQA_GROUP_SIZE + getRow(r, thread) % GQA_GROUP_SIZE;
      lastPositions[r] = params.tokenMetadata[token].position;
      const Chunk* query = params.getQkvRow(token) + head * CHUNKS_PER_HEAD + getSliceIndex(thread) * SLICE_SIZE / 8;
      UNROLL
      for (int c = 0; c < SLICE_SIZE / 8; c++) queries[c / 2][c % 2 * 2 + r] = query[c].pairs[threadIdx.x % 4];
    }
  }

  __device__ void resetSoftmax() {
    stats = {};
    UNROLL
    for (int i = 0; i < SLICE_SIZE / 2; i++) accumulators[i / 4][i % 4] = 0;
  }

  // Replaces `scores` with their softmax weights, and returns each row's factor for `rescaleAccumulators`. The roundings
  // are explicit, so that every kernel that inlines this gets the same bits.
  __device__ float2 applySoftmax(TileScores& scores, int kvStart) {
    const int distances[2] = {lastPositions[0] - kvStart, lastPositions[1] - kvStart};
    if (min(distances[0], distances[1]) < KV_TILE_SIZE - 1 || max(distances[0], distances[1]) >= windowSize) {
      const int laneColumn = getPinnedThreadIndex() % 4 * 2;
      UNROLL
      for (int n = 0; n < KV_TILE_SIZE / 8; n++) {
        UNROLL
        for (int i = 0; i < 4; i++) {
          // A later position's distance is negative, and so wraps around.
          if (unsigned(distances[i / 2] - laneColumn - (8 * n + i % 2)) >= windowSize) scores[n][i] = NEGATIVE_INFINITY;
        }
      }
    }
    float factors[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
      SoftmaxStats& row = stats.rows[r];
      float newMax = NEGATIVE_INFINITY;
      UNROLL
      for (int n = 0; n < KV_TILE_SIZE / 8; n++) newMax = fmaxf(newMax, fmaxf(scores[n][2 * r], scores[n][2 * r + 1]));
      newMax = fmaxf(row.max, SOFTMAX_SCALE_LOG2 * warpReduce<4>(newMax, [](float a, float b) { return fmaxf(a, b); }));
      factors[r] = exp2Approx(row.max - newMax);
      row.max = newMax;
      UNROLL
      for (int n = 0; n < KV_TILE_SIZE / 8; n++) {
        float* const pair = scores[n] + 2 * r;
        pair[0] = exp2Approx(fmaf(pair[0], SOFTMAX_SCALE_LOG2, -newMax));
        pair[1] = exp2Approx(fmaf(pair[1], SOFTMAX_SCALE_LOG2, -newMax));
        row.sum = fmaf(row.sum, n == 0 ? factors[r] : 1, pair[0] + pair[1]);
      }
    }
    return {factors[0], factors[1]};
  }

  __device__ void rescaleAccumulators(float2 factors) {
    UNROLL
    for (int i = 0; i < SLICE_SIZE / 2; i++) accumulators[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
  }

  __device__ void attendKvTile(const char* keys, const char* values, int kvStart) {
    TileScores scores = {};
    gemmTile<false>(scores, queries, keys);
    if constexpr (SLICE_COUNT > 1) addPartialScores(scores);
    rescaleAccumulators(applySoftmax(scores, kvStart));
    TileWeights weights;
    packWeights(weights, scores);
    gemmTile<true>(accumulators, weights, values);
  }

  // The whole warp must call it.
  __device__ auto getRowResult(int r) const {
    return createRowResult({stats.rows[r].max, warpReduceSum<4>(stats.rows[r].sum)},
                           [this, r](int n) { return float2{accumulators[n][2 * r], accumulators[n][2 * r + 1]}; });
  }

  // Calls `visit(r, result)` for those of this lane's rows that are not padding. The whole warp must call it.
  template <class Visit>
  __device__ void forEachRow(const WorkTile& tile, Visit visit) const {
    const decltype(getRowResult(0)) rows[2] = {getRowResult(0), getRowResult(1)};
    UNROLL
    for (int r = 0; r < 2; r++) {
      if (getRow(r, getPinnedThreadIndex()) < tile.tokenCount * GQA_GROUP_SIZE) visit(r, rows[r]);
    }
  }

  // Writes split `tile.splitIndex` of row `r`, or its output if its token has no splits.
  template <class Row, class GetSplits>
  __device__ static void writeRow(const AttentionParams& params, const WorkTile& tile, int kvHead, int r,
                                  const Row& row, bool continuesSegment, GetSplits getSplits) {
    const unsigned thread = getPinnedThreadIndex();
    const int token = tile.firstToken + getRow(r, thread) / GQA_GROUP_SIZE,
              head = kvHead * GQA_GROUP_SIZE + getRow(r, thread) % GQA_GROUP_SIZE,
              firstPair = getSliceIndex(thread) * SLICE_SIZE / 2 + thread % 4;
    const SplitRange splits = getSplits(token);
    if (splits.count) {
      PartialResult& partial = params.workspace->partials[splits.first + tile.splitIndex];
      float2* const pairs = reinterpret_cast<float2*>(partial.outputs[head]) + firstPair;
      forEachPair(row, [&](int n, float2 pair) { pairs[4 * n] = pair; });
      partial.stats[head] = {row.stats.max, continuesSegment ? -row.stats.sum : row.stats.sum};
    } else {
      const float scale = getOutputScale(params, row.stats, head);
      Half2* const pairs = params.output + ((token * HEAD_COUNT + head) * (HEAD_SIZE / 2) + firstPair);
      forEachPair(row, [&](int n, float2 pair) { pairs[4 * n] = normalizePair(pair.x, pair.y, scale); });
    }
  }
};
