import { computeMedian } from '../../common/quantile.ts';
import type { Explanation } from '../../observability/explain/explanation.ts';

const MAX_SAMPLES = 50_000;

interface RequestSample {
  readonly atMs: number;
  readonly promptTokens: number;
  readonly reusedTokens: number;
  readonly lostTokens: number;
  readonly ttftMs: number;
}

/** A metric is null if there are no samples for it. */
export interface TrafficSummary {
  readonly requestCount: number;
  readonly hitRate: number | null;
  readonly lostRate: number | null;
  /** Median TTFT. A request is warm if at least half of its prompt was a cache hit. */
  readonly warmTtftMs: number | null;
  readonly coldTtftMs: number | null;
}

export const getTtftMs = ({ time }: Explanation) => time.tokenizeMs + time.queueMs + time.prefillMs;

/** Samples of the completed requests that this tab has polled. */
export class RequestHistory {
  private samples: RequestSample[] = [];
  /** The latest time before which requests are missing. */
  private lastGapAtMs = -Infinity;

  /** `requests` is ordered newest first. `hasGap` is whether the poll omitted older ones. */
  add(requests: readonly Explanation[], hasGap: boolean): void {
    if (hasGap) this.lastGapAtMs = requests.at(-1)!.atMs;
    const newSamples = requests
      .filter(({ outcome }) => outcome === 'completed')
      .map((request) => ({
        atMs: request.atMs,
        promptTokens: request.tokens.prompt,
        reusedTokens: request.tokens.reused,
        lostTokens: request.lostTokens,
        ttftMs: getTtftMs(request),
      }));
    this.samples = this.samples.concat(newSamples.reverse());
    const lastDropped = this.samples.splice(0, this.samples.length - MAX_SAMPLES).at(-1);
    if (lastDropped) this.lastGapAtMs = Math.max(this.lastGapAtMs, lastDropped.atMs);
  }

  hasGapSince(startMs: number): boolean {
    return this.lastGapAtMs >= startMs;
  }

  summarizeSince(startMs: number): TrafficSummary {
    return summarizeSamples(this.samples.filter(({ atMs }) => atMs >= startMs));
  }

  /** One summary for each consecutive bucket, over a trailing window of `windowBucketCount` buckets. */
  summarizeBuckets(
    startMs: number,
    bucketMs: number,
    bucketCount: number,
    windowBucketCount: number,
  ): TrafficSummary[] {
    const buckets = Array.from({ length: bucketCount }, (): RequestSample[] => []);
    for (const sample of this.samples) {
      const bucketIndex = Math.floor((sample.atMs - startMs) / bucketMs);
      for (let index = bucketIndex; index < bucketIndex + windowBucketCount; index++) buckets[index]?.push(sample);
    }
    return buckets.map(summarizeSamples);
  }
}

function summarizeSamples(samples: readonly RequestSample[]): TrafficSummary {
  const sumField = (field: keyof RequestSample) => samples.reduce((sum, sample) => sum + sample[field], 0);
  const getPromptFraction = (field: keyof RequestSample) =>
    samples.length > 0 ? sumField(field) / sumField('promptTokens') : null;
  const isWarm = ({ promptTokens, reusedTokens }: RequestSample) => 2 * reusedTokens >= promptTokens;
  return {
    requestCount: samples.length,
    hitRate: getPromptFraction('reusedTokens'),
    lostRate: getPromptFraction('lostTokens'),
    warmTtftMs: getMedianTtftMs(samples.filter(isWarm)),
    coldTtftMs: getMedianTtftMs(samples.filter((sample) => !isWarm(sample))),
  };
}

function getMedianTtftMs(samples: readonly RequestSample[]): number | null {
  return samples.length > 0 ? computeMedian(samples.map(({ ttftMs }) => ttftMs)) : null;
}
