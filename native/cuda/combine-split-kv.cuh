// Combines each token's split-KV partial results, and applies the output gate. A thread has four columns of one head.

struct ColumnResult {
  SoftmaxStats stats = {EMPTY_MAX, 0};
  float4 values = {};

  __device__ void append(ColumnResult later) {
    const MergeWeights weights = mergeStats(stats, later.stats);
    stats = later.stats;
    values = {weights.apply(values.x, later.values.x), weights.apply(values.y, later.values.y),
              weights.apply(values.z, later.values.z), weights.apply(values.w, later.values.w)};
  }
};

// Merges in the order of kv-partitions.cuh.
__device__ inline ColumnResult mergePartialResults(const Workspace& workspace, SplitRange splits, int head, int lane) {
  // A batch's loads are in flight together.
  constexpr int BATCH_SIZE = 8;
  ColumnResult total, segment;
  NO_UNROLL
  for (int first = 0; first < splits.count; first += BATCH_SIZE) {
    const PartialResult* const partials = workspace.partials + (splits.first + first);
    ColumnResult batch[BATCH_SIZE];
    UNROLL
    for (int i = 0; i < BATCH_SIZE; i++) {
      if (first + i < splits.count)
        batch[i] = {partials[i].stats[head], reinterpret_cast<const float4*>(partials[i].outputs[head])[lane]};
    }
    UNROLL
    for (int i = 0; i < BATCH_SIZE; i++) {
      if (first + i >= splits.count) break;
      const bool continuesSegment = __float_as_uint(batch[i].stats.sum) >> 31;
      batch[i].stats.sum = fabsf(batch[i].stats.sum);
      if (continuesSegment) {
        segment.append(batch[i]);
      } else {
        total.append(segment);
        segment = batch[i];
      }
    }
  }
  total.append(segment);
  return total;
}

constexpr int COMBINE_LANES_PER_HEAD = HEAD_SIZE / 4, COMBINE_LANES_PER_TOKEN = HEAD_COUNT * COMBINE_LANES_PER_HEAD;

__device__ inline void writeCombinedOutput(const AttentionParams& params, unsigned token, unsigned lane,
                                           SplitRange splits) {
  Half2* const output = params.output + 2 * (token * COMBINE_LANES_PER_TOKEN + lane);
  Half2 pairs[2];
  if (splits.count == 0) {
    pairs[0] = output[0], pairs[1] = output[1];
  } else {
    const int head = lane / COMBINE_LANES_PER_HEAD;
    const auto [stats, values] = mergePartialResults(*params.workspace, splits, head, lane % COMBINE_LANES_PER_HEAD);
    const float scale = getOutputScale(params, stats, head);
    pairs[0] = normalizePair(values.x, values.y, scale), pairs[1] = normalizePair(values.z, values.w, scale);
  }
  // The gate multiplies the rounded output, which is all that a token without splits has.
  if (params.hasOutputGate) {
    const Chunk* const gateRow = params.getQkvRow(token + 1) - HEAD_COUNT * CHUNKS_PER_HEAD;
    UNROLL
    for (int i = 0; i < 2; i++) {
      const Half2 gates = reinterpret_cast<const Half2*>(gateRow)[2 * lane + i];
      pairs[i] = packHalf2(multiplyBySigmoid(unpackHalf(pairs[i], 0), unpackHalf(gates, 0)),
                           multiplyBySigmoid(unpackHalf(pairs[i], 1), unpackHalf(gates, 1)));
    }
  }
  output[0] = pairs[0], output[1] = pairs[1];
}
