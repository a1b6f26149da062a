// Selects each job's token, with one block. The top-k cutoff, the top-p cutoff and the sample are each the first token
// at which a cumulative count or weight reaches a target. The histogram gives that token's bin, and quickselect finds
// it among the bin's tokens.

typedef unsigned long long Uint64;

constexpr int SELECT_WARP_COUNT = SELECT_THREAD_COUNT / 32, BINS_PER_THREAD = BIN_COUNT / SELECT_THREAD_COUNT;

// Combines each warp's `warpValue`, from its last lane. `lower` gets the result for the lower warps.
template <class Combine>
__device__ inline Uint64 combineWarps(Uint64 warpValue, Combine combine, Uint64* lower = nullptr) {
  __shared__ Uint64 warpValues[SELECT_WARP_COUNT];
  __syncthreads();
  if (threadIdx.x % 32 == 31) warpValues[threadIdx.x / 32] = warpValue;
  __syncthreads();
  Uint64 result = 0;
  UNROLL
  for (int warp = 0; warp < SELECT_WARP_COUNT; warp++) {
    if (lower && warp == threadIdx.x / 32) *lower = result;
    result = combine(result, warpValues[warp]);
  }
  return result;
}

__device__ inline Uint64 blockReduceSum(Uint64 value) {
  const auto add = [](Uint64 a, Uint64 b) { return a + b; };
  return combineWarps(warpReduce<32>(value, add), add);
}

__device__ inline Uint64 blockReduceMax(Uint64 value) {
  return combineWarps(warpReduceMaxKey(value), [](Uint64 a, Uint64 b) { return a > b ? a : b; });
}

// Replaces `value` with the sum over the lower threads, and returns the sum over all.
__device__ inline Uint64 blockExclusiveSum(Uint64& value) {
  const Uint64 inclusive = warpInclusiveSum(value);
  Uint64 lower = 0;
  const Uint64 total = combineWarps(inclusive, [](Uint64 a, Uint64 b) { return a + b; }, &lower);
  value = lower + inclusive - value;
  return total;
}

// The tokens up to some rank.
struct Prefix {
  Uint64 count, weight;

  __device__ Prefix extend(BinTotal total, int bin) const {
    return {count + (total >> COUNT_SHIFT), weight + LogitBins::getWeight(total, bin)};
  }
};

struct Target {
  bool isCount;
  Uint64 value;

  __device__ bool isReachedBy(Prefix prefix) const { return (isCount ? prefix.count : prefix.weight) >= value; }
};

// The last token of the shortest prefix that reaches a target, and that prefix's weight.
struct Cutoff {
  SortKey key;
  Uint64 weight;
};

// The tokens of one bin whose keys are in [minKey, maxKey]. The whole block must call each method.
struct BinSearch {
  const SamplingParams& params;
  const SampleJob& job;
  LogitBins bins;
  int bin;
  SortKey minKey = 0, maxKey = ~SortKey(0);

  // Reads only the tiles whose maximum is in or before the bin. A real model's row has few.
  template <class Visit>
  __device__ void forEachKeyInRow(Visit visit) const {
    const TileSummary* const summaries = params.getTileSummaries(blockIdx.x);
    const float binStart = bin, binEnd = bin + 1;
    NO_UNROLL
    for (int firstTile = threadIdx.x / 32; firstTile < params.getTileCount(); firstTile += SELECT_THREAD_COUNT) {
      const int laneTile = firstTile + threadIdx.x % 32 * SELECT_WARP_COUNT;
      unsigned lanes = __ballot_sync(
          ~0u, laneTile < params.getTileCount() && bins.getDistance(summaries[laneTile].maxLogit) < binEnd);
      NO_UNROLL
      for (; lanes != 0; lanes &= lanes - 1) {
        LogitsTile tile(params, job, firstTile + (__ffs(lanes) - 1) * SELECT_WARP_COUNT);
        tile.process(params, job);
        UNROLL
        for (int i = 0; i < LOGITS_PER_LANE; i++) {
          const float distance = bins.getDistance(tile.logits[i]);
          if (!(distance >= binStart && distance < binEnd)) continue;
          const SortKey key = toSortKey(tile.logits[i], tile.getToken(i));
          if (key >= minKey && key <= maxKey) visit(key);
        }
      }
    }
  }

  __device__ BinTotal getTotal(SortKey key) const {
    return BinTotal(1) << COUNT_SHIFT | LogitBins::getMantissa(bins.getDistance(getLogit(key)));
  }

  // `binPrefix` has the earlier bins. The bin's keys are copied to shared memory once they fit, which is at once unless
  // thousands of tokens tie.
  __device__ Cutoff findCutoff(Prefix binPrefix, Target target) {
    // The pivot is the key with the largest hash, which is as good as a random one and needs no order of threads.
    constexpr Uint64 HASH_MULTIPLIER = 0x9e3779b97f4a7c15, INVERSE_HASH_MULTIPLIER = 0xf1de83e19937733d;
    __shared__ SortKey keys[MAX_SHARED_KEYS];
    __shared__ unsigned keyCount;
    bool isCopied = false;
    const auto forEachCopiedKey = [&](auto visit) {
      NO_UNROLL
      for (unsigned index = threadIdx.x; index < keyCount; index += SELECT_THREAD_COUNT) {
        if (keys[index] >= minKey && keys[index] <= maxKey) visit(keys[index]);
      }
    };
    // The bin's tokens above `maxKey`.
    BinTotal passedTotal = 0;
    for (;;) {
      Uint64 maxHash = 0;
      const auto hashKey = [&](SortKey key) { maxHash = max(maxHash, key * HASH_MULTIPLIER); };
      if (isCopied) {
        forEachCopiedKey(hashKey);
      } else {
        if (threadIdx.x == 0) keyCount = 0;
        __syncthreads();
        forEachKeyInRow([&](SortKey key) {
          hashKey(key);
          keys[min(atomicAdd(&keyCount, 1u), MAX_SHARED_KEYS - 1u)] = key;
        });
      }
      const SortKey pivot = blockReduceMax(maxHash) * INVERSE_HASH_MULTIPLIER;
      // Only a bin that disagrees with the histogram runs out of keys. That must not hang the GPU.
      if (pivot == 0) return {job.bestKey, binPrefix.weight};
      isCopied = keyCount <= MAX_SHARED_KEYS;

      BinTotal threadTotal = 0;
      const auto addKey = [&](SortKey key) { threadTotal += key > pivot ? getTotal(key) : 0; };
      if (isCopied)
        forEachCopiedKey(addKey);
      else
        forEachKeyInRow(addKey);
      const BinTotal higherTotal = passedTotal + blockReduceSum(threadTotal), total = higherTotal + getTotal(pivot);
      if (target.isReachedBy(binPrefix.extend(higherTotal, bin)))
        minKey = pivot + 1;
      else if (target.isReachedBy(binPrefix.extend(total, bin)))
        return {pivot, binPrefix.extend(total, bin).weight};
      else
        maxKey = pivot - 1, passedTotal = total;
    }
  }
};

// The whole block must call it.
__device__ inline int sampleFromHistogram(const SamplingParams& params, const SampleJob& job) {
  __shared__ Prefix cutoffBinPrefix, threadPrefixes[SELECT_THREAD_COUNT];
  __shared__ Uint64 minPWeight;
  __shared__ int cutoffBin;
  const BinTotal* const histogram = params.getHistogram(blockIdx.x);
  // Calls `visit(bin, prefix, nextPrefix)` for this thread's bins, and returns the last prefix.
  const auto forEachBin = [&](Prefix prefix, auto visit) {
    UNROLL
    for (int i = 0; i < BINS_PER_THREAD; i++) {
      const int bin = threadIdx.x * BINS_PER_THREAD + i;
      const Prefix nextPrefix = prefix.extend(histogram[bin], bin);
      visit(bin, prefix, nextPrefix);
      prefix = nextPrefix;
    }
    return prefix;
  };
  Prefix threadPrefix = forEachBin({0, 0}, [](int, Prefix, Prefix) {});
  const Prefix all{job.topK > 0 ? blockExclusiveSum(threadPrefix.count) : 0, blockExclusiveSum(threadPrefix.weight)};
  // In shared memory, because the search needs the registers.
  threadPrefixes[threadIdx.x] = threadPrefix;
  forEachBin(threadPrefix, [&](int bin, Prefix prefix, Prefix) {
    if (bin == floorf(job.minPDistance)) minPWeight = prefix.extend(histogram[BIN_COUNT], bin).weight;
  });
  __syncthreads();

  enum { TOP_K, TOP_P, SAMPLE };
  Cutoff cutoff{0, all.weight};
  NO_UNROLL
  for (int stage = job.topK > 0 && job.topK < all.count ? TOP_K : TOP_P; stage <= SAMPLE; stage++) {
    if (stage == TOP_P && job.topP >= 1) continue;
    const Uint64 weight =
        stage == SAMPLE && job.minPDistance < BIN_COUNT ? min(cutoff.weight, minPWeight) : cutoff.weight;
    // Top-p's prefix must reach its share of the weight, and the sample's must exceed it.
    const Uint64 share = stage == TOP_P ? Uint64(ceil(job.topP * weight)) : Uint64(job.uniform * weight) + 1;
    const Target target{stage == TOP_K, stage == TOP_K ? job.topK : min(max(share, Uint64(1)), weight)};
    forEachBin(threadPrefixes[threadIdx.x], [&](int bin, Prefix prefix, Prefix nextPrefix) {
      if (!target.isReachedBy(prefix) && target.isReachedBy(nextPrefix)) cutoffBin = bin, cutoffBinPrefix = prefix;
    });
    __syncthreads();
    cutoff = BinSearch{params, job, LogitBins(job), cutoffBin}.findCutoff(cutoffBinPrefix, target);
  }
  return getTokenId(cutoff.key);
}

extern "C" __global__ void __launch_bounds__(SELECT_THREAD_COUNT, 1) selectTokens(const SamplingParams params) {
  waitForGridDependencies();
  const SampleJob& job = params.getJob(blockIdx.x);
  int token = getTokenId(job.bestKey);
  if (!job.hasFiniteLogits())
    token = NON_FINITE_LOGITS;
  else if (job.scoredToken >= 0)
    token = job.scoredToken;
  else if (getLogit(job.bestKey) == NEGATIVE_INFINITY)
    token = NO_ALLOWED_TOKEN;
  else if (job.needsHistogram())
    token = sampleFromHistogram(params, job);
  if (threadIdx.x != 0) return;
  params.results[blockIdx.x] = token;
  params.sampledTokens[params.firstSample + blockIdx.x] = max(token, 0);
}
