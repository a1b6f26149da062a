// A KV tile is one head's keys or values for KV_TILE_SIZE positions, in shared memory. It is stored in panels of 64
// columns with the 128-byte XOR swizzle, which avoids bank conflicts.

constexpr int PANEL_BYTES = KV_TILE_SIZE * 128, TILE_BYTES = (HEAD_SIZE + 63) / 64 * PANEL_BYTES;

__device__ inline int getSwizzledOffset(int row, int chunk) {
  return chunk / 8 * PANEL_BYTES + getSwizzledChunkOffset(row, chunk % 8);
}

// One of a thread's chunks of a tile. `index` counts them, and `rowOffset` is a constant too.
struct TileChunk {
  int index, threadRow, rowOffset, chunk;

  // The swizzle repeats after 8 rows. In this form a thread's chunks differ by immediate offsets, and share a register.
  __device__ char* getAddress(char* tile) const {
    return tile + getSwizzledOffset(threadRow + rowOffset % 8, chunk) + rowOffset / 8 * 8 * 128;
  }
};

// Calls `visit` for each `TileChunk` of this thread.
template <int THREAD_COUNT, class Visit>
__device__ inline void forEachTileChunk(Visit visit) {
  constexpr int THREADS_PER_ROW = PADDED_HEAD_SIZE / 8, ROWS_PER_ITERATION = THREAD_COUNT / THREADS_PER_ROW;
  const int chunk = threadIdx.x % THREADS_PER_ROW, threadRow = threadIdx.x % THREAD_COUNT / THREADS_PER_ROW;
  if (chunk >= CHUNKS_PER_HEAD) return;
  UNROLL
  for (int rowOffset = 0; rowOffset < KV_TILE_SIZE; rowOffset += ROWS_PER_ITERATION) {
    if (KV_TILE_SIZE % ROWS_PER_ITERATION && threadRow + rowOffset >= KV_TILE_SIZE) break;
    visit(TileChunk{rowOffset / ROWS_PER_ITERATION, threadRow, rowOffset, chunk});
  }
}

// Rows from `rowCount` on are zero-filled: they hold another request's stale KV, which might not be finite.
template <int THREAD_COUNT>
__device__ inline void copyTileAsync(char* tile, const Chunk* firstRow, int rowCount) {
  forEachTileChunk<THREAD_COUNT>([&](TileChunk part) {
    const Chunk* const threadSource = firstRow + (part.threadRow * CHUNKS_PER_SLOT + part.chunk);
    copyAsync(part.getAddress(tile), threadSource + part.rowOffset * CHUNKS_PER_SLOT,
              part.rowOffset < rowCount - part.threadRow);
  });
}

// A tile as the cache stores it in FP8.
struct Fp8Tile {
  Fp8Chunk values[KV_TILE_SIZE][CHUNKS_PER_HEAD];
  unsigned short scales[KV_TILE_SIZE];
};

// `firstRow` is the cache's row for `position`. Rows from `rowCount` on are not read.
template <int THREAD_COUNT>
__device__ inline void copyFp8TileAsync(Fp8Tile& tile, Chunk* firstRow, int position, int rowCount) {
  constexpr int CHUNK_COUNT = sizeof tile.values / 16;
  char* const threadDestination = reinterpret_cast<char*>(tile.values) + 16 * threadIdx.x;
  const Chunk* const threadSource = firstRow + threadIdx.x;
  const int remainingCount = rowCount * KV_ROW_CHUNKS - threadIdx.x;
  UNROLL
  for (int offset = 0; offset < CHUNK_COUNT; offset += THREAD_COUNT) {
    if (CHUNK_COUNT % THREAD_COUNT && offset + threadIdx.x >= CHUNK_COUNT) break;
    copyAsync(threadDestination + 16 * offset, threadSource + offset, offset < remainingCount);
  }
  const int row = 8 * threadIdx.x;
  if (row < KV_TILE_SIZE) {
    copyAsync(reinterpret_cast<char*>(tile.scales + row), getFp8Scale(firstRow, position) + row, true);
  }
}

// Writes `source` as a KV tile. Rows from `rowCount` on become zeros, as in `copyTileAsync`.
template <int THREAD_COUNT>
__device__ inline void convertFp8Tile(char* tile, const Fp8Tile& source, int rowCount) {
  // The compiler does not move a load above a store that might alias it, so a batch's loads come first. A larger batch
  // would spill registers.
  constexpr int MAX_COUNT = (KV_TILE_SIZE * PADDED_HEAD_SIZE / 8 + THREAD_COUNT - 1) / THREAD_COUNT, BATCH_SIZE = 8;
  UNROLL
  for (int batch = 0; batch * BATCH_SIZE < MAX_COUNT; batch++) {
    Fp8Chunk values[BATCH_SIZE];
    unsigned scales[BATCH_SIZE];
    forEachTileChunk<THREAD_COUNT>([&](TileChunk part) {
      if (part.index / BATCH_SIZE != batch) return;
      const Fp8Chunk* const threadValues = &source.values[part.threadRow][part.chunk];
      const unsigned short* const threadScales = source.scales + part.threadRow;
      values[part.index % BATCH_SIZE] = threadValues[part.rowOffset * CHUNKS_PER_HEAD];
      scales[part.index % BATCH_SIZE] = part.rowOffset < rowCount - part.threadRow ? threadScales[part.rowOffset] : 0u;
    });
    forEachTileChunk<THREAD_COUNT>([&](TileChunk part) {
      if (part.index / BATCH_SIZE != batch) return;
      *reinterpret_cast<Chunk*>(part.getAddress(tile)) =
          decodeFp8(values[part.index % BATCH_SIZE], scales[part.index % BATCH_SIZE]);
    });
  }
}

#if USE_WGMMA
// Starts `gemmTile` as one commit group.
template <bool IS_PV, int N_BLOCK_COUNT, int K_BLOCK_COUNT>
__device__ inline void startGemmTile(float (&accumulators)[N_BLOCK_COUNT][4], const Half2 (&a)[K_BLOCK_COUNT][4],
                                     const char* tile) {
  constexpr int N = N_BLOCK_COUNT < 16 ? 8 * N_BLOCK_COUNT : 128;
  const unsigned long long descriptor = createMatrixDescriptor(tile, PANEL_BYTES);
  pinAccumulators(accumulators);
  fenceWgmma();
  UNROLL
  for (int k = 0; k < K_BLOCK_COUNT; k++) {
    UNROLL
    for (int n = 0; n < N_BLOCK_COUNT; n += N / 8) {
      const int offset = IS_PV ? getSwizzledOffset(16 * k, n) : getSwizzledOffset(8 * n, 2 * k);
      issueWgmma<N, IS_PV>(accumulators + n, a[k], descriptor + offset / 16);
    }
  }
  commitWgmma();
}

// Waits for the `startGemmTile` of `accumulators`, which PENDING_COUNT later ones follow.
template <int PENDING_COUNT, int N_BLOCK_COUNT>
__device__ inline void waitForGemmTile(float (&accumulators)[N_BLOCK_COUNT][4]) {
  waitForWgmma<PENDING_COUNT>();
  pinAccumulators(accumulators);
}
#endif

// accumulators += A * tile, for each warp's 16 rows of A. QK reduces over the head dimension, and PV over the
// positions. A lane holds rows lane / 4 and lane / 4 + 8, and in each block of 8 columns, column 2 * (lane % 4) and the
// next.
template <bool IS_PV, int N_BLOCK_COUNT, int K_BLOCK_COUNT>
__device__ inline void gemmTile(float (&accumulators)[N_BLOCK_COUNT][4], const Half2 (&a)[K_BLOCK_COUNT][4],
                                const char* tile) {
#if USE_WGMMA
  startGemmTile<IS_PV>(accumulators, a, tile);
  waitForGemmTile<0>(accumulators);
#else
  const int lane = threadIdx.x % 32, row = lane % 8, kOffset = lane / 8 % 2, nOffset = lane / 16;
  UNROLL
  for (int k = 0; k < K_BLOCK_COUNT; k++) {
    UNROLL
    for (int n = 0; n < N_BLOCK_COUNT; n += 2) {
      Half2 b[4];
      // The swizzle repeats after 8 rows and 8 chunks, so four registers and immediate offsets address the tile.
      const int firstRow = IS_PV ? 16 * k : 8 * n, firstChunk = IS_PV ? n : 2 * k;
      const char* const laneRow = tile + getSwizzledChunkOffset(8 * (IS_PV ? kOffset : nOffset) + row,
                                                                firstChunk % 8 + (IS_PV ? nOffset : kOffset));
      loadMatrices<IS_PV>(b, laneRow + (firstChunk / 8 * PANEL_BYTES + firstRow * 128));
      issueMma(accumulators[n], a[k], b[0], b[1]);
      issueMma(accumulators[n + 1], a[k], b[2], b[3]);
    }
  }
#endif
}
