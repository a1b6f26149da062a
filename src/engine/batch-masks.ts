import type { Batch, BatchEntry } from './scheduler/batch.ts';
import type { GrammarMask } from './structured-output/grammar-mask.ts';

/** Requests the grammar masks of the rows that `batch` samples. Every earlier step must have been processed. */
export function requestMasks({ entries }: Batch): void {
  // The MTP head's draft tokens are still placeholders.
  for (const entry of entries) requestRows(entry, entry.end - entry.modelDraftLength);
  wakeWorkers(entries);
}

/** Adds the rows of the draft tokens from `Batch.setModelDrafts`. */
export function requestModelDraftMasks({ entries }: Batch): void {
  for (const entry of entries) if (entry.modelDraftLength > 0) requestRows(entry, entry.end);
  wakeWorkers(entries);
}

/** Blocks until every requested mask is ready, or `getTimeoutMs` returns 0. It is called before each wait. */
export function waitForMasks({ entries }: Batch, getTimeoutMs: () => number): void {
  for (const entry of entries) {
    const mask = getMask(entry);
    for (let timeoutMs = 0; mask && !mask.waitForAllRows(timeoutMs);) {
      timeoutMs = getTimeoutMs();
      if (timeoutMs <= 0) return;
    }
  }
}

function wakeWorkers(entries: readonly BatchEntry[]): void {
  const wokenThreadIds: number[] = [];
  for (const entry of entries) getMask(entry)?.wakeWorker(wokenThreadIds);
}

function getMask({ sequence, end }: BatchEntry): GrammarMask | undefined {
  return sequence.status === 'running' && end >= sequence.length ? sequence.mask : undefined;
}

function requestRows(entry: BatchEntry, end: number): void {
  const { tokens, length } = entry.sequence;
  getMask(entry)?.request(tokens, length, end - length);
}
