// The part of Gated DeltaNet that is parallel over tokens: the causal convolution, SiLU, the L2 norms and the gates.

struct ConvolutionParams {
  StepInputs step;
  // [CONVOLUTION_SIZE, CHANNEL_COUNT].
  const Chunk* weights;
  const float *logDecayRates, *timeStepBiases;
  ScratchRow* scratch;
  KernelScalars scalars;
  StateLayout layout;
};

// One thread's eight channels of one sequence.
struct ChannelGroup {
  const ConvolutionParams& params;
  const int channel, firstToken, stateSource;

  __device__ FloatChunk& getHistory(int state, int slot) const {
    const unsigned index = slot * CHANNEL_COUNT + channel;
    float* const unit = getStateUnit(params.step, params.layout, state, MATRIX_UNIT_COUNT + index / UNIT_SIZE);
    return *reinterpret_cast<FloatChunk*>(unit + index % UNIT_SIZE);
  }

  // Tokens before `firstToken` come from the state.
  __device__ FloatChunk loadInput(int token) const {
    FloatChunk chunk = {};
    if (token >= firstToken) {
      const InputChunk input = params.step.input[token].getChunk(channel);
      UNROLL
      for (int i = 0; i < 8; i++) chunk.elements[i] = input[i];
    } else if (stateSource >= 0) {
      chunk = getHistory(stateSource, HISTORY_LENGTH + token - firstToken);
    }
    return chunk;
  }

  __device__ void writeHistory(int token) const {
    const int stateTarget = params.step.stateTargets[token];
    if (stateTarget < 0) return;
    FloatChunk history[HISTORY_LENGTH];
    UNROLL
    for (int slot = 0; slot < HISTORY_LENGTH; slot++) history[slot] = loadInput(token + 1 - HISTORY_LENGTH + slot);
    UNROLL
    for (int slot = 0; slot < HISTORY_LENGTH; slot++) getHistory(stateTarget, slot) = history[slot];
  }

  // The whole warp must call it.
  __device__ FloatChunk convolve(int token) const {
    FloatChunk output = {};
    UNROLL
    for (int tap = 0; tap < CONVOLUTION_SIZE; tap++) {
      const Chunk weights = params.weights[(tap * CHANNEL_COUNT + channel) / 8];
      const FloatChunk input = loadInput(token - HISTORY_LENGTH + tap);
      UNROLL
      for (int i = 0; i < 8; i++) output.elements[i] = fmaf(weights[i], input.elements[i], output.elements[i]);
    }
    float sumOfSquares = 0;
    UNROLL
    for (float& x : output.elements) {
      x *= applySigmoid(x);
      sumOfSquares = fmaf(x, x, sumOfSquares);
    }
    sumOfSquares = warpReduceSum<KEY_HEAD_SIZE / 8>(sumOfSquares);
    const float scale = channel < 2 * KEY_WIDTH ? rsqrtf(sumOfSquares + 1e-6f) : 1;
    UNROLL
    for (float& x : output.elements) x *= scale;
    return output;
  }
};

__device__ inline HeadGates computeGates(const ConvolutionParams& params, int token, int head) {
  const InputRow& row = params.step.input[token];
  const float x = row[A_COLUMN + head] + params.timeStepBiases[head], timeStep = x > 20 ? x : log1pf(expf(x));
  const float decay = expf(-expf(params.logDecayRates[head]) * timeStep);
  return {decay, applySigmoid(row[B_COLUMN + head]), params.step.stateTargets[token]};
}

// A warp computes 256 channels of one token. A block's warps take consecutive tokens, whose inputs overlap in L1.
extern "C" __global__ void convolveAndGate(const ConvolutionParams params) {
  waitForGridDependencies();
  constexpr int BLOCKS_PER_TOKEN = (CHANNEL_COUNT + 255) / 256;
  const int token = blockIdx.x / BLOCKS_PER_TOKEN * (blockDim.x / 32) + threadIdx.x / 32,
            chunkIndex = blockIdx.x % BLOCKS_PER_TOKEN * 32 + threadIdx.x % 32;
  if (token >= params.scalars.rowCount) return;
  const StepInputs& step = params.step;
  const int sequence = step.sequenceIndices[token], firstToken = step.cuSeqlensQ[sequence],
            lastToken = step.cuSeqlensQ[sequence + 1] - 1;
  const bool isInBounds = chunkIndex < CHANNEL_COUNT / 8;
  const ChannelGroup group{params, isInBounds ? chunkIndex * 8 : 0, firstToken, step.stateSources[sequence]};
  if (getGlobalThreadIndex() == 0) params.scratch->workCounter = 0;
  if (chunkIndex < VALUE_HEAD_COUNT) params.scratch[token].gates[chunkIndex] = computeGates(params, token, chunkIndex);

  // The final state may overwrite the initial one. So the first token's warp computes every token that reads the
  // initial history, and only then writes the final history.
  const bool isFirst = token == firstToken;
  if (!isFirst && token < firstToken + HISTORY_LENGTH) return;
  const int endToken = isFirst ? min(token + HISTORY_LENGTH, lastToken + 1) : token + 1;
#pragma unroll 1
  for (int current = token; current < endToken; current++) {
    const FloatChunk output = group.convolve(current);
    if (!isInBounds) continue;
    *reinterpret_cast<FloatChunk*>(params.scratch[current].channels + group.channel) = output;
    if (current < lastToken) group.writeHistory(current);
  }
  if (isFirst && isInBounds) group.writeHistory(lastToken);
}
