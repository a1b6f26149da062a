import type { ApiError } from '../http/api-error.ts';
import { formatVendorMessage } from '../protocol/context-overflow.ts';

const STATUS_NAMES: Readonly<Record<number, string>> = {
  403: 'PERMISSION_DENIED',
  404: 'NOT_FOUND',
  429: 'RESOURCE_EXHAUSTED',
  500: 'INTERNAL',
  503: 'UNAVAILABLE',
};

/** Gemini responds to an invalid API key with 400. */
export function getGeminiStatus({ status }: ApiError): number {
  return status === 401 ? 400 : status;
}

export function formatGeminiError(error: ApiError): object {
  const code = getGeminiStatus(error);
  const message = formatVendorMessage(
    error,
    (tokens, maxTokens) =>
      `The input token count (${tokens}) exceeds the maximum number of tokens allowed (${maxTokens})`,
  );
  return { error: { code, message, status: STATUS_NAMES[code] ?? 'INVALID_ARGUMENT' } };
}
