import type { TokenLogprobs } from '../../common/sampling-options.ts';
import type { HostLogits } from './host-logits.ts';

export function isFiniteRow(output: HostLogits, row: number): boolean {
  const maxLogit = output.candidateLogits[row * output.candidateCount]!;
  return Number.isFinite(maxLogit + output.sumExp[row]! + output.temperatureScaledSumExp[row]!);
}

export function computeLogprobs(output: HostLogits, row: number, token: number, topCount: number): TokenLogprobs {
  const start = row * output.candidateCount;
  const ids = output.candidateIds.subarray(start, start + output.candidateCount);
  const logSumExp = output.candidateLogits[start]! + Math.log(output.sumExp[row]!);
  const rank = ids.indexOf(token);
  const logit = rank >= 0 ? output.candidateLogits[start + rank]! : output.readLogits(row)[token]!;
  const top = Array.from(ids.subarray(0, topCount), (id, index) => ({
    token: id,
    logprob: output.candidateLogits[start + index]! - logSumExp,
  }));
  return { logprob: logit - logSumExp, top };
}
