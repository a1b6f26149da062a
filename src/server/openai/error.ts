import type { ApiError } from '../http/api-error.ts';

export function formatOpenAiError({ status, code, message, field }: ApiError): object {
  const type = status >= 500 ? 'server_error' : status === 429 ? 'rate_limit_error' : 'invalid_request_error';
  return { error: { message, type, param: field ?? null, code } };
}
