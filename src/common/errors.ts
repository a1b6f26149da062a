/** A configuration or environment error that the operator can fix. The CLI prints the message without a stack trace. */
export class SetupError extends Error {}

export type RequestErrorCode =
  | 'invalid_request'
  | 'not_found'
  | 'context_length_exceeded'
  | 'queue_full'
  | 'engine_failed'
  | 'storage_failed'
  | 'invalid_output';

/** The rejection or failure of one request. Each API dialect wraps it in its own error format. */
export class RequestError extends Error {
  readonly code: RequestErrorCode;
  /** The request field that caused the error, if any. */
  readonly field?: string;

  constructor(code: RequestErrorCode, message: string, field?: string) {
    super(message);
    this.code = code;
    this.field = field;
  }
}

const MAX_QUOTED_LENGTH = 80;

/** Formats a client's value for an error message, truncated. Not for prompt text or credentials. */
export function quoteValue(value: string): string {
  return JSON.stringify(value.length > MAX_QUOTED_LENGTH ? `${value.slice(0, MAX_QUOTED_LENGTH)}...` : value);
}
