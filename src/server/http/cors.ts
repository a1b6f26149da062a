import type { IncomingMessage, ServerResponse } from 'node:http';
import cors from '@fastify/cors';
import type { App } from './app-state.ts';

const METHODS = 'GET, HEAD, POST, PUT, PATCH, DELETE';
const PREFLIGHT_MAX_AGE_SECONDS = 600;

export function isAllowedOrigin(origin: string, allowedOrigins: readonly string[] = []): boolean {
  return allowedOrigins.includes('*') || allowedOrigins.includes(origin);
}

/** To be called before the authentication hook is added: a preflight request has no key, and a 401 needs the headers. */
export async function addCors(app: App, allowedOrigins: readonly string[]): Promise<void> {
  await app.register(cors, {
    origin: [...allowedOrigins],
    methods: METHODS,
    exposedHeaders: '*',
    maxAge: PREFLIGHT_MAX_AGE_SECONDS,
    // Its rejection is in no dialect's error format.
    strictPreflight: false,
  });
}

/**
 * CORS for the 503 that is sent before the app exists, which a page could otherwise not tell from a network error.
 * Returns true if it responded, which it does to a preflight request.
 */
export function handleStartupCors(
  { method, headers }: IncomingMessage,
  response: ServerResponse,
  allowedOrigins?: readonly string[],
): boolean {
  if (headers.origin === undefined || !isAllowedOrigin(headers.origin, allowedOrigins)) return false;
  response.setHeader('access-control-allow-origin', headers.origin).setHeader('access-control-expose-headers', '*');
  if (method !== 'OPTIONS') return false;
  response.setHeader('access-control-allow-methods', METHODS);
  response.writeHead(204, { 'access-control-allow-headers': headers['access-control-request-headers'] ?? '' }).end();
  return true;
}
