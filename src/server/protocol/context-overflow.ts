import type { ApiError } from '../http/api-error.ts';

const TOKEN_COUNTS_PATTERN = /context length is (\d+) tokens.*? (\d+) tokens/;

/** Prefixes a context overflow message with the vendor's wording, which agents match and parse token counts from. */
export function formatVendorMessage(
  { code, message }: ApiError,
  formatOverflow: (promptTokens: number, maxTokens: number) => string,
): string {
  const match = code === 'context_length_exceeded' && TOKEN_COUNTS_PATTERN.exec(message);
  if (!match) return message;
  const promptTokens = Number(match[2]);
  // A prompt that fills the context window leaves no position for an output token.
  return `${formatOverflow(promptTokens, Math.min(Number(match[1]), promptTokens - 1))}. ${message}`;
}
