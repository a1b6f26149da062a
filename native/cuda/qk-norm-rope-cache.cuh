// Applies the head norms and RoPE, to the queries in place, and writes the keys and values to the KV cache.

extern "C" __global__ void qkNormRopeAndCache(const AttentionParams params) {
  constexpr int LANES_PER_HEAD = PADDED_HEAD_SIZE / 16;
  const unsigned index = getGlobalThreadIndex(), lane = index % LANES_PER_HEAD,
                 head = index / LANES_PER_HEAD % QKV_HEAD_COUNT;
  const int token = index / LANES_PER_HEAD / QKV_HEAD_COUNT;
  const bool isQuery = head < HEAD_COUNT, isValue = head >= HEAD_COUNT + KV_HEAD_COUNT,
             isInBounds = token < params.scalars.rowCount && lane < HEAD_SIZE / 16 && (isQuery || params.writesKv);
  HeadFragment fragment(params, lane);
  Chunk* const source = params.getQkvRow(isInBounds ? token : 0) + head * CHUNKS_PER_HEAD;
  // The metadata was uploaded before the step's first kernel.
  const TokenMetadata metadata = params.tokenMetadata[isInBounds ? token : 0];
  const size_t cacheOffset =
      params.getCacheOffset(metadata.pageTableRow, metadata.position, (head - HEAD_COUNT) % KV_HEAD_COUNT);
  waitForGridDependencies();
  // Resets the work queues for the attention kernels that follow.
  if (index < 2) params.workspace->tileCounters[index] = 0;
  if (isInBounds) fragment.load(source);
  const float sumOfSquares = fragment.reduceSumOfSquares<LANES_PER_HEAD>();
  // FP8's scale takes a second reduction, which needs the whole warp.
  if (!isInBounds && !FP8_KV) return;

  const Chunk* const normWeight = isQuery   ? params.queryNormWeight
                                  : isValue ? params.valueNormWeight
                                            : params.keyNormWeight;
  if (normWeight && isInBounds)
    fragment.applyNorm(normWeight, rsqrtf(sumOfSquares / HEAD_SIZE + params.scalars.floatArgument));
  if (!isValue) fragment.applyRope(params, metadata.position);
  Chunk* const cache = isValue ? params.valueCache + params.valueOffset : params.keyCache + params.keyOffset;
  if constexpr (FP8_KV) {
    storeFp8Row<LANES_PER_HEAD>(isInBounds && !isQuery ? cache + cacheOffset : nullptr, metadata.position, fragment.x,
                                fragment.firstChunk, fragment.secondChunk);
    if (!isInBounds || !isQuery) return;
  }
  fragment.store(isQuery ? source : cache + cacheOffset);
}
