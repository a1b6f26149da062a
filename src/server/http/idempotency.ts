import type { FastifyRequest } from 'fastify';
import { RequestError } from '../../common/errors.ts';
import { runInSlices } from '../../common/threads/time-slices.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import { computeFingerprint } from '../../generation/response-cache/request-fingerprint.ts';
import type { LookupContext, ResponseCaches } from '../../generation/response-cache/response-caches.ts';
import { createFieldError } from './api-error.ts';

export const MAX_IDEMPOTENCY_KEY_LENGTH = 255;

/** Resolves, once the request is accepted, to the serialized response: SSE frames, or the chunks of a JSON body. */
type ResponseHandler = (signal: AbortSignal) => Promise<AsyncIterable<string>>;

interface IdempotencyOptions {
  readonly idempotencyKey: string | undefined;
  readonly httpRequest: FastifyRequest;
  readonly request: GenerationRequest;
  readonly responseCaches: ResponseCaches;
  readonly lookupContext: LookupContext;
}

export function parseIdempotencyKey({ headers }: FastifyRequest): string | undefined {
  const key = headers['idempotency-key']?.toString();
  if (key === undefined || (key !== '' && key.length <= MAX_IDEMPOTENCY_KEY_LENGTH)) return key;
  throw createFieldError(
    'Idempotency-Key',
    `must have 1 to ${MAX_IDEMPOTENCY_KEY_LENGTH} characters, got ${key.length}`,
  );
}

/**
 * Makes `handler` run at most once per `idempotencyKey`: a repeated request receives the first response, byte for byte.
 * The first run continues if its client disconnects, so that a retry finds it. Without a key, returns `handler` itself.
 */
export function withIdempotency(handler: ResponseHandler, options: IdempotencyOptions): ResponseHandler {
  const { idempotencyKey, httpRequest, request, responseCaches, lookupContext } = options;
  if (idempotencyKey === undefined) return handler;
  const { tenant, url, bodyFingerprint } = httpRequest;
  return async (signal) => {
    const key = await runInSlices(computeFingerprint('idempotency', request.cacheScope ?? '', idempotencyKey));
    const fingerprint = await runInSlices(computeFingerprint([url, bodyFingerprint]));
    const store = responseCaches.getStore(tenant);
    const cached = store.find<string>(key);
    if (cached && cached.fingerprint !== fingerprint) {
      const message = 'This Idempotency-Key was used for a different request. Send a new key with each new request.';
      throw new RequestError('invalid_request', message, 'Idempotency-Key');
    }
    responseCaches.recordLookup(tenant, lookupContext, { layer: 'idempotency', isHit: cached !== undefined });
    const producer = {
      start: handler,
      memory: lookupContext.memory,
      outlivesSubscribers: true,
      getSize: (chunk: string) => chunk.length,
    };
    return (cached ?? store.add(key, { fingerprint }, producer)).subscribe(signal);
  };
}
