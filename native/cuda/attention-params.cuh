// The parameters of the attention kernels. The host writes `TokenMetadata` and `WorkQueues` in src/runner/attention.

constexpr int GQA_GROUP_SIZE = HEAD_COUNT / KV_HEAD_COUNT, CHUNKS_PER_HEAD = HEAD_SIZE / 8,
              QKV_HEAD_COUNT = HEAD_COUNT + 2 * KV_HEAD_COUNT, CHUNKS_PER_SLOT = KV_HEAD_COUNT * CHUNKS_PER_HEAD;
// The chunks of one head's key or value in the cache.
constexpr int KV_ROW_CHUNKS = FP8_KV ? HEAD_SIZE / 16 : CHUNKS_PER_HEAD;

// A token's rows in the split-KV workspace. If `count` is 0, its only work tile writes the output directly.
struct SplitRange {
  int first, count;
};

struct alignas(16) TokenMetadata {
  int position;
  // The row of `pageTable` that has the token's block.
  int pageTableRow;
  SplitRange splits;
};

// Consecutive query tokens attend to the positions [kvStart, kvEnd), which are split `splitIndex` of each token's KV.
// With batch invariance, a tile that continues another tile's segment writes one split for each of its partitions.
struct alignas(16) WorkTile {
  int firstToken, tokenCount, kvStart, kvEnd;
  // Block `b` is in row `pageTableOffset + b` of `pageTable`. `kvStart` is a multiple of KV_TILE_SIZE.
  int pageTableOffset, splitIndex;
  // The node's first kernel writes no KV before this position.
  int cachedEnd;
};

// One queue for each tile shape: M64, then M128.
struct WorkQueues {
  struct {
    int firstTile, tileCount;
  } queues[2];
  alignas(32) WorkTile tiles[1];
};

// A query row's largest base-2 logit in a KV range, and the sum of its weights relative to that logit.
struct alignas(8) SoftmaxStats {
  float max, sum;
};

// A token's unnormalized output for one split. The sign bit of `sum` is set if the split continues a segment.
struct PartialResult {
  alignas(16) float outputs[HEAD_COUNT][HEAD_SIZE];
  SoftmaxStats stats[ceilDiv(HEAD_COUNT, 16) * 16];
};

struct Workspace {
  // For each queue, the number of work tiles dequeued, not counting each block's first. The rest pads a cache line.
  unsigned tileCounters[32];
  // The planner leaves the first ones to `SavedResult`.
  PartialResult partials[1];
};

struct AttentionParams {
  // Each row has the queries, the keys and the values if `writesKv`, any indexer's input, and the gate if
  // `hasOutputGate`.
  Chunk* qkv;
  Chunk *keyCache, *valueCache;
  // Null in a layer without RoPE, or without that norm.
  const Chunk *cosCache, *sinCache, *queryNormWeight, *keyNormWeight, *valueNormWeight;
#if HAS_SINKS
  // Each head's extra softmax logit, whose value vector is zero.
  const unsigned short* sinks;
#endif
  const int* pageTable;
  const TokenMetadata* tokenMetadata;
  const WorkQueues* workQueues;
  Workspace* workspace;
  // Only the sparse kernels read these. The query norm's weights precede the key norm's.
  const Chunk* indexerNormWeights;
  struct IndexerWorkspace* indexerWorkspace;
  Half2* output;
  // `intArgument` is the sliding window, and `floatArgument` is the head norms' epsilon.
  KernelScalars scalars;
  // In chunks. A page's keys start at `keyCache + page * pageStride + keyOffset`, as [position, head, column], or as
  // fp8-kv.cuh describes.
  size_t pageStride, keyOffset, valueOffset;
  // `pageTable` has a row for each block and a column for each of its pages.
  size_t pageTableColumnCount, pageTableColumn;
  // In chunks. The first `ropeTableWidth` chunks of a head rotate with those `rotaryDistance` after them.
  size_t ropeTableWidth, rotaryDistance;
  size_t writesKv, hasOutputGate;

  __device__ Chunk* getQkvRow(int token) const { return qkv + token * (unsigned(scalars.columnCount) / 8); }

  __device__ size_t getPageOffset(int pageTableRow) const {
    const unsigned page = pageTable[pageTableRow * int(pageTableColumnCount) + int(pageTableColumn)];
    return size_t(page) * unsigned(pageStride);
  }

  // Relative to `keyCache + keyOffset`, or to `valueCache + valueOffset`.
  __device__ size_t getCacheOffset(int pageTableRow, unsigned position, unsigned kvHead) const {
    constexpr int POSITION_STRIDE = FP8_KV ? KV_ROW_CHUNKS : CHUNKS_PER_SLOT,
                  HEAD_STRIDE = FP8_KV ? KV_PAGE_SIZE * (HEAD_SIZE + 2) / 16 : CHUNKS_PER_HEAD;
    return getPageOffset(pageTableRow) + (position % KV_PAGE_SIZE * POSITION_STRIDE + kvHead * HEAD_STRIDE);
  }
};
