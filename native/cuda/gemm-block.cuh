// output = input * weightsᵀ for every weight format, dense or grouped by expert. The weights are the MMA's A operand,
// dequantized in registers, and the rows are its N dimension, so a step of few rows wastes little. This file has what
// the two main loops, in gemm-mma.cuh and gemm-wgmma.cuh, share.
//
// The inputs are divided into slices, in a number that depends only on the layer. Each slice is accumulated
// from zero, in order, and the slices' sums are added in order. No tile shape changes that, so a row's result does not
// depend on the row count: a block of one team runs the slices in sequence, and a block of several in parallel.

constexpr int INPUT_ROW_BYTES = 128;

// THREAD_COUNT threads copy a tile's rows to shared memory, one stage at a time.
template <int THREAD_COUNT, int ROWS>
class InputCopier {
  static constexpr int ROWS_PER_COPY = THREAD_COUNT / 8, COPY_COUNT = (ROWS + ROWS_PER_COPY - 1) / ROWS_PER_COPY;
  static constexpr unsigned NO_ROW = ~0u;

  unsigned sourceChunks[COPY_COUNT], sharedOffset, endStage;

 public:
  __device__ InputCopier(const GemmParams& params, const GemmTile& tile) {
    const int firstRow = threadIdx.x % THREAD_COUNT / 8, chunk = threadIdx.x % 8,
              chunkCount = params.scalars.intArgument / INPUTS_PER_CHUNK;
    UNROLL
    for (int i = 0; i < COPY_COUNT; i++) {
      const int tileRow = firstRow + i * ROWS_PER_COPY;
      sourceChunks[i] = NO_ROW;
      if (tileRow < tile.rowCount) sourceChunks[i] = tile.getInputRow(params, tileRow) * chunkCount + chunk;
    }
    sharedOffset = getSwizzledChunkOffset(firstRow, chunk), pinRegister(sharedOffset);
    endStage = ceilDiv(chunkCount - chunk, 8), pinRegister(endStage);
  }

  // A missing row keeps stale data, which reaches only its own accumulators. Inputs past the input size are zeros.
  __device__ void copyStage(const GemmParams& params, unsigned stage, char* buffer) const {
    UNROLL
    for (int i = 0; i < COPY_COUNT; i++) {
      const int rowOffset = i * ROWS_PER_COPY;
      if (sourceChunks[i] == NO_ROW) continue;
      copyAsync(buffer + (sharedOffset ^ rowOffset % 8 * 16) + rowOffset * INPUT_ROW_BYTES,
                params.input + 8 * stage + sourceChunks[i], stage < endStage);
    }
  }
};

// A team is TEAM_WARPS warps that share ROWS rows of one slice. Each warp has FRAGMENTS fragments. With MAX_SLICES
// of 1, a single team needs no second set of accumulators.
template <int TEAM_COUNT_, int TEAM_WARPS_, int FRAGMENTS_, int ROWS_, int MAX_SLICES>
struct GemmBlock {
  static constexpr int TEAM_COUNT = TEAM_COUNT_, TEAM_WARPS = TEAM_WARPS_, FRAGMENTS = FRAGMENTS_, ROWS = ROWS_,
                       TEAM_THREADS = 32 * TEAM_WARPS, TEAM_FRAGMENTS = TEAM_WARPS * FRAGMENTS,
                       INPUT_BYTES = ROWS * INPUT_ROW_BYTES;

  // Element i of [fragment][n] is output 2 * (lane / 4) + i / 2 of row 8 * n + 2 * (lane % 4) + i % 2.
  using Accumulators = float[FRAGMENTS][ROWS / 8][4];
  static constexpr int TEAM_SUMS_BYTES = TEAM_THREADS * sizeof(Accumulators);

  const GemmParams& params;
  int team, slice, sliceStages, startStage, endStage;
  GemmTile tile;
  int teamFirstFragment;

  __device__ GemmBlock(const GemmParams& params, int teamIndex) : params(params) {
    const int stageCount = params.getStageCount();
    team = TEAM_COUNT > 1 ? teamIndex : 0;
    slice = team & (params.getSliceCount() - 1);
    sliceStages = (stageCount + params.getSliceCount() - 1) >> params.sliceShift;
    startStage = slice * sliceStages;
    endStage = TEAM_COUNT > 1 ? min(startStage + sliceStages, stageCount) : stageCount;
  }

  // False if the step has no tile `index`. Teams that have no slice of their own take further outputs.
  __device__ bool selectTile(unsigned index) {
    const int sliceShift = TEAM_COUNT > 1 ? params.sliceShift : 0,
              blockFragments = TEAM_COUNT * TEAM_FRAGMENTS >> sliceShift,
              columnTileCount = ceilDiv(params.outputCount << sliceShift, 16 * TEAM_COUNT * TEAM_FRAGMENTS);
    tile = params.expertOffsets ? findGroupedTile<ROWS>(params, index, columnTileCount)
                                : findDenseTile<ROWS>(params, index, columnTileCount);
    teamFirstFragment = tile.columnTile * blockFragments + (team >> sliceShift) * TEAM_FRAGMENTS;
    return tile.rowCount > 0;
  }

  // The record for stage 0 of a fragment, counted from the team's first.
  __device__ const char* getRecords(int teamFragment) const {
    const unsigned fragment = teamFirstFragment + teamFragment;
    return params.getPanel(tile.expert, fragment / FRAGMENTS_PER_PANEL) + fragment % FRAGMENTS_PER_PANEL * RECORD_BYTES;
  }

  __device__ const OutputTransform* getTransforms(int teamFragment) const {
    const unsigned fragment = teamFirstFragment + teamFragment;
    const char* const panel = params.getPanel(tile.expert, fragment / FRAGMENTS_PER_PANEL);
    return (const OutputTransform*)(panel + params.getRecordCount() * PANEL_STAGE_BYTES) +
           fragment % FRAGMENTS_PER_PANEL * 16;
  }

  template <class Visit>
  __device__ static void forEachAccumulator(Visit visit) {
    UNROLL
    for (int i = 0; i < FRAGMENTS * ROWS / 2; i++) visit(i / (ROWS / 2), i / 4 % (ROWS / 8), i % 4);
  }

  // Sums this team's slices. `accumulate(sums, startStage, endStage)` adds one slice to `sums`.
  template <class Accumulate>
  __device__ void sumSlices(Accumulators& sums, Accumulate accumulate) const {
    forEachAccumulator([&](int f, int n, int i) { sums[f][n][i] = 0; });
    if constexpr (TEAM_COUNT > 1 || MAX_SLICES == 1) {
      accumulate(sums, startStage, endStage);
    } else {
      for (int stage = 0; stage < endStage; stage += sliceStages) {
        Accumulators sliceSums = {};
        accumulate(sliceSums, stage, min(stage + sliceStages, endStage));
        forEachAccumulator([&](int f, int n, int i) { sums[f][n][i] += sliceSums[f][n][i]; });
      }
    }
  }

  // Adds the other slices' sums to those of slice 0. `buffer` is this team's, and the next team's is `stride` bytes on.
  __device__ void reduceSlices(Accumulators& sums, char* buffer, int stride) const {
    if (TEAM_COUNT == 1 || params.getSliceCount() == 1) return;
    const auto getSum = [&](int teamOffset, int fragment, int n, int i) -> float& {
      const int index = (fragment * ROWS / 8 + n) * 4 + i;
      return ((float*)(buffer + teamOffset * stride))[index * TEAM_THREADS + threadIdx.x % TEAM_THREADS];
    };
    // The first barrier ends all earlier reads of the buffers.
    synchronizeWarps<TEAM_COUNT * TEAM_WARPS, TEAM_COUNT + 1>(TEAM_COUNT);
    if (slice > 0) forEachAccumulator([&](int f, int n, int i) { getSum(0, f, n, i) = sums[f][n][i]; });
    synchronizeWarps<TEAM_COUNT * TEAM_WARPS, TEAM_COUNT + 1>(TEAM_COUNT);
    NO_UNROLL
    for (int other = 1; slice == 0 && other < params.getSliceCount(); other++)
      forEachAccumulator([&](int f, int n, int i) { sums[f][n][i] += getSum(other, f, n, i); });
  }

  // `transforms` are this lane's, two for each fragment.
  __device__ void storeOutputs(const Accumulators& sums, const float4 (&transforms)[FRAGMENTS], int teamWarp) const {
    if (slice > 0) return;
    const int firstOutput = 16 * (teamFirstFragment + teamWarp * FRAGMENTS) + threadIdx.x % 32 / 4 * 2;
    // `store` receives two adjacent outputs of a row, and whether the first exists.
    const auto storeRows = [&](int columnCount, auto store) {
      UNROLL
      for (int i = 0; i < ROWS / 4; i++) {
        const int tileRow = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        const bool hasRow = tileRow < tile.rowCount;
        unsigned short* const row = params.output + (long long)tile.getRow(params, hasRow ? tileRow : 0) * columnCount;
        UNROLL
        for (int f = 0; f < FRAGMENTS; f++) {
          const float first = fmaf(sums[f][i / 2][i % 2], transforms[f].x, transforms[f].y),
                      second = fmaf(sums[f][i / 2][2 + i % 2], transforms[f].z, transforms[f].w);
          store(row, firstOutput + 16 * f, first, second, hasRow && firstOutput + 16 * f < params.outputCount);
        }
      }
    };
    if (params.hasGate) {
      storeRows(params.outputCount / 2, [&](unsigned short* row, unsigned output, float gate, float up, bool exists) {
        const Half2 pair = packHalf2(params.applyGate(gate, up), 0);
        if (exists) row[output / 2] = pair;
      });
    } else if (params.outputCount % 2 == 0) {
      storeRows(params.outputCount, [](unsigned short* row, int output, float first, float second, bool exists) {
        if (exists) *(Half2*)(row + output) = packHalf2(first, second);
      });
    } else {
      storeRows(params.outputCount, [&](unsigned short* row, int output, float first, float second, bool exists) {
        const Half2 pair = packHalf2(first, second);
        if (exists) row[output] = pair;
        if (exists && output + 1 < params.outputCount) row[output + 1] = pair >> 16;
      });
    }
  }
};
