// The host sampler's rules, applied to a fully sorted row. The host sampler takes the same steps whenever its top-k
// candidates decide a sample.
import { isGreedy, type TokenLogprobs } from '../../../common/sampling-options.ts';
import { NO_ALLOWED_TOKEN, NON_FINITE_LOGITS, type SamplerOutput, type SamplingRequest } from '../../runner.ts';
import { createStreamKey, getKeyedUniform } from '../../sampling/keyed-random.ts';
import { LogitsProcessor } from '../../sampling/logits-processor.ts';
import { isTokenAllowed } from '../../sampling/token-distribution.ts';
import { sampleFromTopK } from '../../sampling/top-k-candidates.ts';

/** The kernels' weights have 19 bits, so a random number this near a boundary may select either token. */
const UNIFORM_TOLERANCE = 3e-6;

function rankTokens(logits: Float32Array): number[] {
  return [...logits.keys()].sort((first, second) => logits[second]! - logits[first]! || first - second);
}

function sumWeights(logits: Float32Array, maxLogit: number, temperature: number): number {
  return logits.reduce((sum, logit) => sum + Math.exp((logit - maxLogit) / temperature), 0);
}

/** The tokens that sample `index` of `request` may be, from the logits `row`. There is nearly always one. */
function listExpectedTokens(row: Float32Array, request: SamplingRequest, index: number): number[] {
  const { params, tokens, masks } = request;
  const position = request.position + index;
  if (!Number.isFinite(row.reduce((max, logit) => Math.max(max, logit)))) return [NON_FINITE_LOGITS];
  if (!params) return [tokens[position]!];
  const processor = new LogitsProcessor(params, tokens.subarray(0, params.promptLength), row.length);
  for (const token of tokens.subarray(params.promptLength, position)) processor.recordToken(token);
  const processed = row.slice();
  processor.processLogits(row, processed);
  if (masks) for (const token of row.keys()) if (!isTokenAllowed(masks[index]!, token)) processed[token] = -Infinity;
  const ids = rankTokens(processed);
  const logits = ids.map((id) => processed[id]!);
  if (logits[0] === -Infinity) return [NO_ALLOWED_TOKEN];
  if (isGreedy(params) || logits[0] === Infinity) return [ids[0]!];

  const totalWeight = sumWeights(processed, logits[0]!, params.temperature);
  const candidates = { ids, logits, start: 0, count: ids.length, totalWeight };
  const options = { ...params, topK: Math.min(params.topK, ids.length) };
  const uniform = getKeyedUniform(createStreamKey(params.seed, params.choice), position, 0);
  const [first, last] = [-UNIFORM_TOLERANCE, UNIFORM_TOLERANCE].map((offset) => {
    const token = sampleFromTopK(candidates, options, Math.min(uniform + offset, 1 - 2 ** -32));
    return ids.indexOf(token as number);
  });
  return ids.slice(first, last! + 1);
}

/** The maximum absolute error, or Infinity if an alternative is the wrong token. */
function measureLogprobsError(row: Float32Array, token: number, topCount: number, actual: TokenLogprobs): number {
  const ids = rankTokens(row);
  const maxLogit = row[ids[0]!]!;
  const logSumExp = maxLogit + Math.log(sumWeights(row, maxLogit, 1));
  if (String(actual.top.map(({ token }) => token)) !== String(ids.slice(0, topCount))) return Infinity;
  const errors = [{ token, logprob: actual.logprob }, ...actual.top].map(({ token, logprob }) =>
    logprob === row[token]! - logSumExp ? 0 : Math.abs(logprob - (row[token]! - logSumExp)),
  );
  return Math.max(...errors);
}

/** For each sample, Infinity if its token is wrong, or else the maximum error of its logprobs. */
export function measureSampleErrors(
  rows: readonly Float32Array[],
  requests: readonly SamplingRequest[],
  output: SamplerOutput,
): number[] {
  const samples = requests.flatMap((request) =>
    Array.from({ length: request.rowCount }, (_, index) => ({ request, index })),
  );
  return samples.map(({ request, index }, sampleIndex) => {
    const [row, token] = [rows[request.firstRow + index]!, output.tokens[sampleIndex]!];
    if (!listExpectedTokens(row, request, index).includes(token)) return Infinity;
    if (token < 0 || request.topLogprobs === undefined) return 0;
    return measureLogprobsError(row, token, request.topLogprobs, output.getLogprobs(sampleIndex));
  });
}
