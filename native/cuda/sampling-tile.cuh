// Loads logits, and applies the bias, the penalties, `minTokens` and the mask, as `LogitsProcessor` does.

constexpr int LOGITS_PER_LANE = TILE_SIZE / 32;

// A lane's share of a tile. Rows have any length, so the loads are not vectorized. Those of a warp are contiguous.
struct LogitsTile {
  int tile, firstToken;
  float logits[LOGITS_PER_LANE];

  __device__ int getToken(int index) const { return firstToken + 32 * index; }

  // Tokens past the vocabulary get -Infinity.
  __device__ LogitsTile(const SamplingParams& params, const SampleJob& job, int tile)
      : tile(tile), firstToken(tile * TILE_SIZE + threadIdx.x % 32) {
    const int vocabularySize = params.scalars.columnCount, remainingCount = vocabularySize - firstToken;
    const float* const source = params.logits + size_t(job.row) * vocabularySize + firstToken;
    UNROLL
    for (int i = 0; i < LOGITS_PER_LANE; i++) logits[i] = 32 * i < remainingCount ? source[32 * i] : NEGATIVE_INFINITY;
  }

  __device__ void process(const SamplingParams& params, const SampleJob& job) {
    if (job.stateOffset >= 0) applyTokenStates(params, job);
    if (job.maskOffset < 0) return;
    // The last tile may read past the mask's end, for tokens that are -Infinity anyway.
    const unsigned* const words = params.upload + job.maskOffset + tile * LOGITS_PER_LANE;
    UNROLL
    for (int i = 0; i < LOGITS_PER_LANE; i++) {
      if ((words[i] >> threadIdx.x % 32 & 1) == 0) logits[i] = NEGATIVE_INFINITY;
    }
  }

 private:
  // A slot has the choice's distinct biases, then a state for each token, padded to whole tiles.
  __device__ void applyTokenStates(const SamplingParams& params, const SampleJob& job) {
    const unsigned* const slot = params.tokenStates + job.stateOffset;
    unsigned states[LOGITS_PER_LANE];
    UNROLL
    for (int i = 0; i < LOGITS_PER_LANE; i++) states[i] = slot[BIAS_COUNT + getToken(i)];
    // Draft tokens may be rejected, so the slot does not count them.
    NO_UNROLL
    for (int draft = 0; draft < job.draftCount; draft++) {
      const unsigned offset = params.upload[job.draftOffset + draft] - firstToken;
      if (offset >= TILE_SIZE) continue;
      UNROLL
      for (int i = 0; i < LOGITS_PER_LANE; i++) states[i] += offset == 32 * i ? OUTPUT_COUNT_UNIT : 0;
    }
    UNROLL
    for (int i = 0; i < LOGITS_PER_LANE; i++) {
      if (states[i] != 0) logits[i] = applyTokenState(job, logits[i], states[i], slot);
    }
  }

  // In f64, so that tokens tie where they do on the host. Few tokens have a state.
  __device__ static float applyTokenState(const SampleJob& job, float logit, unsigned state, const unsigned* biases) {
    if (state & IS_STOP_TOKEN && job.masksStopTokens) return NEGATIVE_INFINITY;
    double result = double(logit) + __uint_as_float(biases[state % BIAS_COUNT]);
    const unsigned outputCount = state / OUTPUT_COUNT_UNIT;
    if (state & IS_PROMPT_TOKEN || outputCount > 0)
      result = __dmul_rn(result, result > 0 ? job.inverseRepetitionPenalty : job.repetitionPenalty);
    return outputCount > 0 ? result - fma(double(outputCount), job.frequencyPenalty, job.presencePenalty) : result;
  }
};

// An update is a word's index and the bits to set, or a negated index and an increment. Updates commute.
extern "C" __global__ void updateTokenStates(const SamplingParams params) {
  waitForGridDependencies();
  const unsigned* const updates = params.upload + params.updatesOffset;
  for (int update = getGlobalThreadIndex(); update < params.updateCount; update += gridDim.x * blockDim.x) {
    const int index = updates[2 * update];
    if (index < 0)
      atomicAdd(&params.tokenStates[-index], updates[2 * update + 1]);
    else
      atomicOr(&params.tokenStates[index], updates[2 * update + 1]);
  }
}
