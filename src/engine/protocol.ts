import type { KvPageEvent } from '../kv-cache/kv-event-log.ts';
import type { LeaseGrant } from '../kv-cache/leases/lease.ts';
import type { RemoteReset } from '../kv-cache/offload/deletion.ts';
import type { DurabilityCheck } from '../kv-cache/offload/protocol.ts';
import type { CacheRpcMethod } from './cache-rpc-handlers.ts';
import type { EngineEvent, EngineRequest, EngineStats, LoadedTokens, TokenLogprobs } from './engine.ts';
import type { Sequence } from './sequence.ts';

/** A message from `EngineClient` to `EngineCore`. Commands take effect between steps. */
export type EngineCommand =
  /** `request` fits in the pool, and its `maxTokens` is already clamped. */
  | { readonly type: 'submit'; readonly id: number; readonly request: EngineRequest; readonly isPublic?: boolean }
  | { readonly type: 'cancel'; readonly id: number; readonly choice: number | undefined }
  | { readonly type: 'toolCall'; readonly id: number }
  | { readonly type: 'rpc'; readonly method: CacheRpcMethod; readonly args: readonly unknown[] }
  | { readonly type: 'flush'; readonly id: number; readonly check?: DurabilityCheck };

interface CompletedFlush {
  readonly id: number;
  readonly error?: string;
}

/** A message from `EngineCore` to `EngineClient`, with everything that happened since the previous one. */
export interface EngineOutputs {
  /**
   * A flat list of records, each either `requestId, event` or `requestId, choice, token`. Nearly every event is a token
   * without logprobs, and numbers are cloned between threads many times faster than objects.
   */
  readonly events: readonly (number | EngineEvent)[];
  /** Absent only from some messages of a busy engine that have nothing but tokens. */
  readonly stats?: EngineStats;
  /** The result of each `rpc` command, in order. */
  readonly rpcResults?: readonly unknown[];
  readonly completedFlushes?: readonly CompletedFlush[];
  readonly remoteResets?: readonly RemoteReset[];
  /** Undefined until a client subscribes to page events. */
  readonly pageEvents?: readonly KvPageEvent[];
}

export function forEachEvent({ events }: EngineOutputs, onEvent: (id: number, event: EngineEvent) => void): void {
  for (let index = 0; index < events.length;) {
    const id = events[index++] as number;
    const next = events[index++]!;
    onEvent(id, typeof next === 'number' ? { type: 'token', choice: next, token: events[index++] as number } : next);
  }
}

/** Accumulates the next `EngineOutputs`, and the totals since start-up. */
export class EngineOutputBuffer {
  readonly totals = {
    steps: 0,
    promptTokens: 0,
    reusedTokens: 0,
    computedTokens: 0,
    generatedTokens: 0,
    draftedTokens: 0,
    acceptedDraftTokens: 0,
    preemptions: 0,
    heldRequests: 0,
  };
  private events: (number | EngineEvent)[] = [];
  private hasOnlyTokenEvents = true;
  private readonly rpcResults: unknown[] = [];
  private readonly completedFlushes: CompletedFlush[] = [];

  addEvent(id: number, event: EngineEvent): void {
    this.events.push(id, event);
    this.hasOnlyTokenEvents &&= event.type === 'token';
  }

  addStartedEvent(sequence: Sequence, grant: LeaseGrant, loadedTokens: LoadedTokens, nowMs: number): void {
    const { request, allocation } = sequence;
    const missingCheckpointTokens = (allocation.groups?.matchLength ?? 0) - allocation.length;
    const missingLogprobsTokens = request.promptScorer?.missingTokenCount ?? 0;
    this.totals.promptTokens += sequence.length;
    this.totals.reusedTokens += allocation.length;
    this.addEvent(request.id, {
      type: 'started',
      cachedTokens: allocation.length,
      ...(Object.keys(loadedTokens).length > 0 && { loadedTokens }),
      ...(missingCheckpointTokens > 0 && { missingCheckpointTokens }),
      ...(missingLogprobsTokens > 0 && { missingLogprobsTokens }),
      queueMs: nowMs - request.arrivalTimeMs,
      ...grant,
    });
  }

  addToken(id: number, choice: number, token: number, logprobs: TokenLogprobs | undefined): void {
    if (logprobs) this.addEvent(id, { type: 'token', choice, token, logprobs });
    else this.events.push(id, choice, token);
  }

  addRpcResult(result: unknown): void {
    this.rpcResults.push(result);
  }

  addCompletedFlush(flush: CompletedFlush): void {
    this.completedFlushes.push(flush);
  }

  /** Without `requiresStats`, outputs that have only tokens omit the stats, which cost more to send than the tokens. */
  takeOutputs(
    source: { getStats(): EngineStats },
    requiresStats: boolean,
    pageEvents: readonly KvPageEvent[] | undefined,
    remoteResets: readonly RemoteReset[],
  ): EngineOutputs {
    const { events, rpcResults, completedFlushes, hasOnlyTokenEvents } = this;
    this.events = [];
    this.hasOnlyTokenEvents = true;
    const otherCount = rpcResults.length + completedFlushes.length + remoteResets.length + (pageEvents?.length ?? 0);
    if (!requiresStats && hasOnlyTokenEvents && otherCount === 0) return { events };
    return {
      events,
      stats: source.getStats(),
      rpcResults: rpcResults.splice(0),
      pageEvents,
      ...(completedFlushes.length > 0 && { completedFlushes: completedFlushes.splice(0) }),
      ...(remoteResets.length > 0 && { remoteResets }),
    };
  }
}
