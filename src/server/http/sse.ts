import type { FastifyReply } from 'fastify';
import { isSmallJson, serializeJson } from '../../common/json/json-chunks.ts';
import { LIMITS } from '../../generation/limits.ts';
import { type ApiError, toApiError } from './api-error.ts';
import { hijackResponse, sliceChunks, UNBUFFERED_HEADERS } from './send-response.ts';

const FRAME_END = '\n\n';
/** The approximate memory overhead of one write in a socket's queue. */
const BYTES_PER_WRITE = 256;
/** An error frame up to this length is not charged, so that a stream that exceeds its budget can still report it. */
const MAX_UNCHARGED_ERROR_LENGTH = 2 ** 14;

export interface StreamFormat {
  readonly mediaType: string;
  /** Ends every frame, and no other chunk. */
  readonly frameEnd: string;
}

const SSE_FORMAT: StreamFormat = { mediaType: 'text/event-stream', frameEnd: FRAME_END };

export interface StatusFrameFormatter {
  /** Defaults to server-sent events. */
  readonly streamFormat?: StreamFormat;
  /** Sent every `keepAliveMs` while the stream is open. */
  formatKeepAliveFrame(): string;
  formatErrorFrame(error: ApiError): string;
}

export function formatSseFrame(data: object, eventName?: string): string {
  return formatFrameStart(eventName) + JSON.stringify(data) + FRAME_END;
}

/** `formatSseFrame` for `data` of any size, which must not change until the last chunk has been read. */
export function* serializeSseFrame(data: object, eventName?: string): Generator<string, void> {
  if (isSmallJson(data)) return yield formatSseFrame(data, eventName);
  yield formatFrameStart(eventName);
  for (const chunk of serializeJson(data)) yield chunk.toString();
  yield FRAME_END;
}

function formatFrameStart(eventName: string | undefined): string {
  return eventName ? `event: ${eventName}\ndata: ` : 'data: ';
}

/** Sends a stream of frames with status 200. Resolves to false if the stream ended in an error or a disconnect. */
export async function sendEventStream(
  reply: FastifyReply,
  chunks: AsyncIterable<string>,
  formatter: StatusFrameFormatter,
  keepAliveMs: number,
): Promise<boolean> {
  const { memory } = reply.request;
  const { mediaType, frameEnd } = formatter.streamFormat ?? SSE_FORMAT;
  const response = hijackResponse(reply, mediaType, UNBUFFERED_HEADERS);
  response.flushHeaders();
  function writeChunk(chunk: string): void {
    const byteCount = BYTES_PER_WRITE + Buffer.byteLength(chunk);
    memory.chargeResponse(byteCount);
    response.write(chunk, () => memory.releaseResponseBytes(byteCount));
  }
  /** Writes a keep-alive or error frame, and destroys the connection if that would exceed the memory budget. */
  function writeStatusFrame(frame: string): void {
    try {
      writeChunk(frame);
    } catch {
      response.destroy();
    }
  }
  let isInsideFrame = false;
  let wasBacklogged = false;
  const timer = setInterval(() => {
    // Generation cannot apply backpressure for one client. Requiring two consecutive checks tolerates a client that is
    // reading one large frame.
    const isBacklogged = response.writableLength > LIMITS.unreadBytes;
    if (isBacklogged && wasBacklogged) response.destroy();
    else if (!isInsideFrame) writeStatusFrame(formatter.formatKeepAliveFrame());
    wasBacklogged = isBacklogged;
  }, keepAliveMs);
  try {
    for await (const chunk of sliceChunks(chunks)) {
      if (response.destroyed) return false;
      if (chunk === '') continue;
      writeChunk(chunk);
      isInsideFrame = !chunk.endsWith(frameEnd);
    }
    return true;
  } catch (error) {
    const frame = formatter.formatErrorFrame(toApiError(error));
    if (isInsideFrame) response.destroy();
    else if (frame.length <= MAX_UNCHARGED_ERROR_LENGTH) response.write(frame);
    else writeStatusFrame(frame);
    return false;
  } finally {
    clearInterval(timer);
    response.end();
  }
}
