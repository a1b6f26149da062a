import type { FastifyReply, FastifyRequest } from 'fastify';
import { quoteValue } from '../../common/errors.ts';
import { serializeJson } from '../../common/json/json-chunks.ts';
import type { Generation, GenerationRequest } from '../../generation/generation.ts';
import type { LookupContext } from '../../generation/response-cache/response-caches.ts';
import { createFieldError } from './api-error.ts';
import type { AppState } from './app-state.ts';
import { parseIdempotencyKey, withIdempotency } from './idempotency.ts';
import { meterGeneration } from './meter-generation.ts';
import { setOmittedAttachmentsHeader } from './omitted-attachments.ts';
import { bufferChunks, createDisconnectSignal, sendBuffersWithKeepAlive } from './send-response.ts';
import { type StatusFrameFormatter, sendEventStream } from './sse.ts';

const PRIORITY_HEADER = 'x-vllm-priority';
const SEMANTIC_CACHE_HEADER = 'x-reprise-semantic-cache';

/** Serializes one generation in a dialect's wire format. */
export interface ResponseSerializer extends StatusFrameFormatter {
  /** The `id` field of the response. */
  readonly id: string;
  readonly isStreaming: boolean;
  /** True if `serializeStream` retains nothing of an event after yielding its frame. */
  readonly discardsEvents?: boolean;
  /** True if `serializeStream` sends a tool call only once it is complete. */
  readonly buffersToolCalls?: boolean;
  /** Resolves to a JSON value, or to a string of serialized JSON. */
  serializeBody(generation: Generation): Promise<object | string>;
  /** Yields the frames of `streamFormat`. A large frame may span several chunks. */
  serializeStream(generation: Generation): AsyncIterable<string>;
}

/** Handles a generation request of any dialect. If the request is rejected, it throws before any status is sent. */
export async function handleGeneration(
  reply: FastifyReply,
  { languageModel, responseCaches, keepAliveMs }: AppState,
  parsedRequest: GenerationRequest,
  serializer: ResponseSerializer,
): Promise<void> {
  const httpRequest = reply.request;
  const idempotencyKey = parseIdempotencyKey(httpRequest);
  const lookupContext = createLookupContext(reply);
  setOmittedAttachmentsHeader(reply, parsedRequest.prompts);
  const { name: dialect } = reply.server.getDialect(httpRequest);
  const labels = { responseId: serializer.id, dialect, feature: httpRequest.headers['x-feature']?.toString() };
  const streaming = serializer.isStreaming ? (serializer.buffersToolCalls ? 'text' : 'all') : undefined;
  const priority = readPriorityHeader(httpRequest) ?? parsedRequest.priority;
  const request: GenerationRequest = { ...parsedRequest, tenant: httpRequest.tenant, streaming, priority };

  async function generateResponse(signal: AbortSignal): Promise<AsyncIterable<string>> {
    const generation = await languageModel.generate(request, { signal, labels, responseCache: lookupContext });
    return serializeGeneration(generation, serializer, httpRequest);
  }
  const handler = withIdempotency(generateResponse, {
    idempotencyKey,
    httpRequest,
    request,
    responseCaches,
    lookupContext,
  });
  const controller = new AbortController();
  const chunks = await handler(createDisconnectSignal(reply, controller));

  if (!serializer.isStreaming) return sendBuffersWithKeepAlive(reply, bufferChunks(reply, chunks), keepAliveMs);
  const isComplete = await sendEventStream(reply, chunks, serializer, keepAliveMs);
  // A stream that fails before its first event has no iterator to close, so the generation must be aborted.
  if (!isComplete) controller.abort();
}

function readPriorityHeader({ headers }: FastifyRequest): number | undefined {
  const value = headers[PRIORITY_HEADER]?.toString();
  if (!value) return undefined;
  if (/^[+-]?\d{1,19}$/.test(value)) return Number(value);
  throw createFieldError(PRIORITY_HEADER, `must be an integer, got ${quoteValue(value)}`);
}

function serializeGeneration(
  generation: Generation,
  serializer: ResponseSerializer,
  { memory }: FastifyRequest,
): AsyncIterable<string> {
  if (!serializer.isStreaming) return serializeBodyInChunks(serializer, meterGeneration(generation, memory));
  return serializer.serializeStream(serializer.discardsEvents ? generation : meterGeneration(generation, memory));
}

async function* serializeBodyInChunks(serializer: ResponseSerializer, generation: Generation): AsyncIterable<string> {
  const body = await serializer.serializeBody(generation);
  if (typeof body === 'string') yield body;
  else for (const chunk of serializeJson(body)) yield chunk.toString();
}

/** Reads the response-cache request headers. The context reports each lookup in the response headers. */
function createLookupContext(reply: FastifyReply): LookupContext {
  const { headers, memory } = reply.request;
  const semanticMode = headers[SEMANTIC_CACHE_HEADER] ?? 'off';
  if (semanticMode !== 'on' && semanticMode !== 'off') {
    throw createFieldError(SEMANTIC_CACHE_HEADER, `must be on or off, got ${quoteValue(semanticMode.toString())}`);
  }
  return {
    memory,
    bypassCache: /\bno-(cache|store)\b/i.test(headers['cache-control'] ?? ''),
    allowSemanticMatch: semanticMode === 'on',
    onLookup({ layer, isHit, similarity }) {
      reply.header('x-reprise-response-cache', isHit ? layer : 'miss');
      if (similarity !== undefined) reply.header('x-reprise-similarity', similarity.toFixed(4));
    },
  };
}
