import { once } from 'node:events';
import { createServer, type RequestListener, type Server } from 'node:http';
import { type AddressInfo, Server as NetServer, type Socket } from 'node:net';
import { quoteValue, SetupError } from '../common/errors.ts';
import type { RejectionLog } from '../observability/metrics/rejection-log.ts';
import { recordParserErrors, sendRejection } from './early-rejections.ts';
import { ApiError } from './http/api-error.ts';
import { handleStartupCors } from './http/cors.ts';
import { isLoopback } from './http/host-validation.ts';

/** Longer than the usual 60 s of load balancers, so that they never reuse a connection that is being closed. */
const KEEP_ALIVE_TIMEOUT_MS = 72_000;
const CONNECTION_BACKLOG = 4096;
const IDLE_SWEEP_INTERVAL_MS = 50;

export interface HttpListener {
  /** The URL for a client on this machine. */
  readonly url: string;
  readonly loopbackOnly: boolean;
  serve(handler: RequestListener): void;
  /** Stops accepting connections, and destroys those that are still busy after `drainMs`. */
  close(drainMs: number): Promise<void>;
}

/** Binds the port at once, and responds with 503 until `serve` is called. */
export async function listen(
  host: string,
  port: number,
  rejections?: RejectionLog,
  allowedOrigins?: readonly string[],
): Promise<HttpListener> {
  let handler: RequestListener = (request, response) => {
    if (handleStartupCors(request, response, allowedOrigins)) return;
    const error = new ApiError('loading', 'The model is still loading.');
    // A readiness probe expects the 503, so it is not logged as a rejection.
    sendRejection(request, response, error, request.url === '/health' ? undefined : rejections);
  };
  // Node.js would reject a missing Host or an unknown Expect header itself, without an event.
  const server = createServer(
    { keepAliveTimeout: KEEP_ALIVE_TIMEOUT_MS, requireHostHeader: false },
    (request, response) => {
      // A client that keeps its connection busy would otherwise never leave it idle for the drain to close.
      if (!server.listening) response.shouldKeepAlive = false;
      if (request.httpVersion === '1.1' && request.headers.host === undefined) {
        sendRejection(request, response, new ApiError('invalid_request', 'The Host header is required.'), rejections);
      } else handler(request, response);
    },
  );
  server.on('checkExpectation', (request, response) => {
    const error = new ApiError(
      'expectation_failed',
      `The Expect header must be 100-continue, got ${quoteValue(request.headers.expect!)}.`,
    );
    sendRejection(request, response, error, rejections);
  });
  if (rejections) server.on('connection', (socket) => recordParserErrors(socket, rejections));
  const sockets = new Set<Socket>();
  server.on('connection', (socket) => sockets.add(socket.once('close', () => sockets.delete(socket))));
  await once(server.listen({ host, port, backlog: CONNECTION_BACKLOG }), 'listening').catch((error) => {
    throw new SetupError(`Cannot listen on ${host} port ${port}: ${describeListenError(error)}`);
  });
  const bound = server.address() as AddressInfo;
  const address = ['0.0.0.0', '::'].includes(bound.address) ? '127.0.0.1' : bound.address;
  return {
    url: `http://${address.includes(':') ? `[${address}]` : address}:${bound.port}`,
    loopbackOnly: isLoopback(bound.address),
    serve(next) {
      handler = next;
    },
    close: (drainMs) => drainConnections(server, sockets, drainMs),
  };
}

async function drainConnections(server: Server, sockets: ReadonlySet<Socket>, drainMs: number): Promise<void> {
  // Node.js considers a connection idle once its response is written, even if the client is still reading it.
  const closeIdleConnections = () =>
    [...sockets].every(({ writableLength }) => writableLength === 0) && server.closeIdleConnections();
  // A connection that finishes its response during the drain would otherwise stay open for reuse.
  const sweepTimer = setInterval(closeIdleConnections, IDLE_SWEEP_INTERVAL_MS);
  const deadlineTimer = setTimeout(() => server.closeAllConnections(), drainMs);
  // Close only the listening socket: `http.Server.close` would also close the idle connections.
  NetServer.prototype.close.call(server);
  closeIdleConnections();
  await once(server, 'close');
  clearInterval(sweepTimer);
  clearTimeout(deadlineTimer);
  server.close();
}

function describeListenError({ code, message }: NodeJS.ErrnoException): string {
  if (code === 'EADDRINUSE') return 'the port is in use. Choose another with --port.';
  if (code === 'EACCES') return 'permission denied. Choose a port above 1023 with --port.';
  if (code === 'EADDRNOTAVAIL') return 'this machine has no such address. Check --host.';
  return message;
}
