import type { FastifyRequest } from 'fastify';
import { quoteValue } from '../../common/errors.ts';
import { ApiError } from './api-error.ts';
import { isAllowedOrigin } from './cors.ts';

export function isLoopback(hostname: string): boolean {
  return /^(localhost|.+\.localhost|(::ffff:)?127(\.\d+){3}|::1|\[::1\])$/.test(hostname);
}

/** Protects a loopback server against cross-origin requests from web pages, and against DNS rebinding. */
export function createHostValidationHook(allowedHosts: readonly string[], allowedOrigins?: readonly string[]) {
  const allowed = new Set(allowedHosts.map((host) => host.toLowerCase()));
  function validateHeader(header: string, url: string, flags: string): void {
    const hostname = URL.parse(url)?.hostname ?? '';
    if (isLoopback(hostname) || allowed.has(hostname)) return;
    const message = `The ${header} header names the host ${quoteValue(hostname)}, which is not a loopback address. To accept it, start the server with ${flags}.`;
    throw new ApiError('forbidden', message);
  }
  return async ({ headers }: FastifyRequest): Promise<void> => {
    if (headers.host !== undefined) validateHeader('Host', `http://${headers.host}`, '--allowed-hosts');
    if (headers.origin === undefined || isAllowedOrigin(headers.origin, allowedOrigins)) return;
    validateHeader('Origin', headers.origin, '--allowed-hosts, or for a page on another origin --allowed-origins');
  };
}
