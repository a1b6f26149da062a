import { setTimeout as sleep } from 'node:timers/promises';
import type { Response } from 'undici';
import { SetupError } from '../../common/errors.ts';

/** The delays before each retry of an HTTP error, as in huggingface_hub. */
const STATUS_BACKOFF_MS = [1000, 2000, 4000, 8000, 8000];
/** Shorter, so that a host with no network gets its error quickly. */
const CONNECTION_BACKOFF_MS = [250, 1000];
/** Added to a delay that the server requests, since headers round to whole seconds. */
const ROUNDING_MARGIN_MS = 1000;
const DEFAULT_RETRY_TIMEOUT_MS = 3_600_000;
/** A silent wait of this length would look like a hang. */
const MIN_REPORTED_DELAY_MS = 5000;

/** A failure that a retry may fix, such as a lost connection. */
export class TransientError extends SetupError {}

class TransientStatusError extends TransientError {
  requestedDelayMs?: number;
}

type ResponseHead = Pick<Response, 'status' | 'headers'>;

/** From an exhausted quota in the `RateLimit` header, or else from `Retry-After`. */
function parseRequestedDelayMs({ status, headers }: ResponseHead): number | undefined {
  const [, resetSeconds] = /;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)/.exec(headers.get('ratelimit') ?? '') ?? [];
  if (status === 429 && resetSeconds) return Number(resetSeconds) * 1000;
  const retryAfter = headers.get('retry-after') ?? '';
  if (/^\d+$/.test(retryAfter)) return Number(retryAfter) * 1000;
  // Measured against the server's clock, which may differ from this host's.
  const delayMs = Date.parse(retryAfter) - (Date.parse(headers.get('date') ?? '') || Date.now());
  return delayMs > 0 ? delayMs : undefined;
}

/** The error for an unsuccessful response. `runWithRetries` retries it if the status is 408, 429 or 5xx. */
export function createStatusError(response: ResponseHead, message: string): SetupError {
  const { status } = response;
  if (status !== 408 && status !== 429 && status < 500) return new SetupError(message);
  const requestedDelayMs = parseRequestedDelayMs(response);
  const suffix = requestedDelayMs ? ` The server requests a delay of ${Math.ceil(requestedDelayMs / 1000)} s.` : '';
  return Object.assign(new TransientStatusError(message + suffix), { requestedDelayMs });
}

/** Undefined if `error` must not be retried again. */
function getRetryDelayMs(error: TransientError, retryIndex: number): number | undefined {
  if (!(error instanceof TransientStatusError)) return CONNECTION_BACKOFF_MS[retryIndex];
  const backoffMs = STATUS_BACKOFF_MS[retryIndex];
  if (backoffMs === undefined || error.requestedDelayMs === undefined) return backoffMs;
  return error.requestedDelayMs + ROUNDING_MARGIN_MS;
}

export interface RetryOptions {
  /** No retry starts later than this after the first attempt. */
  readonly timeoutMs?: number;
  /** A number that grows as the operation advances. Each new maximum resets the retry counts and the timeout. */
  readonly getProgress?: () => number;
}

export async function runWithRetries<Result>(
  operation: () => Promise<Result>,
  { timeoutMs = DEFAULT_RETRY_TIMEOUT_MS, getProgress = () => 0 }: RetryOptions = {},
): Promise<Result> {
  let maxProgress = getProgress();
  let deadlineMs = performance.now() + timeoutMs;
  let previousErrors: TransientError[] = [];
  for (;;) {
    try {
      return await operation();
    } catch (error) {
      if (!(error instanceof TransientError)) throw error;
      const progress = getProgress();
      if (progress > maxProgress)
        [maxProgress, deadlineMs, previousErrors] = [progress, performance.now() + timeoutMs, []];
      // HTTP errors and connection errors have separate retry counts.
      const retryIndex = previousErrors.filter((previous) => previous.constructor === error.constructor).length;
      const delayMs = getRetryDelayMs(error, retryIndex);
      if (delayMs === undefined || performance.now() + delayMs > deadlineMs) throw error;
      previousErrors.push(error);
      if (delayMs >= MIN_REPORTED_DELAY_MS)
        process.emitWarning(`Retrying in ${Math.ceil(delayMs / 1000)} s: ${error.message}`);
      await sleep(delayMs);
    }
  }
}
