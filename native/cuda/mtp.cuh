// The kernels around an MTP head. See `MtpOperators` in src/runner/graph/mtp-graph.ts.

struct ShiftParams {
  // Its input is `previousRows`.
  RecurrentInputs<int> step;
  const Chunk* hiddenStates;
  Chunk* output;
  // `intArgument` is the number of chunks in a hidden state.
  KernelScalars scalars;
  StateLayout layout;
  // In floats. A stored hidden state is padded to whole units, which are `paddedChunkCount` chunks.
  size_t unitSize, paddedChunkCount;

  __device__ FloatChunk* findStateChunk(int state, unsigned chunk) const {
    const unsigned unitChunkCount = unsigned(unitSize) / 8;
    float* const unit = findStateUnit(step, layout, state, chunk / unitChunkCount, unitSize);
    return reinterpret_cast<FloatChunk*>(unit) + chunk % unitChunkCount;
  }
};

extern "C" __global__ void loadHiddenStates(const ShiftParams params) {
  waitForGridDependencies();
  const unsigned index = getGlobalThreadIndex(), chunkCount = params.scalars.intArgument;
  const int row = index / chunkCount, chunk = index % chunkCount;
  if (row >= params.scalars.rowCount) return;
  if (const int previousRow = params.step.input[row]; previousRow >= 0) {
    params.output[index] = params.hiddenStates[previousRow * chunkCount + chunk];
    return;
  }
  FloatChunk stored{};
  if (const int state = params.step.stateSources[params.step.sequenceIndices[row]]; state >= 0)
    stored = *params.findStateChunk(state, chunk);
  params.output[index] = createChunk([&](int i) { return stored.elements[i]; });
}

// A target may be a source, so this is a second launch. The padding is zeroed, because a tier stores it.
extern "C" __global__ void storeHiddenStates(const ShiftParams params) {
  waitForGridDependencies();
  const unsigned index = getGlobalThreadIndex(), chunkCount = params.scalars.intArgument,
                 chunk = index % unsigned(params.paddedChunkCount);
  const int row = index / unsigned(params.paddedChunkCount);
  if (row >= params.scalars.rowCount) return;
  const int state = params.step.stateTargets[row];
  if (state < 0) return;
  Chunk values{};
  if (chunk < chunkCount) values = params.hiddenStates[row * chunkCount + chunk];
  FloatChunk stored;
  UNROLL
  for (int i = 0; i < 8; i++) stored.elements[i] = values[i];
  *params.findStateChunk(state, chunk) = stored;
}

struct DraftSelectionParams {
  const unsigned short* logits;
  const int* tokenIndices;
  int* stepTokens;
  // Null unless the candidates are rescored.
  const Chunk *lmHeadInput, *lmHead;
  void* unusedOutput;
  // `intArgument` is the LM head's input size.
  KernelScalars scalars;
};

// A higher logit wins, and then a lower id. NaN never wins, so a row without a finite logit gives token 0.
struct Candidate {
  float logit = NEGATIVE_INFINITY;
  int id = 0;

  __device__ void consider(float otherLogit, int otherId) {
    if (otherLogit > logit || (otherLogit == logit && otherId < id)) logit = otherLogit, id = otherId;
  }

  __device__ Candidate reduceWarp() const {
    Candidate best = *this;
    UNROLL
    for (int laneMask = 16; laneMask > 0; laneMask /= 2)
      best.consider(__shfl_xor_sync(~0u, best.logit, laneMask), __shfl_xor_sync(~0u, best.id, laneMask));
    return best;
  }
};

// Computes the logits of the warp's best two lanes again, and returns the better one.
__device__ inline Candidate rescoreCandidates(const DraftSelectionParams& params, Candidate laneBest) {
  const Candidate first = laneBest.reduceWarp();
  const Candidate second = (laneBest.id == first.id ? Candidate{} : laneBest).reduceWarp();
  const int chunkCount = params.scalars.intArgument / 8;
  const Chunk *const input = params.lmHeadInput + blockIdx.x * chunkCount,
              *const firstWeights = params.lmHead + size_t(first.id) * chunkCount,
              *const secondWeights = params.lmHead + size_t(second.id) * chunkCount;
  float firstSum = 0, secondSum = 0;
  _Pragma("unroll 2")
  for (int chunk = threadIdx.x % 32; chunk < chunkCount; chunk += 32) {
    const Chunk x = input[chunk], firstChunk = firstWeights[chunk], secondChunk = secondWeights[chunk];
    UNROLL
    for (int i = 0; i < 8; i++) firstSum += x[i] * firstChunk[i], secondSum += x[i] * secondChunk[i];
  }
  Candidate best;
  best.consider(warpReduceSum<32>(firstSum), first.id);
  best.consider(warpReduceSum<32>(secondSum), second.id);
  return best;
}

// One block finds a row's argmax.
extern "C" __global__ void __launch_bounds__(SELECTION_THREAD_COUNT)
    selectDraftTokens(const DraftSelectionParams params) {
  waitForGridDependencies();
  constexpr int LOADS_IN_FLIGHT = 16;
  __shared__ float warpLogits[32];
  __shared__ int warpIds[32];
  const int tokenIndex = params.tokenIndices[blockIdx.x], vocabularySize = params.scalars.columnCount;
  if (tokenIndex < 0) return;
  const unsigned short* const logits = params.logits + size_t(blockIdx.x) * vocabularySize;
  Candidate best;
  NO_UNROLL
  for (int firstId = threadIdx.x; firstId < vocabularySize; firstId += LOADS_IN_FLIGHT * SELECTION_THREAD_COUNT) {
    // Past the end, a thread reads its first logit again.
    const auto getId = [&](int i) {
      const int id = firstId + i * SELECTION_THREAD_COUNT;
      return id < vocabularySize ? id : firstId;
    };
    Half2 values[LOADS_IN_FLIGHT];
    UNROLL
    for (int i = 0; i < LOADS_IN_FLIGHT; i++) values[i] = logits[getId(i)];
    UNROLL
    for (int i = 0; i < LOADS_IN_FLIGHT; i++) best.consider(unpackHalf(values[i], 0), getId(i));
  }
  best = params.lmHead ? rescoreCandidates(params, best) : best.reduceWarp();
  if (threadIdx.x % 32 == 0) warpLogits[threadIdx.x / 32] = best.logit, warpIds[threadIdx.x / 32] = best.id;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  best = Candidate{warpLogits[threadIdx.x], warpIds[threadIdx.x]}.reduceWarp();
  if (threadIdx.x == 0) params.stepTokens[tokenIndex + 1] = best.id;
}
