// The log-softmax of the raw logits, with one block for each job. It writes the sample's logprob, then a token id and a
// logprob for each alternative. The N most likely tokens are in the N tiles with the largest maxima, one for each warp.

extern "C" __global__ void __launch_bounds__(32 * MAX_TOP_LOGPROBS, 1) computeLogprobs(const SamplingParams params) {
  waitForGridDependencies();
  constexpr int THREAD_COUNT = 32 * MAX_TOP_LOGPROBS;
  __shared__ float warpSumExp[MAX_TOP_LOGPROBS];
  __shared__ int topTiles[MAX_TOP_LOGPROBS];
  __shared__ SortKey keys[MAX_TOP_LOGPROBS * MAX_TOP_LOGPROBS];
  const SampleJob& job = params.getJob(blockIdx.x);
  const int token = params.results[blockIdx.x], topCount = job.topLogprobCount, tileCount = params.getTileCount(),
            vocabularySize = params.scalars.columnCount, warp = threadIdx.x / 32;
  if (job.logprobsOffset < 0 || token < 0) return;
  const TileSummary* const summaries = params.getTileSummaries(blockIdx.x);
  const float maxLogit = getLogit(job.rawMaxKey);

  float sumExp = 0;
  NO_UNROLL
  for (int tile = threadIdx.x; tile < tileCount; tile += THREAD_COUNT) {
    const float tileMax = summaries[tile].rawMaxLogit;
    sumExp += summaries[tile].rawSumExp * exp2Approx((tileMax - maxLogit) * LOG2_E);
    if (topCount == 0) continue;
    int rank = 0;
    _Pragma("unroll 8")
    for (int other = 0; other < tileCount; other++) {
      const float otherMax = summaries[other].rawMaxLogit;
      rank += otherMax > tileMax || (otherMax == tileMax && other < tile);
    }
    if (rank < topCount) topTiles[rank] = tile;
  }
  warpSumExp[warp] = warpReduceSum<32>(sumExp);
  __syncthreads();

  // The tiles before a warp's each have a higher key than any of its own, so it lists that many fewer.
  const int listCount = min(topCount, tileCount);
  if (threadIdx.x < MAX_TOP_LOGPROBS * MAX_TOP_LOGPROBS) keys[threadIdx.x] = 0;
  __syncthreads();
  if (warp < listCount) {
    const LogitsTile tile(params, job, topTiles[warp]);
    SortKey previousKey = ~SortKey(0);
    NO_UNROLL
    for (int rank = 0; rank < topCount - warp; rank++) {
      SortKey laneKey = 0;
      UNROLL
      for (int i = 0; i < LOGITS_PER_LANE; i++) {
        const SortKey key = toSortKey(tile.logits[i], tile.getToken(i));
        if (key < previousKey && key > laneKey) laneKey = key;
      }
      keys[warp * topCount + rank] = previousKey = warpReduceMaxKey(laneKey);
    }
  }
  __syncthreads();

  sumExp = 0;
  UNROLL
  for (const float partialSum : warpSumExp) sumExp += partialSum;
  const auto getLogprobBits = [&](float logit) { return __float_as_uint(logit - maxLogit - logf(sumExp)); };
  int* const output = params.results + job.logprobsOffset;
  if (threadIdx.x == 0) output[0] = getLogprobBits(params.logits[size_t(job.row) * vocabularySize + token]);
  if (threadIdx.x >= listCount * topCount || keys[threadIdx.x] == 0) return;
  const SortKey key = keys[threadIdx.x];
  int rank = 0;
  for (int other = 0; other < listCount * topCount; other++) rank += keys[other] > key;
  if (rank >= topCount) return;
  output[1 + 2 * rank] = getTokenId(key);
  output[2 + 2 * rank] = getLogprobBits(getLogit(key));
}
