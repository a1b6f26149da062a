import { getCommonPrefixLength } from '../../common/radix.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { Sequence } from '../sequence.ts';
import { MIN_SHARED_TOKENS } from './admission-policy.ts';
import type { Batch, BatchEntry } from './batch.ts';
import type { WaitingQueue } from './waiting-queue.ts';

/**
 * A state cannot be evicted during the step that writes it, so a burst of short prompts could flush the pool. Once a step
 * has evicted this fraction of the pool, it skips the checkpoints that save fewer than `MIN_CHECKPOINT_GAP` tokens.
 */
const MAX_EVICTED_FRACTION = 1 / 16;
const MIN_CHECKPOINT_GAP = 128;

/**
 * Allocates the window blocks and recurrent states that `batch` writes, and shortens the entries for which pages are
 * missing. It runs after admission, so that a checkpoint never takes the pages of a request.
 */
export function prepareCacheGroups(batch: Batch, kvCache: KvCacheManager, waiting: WaitingQueue): void {
  const { activePages, freePages } = kvCache.getStats();
  const maxActivePages = activePages + freePages + MAX_EVICTED_FRACTION * kvCache.pageCount;
  for (const entry of [...batch.entries]) {
    const { sequence, start } = entry;
    const { allocation } = sequence;
    if (!sequence.hasOutputTokens && entry.sampledInputCount === 0) {
      planForks(sequence, start, waiting.listSequences(sequence.request.tenant));
      const { plan, state } = allocation.groups!;
      if (state && kvCache.getStats().activePages > maxActivePages) plan.thin(start, entry.end, MIN_CHECKPOINT_GAP);
    }
    const end = prepareEntry(entry, kvCache);
    if (end < entry.end) batch.truncateEntry(entry, end);
  }
}

/** Returns the position up to which the entry has pages. */
function prepareEntry({ sequence, start, end, sampledInputCount }: BatchEntry, kvCache: KvCacheManager): number {
  const { allocation, mask, request, inFlightEntry } = sequence;
  // Draft tokens may be rejected, and the last known token is recomputed if its grammar mask is late.
  const minLength = sequence.length + Math.min(1, sampledInputCount);
  const hasMask = sampledInputCount > 0 ? request.params.constraint !== undefined : mask !== undefined;
  const preparedEnd = kvCache.prepareStep(allocation, end, minLength - Number(hasMask && end >= minLength), start);
  if (preparedEnd > start || inFlightEntry || !mask!.pollReady()) return preparedEnd;
  return kvCache.prepareStep(allocation, end, minLength);
}

/** Plans a checkpoint wherever a newly queued prompt diverges from the uncomputed tokens of `sequence`. */
function planForks(sequence: Sequence, start: number, queued: readonly Sequence[]): void {
  const { allocation, tokens, length } = sequence;
  const { scope } = allocation;
  const { plan } = allocation.groups!;
  if (scope === undefined) return;
  for (let index = queued.length - 1; index >= 0; index--) {
    const other = queued[index]!;
    if (other.request.id <= plan.lastComparedRequestId) break;
    if (other.request.scope !== scope) continue;
    const sharedLength =
      start + getCommonPrefixLength(tokens.subarray(start, length), other.tokens.subarray(start, other.length));
    // Scoring the first token after a fork needs the logits of the token before it.
    const position = Math.min(
      sharedLength - Number(other.request.promptScorer !== undefined),
      other.getMaxMatchLength(sequence),
    );
    // The computed tokens are compared last, because a long queue often shares a long cached prefix.
    if (position <= start || plan.hasForkBefore(position, MIN_SHARED_TOKENS)) continue;
    if (getCommonPrefixLength(tokens.subarray(0, start), other.tokens) === start) plan.addFork(position);
  }
  plan.lastComparedRequestId = Math.max(plan.lastComparedRequestId, queued.at(-1)?.request.id ?? -1);
}
