import type { FastifyError, FastifyReply, FastifyRequest, FastifySchemaValidationError } from 'fastify';
import { RequestError, type RequestErrorCode } from '../../common/errors.ts';
import { LIMITS } from '../../generation/limits.ts';
import type { RejectionLog } from '../../observability/metrics/rejection-log.ts';
import type { Dialect, RequestHead } from '../protocol/dialect.ts';

const STATUS_BY_CODE = {
  invalid_request: 400,
  context_length_exceeded: 400,
  invalid_output: 400,
  previous_response_not_found: 400,
  invalid_api_key: 401,
  forbidden: 403,
  not_found: 404,
  model_not_found: 404,
  request_too_large: 413,
  expectation_failed: 417,
  queue_full: 429,
  engine_failed: 500,
  storage_failed: 500,
  internal_error: 500,
  loading: 503,
} satisfies Record<RequestErrorCode, number> & Record<string, number>;

export const RETRY_AFTER_HEADER = { 'retry-after': '1' };

/** An error with an HTTP status, independent of the dialect that formats it. */
export class ApiError extends Error {
  readonly code: keyof typeof STATUS_BY_CODE;
  readonly field?: string;
  readonly status: number;

  constructor(code: keyof typeof STATUS_BY_CODE, message: string, field?: string) {
    super(message);
    this.code = code;
    this.field = field;
    this.status = STATUS_BY_CODE[code];
  }
}

export function createFieldError(field: string, reason: string): ApiError {
  return new ApiError('invalid_request', `'${field}' ${reason}.`, field);
}

export function requireField<Value>(value: Value, field: string): NonNullable<Value> {
  if (value === null || value === undefined) throw createFieldError(field, 'is required');
  return value;
}

export function getRequestIdHeaders({ requestIdHeader = 'x-request-id' }: Dialect, id: string): Record<string, string> {
  return { 'x-request-id': id, [requestIdHeader]: id };
}

/** Creates a Fastify error handler that responds in the error format of each request's dialect. */
export function createErrorHandler(getDialect: (request: RequestHead) => Dialect, rejections: RejectionLog) {
  return (error: unknown, request: FastifyRequest, reply: FastifyReply): void => {
    const dialect = getDialect(request);
    const apiError = toApiError(error);
    recordRejection(rejections, reply, dialect, apiError);
    if (apiError.status === 429) reply.headers(RETRY_AFTER_HEADER);
    // Closing while the client is still uploading would reset the connection before it reads the response.
    reply.removeHeader('connection');
    reply.headers(getRequestIdHeaders(dialect, request.id));
    reply.code(getHttpStatus(dialect, apiError)).send(dialect.formatError(apiError, request.id));
  };
}

export function getHttpStatus(dialect: Pick<Dialect, 'getErrorStatus'>, apiError: ApiError): number {
  return dialect.getErrorStatus?.(apiError) ?? apiError.status;
}

/** Omits the message and the URL, which may contain prompt text or an API key. */
export function recordRejection(
  rejections: RejectionLog,
  { request, raw }: FastifyReply,
  dialect: Pick<Dialect, 'name' | 'getErrorStatus'>,
  apiError: ApiError,
): void {
  // `toApiError` logs a 500. A 400 on a closed connection is a client disconnect, not a rejection.
  if (apiError.status === 500 || (apiError.status === 400 && (raw.destroyed || request.raw.socket.destroyed))) return;
  rejections.record({
    id: request.id,
    tenant: request.tenant,
    dialect: dialect.name,
    status: getHttpStatus(dialect, apiError),
    code: apiError.code,
    method: request.method,
    route: request.routeOptions.url,
    // Only the top-level field: nested keys may be client data.
    param: /^\w+/.exec(apiError.field ?? '')?.[0],
    address: request.raw.socket.remoteAddress,
  });
}

/** Logs internal errors, with no request content. */
export function toApiError(error: unknown): ApiError {
  if (error instanceof ApiError) return error;
  if (error instanceof RequestError) {
    if (STATUS_BY_CODE[error.code] === 500) console.error(`A request failed: ${error.message}`);
    return new ApiError(error.code, error.message, error.field);
  }
  const { validation, statusCode = 500, name, message, stack } = error as FastifyError;
  if (validation?.[0]) return createValidationError(validation[0]);
  if (name === 'AbortError') return new ApiError('invalid_request', 'The client closed the connection.');
  if (statusCode === 413) {
    const limits = `${LIMITS.bodyBytes} bytes without its attachments, or ${LIMITS.bodyBytesWithAttachments} with them`;
    return new ApiError('request_too_large', `The request body is larger than ${limits}.`);
  }
  if (statusCode === 415) return new ApiError('invalid_request', "Send the header 'Content-Type: application/json'.");
  if (statusCode < 500) return new ApiError('invalid_request', message);
  const frames = stack?.split('\n').filter((line) => line.startsWith('    at ')) ?? [];
  console.error([`A request failed with an unexpected ${name}`, ...frames].join('\n'));
  return new ApiError('internal_error', 'The server failed to handle this request. Its log has the details.');
}

export function createValidationError({
  instancePath,
  keyword,
  params,
  message,
}: FastifySchemaValidationError): ApiError {
  const property = params.missingProperty ?? params.field;
  const path = property ? `${instancePath}/${property}` : instancePath;
  if (path === '') return new ApiError('invalid_request', 'The request body must be a JSON object.');
  const field = path
    .slice(1, 200)
    .replace(/\/(\d+)(?=\/|$)/g, '[$1]')
    .replaceAll('/', '.');
  const listNonNullValues = (values: unknown) =>
    [values].flat().filter((value) => value !== null && value !== 'null' && value !== '');
  if (keyword === 'required') return createFieldError(field, 'is required');
  if (keyword === 'type')
    return createFieldError(field, `must be of type ${listNonNullValues(params.type).join(' or ')}`);
  if (keyword === 'enum')
    return createFieldError(field, `must be one of: ${listNonNullValues(params.allowedValues).join(', ')}`);
  return createFieldError(field, message?.replace('NOT', 'not') ?? 'is not valid');
}
