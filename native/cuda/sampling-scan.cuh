// The two passes over whole rows. Each warp takes one tile, so that even a single row is spread over many SMs.

struct ScanIndices {
  int job, block, blockCount, tile;

  __device__ explicit ScanIndices(const SamplingParams& params) {
    blockCount = ceilDiv(params.getTileCount(), SCAN_THREAD_COUNT / 32);
    job = blockIdx.x / blockCount;
    block = blockIdx.x % blockCount;
    tile = block * (SCAN_THREAD_COUNT / 32) + threadIdx.x / 32;
  }
};

// Finds the maxima of each tile and each row. That is all that a greedy sample needs.
extern "C" __global__ void __launch_bounds__(SCAN_THREAD_COUNT, 3) scanLogits(const SamplingParams params) {
  waitForGridDependencies();
  const ScanIndices indices(params);
  SampleJob& job = params.getJob(indices.job);
  if (job.binScale > 0) {
    const int stride = indices.blockCount * SCAN_THREAD_COUNT;
    NO_UNROLL
    for (int bin = indices.block * SCAN_THREAD_COUNT + threadIdx.x; bin <= BIN_COUNT; bin += stride)
      params.getHistogram(indices.job)[bin] = 0;
  }
  if (indices.tile >= params.getTileCount()) return;
  LogitsTile tile(params, job, indices.tile);

  float rawMaxLogit = NEGATIVE_INFINITY, rawSumExp = 0;
  // The inner minimum replaces NaN with Infinity.
  UNROLL
  for (const float logit : tile.logits) rawMaxLogit = fmaxf(rawMaxLogit, fminf(logit, -NEGATIVE_INFINITY));
  rawMaxLogit = warpReduce<32>(rawMaxLogit, [](float a, float b) { return fmaxf(a, b); });
  if (job.logprobsOffset >= 0 && rawMaxLogit > NEGATIVE_INFINITY) {
    UNROLL
    for (const float logit : tile.logits) rawSumExp += exp2Approx((logit - rawMaxLogit) * LOG2_E);
    rawSumExp = warpReduceSum<32>(rawSumExp);
  }

  tile.process(params, job);
  float maxLogit = NEGATIVE_INFINITY;
  int maxIndex = 0;
  UNROLL
  for (int i = 0; i < LOGITS_PER_LANE; i++) {
    if (tile.logits[i] > maxLogit) maxLogit = tile.logits[i], maxIndex = i;
  }
  const SortKey bestKey = warpReduceMaxKey(toSortKey(maxLogit, tile.getToken(maxIndex)));
  if (threadIdx.x % 32 != 0) return;
  params.getTileSummaries(indices.job)[indices.tile] = {getLogit(bestKey), rawMaxLogit, rawSumExp};
  atomicMax(&job.bestKey, bestKey);
  atomicMax(&job.rawMaxKey, toSortKey(rawMaxLogit, 0));
}

// Adds each token to its bin of `LogitBins`. Only top-k needs the counts.
extern "C" __global__ void __launch_bounds__(SCAN_THREAD_COUNT, 3) buildHistogram(const SamplingParams params) {
  waitForGridDependencies();
  // Shared memory has no native 64-bit atomic addition, and a block's mantissas fit in 32 bits.
  static_assert(SCAN_THREAD_COUNT * LOGITS_PER_LANE <= 4096);
  __shared__ unsigned counts[BIN_COUNT + 1], mantissaSums[BIN_COUNT + 1];
  const ScanIndices indices(params);
  const SampleJob& job = params.getJob(indices.job);
  if (!job.needsHistogram()) return;
  for (int bin = threadIdx.x; bin <= BIN_COUNT; bin += SCAN_THREAD_COUNT) counts[bin] = mantissaSums[bin] = 0;
  __syncthreads();

  const LogitBins bins(job);
  // A mask usually leaves most tiles without any weight.
  if (indices.tile < params.getTileCount() &&
      bins.getDistance(params.getTileSummaries(indices.job)[indices.tile].maxLogit) < BIN_COUNT) {
    LogitsTile tile(params, job, indices.tile);
    tile.process(params, job);
    const bool hasTopK = job.topK > 0;
    const float minPDistance = job.minPDistance, minPBinStart = floorf(minPDistance);
    UNROLL
    for (const float logit : tile.logits) {
      const float distance = bins.getDistance(logit);
      if (!(distance < BIN_COUNT)) continue;
      const unsigned mantissa = LogitBins::getMantissa(distance);
      atomicAdd(&mantissaSums[int(distance)], mantissa);
      if (hasTopK) atomicAdd(&counts[int(distance)], 1u);
      if (distance >= minPBinStart && distance <= minPDistance) atomicAdd(&mantissaSums[BIN_COUNT], mantissa);
    }
  }
  __syncthreads();
  BinTotal* const histogram = params.getHistogram(indices.job);
  for (int bin = threadIdx.x; bin <= BIN_COUNT; bin += SCAN_THREAD_COUNT) {
    if (mantissaSums[bin] != 0) atomicAdd(&histogram[bin], BinTotal(counts[bin]) << COUNT_SHIFT | mantissaSums[bin]);
  }
}
