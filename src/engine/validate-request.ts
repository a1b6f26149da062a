import { getMaxSequenceLength } from '../common/cache-groups.ts';
import { RequestError } from '../common/errors.ts';
import type { RunnerLimits } from '../runner/runner.ts';
import type { EngineRequest } from './engine.ts';

/** Throws a `RequestError` for an invalid token id or lease. */
export function validateRequest(request: EngineRequest, { vocabularySize }: RunnerLimits): void {
  const { promptTokenIds, stopTokenIds, sampling, leases = [] } = request;
  // One id without an embedding row would fail every request in its batch.
  validateTokenIds(promptTokenIds, vocabularySize, 'prompt');
  validateTokenIds(stopTokenIds, vocabularySize, 'stop_token_ids');
  validateTokenIds([...sampling.logitBias.keys()], vocabularySize, 'logit_bias');
  for (const { tokenCount, ttlMs } of leases) {
    validateTtl(ttlMs);
    if (Number.isInteger(tokenCount) && tokenCount >= 0 && tokenCount <= promptTokenIds.length) continue;
    throw new RequestError(
      'invalid_request',
      `Lease tokenCount must be an integer from 0 to the prompt length (${promptTokenIds.length}), got ${tokenCount}.`,
    );
  }
}

export function validateTtl(ttlMs: number): void {
  if (!(ttlMs > 0)) throw new RequestError('invalid_request', `Lease TTL must be greater than 0 ms, got ${ttlMs}.`);
}

/**
 * Lowers `maxTokens` so that the sequence fits in `maxModelLength` and in an empty pool. Throws if the prompt does not.
 */
export function clampMaxTokens({ promptTokenIds, maxTokens }: EngineRequest, limits: RunnerLimits): number {
  const maxLength = getMaxSequenceLength(limits, limits.pageCount, limits.maxModelLength);
  const remainingTokens = maxLength - promptTokenIds.length;
  if (remainingTokens >= Math.min(maxTokens, 1)) return Math.min(maxTokens, remainingTokens);
  // Agents match this wording, and truncate their history when they receive it.
  throw new RequestError(
    'context_length_exceeded',
    `This model's maximum context length is ${maxLength} tokens. However, your messages resulted in ` +
      `${promptTokenIds.length} tokens${remainingTokens === 0 ? ', which leaves 0 tokens for the output' : ''}. ` +
      'Please reduce the length of the messages.' +
      (maxLength < limits.maxModelLength ? " The limit is the size of this server's KV cache." : ''),
  );
}

/** Throws a `RequestError` for `field` unless every item is the index of an embedding row. */
export function validateTokenIds(ids: ArrayLike<unknown>, vocabularySize: number, field: string): void {
  if (ids instanceof Int32Array && isWithinVocabulary(ids, vocabularySize)) return;
  for (let index = 0; index < ids.length; index++) {
    const id = ids[index];
    if (typeof id === 'number' && id >>> 0 === id && id < vocabularySize) continue;
    const actual = typeof id === 'number' ? id : 'not a number';
    const message = `'${field}' must hold token ids, integers from 0 to ${vocabularySize - 1}; item ${index} is ${actual}.`;
    throw new RequestError('invalid_request', message, field);
  }
}

/** A separate function keeps this loop monomorphic, which makes it many times faster. */
function isWithinVocabulary(ids: Int32Array, vocabularySize: number): boolean {
  for (let index = 0; index < ids.length; index++) if (ids[index]! >>> 0 >= vocabularySize) return false;
  return true;
}
