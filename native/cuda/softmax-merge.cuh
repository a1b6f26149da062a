// Merges the unnormalized attention results of adjacent KV ranges. A thread block and the combine kernel must get the
// same bits, so every rounding is explicit: the compiler may not choose which product to contract.

// Finite, so that a fully masked range does not produce a NaN. Merging such a range changes no bit.
constexpr float EMPTY_MAX = -1e30f;

struct MergeWeights {
  float earlier, later;

  __device__ float apply(float earlierValue, float laterValue) const {
    return fmaf(earlierValue, earlier, __fmul_rn(laterValue, later));
  }
};

// Makes `later` the statistics of both ranges. Returns the weights that merge their outputs.
__device__ inline MergeWeights mergeStats(SoftmaxStats earlier, SoftmaxStats& later) {
  const float newMax = fmaxf(earlier.max, later.max);
  const MergeWeights weights{exp2Approx(earlier.max - newMax), exp2Approx(later.max - newMax)};
  later = {newMax, weights.apply(earlier.sum, later.sum)};
  return weights;
}

// The factor that normalizes a head's output. `stats` covers all of the token's KV.
__device__ inline float getOutputScale(const AttentionParams& params, SoftmaxStats stats, int head) {
#if HAS_SINKS
  const float weight = mergeStats({__fmul_rn(unpackHalf(params.sinks[head], 0), LOG2_E), 1}, stats).later;
  return weight / stats.sum;
#else
  return 1 / stats.sum;
#endif
}

// Adding 0 turns -0 into 0, as merging a fully masked range does.
__device__ inline Half2 normalizePair(float first, float second, float scale) {
  return packHalf2(fmaf(first, scale, 0), fmaf(second, scale, 0));
}
