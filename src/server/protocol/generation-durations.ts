import type { Generation } from '../../generation/generation.ts';

/** Call when `generation` has finished. Both durations are positive, because clients divide token counts by them. */
export function measureDurations({ trace }: Generation): { prefillMs: number; decodeMs: number } {
  const nowMs = performance.now();
  // A response-cache hit has no trace.
  const { startedMs = nowMs, prefilledMs = nowMs, endedMs = nowMs } = trace?.timeline ?? {};
  const clampDuration = (durationMs: number) => Math.max(durationMs, 0.001);
  return { prefillMs: clampDuration(prefilledMs - startedMs), decodeMs: clampDuration(endedMs - prefilledMs) };
}
