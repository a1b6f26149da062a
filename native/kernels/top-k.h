// The top-k tokens and the softmax denominators of each row of logits, without sorting the vocabulary.
#pragma once

#include <vector>

#include "arithmetic.h"
#include "parallel.h"

namespace reprise {
namespace {

struct TokenLogit {
  float logit;
  int32_t id;
};

void computeRowTopK(const TopKParams& params, int row) {
  constexpr int VECTOR_COUNT = TOP_K / LANES;
  const int vocabularySize = params.vocabularySize;
  const float* logits = params.logits + size_t(row) * vocabularySize;

  // Partition the logits into TOP_K buckets: the minimum of the buckets' maxima is a lower bound on the top-k logits.
  VecF32 bucketMaxima[VECTOR_COUNT];
  for (VecF32& bucketMax : bucketMaxima) bucketMax = splat(-INFINITY);
  for (int start = 0; start < vocabularySize; start += TOP_K) {
    UNROLL
    for (int v = 0; v < VECTOR_COUNT; v++) {
      const int i = start + v * LANES;
      if (i < vocabularySize)
        bucketMaxima[v] = maxPerLane(loadPartial(logits + i, vocabularySize - i, -INFINITY), bucketMaxima[v]);
    }
  }
  float maxLogit = -INFINITY, threshold = INFINITY;
  for (const VecF32& bucketMax : bucketMaxima) {
    maxLogit = std::max(maxLogit, reduceMax(bucketMax));
    threshold = std::min(threshold, -reduceMax(-bucketMax));
  }
  const float belowThreshold = std::nextafter(threshold, -INFINITY);

  thread_local std::vector<TokenLogit> threadCandidates;
  std::vector<TokenLogit>& candidates = threadCandidates;
  candidates.clear();
  const float temperatureScale = std::min(LOG2_E / params.temperatures[row], 3e38f);
  VecF32 sumExp{}, temperatureScaledSumExp{};
  for (int i = 0; i < vocabularySize; i += LANES) {
    const VecF32 values = loadPartial(logits + i, vocabularySize - i, -INFINITY);
    sumExp += exp2Precise((values - maxLogit) * LOG2_E);
    temperatureScaledSumExp += exp2Precise((values - maxLogit) * temperatureScale);
    if (!isAnyLaneGreater(values, belowThreshold)) continue;
    for (int id = i; id < std::min(vocabularySize, i + LANES); id++) {
      if (logits[id] >= threshold) candidates.push_back({logits[id], id});
    }
  }
  if (candidates.size() < TOP_K) candidates.resize(TOP_K, {-INFINITY, 0});
  const auto ranksHigher = [](const TokenLogit& a, const TokenLogit& b) {
    return a.logit != b.logit ? a.logit > b.logit : a.id < b.id;
  };
  std::partial_sort(candidates.begin(), candidates.begin() + TOP_K, candidates.end(), ranksHigher);
  for (int i = 0; i < TOP_K; i++) {
    params.topIds[row * TOP_K + i] = candidates[i].id;
    params.topLogits[row * TOP_K + i] = candidates[i].logit;
  }
  params.sumExp[row] = reduceSum(sumExp);
  params.temperatureScaledSumExp[row] = reduceSum(temperatureScaledSumExp);
}

void runTopK(const TopKParams& params, const ThreadPool& threadPool) {
  parallelFor(threadPool, params.rowCount, [&](int row) { computeRowTopK(params, row); });
}

}  // namespace
}  // namespace reprise
