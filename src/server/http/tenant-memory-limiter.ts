import type { Socket } from 'node:net';
import { Transform } from 'node:stream';
import type { FastifyReply, FastifyRequest } from 'fastify';
import { isSmallJson } from '../../common/json/json-chunks.ts';
import { LIMITS } from '../../generation/limits.ts';
import type { App } from './app-state.ts';
import { type MemoryBudget, MemoryReservation } from './memory-reservation.ts';
import { sendLargeJson } from './send-response.ts';

/** The approximate fixed memory of a connection, its request and its response. */
const BYTES_PER_REQUEST = 16 * 2 ** 10;

declare module 'fastify' {
  interface FastifyRequest {
    /** Released once the response has closed and the handler has returned. */
    memory: MemoryReservation;
  }
}

/**
 * Bounds the memory of a tenant's in-flight requests. The engine's queue limit cannot, because a body is uploaded,
 * parsed and tokenized before it is queued, and a response may stay unread after generation has ended.
 */
export class TenantMemoryLimiter {
  private readonly limits: { tenantMemoryBytes: number; stallTimeoutSeconds: number };
  private readonly budgets = new Map<string, MemoryBudget>();
  private readonly closeCallbacksBySocket = new WeakMap<Socket, Set<() => void>>();

  constructor(limits: { tenantMemoryBytes: number; stallTimeoutSeconds: number } = LIMITS) {
    this.limits = limits;
  }

  /** Must be called after the authentication hook is added, and before any route is. */
  addHooks(app: App): void {
    app.decorateRequest('memory');
    app.addHook('preParsing', (request, reply, payload, done) => {
      this.setStallTimeout(reply);
      request.memory = new MemoryReservation(this.getBudget(request));
      this.onResponseClosed(reply, () => request.memory.release());
      const { 'content-length': contentLength, 'transfer-encoding': encoding } = request.headers;
      if (request.method !== 'POST' && !Number(contentLength) && !encoding) return done(null, payload);
      // Capped, so that an oversized body gets a 413 and not a budget error.
      request.memory.chargeInput(BYTES_PER_REQUEST + Math.min(Number(contentLength ?? 0), LIMITS.bodyBytes));
      done(null, contentLength === undefined ? this.createMeteredStream(request) : payload);
    });
    app.addHook('onSend', (request, reply, payload, done) => {
      const isBuffered = typeof payload === 'string' || payload instanceof Buffer;
      if (isBuffered && reply.statusCode < 400) request.memory?.chargeResponse(Buffer.byteLength(payload));
      done(null, payload);
    });
    app.addHook('onRoute', (route) => {
      const { handler } = route;
      route.handler = async (request, reply) => {
        // The client has already disconnected.
        if (request.memory.isReleased) return reply.hijack();
        using _reference = request.memory.retain();
        const result = await handler.call(request.server, request, reply);
        const isJson = typeof result === 'object' && !(result instanceof Buffer);
        return isJson && !isSmallJson(result) ? await sendLargeJson(reply, result) : result;
      };
    });
  }

  /** Public and operator routes have separate budgets, so tenant load cannot fail a health check or a scrape. */
  private getBudget({ tenant, routeOptions }: FastifyRequest): MemoryBudget {
    const { audience } = routeOptions.config;
    const key = audience === 'anyone' || audience === 'operator' ? audience : `tenant:${tenant}`;
    return this.budgets.getOrInsertComputed(key, () => ({ limitBytes: this.limits.tenantMemoryBytes, usedBytes: 0 }));
  }

  private createMeteredStream(request: FastifyRequest): Transform {
    const meter = new Transform({
      transform: (chunk: Buffer, _encoding, next) => {
        try {
          request.memory.chargeInput(chunk.length);
        } catch (error) {
          return next(error as Error);
        }
        next(null, chunk);
      },
    });
    // `pipeline` would destroy the connection on which the error response must be sent.
    request.raw.once('error', (error) => meter.destroy(error));
    return request.raw.pipe(meter).on('error', () => request.raw.resume());
  }

  /** Also listens to the socket: a pipelined response never emits `close` if the connection ends while it is queued. */
  private onResponseClosed({ raw, request }: FastifyReply, callback: () => void): void {
    const { socket } = request.raw;
    if (socket.destroyed) return void callback();
    const closeCallbacks = this.closeCallbacksBySocket.getOrInsertComputed(socket, () => {
      const created = new Set<() => void>();
      socket.once('close', () => {
        for (const onClose of created) onClose();
      });
      return created;
    });
    const onClose = () => closeCallbacks.delete(onClose) && callback();
    closeCallbacks.add(onClose);
    raw.once('close', onClose);
  }

  /** Without it, a complete but unread response would stay in memory until its connection closes. */
  private setStallTimeout({ raw }: FastifyReply): void {
    raw.setTimeout(this.limits.stallTimeoutSeconds * 1000, () => {
      if (raw.writableLength > 0) raw.destroy();
    });
  }
}
