// Builds a step's input tokens, some of which the host does not know yet because the previous step samples them.

struct ResolveTokensParams {
  // A token id, or `-1 - i` for `sampledTokens[i]`.
  const int* sources;
  const int* sampledTokens;
  int* tokens;
  KernelScalars scalars;
};

extern "C" __global__ void resolveTokens(const ResolveTokensParams params) {
  waitForGridDependencies();
  const int index = getGlobalThreadIndex();
  if (index >= params.scalars.rowCount) return;
  const int source = params.sources[index];
  params.tokens[index] = source < 0 ? params.sampledTokens[-1 - source] : source;
}
