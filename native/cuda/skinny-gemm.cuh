// output = input * weightsᵀ + bias for a few rows, on the row-major 16-bit weights that cuBLAS multiplies for more rows.
// Like cuBLAS without split-K, it accumulates the inputs in order, 16 at a time, which gives the same bits.
//
// The time is that of reading the weights. Unlike cuBLAS, it starts before the preceding kernels end, so that memory
// stays busy while a norm runs. Two blocks fit on a multiprocessor, so it can also start beside the preceding GEMM.

struct SkinnyGemmParams {
  const Chunk *input, *weights;
  // May be null.
  const unsigned short* bias;
  unsigned short* output;
  // `intArgument` is the output size.
  KernelScalars scalars;
};

// Each of the first CONSUMER_WARPS warps computes 16 outputs. Then come the warps that copy the weights, and those that
// copy the inputs.
template <int ROWS, int CONSUMER_WARPS, int STAGE_INPUTS, int STAGE_COUNT>
class SkinnyGemm {
  static constexpr int OUTPUTS = 16 * CONSUMER_WARPS, STAGE_CHUNKS = STAGE_INPUTS / 8;

  // The extra chunk avoids bank conflicts.
  using Row = Chunk[STAGE_CHUNKS + 1];

  struct Storage {
    Row weights[STAGE_COUNT][OUTPUTS], inputs[STAGE_COUNT][ROWS];
    RingBarriers<STAGE_COUNT> barriers;
  };

  __device__ static Storage& getStorage() { return *(Storage*)dynamicSharedMemory; }

  // A row past `rowCount` keeps stale data, which reaches only accumulators that are not stored.
  template <int MAX_ROW_COUNT>
  __device__ static void produceStages(Row (&ring)[STAGE_COUNT][MAX_ROW_COUNT], const Chunk* source, int rowCount,
                                       int inputSize) {
    constexpr int ROWS_PER_COPY = COPIER_THREADS / STAGE_CHUNKS;
    const int thread = (threadIdx.x - 32 * CONSUMER_WARPS) % COPIER_THREADS, firstRow = thread / STAGE_CHUNKS,
              chunk = thread % STAGE_CHUNKS, rowChunks = inputSize / 8;
    source += firstRow * rowChunks + chunk;
    RingCursor<STAGE_COUNT> cursor;
    NO_UNROLL
    for (int input = 0; input < inputSize; input += STAGE_INPUTS, source += STAGE_CHUNKS, cursor.advance()) {
      getStorage().barriers.waitUntilEmpty(cursor);
      UNROLL
      for (int row = 0; row < MAX_ROW_COUNT; row += ROWS_PER_COPY) {
        if (firstRow + row < rowCount)
          copyAsync((char*)&ring[cursor.index][firstRow + row][chunk], source + row * rowChunks, true);
      }
      arriveAfterAsyncCopies(getStorage().barriers.full[cursor.index]);
    }
    // A thread must outlive its copies.
    waitForAsyncCopies();
  }

  __device__ static void accumulateStage(float (&sums)[ROWS / 8][4], const Row* weights, const Row* inputs) {
    const unsigned lane = threadIdx.x % 32;
    UNROLL
    for (int chunk = 0; chunk < STAGE_CHUNKS; chunk += 4) {
      Half2 a[2][4], b[ROWS / 8][4];
      UNROLL
      for (int i = 0; i < 2; i++) loadMatrices<false>(a[i], (const char*)&weights[lane % 16][chunk + 2 * i + lane / 16]);
      UNROLL
      for (int n = 0; n < ROWS / 8; n++) {
        loadMatrices<false>(b[n], (const char*)&inputs[8 * n + lane % 8][chunk + lane / 8]);
        UNROLL
        for (int i = 0; i < 2; i++) issueMma(sums[n], a[i], b[n][2 * i], b[n][2 * i + 1]);
      }
    }
  }

  __device__ static void consumeStages(const SkinnyGemmParams& params, int warp) {
    Storage& storage = getStorage();
    const int lane = threadIdx.x % 32, outputSize = params.scalars.intArgument,
              firstOutput = blockIdx.x * OUTPUTS + 16 * warp + lane / 4;
    float biases[2] = {}, sums[ROWS / 8][4] = {};
    UNROLL
    for (int i = 0; i < 2; i++) {
      if (params.bias) biases[i] = unpackHalf(params.bias[min(firstOutput + 8 * i, outputSize - 1)], 0);
    }
    waitForGridDependencies();
    RingCursor<STAGE_COUNT> cursor;
    NO_UNROLL
    for (int input = 0; input < params.scalars.columnCount; input += STAGE_INPUTS, cursor.advance()) {
      storage.barriers.waitUntilFull(cursor);
      accumulateStage(sums, storage.weights[cursor.index] + 16 * warp, storage.inputs[cursor.index]);
      if (lane == 0) arriveAtBarrier(storage.barriers.empty[cursor.index]);
    }
    UNROLL
    for (int i = 0; i < ROWS / 2; i++) {
      const int row = i / 4 * 8 + lane % 4 * 2 + i % 2, half = i / 2 % 2, output = firstOutput + 8 * half;
      if (row < params.scalars.rowCount && output < outputSize)
        params.output[row * outputSize + output] = packHalf2(sums[i / 4][i % 4] + biases[half], 0);
    }
  }

 public:
  __device__ static void run(const SkinnyGemmParams& params) {
    Storage& storage = getStorage();
    storage.barriers.initialize(threadIdx.x, 2 * COPIER_THREADS, CONSUMER_WARPS);
    __syncthreads();
    const int warp = getWarpIndex(), inputSize = params.scalars.columnCount, firstOutput = blockIdx.x * OUTPUTS;
    if (warp < CONSUMER_WARPS) {
      consumeStages(params, warp);
    } else if (warp < CONSUMER_WARPS + COPIER_THREADS / 32) {
      const Chunk* const weights = params.weights + (long long)firstOutput * (inputSize / 8);
      produceStages(storage.weights, weights, params.scalars.intArgument - firstOutput, inputSize);
    } else {
      waitForGridDependencies();
      produceStages(storage.inputs, params.input, params.scalars.rowCount, inputSize);
    }
  }
};

// One for each tile in src/runner/gpu/cuda/skinny-gemm-module.ts.
#define DEFINE_SKINNY_GEMM(name, threadCount, ...)                                                                \
  extern "C" __global__ void __launch_bounds__(threadCount, RESIDENT_BLOCKS) name(const SkinnyGemmParams params) { \
    SkinnyGemm<__VA_ARGS__>::run(params);                                                                         \
  }

SKINNY_GEMM_KERNELS
