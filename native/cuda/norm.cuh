// RMSNorm and LayerNorm, with one thread block for each row. The block's size depends only on the row's length, so the
// order of a row's additions does not depend on the row count, as it does in the provider's norms.

struct NormInputs {
  // `residual` and `bias` may be null.
  const Chunk *input, *residual, *weights, *bias;
};

struct NormParams {
  NormInputs inputs;
  Chunk* normalized;
  // `intArgument` is 1 if the row's mean is subtracted, and `floatArgument` is the epsilon.
  KernelScalars scalars;
};

struct ResidualNormParams {
  NormInputs inputs;
  Chunk *normalized, *sum;
  KernelScalars scalars;
};

// Every thread must call it. `warpSums` is shared memory that no earlier call has used.
__device__ inline float blockReduceSum(float value, float* warpSums) {
  const unsigned lane = threadIdx.x % 32;
  const float warpSum = warpReduceSum<32>(value);
  if (lane == 0) warpSums[threadIdx.x / 32] = warpSum;
  __syncthreads();
  return warpReduceSum<32>(lane < blockDim.x / 32 ? warpSums[lane] : 0);
}

template <bool HAS_RESIDUAL>
__device__ inline void normalizeRow(const NormInputs& inputs, Chunk* normalized, Chunk* sum, KernelScalars scalars) {
  __shared__ float warpSums[2][32];
  launchDependentsEarly();
  waitForGridDependencies();
  const unsigned chunkCount = scalars.columnCount / 8, rowStart = blockIdx.x * chunkCount;
  Chunk values[NORM_CHUNKS_PER_THREAD] = {}, weights[NORM_CHUNKS_PER_THREAD] = {};
  const auto forEachChunk = [&](auto visit) {
    UNROLL
    for (int c = 0; c < NORM_CHUNKS_PER_THREAD; c++) {
      const unsigned column = threadIdx.x + c * blockDim.x;
      if (column < chunkCount) visit(c, column);
    }
  };
  // Every load is issued before the first store.
  Chunk residuals[NORM_CHUNKS_PER_THREAD] = {};
  forEachChunk([&](int c, unsigned column) {
    values[c] = inputs.input[rowStart + column];
    if (HAS_RESIDUAL) residuals[c] = inputs.residual[rowStart + column];
    weights[c] = inputs.weights[column];
  });
  if (HAS_RESIDUAL) {
    forEachChunk([&](int c, unsigned column) {
      values[c] = createChunk([&](int i) { return values[c][i] + residuals[c][i]; });
      sum[rowStart + column] = values[c];
    });
  }
  const auto computeMean = [&](float* scratch, auto getTerm) {
    float total = 0;
    forEachChunk([&](int c, unsigned) {
      UNROLL
      for (int i = 0; i < 8; i++) total += getTerm(values[c][i]);
    });
    return __fdividef(blockReduceSum(total, scratch), scalars.columnCount);
  };
  const float mean = scalars.intArgument ? computeMean(warpSums[0], [](float x) { return x; }) : 0;
  const float variance = computeMean(warpSums[1], [&](float x) { return (x - mean) * (x - mean); });
  const float scale = rsqrtf(variance + scalars.floatArgument);
  forEachChunk([&](int c, unsigned column) {
    Chunk bias = {};
    if (inputs.bias) bias = inputs.bias[column];
    normalized[rowStart + column] =
        createChunk([&](int i) { return fmaf((values[c][i] - mean) * scale, weights[c][i], bias[i]); });
  });
}

extern "C" __global__ void __launch_bounds__(MAX_NORM_THREADS) normalizeRows(const NormParams params) {
  normalizeRow<false>(params.inputs, params.normalized, nullptr, params.scalars);
}

// Normalizes `input + residual` after rounding it, and also returns that sum.
extern "C" __global__ void __launch_bounds__(MAX_NORM_THREADS) addAndNormalizeRows(const ResidualNormParams params) {
  normalizeRow<true>(params.inputs, params.normalized, params.sum, params.scalars);
}
