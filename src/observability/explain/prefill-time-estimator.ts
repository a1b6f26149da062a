import type { RequestTimeline } from '../../generation/request-trace.ts';
import type { Explanation } from './explanation.ts';

/** A shorter prefill is mostly the fixed cost of a step. */
const MIN_SAMPLE_TOKENS = 64;
/** Exponential decay factor per 1,024 sampled tokens. */
const DECAY = 0.95;

/** Breaks a request's latency down by stage, and estimates the time saved from recent prefill throughput. */
export class PrefillTimeEstimator {
  private sampledMs = 0;
  private sampledTokens = 0;

  recordTimeline(timeline: RequestTimeline, computedTokens: number, reusedTokens: number): Explanation['time'] {
    const { arrivalMs, submittedMs, endedMs = submittedMs, startedMs = endedMs, prefilledMs = endedMs } = timeline;
    const prefillMs = prefilledMs - startedMs;
    if (computedTokens >= MIN_SAMPLE_TOKENS && timeline.prefilledMs !== undefined) {
      const decayFactor = DECAY ** (computedTokens / 1024);
      this.sampledMs = this.sampledMs * decayFactor + prefillMs;
      this.sampledTokens = this.sampledTokens * decayFactor + computedTokens;
    }
    return {
      tokenizeMs: submittedMs - arrivalMs,
      queueMs: startedMs - submittedMs,
      prefillMs,
      decodeMs: endedMs - prefilledMs,
      totalMs: endedMs - arrivalMs,
      savedMs: this.sampledTokens && (reusedTokens * this.sampledMs) / this.sampledTokens,
    };
  }
}
