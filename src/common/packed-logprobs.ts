import type { TokenLogprobs } from './sampling-options.ts';

/**
 * The logprobs of consecutive tokens, as plain data that is quick to copy between threads. Each token has its logprob,
 * then the id and the logprob of each of `topCount` alternatives. In a smaller vocabulary, an id of -1 ends them.
 */
export interface PackedLogprobs {
  readonly topCount: number;
  readonly values: Float64Array;
}

const getStride = (topCount: number) => 1 + 2 * topCount;

export function createPackedLogprobs(tokenCount: number, topCount: number): PackedLogprobs {
  return { topCount, values: new Float64Array(tokenCount * getStride(topCount)) };
}

export function countPackedTokens({ topCount, values }: PackedLogprobs): number {
  return values.length / getStride(topCount);
}

/** The result shares its memory with the argument. */
export function viewPackedLogprobs(
  { topCount, values }: PackedLogprobs,
  start: number,
  end = Infinity,
): PackedLogprobs {
  return { topCount, values: values.subarray(start * getStride(topCount), end * getStride(topCount)) };
}

/** Copies all of `source`, which must have at least as many alternatives as `target`, to the tokens from `start` on. */
export function copyPackedLogprobs(source: PackedLogprobs, target: PackedLogprobs, start: number): void {
  const sourceStride = getStride(source.topCount);
  const stride = getStride(target.topCount);
  for (let from = 0, to = start * stride; from < source.values.length; from += sourceStride) {
    for (let offset = 0; offset < stride; offset++) target.values[to++] = source.values[from + offset]!;
  }
}

export function writeTokenLogprobs({ topCount, values }: PackedLogprobs, index: number, entry: TokenLogprobs): void {
  let offset = index * getStride(topCount);
  values[offset++] = entry.logprob;
  for (const { token, logprob } of entry.top) {
    values[offset++] = token;
    values[offset++] = logprob;
  }
  if (entry.top.length < topCount) values[offset] = -1;
}

export function readTokenLogprobs({ topCount, values }: PackedLogprobs, index: number): TokenLogprobs {
  const offset = index * getStride(topCount);
  const top = [];
  for (let rank = 0; rank < topCount && values[offset + 1 + 2 * rank] !== -1; rank++) {
    top.push({ token: values[offset + 1 + 2 * rank]!, logprob: values[offset + 2 + 2 * rank]! });
  }
  return { logprob: values[offset]!, top };
}
