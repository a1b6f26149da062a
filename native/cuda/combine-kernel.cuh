// Most tokens of a large batch have no splits, so its grid has a fixed size, and skips them faster than blocks can start.
extern "C" __global__ void __launch_bounds__(COMBINE_THREAD_COUNT, COMBINE_BLOCKS_PER_SM)
    combineSplitKv(const AttentionParams params) {
  for (unsigned index = getGlobalThreadIndex(); index / COMBINE_LANES_PER_TOKEN < params.scalars.rowCount;
       index += gridDim.x * COMBINE_THREAD_COUNT) {
    const unsigned token = index / COMBINE_LANES_PER_TOKEN;
    const SplitRange splits = params.tokenMetadata[token].splits;
    waitForGridDependencies();
    if (splits.count > 0 || params.hasOutputGate)
      writeCombinedOutput(params, token, index % COMBINE_LANES_PER_TOKEN, splits);
  }
}
