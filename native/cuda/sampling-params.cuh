// The sampling kernels' inputs. They follow the rules of src/runner/sampling: tokens rank by descending logit, top-k,
// top-p and min-p each keep a prefix of that order, and the sample is the inverse CDF along it. All sums that select a
// token are of integers, so they do not depend on the order of atomic operations.

// Orders tokens by logit. Among equal logits, the lower id has the higher key. No token has the key 0.
typedef unsigned long long SortKey;

__device__ inline SortKey toSortKey(float logit, unsigned id) {
  const unsigned bits = __float_as_uint(logit + 0.f);
  return SortKey(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~id;
}

__device__ inline int getTokenId(SortKey key) { return ~unsigned(key); }

__device__ inline float getLogit(SortKey key) {
  const unsigned bits = key >> 32;
  return __uint_as_float(bits >> 31 ? bits & ~(1u << 31) : ~bits);
}

__device__ inline SortKey warpReduceMaxKey(SortKey key) {
  return warpReduce<32>(key, [](SortKey a, SortKey b) { return a > b ? a : b; });
}

// One sample, as `SampleBatch` in src/runner/gpu/sampling encodes it. Offsets are in words, and -1 if absent.
struct SampleJob {
  // Uploaded as 0, and raised by `scanLogits`: the best processed token, and the largest raw logit.
  SortKey bestKey, rawMaxKey;
  double repetitionPenalty, inverseRepetitionPenalty, presencePenalty, frequencyPenalty, topP, uniform;
  // Histogram bins per unit of logit, or 0 if the sample is greedy. Min-p keeps the tokens up to `minPDistance` bins
  // from the best.
  float binScale, minPDistance;
  int row, topK, scoredToken, masksStopTokens;
  // `stateOffset` is into `tokenStates`, `logprobsOffset` into `results`, and the others into `upload`.
  int stateOffset, maskOffset, draftOffset, draftCount, logprobsOffset, topLogprobCount;

  __device__ bool hasFiniteLogits() const { return fabsf(getLogit(rawMaxKey)) < -NEGATIVE_INFINITY; }

  // If a penalty overflows the best logit, the other tokens have no weight.
  __device__ bool needsHistogram() const { return binScale > 0 && fabsf(getLogit(bestKey)) < -NEGATIVE_INFINITY; }
};
static_assert(sizeof(SampleJob) == 4 * JOB_WORD_COUNT);

// A tile is the consecutive logits that one warp holds in registers.
struct TileSummary {
  float maxLogit, rawMaxLogit;
  // The sum of exp(raw logit - rawMaxLogit). It is written only for a job with logprobs.
  float rawSumExp;
};

// A token count above bit COUNT_SHIFT, and a sum of mantissas below it. See `LogitBins`.
typedef unsigned long long BinTotal;
constexpr int COUNT_SHIFT = 40;

struct SamplingParams {
  const float* logits;
  // `upload` starts with the jobs.
  unsigned *upload, *tokenStates;
  TileSummary* tileSummaries;
  BinTotal* histograms;
  // A token id or an error code for each job, then the logprobs.
  int* results;
  // The next step's inputs: the same tokens, with 0 for an error code.
  int* sampledTokens;
  // `rowCount` is the number of jobs, and `columnCount` the vocabulary size.
  KernelScalars scalars;
  long long updatesOffset, updateCount, firstSample;

  __device__ SampleJob& getJob(int index) const { return reinterpret_cast<SampleJob*>(upload)[index]; }
  __device__ int getTileCount() const { return ceilDiv(scalars.columnCount, TILE_SIZE); }
  __device__ TileSummary* getTileSummaries(int job) const { return tileSummaries + job * getTileCount(); }
  // The entry after the last bin has the tokens of min-p's cutoff bin that pass it.
  __device__ BinTotal* getHistogram(int job) const { return histograms + job * (BIN_COUNT + 1); }
};

// Bins tokens by their distance from the best logit. A token's weight, exp((logit - maxLogit) / temperature), is in
// fixed point: a mantissa of up to 2^19, shifted by the octave of its bin. Every kernel must get the same bits, so no
// operation is left to the compiler to contract.
struct LogitBins {
  float maxLogit, binScale;

  __device__ explicit LogitBins(const SampleJob& job) : maxLogit(getLogit(job.bestKey)), binScale(job.binScale) {}

  // A token is in the bin that this rounds down to. From BIN_COUNT on it has no weight.
  __device__ float getDistance(float logit) const { return __fmul_rn(maxLogit - logit, binScale); }

  __device__ static unsigned getMantissa(float distance) {
    const float octave = unsigned(distance) / BINS_PER_OCTAVE;
    return fmaf(exp2Approx(fmaf(distance, -1.f / BINS_PER_OCTAVE, octave)), 1 << 19, 0.5f);
  }

  __device__ static unsigned long long getWeight(BinTotal total, unsigned bin) {
    return total << (64 - COUNT_SHIFT) >> bin / BINS_PER_OCTAVE;
  }
};
