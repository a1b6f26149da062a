import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { FastifyReply } from 'fastify';
import { type JsonChunk, serializeJson } from '../../common/json/json-chunks.ts';
import { yieldToEventLoop } from '../../common/threads/time-slices.ts';
import { toApiError } from './api-error.ts';

export const KEEP_ALIVE_MS = 4000;
export const UNBUFFERED_HEADERS = { 'cache-control': 'no-cache', 'x-accel-buffering': 'no' };
/** A JSON response delays its headers for this many keep-alive intervals, so that it can still send an error status. */
const HEADER_DELAY_INTERVALS = 7;
const CHARACTERS_PER_SLICE = 2 ** 17;
/** A fixed cost per chunk, so that a slice of many short chunks takes about as long as one of a few long chunks. */
const CHUNK_OVERHEAD_CHARACTERS = 256;

type Chunks<Chunk> = AsyncIterable<Chunk> | Iterable<Chunk>;

/** Yields to the event loop between slices, since chunks that are all ready would otherwise be consumed in one turn. */
export async function* sliceChunks<Chunk extends JsonChunk>(chunks: Chunks<Chunk>): AsyncIterable<Chunk> {
  let characterCount = 0;
  for await (const chunk of chunks) {
    yield chunk;
    characterCount += CHUNK_OVERHEAD_CHARACTERS + (typeof chunk === 'string' ? chunk.length : 0);
    if (characterCount < CHARACTERS_PER_SLICE) continue;
    characterCount = 0;
    await yieldToEventLoop();
  }
}

/** Buffers a response body. Each chunk is charged before the next is produced, so memory never exceeds the budget. */
export async function bufferChunks({ request }: FastifyReply, chunks: Chunks<JsonChunk>): Promise<Buffer[]> {
  const buffers: Buffer[] = [];
  let byteCount = 0;
  try {
    for await (const chunk of sliceChunks(chunks)) {
      const buffer = typeof chunk === 'string' ? Buffer.from(chunk) : chunk;
      request.memory.chargeResponse(buffer.length);
      byteCount += buffer.length;
      buffers.push(buffer);
    }
  } catch (error) {
    request.memory.releaseResponseBytes(byteCount);
    throw error;
  }
  return buffers;
}

/** Sends the result of `bufferChunks`. Pass `response` if the headers have already been sent. */
function sendBuffers(reply: FastifyReply, buffers: readonly Buffer[], response?: ServerResponse): void {
  const byteCount = buffers.reduce((sum, { length }) => sum + length, 0);
  const raw = response ?? hijackResponse(reply, 'application/json', { 'content-length': byteCount });
  raw.cork();
  for (const buffer of buffers) raw.write(buffer);
  raw.end();
}

/** Sends `value` without blocking the event loop. A hook applies it to each large value that a route returns. */
export async function sendLargeJson(reply: FastifyReply, value: unknown): Promise<void> {
  sendBuffers(reply, await bufferChunks(reply, serializeJson(value)));
}

export async function sendBufferedStream(reply: FastifyReply, frames: Iterable<string>): Promise<void> {
  const buffers = await bufferChunks(reply, frames);
  sendBuffers(reply, buffers, hijackResponse(reply, 'text/event-stream', {}));
}

/** Takes the raw response over from Fastify and writes its headers, with status 200. */
export function hijackResponse(reply: FastifyReply, mediaType: string, headers: OutgoingHttpHeaders): ServerResponse {
  reply.hijack();
  return reply.raw.writeHead(200, {
    ...(reply.getHeaders() as OutgoingHttpHeaders),
    'content-type': `${mediaType}; charset=utf-8`,
    ...headers,
  });
}

/** Returns a signal that aborts if the client disconnects before the response is complete. */
export function createDisconnectSignal({ raw }: FastifyReply, controller = new AbortController()): AbortSignal {
  if (raw.destroyed) return AbortSignal.abort();
  raw.once('close', () => {
    if (!raw.writableFinished) controller.abort();
  });
  return controller.signal;
}

/** Sends a JSON body that may take minutes to produce. Leading whitespace prevents client and proxy idle timeouts. */
export function sendJsonWithKeepAlive(reply: FastifyReply, body: Promise<object>, keepAliveMs: number): Promise<void> {
  const buffers = body.then((value) => bufferChunks(reply, serializeJson(value)));
  return sendBuffersWithKeepAlive(reply, buffers, keepAliveMs);
}

/** `sendJsonWithKeepAlive` for the result of `bufferChunks`. */
export async function sendBuffersWithKeepAlive(
  reply: FastifyReply,
  body: Promise<Buffer[]>,
  keepAliveMs: number,
): Promise<void> {
  let response: ServerResponse | undefined;
  let intervalCount = 0;
  const timer = setInterval(() => {
    if (++intervalCount < HEADER_DELAY_INTERVALS) return;
    response ??= hijackResponse(reply, 'application/json', UNBUFFERED_HEADERS);
    response.write(reply.server.getDialect(reply.request).keepAlivePadding ?? '\n');
  }, keepAliveMs);
  try {
    const buffers = await body.finally(() => clearInterval(timer));
    sendBuffers(reply, buffers, response);
  } catch (error) {
    if (!response) throw error;
    // Once status 200 has been sent, only a destroyed connection signals failure. The error body gives the cause.
    const { server, request } = reply;
    const apiError = toApiError(error);
    response.write(JSON.stringify(server.getDialect(request).formatError(apiError, request.id)), () =>
      response!.destroy(),
    );
  }
}
