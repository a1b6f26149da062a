import { randomUUID } from 'node:crypto';
import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { RejectionLog } from '../observability/metrics/rejection-log.ts';
import { detectDialect } from './dialects.ts';
import { type ApiError, getHttpStatus, getRequestIdHeaders, RETRY_AFTER_HEADER } from './http/api-error.ts';

// Rejections that happen before a request reaches Fastify.

/** The status that Node.js sends for each error of its HTTP parser. The others get a 400. */
const PARSER_STATUSES: Readonly<Record<string, number>> = {
  HPE_HEADER_OVERFLOW: 431,
  HPE_CHUNK_EXTENSIONS_OVERFLOW: 413,
  ERR_HTTP_REQUEST_TIMEOUT: 408,
};

export function sendRejection(
  request: IncomingMessage,
  response: ServerResponse,
  error: ApiError,
  rejections?: RejectionLog,
): void {
  const [dialect, id] = [detectDialect(request), randomUUID()];
  const status = getHttpStatus(dialect, error);
  const { method, socket } = request;
  rejections?.record({ id, dialect: dialect.name, status, code: error.code, method, address: socket.remoteAddress });
  response.writeHead(status, {
    'content-type': 'application/json',
    ...getRequestIdHeaders(dialect, id),
    ...(status === 503 && RETRY_AFTER_HEADER),
  });
  response.end(JSON.stringify(dialect.formatError(error, id)));
}

/** Node.js responds to invalid HTTP itself, and then destroys the socket with the parser's error. */
export function recordParserErrors(socket: Socket, rejections: RejectionLog): void {
  const address = socket.remoteAddress;
  socket.once('error', ({ code = '' }: NodeJS.ErrnoException) => {
    // The last code is a client that closed the connection in the middle of a request.
    if (!(code in PARSER_STATUSES || code.startsWith('HPE_')) || code === 'HPE_INVALID_EOF_STATE') return;
    rejections.record({ dialect: 'none', status: PARSER_STATUSES[code] ?? 400, code: 'invalid_http', address });
  });
}
