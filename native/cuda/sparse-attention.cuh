// Attention over a sparse token's compacted KV: its selected groups, then its incomplete group. That is always divided
// into the same splits, so a token's result does not depend on the rest of the batch.

// The cache rows of one split, which the block locates once.
struct SplitRows {
  size_t offsets[SPARSE_SPLIT_LENGTH];
  // Of the keys and of the values, in FP8. They are not contiguous, so no asynchronous copy can fetch them.
  unsigned short scales[2][FP8_KV ? SPARSE_SPLIT_LENGTH : 1];
};

// A `KvPipeline` source that gathers a split's rows.
struct GatheredKv {
  const AttentionParams& params;
  const WorkTile& tile;

  __device__ static SplitRows& getRows() {
    return *reinterpret_cast<SplitRows*>(dynamicSharedMemory + KV_PIPELINE_BYTES);
  }

  __device__ Chunk* getCache(bool isValue) const {
    return isValue ? params.valueCache + params.valueOffset : params.keyCache + params.keyOffset;
  }

  // Rows past the end repeat the last one, and get no weight.
  __device__ void locateRows(const int* selectedGroups, int ownGroup, int kvHead) const {
    UNROLL
    for (int firstRow = 0; firstRow < SPARSE_SPLIT_LENGTH; firstRow += SPARSE_THREAD_COUNT) {
      const int row = min(firstRow + int(threadIdx.x), SPARSE_SPLIT_LENGTH - 1);
      const unsigned index = min(tile.kvStart + row, tile.kvEnd - 1), rank = index / TOKENS_PER_GROUP,
                     group = rank < SELECTED_GROUP_COUNT ? selectedGroups[rank] : ownGroup,
                     position = group * TOKENS_PER_GROUP + index % TOKENS_PER_GROUP;
      const size_t offset = params.getCacheOffset(tile.pageTableOffset + position / KV_PAGE_SIZE, position, kvHead);
      getRows().offsets[row] = offset;
      UNROLL
      for (int i = 0; i < 2 * FP8_KV; i++) getRows().scales[i][row] = *getFp8Scale(getCache(i) + offset, position);
    }
  }

  __device__ void copyTilesAsync(char* stage, int kvStart) const {
    const size_t* const offsets = getRows().offsets + (kvStart - tile.kvStart);
    forEachTileChunk<SPARSE_THREAD_COUNT>([&](TileChunk part) {
      const size_t offset = offsets[part.threadRow + part.rowOffset] + part.chunk;
      UNROLL
      for (int i = 0; i < 2; i++) copyAsync(part.getAddress(stage + i * TILE_BYTES), getCache(i) + offset, true);
    });
  }

  __device__ void copyTilesAsync(Fp8Tile* stage, int kvStart) const {
    const int firstRow = kvStart - tile.kvStart;
    UNROLL
    for (int firstChunk = 0; firstChunk < KV_TILE_SIZE * KV_ROW_CHUNKS; firstChunk += SPARSE_THREAD_COUNT) {
      const unsigned chunk = firstChunk + threadIdx.x;
      if (chunk >= KV_TILE_SIZE * KV_ROW_CHUNKS) break;
      const size_t offset = getRows().offsets[firstRow + chunk / KV_ROW_CHUNKS] + chunk % KV_ROW_CHUNKS;
      UNROLL
      for (int i = 0; i < 2; i++)
        copyAsync(reinterpret_cast<char*>(stage[i].values) + 16 * chunk, getCache(i) + offset, true);
    }
    if (threadIdx.x >= 2 * KV_TILE_SIZE) return;
    const unsigned i = threadIdx.x / KV_TILE_SIZE, row = threadIdx.x % KV_TILE_SIZE;
    stage[i].scales[row] = getRows().scales[i][firstRow + row];
  }
};

// `index` is the token's index in its microbatch.
__device__ inline SplitRange getSparseSplits(int index) { return {index * SPARSE_SPLIT_COUNT, SPARSE_SPLIT_COUNT}; }

// A block has the query heads of one token and KV head, for one split at a time.
extern "C" __global__ void __launch_bounds__(SPARSE_THREAD_COUNT) attendSelectedGroups(const SparseParams params) {
  waitForGridDependencies();
  constexpr int TASKS_PER_TOKEN = SPARSE_SPLIT_COUNT * KV_HEAD_COUNT;
  const int firstToken = params.indexerWorkspace->firstToken, tokenCount = params.getMicrobatchTokenCount(firstToken);
  for (unsigned task = blockIdx.x; task < tokenCount * TASKS_PER_TOKEN; task += gridDim.x) {
    const int index = task / TASKS_PER_TOKEN, split = task / KV_HEAD_COUNT % SPARSE_SPLIT_COUNT,
              kvHead = task % KV_HEAD_COUNT;
    const TokenMetadata metadata = params.tokenMetadata[firstToken + index];
    if (!isSparse(metadata.position)) continue;
    const int kvLength = SELECTED_GROUP_COUNT * TOKENS_PER_GROUP + (metadata.position + 1) % TOKENS_PER_GROUP,
              kvStart = split * SPARSE_SPLIT_LENGTH, kvEnd = min(kvStart + SPARSE_SPLIT_LENGTH, kvLength);
    const WorkTile tile{firstToken + index, 1, kvStart, kvEnd, getPageTableOffset(metadata), split};
    const KvPipeline<SPARSE_THREAD_COUNT, GatheredKv> pipeline{tile, {params, tile}};
    __syncthreads();
    pipeline.source.locateRows(params.getSelectedGroups(index), metadata.position / TOKENS_PER_GROUP, kvHead);
    __syncthreads();
    pipeline.startCopies();
    QueryFragment<SPARSE_THREAD_COUNT> fragment(params, tile, kvHead);
    fragment.lastPositions[0] = fragment.lastPositions[1] = kvEnd - 1;
    fragment.resetSoftmax();
    for (int start = kvStart; start < kvEnd; start += KV_TILE_SIZE) {
      const char* const keys = pipeline.acquireTiles(start);
      fragment.attendKvTile(keys, keys + TILE_BYTES, start);
    }
    fragment.forEachRow(tile, [&](int r, const auto& row) {
      fragment.writeRow(params, tile, kvHead, r, row, true, [&](int) { return getSparseSplits(index); });
    });
  }
}

// Ends the microbatch.
extern "C" __global__ void combineSparseSplits(const SparseParams params) {
  waitForGridDependencies();
  const int firstToken = params.indexerWorkspace->firstToken, tokenCount = params.getMicrobatchTokenCount(firstToken);
  if (getGlobalThreadIndex() == 0) params.indexerWorkspace->nextFirstToken = firstToken + tokenCount;
  for (unsigned thread = getGlobalThreadIndex(); thread < tokenCount * COMBINE_LANES_PER_TOKEN;
       thread += gridDim.x * blockDim.x) {
    const int index = thread / COMBINE_LANES_PER_TOKEN;
    if (isSparse(params.tokenMetadata[firstToken + index].position))
      writeCombinedOutput(params, firstToken + index, thread % COMBINE_LANES_PER_TOKEN, getSparseSplits(index));
  }
}
