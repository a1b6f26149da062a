import { quoteValue } from '../../common/errors.ts';
import { createFieldError } from '../http/api-error.ts';
import type { ExpiryBody } from './body.ts';

const DURATION_PATTERN = /^\d+(\.\d{1,9})?s$/;
const RFC_3339_PATTERN = /^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)$/i;
/** The latest time that RFC 3339 can represent. */
const MAX_TIMESTAMP_MS = Date.parse('9999-12-31T23:59:59.999Z');

/** Returns the expiry as Unix time, or undefined if the body has neither `ttl` nor `expireTime`. */
export function readExpiry({ ttl, expireTime }: ExpiryBody, nowMs: number): number | undefined {
  if (ttl && expireTime) throw createFieldError('ttl', 'cannot be combined with expireTime');
  if (typeof ttl === 'string') {
    if (!DURATION_PATTERN.test(ttl))
      throw createFieldError('ttl', `must be a duration such as "3600s", got ${quoteValue(ttl)}`);
    return validateExpiry('ttl', nowMs + Math.ceil(Number.parseFloat(ttl) * 1000));
  }
  if (typeof expireTime !== 'string') return undefined;
  const expiresAtMs = RFC_3339_PATTERN.test(expireTime) ? Date.parse(expireTime) : Number.NaN;
  if (Number.isNaN(expiresAtMs))
    throw createFieldError(
      'expireTime',
      `must be a time such as "2030-01-31T12:00:00Z", got ${quoteValue(expireTime)}`,
    );
  return validateExpiry('expireTime', expiresAtMs);

  function validateExpiry(field: string, timeMs: number): number {
    if (timeMs > nowMs && timeMs <= MAX_TIMESTAMP_MS) return timeMs;
    throw createFieldError(
      field,
      `must give an expiry in the future and before the year 10000, got ${quoteValue((ttl ?? expireTime)!)}`,
    );
  }
}
