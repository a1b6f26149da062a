import type { Writable } from 'node:stream';
import { getMissCause } from './cache-miss-stats.ts';
import type { Explanation } from './explanation.ts';

/** Lines are dropped while more than this is buffered, so that a stalled reader cannot exhaust memory. */
const MAX_BUFFERED_BYTES = 2 ** 20;

/** Returns one line of JSON. The fields are an allow-list, so a new field cannot leak prompt text, a salt or a key. */
export function formatLogLine(explanation: Explanation, model: string): string {
  const { id, tenant, feature, dialect, outcome, reason, tokens, lostTokens, time, cost, warnings } = explanation;
  const round = (value: number, digits: number) => Number(value.toFixed(digits));
  return JSON.stringify({
    at: new Date(explanation.atMs).toISOString(),
    ...{ id, tenant, feature, model, dialect, outcome, reason, cause: getMissCause(explanation), tokens, lostTokens },
    missingCheckpointTokens: explanation.missingCheckpointTokens,
    warnings: warnings.map(({ kind }) => kind),
    queueMs: round(time.queueMs, 1),
    firstTokenMs: round(time.totalMs - time.decodeMs, 1),
    totalMs: round(time.totalMs, 1),
    cost: { withCache: round(cost.withCache, 9), withoutCache: round(cost.withoutCache, 9) },
  });
}

/** Drops lines if the reader stalls or closes, instead of blocking or crashing the server. */
export function createLineWriter(stream: Writable): (line: string) => void {
  stream.on('error', () => {});
  return (line) => {
    if (stream.writable && stream.writableLength < MAX_BUFFERED_BYTES) stream.write(`${line}\n`);
  };
}
