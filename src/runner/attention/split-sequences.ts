import { getAttentionBounds } from '../gpu/cuda-graph-buckets.ts';
import type { ScheduledSequence } from '../runner.ts';

/** Query tokens per thread block of ONNX Runtime's attention. */
const QUERY_TILE_TOKENS = 64;
/** Two drafts, as an overlapped step may have. Each one-token sequence reads the whole KV, so longer queries run eagerly. */
const MAX_SPLIT_DRAFT_TOKENS = 32;

/**
 * ONNX Runtime's attention launches as many thread blocks for every sequence as the longest query needs, so one long
 * prefill in a decode batch leaves most blocks empty. Splitting it into chunks that share its page table avoids them.
 * The result is unchanged, because a step writes all of its KV before attention reads any.
 */
export function splitLongSequences(
  sequences: readonly ScheduledSequence[],
  maxSequenceCount: number,
): readonly ScheduledSequence[] {
  if (sequences.length === 1) return sequences;
  const { maxQueryLength } = getAttentionBounds(sequences);
  for (let chunkSize = QUERY_TILE_TOKENS; chunkSize < maxQueryLength; chunkSize *= 2) {
    const chunkCount = sequences.reduce((sum, { tokens }) => sum + Math.ceil(tokens.length / chunkSize), 0);
    if (chunkCount <= maxSequenceCount) return sequences.flatMap((sequence) => splitSequence(sequence, chunkSize));
  }
  return sequences;
}

/** Splits each sequence that verifies a draft into one-token sequences, so that it fits a decode graph. */
export function splitDraftSequences(sequences: readonly ScheduledSequence[]): ScheduledSequence[] {
  return sequences.flatMap((sequence) => {
    const { tokens, logitsRowCount } = sequence;
    return logitsRowCount > 1 && tokens.length <= MAX_SPLIT_DRAFT_TOKENS ? splitSequence(sequence, 1) : sequence;
  });
}

function splitSequence(sequence: ScheduledSequence, chunkSize: number): ScheduledSequence[] {
  const { tokens, position, logitsRowCount, sampledInputs } = sequence;
  return Array.from({ length: Math.ceil(tokens.length / chunkSize) }, (_, index) => {
    const [start, end] = [index * chunkSize, Math.min((index + 1) * chunkSize, tokens.length)];
    const chunkLogitsRowCount = Math.max(0, end - Math.max(start, tokens.length - logitsRowCount));
    return {
      ...sequence,
      tokens: tokens.subarray(start, end),
      sampledInputs: sampledInputs && {
        firstSample: sampledInputs.firstSample + start,
        count: Math.max(0, Math.min(end, sampledInputs.count) - start),
      },
      position: position + start,
      logitsRowCount: chunkLogitsRowCount,
    };
  });
}
