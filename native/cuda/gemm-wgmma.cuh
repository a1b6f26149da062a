// The GEMM's main loop with WGMMA. A block is persistent and warp-specialized: its last warpgroup copies the stages of
// one tile after another into each team's ring, so the next tile's copies overlap this tile's epilogue.

template <class Block, int STAGE_COUNT>
class WgmmaGemm {
  static constexpr int TEAM_COUNT = Block::TEAM_COUNT, FRAGMENTS = Block::FRAGMENTS,
                       CONSUMER_WARPS = TEAM_COUNT * Block::TEAM_WARPS, TEAM_PRODUCERS = 128 / TEAM_COUNT,
                       TEAM_PANELS = Block::TEAM_FRAGMENTS / FRAGMENTS_PER_PANEL,
                       PANEL_BYTES = RECORDS_PER_STAGE * PANEL_STAGE_BYTES;

  // Team 0 never writes its sums, so they are left out.
  struct Storage {
    char inputs[TEAM_COUNT][STAGE_COUNT][Block::INPUT_BYTES];
    char weights[TEAM_COUNT][STAGE_COUNT][TEAM_PANELS][PANEL_BYTES];
    RingBarriers<STAGE_COUNT> barriers[TEAM_COUNT];
    char sums[(TEAM_COUNT - 1) * Block::TEAM_SUMS_BYTES + 16];
  };

  using Cursor = RingCursor<STAGE_COUNT>;

  __device__ static Storage& getStorage() { return *(Storage*)dynamicSharedMemory; }

  // 1 in the last stage of FP8 inputs, if the record count is odd.
  __device__ static int countStageRecords(const GemmParams& params, int stage) {
    return FP8_INPUTS ? min(params.getRecordCount() - 2 * stage, 2) : 1;
  }

  __device__ static void produceStages(Block block) {
    const GemmParams& params = block.params;
    const int teamThread = threadIdx.x % TEAM_PRODUCERS;
    Storage& storage = getStorage();
    Cursor cursor;
    // Weights are constant, so a dense layer's first copies can overlap the previous kernel.
    int earlyStageCount = params.expertOffsets ? 0 : STAGE_COUNT;
    if (params.expertOffsets) waitForGridDependencies();
    for (unsigned tileIndex = blockIdx.x; block.selectTile(tileIndex); tileIndex += gridDim.x, earlyStageCount = 0) {
      // The team's first threads copy one panel's weights each.
      const char* const records = block.getRecords(teamThread * FRAGMENTS_PER_PANEL);
      const auto copyWeights = [&](int stage, unsigned index) {
        if (teamThread >= TEAM_PANELS) return;
        copyBulkAndArrive(storage.weights[block.team][index][teamThread], records + stage * PANEL_BYTES,
                          countStageRecords(params, stage) * PANEL_STAGE_BYTES,
                          storage.barriers[block.team].full[index]);
      };
      const int earlyEnd = min(block.startStage + earlyStageCount, block.endStage);
      NO_UNROLL
      for (int stage = block.startStage; stage < earlyEnd; stage++) copyWeights(stage, stage - block.startStage);
      const InputCopier<TEAM_PRODUCERS, Block::ROWS> inputs(params, block.tile);
      if (earlyStageCount > 0) waitForGridDependencies();
      NO_UNROLL
      for (int stage = block.startStage; stage < block.endStage; stage++, cursor.advance()) {
        storage.barriers[block.team].waitUntilEmpty(cursor);
        if (stage >= earlyEnd) copyWeights(stage, cursor.index);
        inputs.copyStage(params, stage, storage.inputs[block.team][cursor.index]);
        arriveAfterAsyncCopies(storage.barriers[block.team].full[cursor.index]);
      }
    }
    // A thread must outlive its copies.
    waitForAsyncCopies();
  }

  __device__ static void waitForSums(typename Block::Accumulators& sums) {
    waitForWgmma<0>();
    Block::forEachAccumulator([&](int f, int n, int i) { pinRegister(sums[f][n][i]); });
  }

  // FP8 WGMMA multiplies the weights' raw values, so `sums` are in units of each output's current group scale.
  struct Fp8Units {
    float scales[FRAGMENTS][2];

    __device__ static float getScale(const WeightRecord& record, int output) {
      // This is the factor of `convertFloats`. The floor keeps the ratios finite.
      const float scale = unpackHalf(record.getScale(output), 0) * (BF16 ? 0x1p-120f : 0x1p-8f);
      return fabsf(scale) < 0x1p-30f ? 0x1p-30f : scale;
    }

    __device__ Fp8Units() {
      UNROLL
      for (int i = 0; i < 2 * FRAGMENTS; i++) scales[i / 2][i % 2] = SCALE_BYTES ? 1 : getScale({}, 0);
    }

    __device__ void change(typename Block::Accumulators& sums, const WeightRecord (&records)[FRAGMENTS]) {
      Fp8Units next;
      UNROLL
      for (int i = 0; i < 2 * FRAGMENTS; i++) {
        next.scales[i / 2][i % 2] = getScale(records[i / 2], i % 2);
        scales[i / 2][i % 2] = __fdividef(scales[i / 2][i % 2], next.scales[i / 2][i % 2]);
      }
      waitForSums(sums), multiply(sums);
      *this = next;
    }

    // `__fmul_rn` is never fused with the addition of the slices, which only some tiles could do.
    __device__ void multiply(typename Block::Accumulators& sums) const {
      Block::forEachAccumulator([&](int f, int n, int i) {
        sums[f][n][i] = __fmul_rn(sums[f][n][i], scales[f][i / 2]), pinRegister(sums[f][n][i]);
      });
    }
  };

  // Sets `sums` to one slice's. One half of a stage is prepared while the other half's WGMMAs run.
  __device__ static void accumulateStages(const Block& block, typename Block::Accumulators& sums, int startStage,
                                          int endStage, int teamWarp, Cursor& cursor) {
    Storage& storage = getStorage();
    unsigned previousIndex = 0;
    const auto releasePreviousStage = [&] {
      if (threadIdx.x % 32 == 0) arriveAtBarrier(storage.barriers[block.team].empty[previousIndex]);
    };
    const unsigned fragment = teamWarp * FRAGMENTS;
    Half2 operands[2][2][FRAGMENTS][4];
    Fp8Units units;
    waitForSums(sums);
    NO_UNROLL
    for (int stage = startStage; stage < endStage; stage++, previousIndex = cursor.index, cursor.advance()) {
      storage.barriers[block.team].waitUntilFull(cursor);
      fenceWgmmaOperands();
      WeightRecord records[FRAGMENTS];
      const auto loadRecords = [&](int recordIndex) {
        const char* const first = storage.weights[block.team][cursor.index][fragment / FRAGMENTS_PER_PANEL] +
                                  recordIndex * PANEL_STAGE_BYTES + fragment % FRAGMENTS_PER_PANEL * RECORD_BYTES;
        UNROLL
        for (int i = 0; i < FRAGMENTS; i++) records[i].load(first + i * RECORD_BYTES);
      };
      // 16-bit weights load straight into the operands, so they must wait for the WGMMAs that read those registers.
      if (!FP8_INPUTS && VALUE_BITS < 16) loadRecords(0);
      const unsigned long long descriptor = createMatrixDescriptor(storage.inputs[block.team][cursor.index]);
      UNROLL
      for (int half = 0; half < 2; half++) {
        waitForWgmma<1>();
        if (half == 1 && stage > startStage) releasePreviousStage();
        if constexpr (FP8_INPUTS) {
          // In place of a missing record, any finite weights can multiply the zero inputs.
          loadRecords(half * (countStageRecords(block.params, stage) - 1));
          UNROLL
          for (int i = 0; i < 8 * FRAGMENTS; i++)
            operands[half][i % 2][i / 8][i / 2 % 4] = records[i / 8].values[i % 2].pairs[i / 2 % 4];
          if (SCALE_BYTES && half == 0) units.change(sums, records);
        } else {
          if (VALUE_BITS == 16) loadRecords(0);
          dequantizeHalfStage(operands[half], records, half);
        }
        UNROLL
        for (int i = 0; i < 8 * FRAGMENTS; i++) pinRegister(operands[half][i % 2][i / 8][i / 2 % 4]);
        fenceWgmma();
        UNROLL
        for (int i = 0; i < 2 * FRAGMENTS; i++) {
          const int step = i / FRAGMENTS, f = i % FRAGMENTS;
          issueWgmma<Block::ROWS, false, FP8_INPUTS>(sums[f], operands[half][step][f],
                                                     descriptor + 4 * half + 2 * step);
        }
        commitWgmma();
      }
    }
    waitForSums(sums);
    releasePreviousStage();
    if (FP8_INPUTS) units.multiply(sums);
  }

  __device__ static void applyInputScales(const Block& block, typename Block::Accumulators& sums) {
    const GemmParams& params = block.params;
    const long long rowCount = params.scalars.rowCount * params.inputRowsPerToken;
    const float* const scales = (const float*)((const char*)params.input + rowCount * params.scalars.intArgument);
    // Each lane reads a few rows' scales, and shuffles distribute them.
    float laneScales[(Block::ROWS + 31) / 32];
    UNROLL
    for (int i = 0; 32 * i < Block::ROWS; i++) {
      const int tileRow = min(32 * i + int(threadIdx.x % 32), block.tile.rowCount - 1);
      laneScales[i] = scales[block.tile.getInputRow(params, tileRow)];
    }
    UNROLL
    for (int i = 0; i < Block::ROWS / 4; i++) {
      const float scale = __shfl_sync(~0u, laneScales[i / 8], i / 2 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
      UNROLL
      for (int j = 0; j < 2 * FRAGMENTS; j++) sums[j / 2][i / 2][j % 2 * 2 + i % 2] *= scale;
    }
  }

  __device__ static void consumeStages(Block block, int teamWarp) {
    Cursor cursor;
    waitForGridDependencies();
    for (unsigned tileIndex = blockIdx.x; block.selectTile(tileIndex); tileIndex += gridDim.x) {
      float4 transforms[FRAGMENTS];
      const auto loadTransforms = [&] {
        UNROLL
        for (int i = 0; i < FRAGMENTS; i++)
          transforms[i] = ((const float4*)block.getTransforms(teamWarp * FRAGMENTS))[8 * i + threadIdx.x % 32 / 4];
      };
      // An early load hides the latency. With FP8 inputs, registers are short and the input scales' load hides it.
      if (!FP8_INPUTS) loadTransforms();
      typename Block::Accumulators sums;
      block.sumSlices(sums, [&](typename Block::Accumulators& sliceSums, int startStage, int endStage) {
        accumulateStages(block, sliceSums, startStage, endStage, teamWarp, cursor);
      });
      block.reduceSlices(sums, getStorage().sums + (block.team - 1) * Block::TEAM_SUMS_BYTES, Block::TEAM_SUMS_BYTES);
      if (FP8_INPUTS) loadTransforms(), applyInputScales(block, sums);
      block.storeOutputs(sums, transforms, teamWarp);
    }
  }

 public:
  __device__ static void run(const GemmParams& params) {
    // Two consumer warpgroups take the registers that the producer does not need.
    constexpr bool MOVES_REGISTERS = CONSUMER_WARPS == 8 && Block::ROWS * FRAGMENTS >= 128;
    if (const int team = threadIdx.x / STAGE_COUNT; team < TEAM_COUNT) {
      getStorage().barriers[team].initialize(threadIdx.x % STAGE_COUNT, TEAM_PRODUCERS + TEAM_PANELS, Block::TEAM_WARPS);
      fenceWgmmaOperands();
    }
    __syncthreads();
    if (const int warp = getWarpIndex(); warp >= CONSUMER_WARPS) {
      if constexpr (MOVES_REGISTERS) setRegisterLimit<56>();
      produceStages(Block(params, (warp - CONSUMER_WARPS) * TEAM_COUNT / 4));
    } else {
      if constexpr (MOVES_REGISTERS) setRegisterLimit<224>();
      consumeStages(Block(params, warp / Block::TEAM_WARPS), warp % Block::TEAM_WARPS);
    }
  }
};

template <class Block, int STAGE_COUNT>
__device__ inline void runWgmmaGemm(const GemmParams& params) {
  WgmmaGemm<Block, STAGE_COUNT>::run(params);
}
