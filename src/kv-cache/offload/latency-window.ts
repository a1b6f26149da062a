import { computeMedian } from '../../common/quantile.ts';

const MAX_SAMPLES = 9;
const MIN_SAMPLES = 3;
/** A tier that is skipped as too slow produces no new samples, so samples expire to let it be tried again. */
const SAMPLE_TTL_MS = 30_000;

/** A sliding window of recent latencies. */
export class LatencyWindow {
  private samples: { readonly atMs: number; readonly elapsedMs: number }[] = [];

  /** 0 with fewer than `MIN_SAMPLES` unexpired samples. */
  get medianMs(): number {
    const sinceMs = performance.now() - SAMPLE_TTL_MS;
    const latencies = this.samples.filter(({ atMs }) => atMs > sinceMs).map(({ elapsedMs }) => elapsedMs);
    return latencies.length < MIN_SAMPLES ? 0 : computeMedian(latencies);
  }

  /** Records the time since `startMs`, a `performance.now()` value. */
  recordLatency(startMs: number): void {
    const atMs = performance.now();
    this.samples = [...this.samples.slice(1 - MAX_SAMPLES), { atMs, elapsedMs: atMs - startMs }];
  }
}
