import type { ApiError } from '../http/api-error.ts';
import { formatVendorMessage } from '../protocol/context-overflow.ts';

const ERROR_TYPES: Readonly<Record<number, string>> = {
  400: 'invalid_request_error',
  401: 'authentication_error',
  403: 'permission_error',
  404: 'not_found_error',
  413: 'request_too_large',
  429: 'rate_limit_error',
  503: 'overloaded_error',
};

export function formatAnthropicError(error: ApiError, requestId: string): object {
  const message = formatVendorMessage(
    error,
    (tokens, maxTokens) => `prompt is too long: ${tokens} tokens > ${maxTokens} maximum`,
  );
  return { type: 'error', error: { type: ERROR_TYPES[error.status] ?? 'api_error', message }, request_id: requestId };
}
