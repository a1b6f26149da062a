// The gated MLP's activation(gate) * up. Each input row is [gate, up].

struct ActivationParams {
  const Chunk* input;
  Chunk* output;
  // `intArgument` is the activation: SILU, or else GELU's tanh approximation.
  KernelScalars scalars;
};

extern "C" __global__ void activationAndMul(const ActivationParams params) {
  launchDependentsEarly();
  waitForGridDependencies();
  const unsigned chunksPerRow = params.scalars.columnCount / 16, index = getGlobalThreadIndex(),
                 row = index / chunksPerRow;
  if (row >= params.scalars.rowCount) return;
  const Chunk gates = params.input[index + row * chunksPerRow], ups = params.input[index + (row + 1) * chunksPerRow];
  params.output[index] = createChunk([&](int i) {
    // Both activations are x times a sigmoid.
    const float x = gates[i],
                sigmoidInput = params.scalars.intArgument == SILU ? x : 1.5957691216f * (x + 0.044715f * x * x * x);
    return multiplyBySigmoid(x, sigmoidInput) * ups[i];
  });
}
