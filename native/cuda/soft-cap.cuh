// Converts logits to f32, as tanh(logit * floatArgument) * softCap.

struct SoftCapParams {
  const unsigned short* input;
  float* output;
  // `intArgument` has the bits of `softCap`.
  KernelScalars scalars;
};

extern "C" __global__ void softCapLogits(const SoftCapParams params) {
  waitForGridDependencies();
  // Rows have any length, so the loads are not vectorized. Those of a warp are still contiguous.
  const unsigned count = params.scalars.rowCount * params.scalars.columnCount,
                 first = blockIdx.x * blockDim.x * VECTOR_WIDTH + threadIdx.x;
  Half2 logits[VECTOR_WIDTH];
  UNROLL
  for (int i = 0; i < VECTOR_WIDTH; i++) logits[i] = params.input[min(first + i * blockDim.x, count - 1)];
  const float softCap = __uint_as_float(params.scalars.intArgument);
  UNROLL
  for (int i = 0; i < VECTOR_WIDTH; i++) {
    const unsigned index = first + i * blockDim.x;
    if (index < count) params.output[index] = tanhf(unpackHalf(logits[i], 0) * params.scalars.floatArgument) * softCap;
  }
}
