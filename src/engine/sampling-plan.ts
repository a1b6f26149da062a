import { RequestError } from '../common/errors.ts';
import type { SamplingParams, SamplingRequest } from '../runner/runner.ts';
import type { ChoiceSampler, RequestState } from './request-state.ts';
import type { Batch, BatchEntry } from './scheduler/batch.ts';
import { createMatcherClient } from './structured-output/grammar-constraint.ts';
import { GrammarMask } from './structured-output/grammar-mask.ts';

/**
 * Returns what the runner samples from the logits of `batch`, and records in each entry which samples are its own.
 * Every earlier step has been processed, so the sequences' tokens are final up to their `length`.
 */
export function planSampling(batch: Batch): SamplingRequest[] {
  const requests: SamplingRequest[] = [];
  let [firstRow, sampleCount] = [0, 0];
  for (const entry of batch.entries) {
    const firstRequest = requests.length;
    entry.firstSample = sampleCount;
    // The sequence may have stopped or been aborted since the step was submitted.
    if (entry.sequence.status === 'running') addEntryRequests(requests, entry, firstRow);
    for (let index = firstRequest; index < requests.length; index++) sampleCount += requests[index]!.rowCount;
    firstRow += entry.logitsRowCount;
  }
  return requests;
}

function addEntryRequests(requests: SamplingRequest[], entry: BatchEntry, firstRow: number): void {
  const { sequence, logitsStart, end } = entry;
  const { request, tokens, length, mask, samplingParams, topLogprobs = 0 } = sequence;
  const rowCount = Math.min(end, length - 1) - logitsStart;
  if (rowCount > 0 && request.promptScorer) {
    entry.promptSampleCount = rowCount;
    requests.push({ firstRow, rowCount, tokens, position: logitsStart + 1, params: undefined, topLogprobs });
  }
  if (end < length || sequence.remainingOutputTokens === 0) return;
  entry.isMaskLate = mask?.pollReady() === false;
  if (entry.isMaskLate) return;
  const lastKnownRow = firstRow + length - 1 - logitsStart;
  try {
    if (samplingParams) {
      requests.push(createRequest(entry, lastKnownRow, samplingParams, mask));
    } else {
      // The last row of a prompt gives the first token of every choice.
      for (const choice of request.openChoices) {
        request.choiceSamplers[choice] ??= createChoiceSampler(request, choice);
        const sampler = request.choiceSamplers[choice];
        requests.push(createRequest(entry, lastKnownRow, sampler.params, sampler.mask));
      }
    }
    entry.sampleCount = entry.end + 1 - length;
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    entry.error = error;
  }
}

/** Lowers `entry.end` to exclude the draft rows that have no mask, which are thus not verified. */
function createRequest(
  entry: BatchEntry,
  firstRow: number,
  params: SamplingParams,
  mask: GrammarMask | undefined,
): SamplingRequest {
  const { tokens, length: position, topLogprobs } = entry.sequence;
  const masks = mask?.readMasks();
  if (masks) entry.end = position + masks.length - 1;
  return {
    firstRow,
    rowCount: entry.end + 1 - position,
    tokens,
    position,
    params,
    masks,
    maskIds: mask?.maskIds,
    topLogprobs,
  };
}

function createChoiceSampler(request: RequestState, choice: number): ChoiceSampler {
  const { sampling, promptTokenIds, minTokens, stopTokenIds, constraint } = request.params;
  return {
    params: { ...sampling, choice, promptLength: promptTokenIds.length, minTokens, stopTokenIds },
    mask: constraint && new GrammarMask(createMatcherClient(constraint, choice)),
  };
}
