import { Counter } from '@prometheus-io/client';

/** Each tenant and error code has its own token bucket, so that a burst of one error does not suppress the others. */
export const BURST_LINES = 1000;
const LINES_PER_SECOND = 1;

/** No field may contain client-supplied text. */
export interface Rejection {
  /** The response's `x-request-id`. */
  readonly id?: string;
  /** Empty before authentication, and on a server without tenants. */
  readonly tenant?: string;
  /** `none` if the request is not valid HTTP. */
  readonly dialect: string;
  readonly status: number;
  readonly code: string;
  readonly method?: string;
  /** The route's pattern, not the URL. */
  readonly route?: string;
  /** The top-level request field that is invalid. */
  readonly param?: string;
  readonly address?: string;
}

interface TokenBucket {
  availableLines: number;
  updatedAtMs: number;
  suppressedCount: number;
}

/** Counts every rejected request, and logs each one up to a rate limit. */
export class RejectionLog {
  readonly counter = new Counter({
    name: 'reprise_refused_requests_total',
    help: 'Rejected requests.',
    labelNames: ['tenant', 'dialect', 'status', 'code'],
    registers: [],
  });
  private readonly buckets = new Map<string, TokenBucket>();
  private readonly writeLog?: (line: string) => void;
  private readonly now: () => number;

  constructor({
    writeLog,
    now = Date.now,
  }: { readonly writeLog?: (line: string) => void; readonly now?: () => number }) {
    this.writeLog = writeLog;
    this.now = now;
  }

  record({ id, tenant = '', dialect, status, code, method, route, param, address }: Rejection): void {
    this.counter.inc({ tenant, dialect, status, code });
    if (!this.writeLog) return;
    const nowMs = this.now();
    const bucket = this.refillBucket(`${tenant}:${code}`, nowMs);
    if (bucket.availableLines < 1) {
      bucket.suppressedCount++;
      return;
    }
    const request = { at: new Date(nowMs).toISOString(), id, tenant, dialect, outcome: 'refused' };
    const suppressed = bucket.suppressedCount || undefined;
    this.writeLog(JSON.stringify({ ...request, status, code, method, route, param, address, suppressed }));
    bucket.availableLines--;
    bucket.suppressedCount = 0;
  }

  private refillBucket(key: string, nowMs: number): TokenBucket {
    const bucket = this.buckets.getOrInsert(key, {
      availableLines: BURST_LINES,
      updatedAtMs: nowMs,
      suppressedCount: 0,
    });
    const elapsedSeconds = Math.max(0, nowMs - bucket.updatedAtMs) / 1000;
    bucket.availableLines = Math.min(BURST_LINES, bucket.availableLines + elapsedSeconds * LINES_PER_SECOND);
    bucket.updatedAtMs = nowMs;
    return bucket;
  }
}
