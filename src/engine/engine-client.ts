import { RequestError } from '../common/errors.ts';
import type { KvPageEvent } from '../kv-cache/kv-event-log.ts';
import type { RemoteReset } from '../kv-cache/offload/deletion.ts';
import type { DurabilityCheck } from '../kv-cache/offload/protocol.ts';
import type { RunnerLimits } from '../runner/runner.ts';
import type { CacheRpcHandlers, CacheRpcMethod } from './cache-rpc-handlers.ts';
import type {
  CacheAdmin,
  CachedScope,
  Engine,
  EngineEvent,
  EngineHandle,
  EngineRequest,
  EngineStats,
  LeaseInfo,
  TreeSnapshot,
} from './engine.ts';
import { type EngineCommand, type EngineOutputs, forEachEvent } from './protocol.ts';
import { runPrefill } from './run-prefill.ts';
import { TenantQueueQuota } from './tenant-queue-quota.ts';
import { clampMaxTokens, validateRequest, validateTtl } from './validate-request.ts';

/** Carries commands to an `EngineCore`, on whichever thread it runs. */
export interface EngineTransport {
  send(command: EngineCommand): void;
  /** Stops the `EngineCore` and closes its runner. */
  close(): Promise<void>;
}

type EventListener = (event: EngineEvent) => void;

interface OpenRequest {
  readonly listener: EventListener;
  readonly openChoices: Set<number>;
}

/** The front end of an `EngineCore`. It validates requests, sends commands and dispatches events to their listeners. */
export class EngineClient implements Engine, CacheAdmin {
  readonly limits: RunnerLimits;
  private readonly crash = Promise.withResolvers<Error>();
  readonly crashed = this.crash.promise;
  private readonly transport: EngineTransport;
  /** Caps the TTL of every lease except public prefixes. */
  private readonly maxRetentionMs: number;
  private readonly queueQuota: TenantQueueQuota;
  private readonly requests = new Map<number, OpenRequest>();
  private readonly pendingRpcs: { resolve(result: unknown): void; reject(error: Error): void }[] = [];
  private readonly pendingFlushes = new Map<number, (error: string | undefined) => void>();
  private readonly undeliveredResets: RemoteReset[];
  /** By tenant. The key `undefined` is for resets of all tenants. */
  private readonly deletionCounts = new Map<string | undefined, number>();
  private pageEventListener: ((events: readonly KvPageEvent[]) => void) | undefined;
  private resetListener: ((reset: RemoteReset) => void) | undefined;
  private stats: EngineStats;
  private nextId = 0;
  private shutdownMessage: string | undefined;

  constructor(
    limits: RunnerLimits,
    maxQueue: number,
    transport: EngineTransport,
    initialOutputs: EngineOutputs,
    maxRetentionMs = Infinity,
  ) {
    this.limits = limits;
    this.transport = transport;
    this.maxRetentionMs = maxRetentionMs;
    this.queueQuota = new TenantQueueQuota(maxQueue);
    this.stats = initialOutputs.stats!;
    this.undeliveredResets = [...(initialOutputs.remoteResets ?? [])];
  }

  submit(request: EngineRequest, listener: EventListener): EngineHandle {
    return this.openRequest(request, listener, false);
  }

  getStats(): EngineStats {
    return this.stats;
  }

  waitForPendingCommands(): Promise<void> {
    return this.callRpc('ping');
  }

  close(): Promise<void> {
    this.stop('The server is shutting down.');
    return this.transport.close();
  }

  async resetCache(tenant?: string, dormantLeaseTenants?: readonly string[]): Promise<void> {
    // A stopped engine without persistent tiers has nothing cached.
    if (this.shutdownMessage && !this.hasPersistentTier) return;
    this.countDeletion(tenant);
    await this.withFlush(this.callRpc('resetCache', tenant, dormantLeaseTenants), { tenant });
  }

  async pinPublicPrefix(promptTokenIds: Int32Array, checkpointPositions?: readonly number[]): Promise<void> {
    if (promptTokenIds.length === 0) throw new RequestError('invalid_request', 'A public prefix cannot be empty.');
    const leases = [{ tokenCount: promptTokenIds.length, ttlMs: Infinity, checkpointPositions }];
    const submitPublic: Engine['submit'] = (request, listener) => this.openRequest(request, listener, true);
    await runPrefill(submitPublic, { promptTokenIds, cacheScope: '', leases });
  }

  hasLease(tenant: string, id: string): Promise<boolean> {
    return this.callRpc('hasLease', tenant, id);
  }

  listLeases(tenant?: string): Promise<LeaseInfo[]> {
    return this.callRpc('listLeases', tenant);
  }

  listDormantLeases(tenant?: string): Promise<LeaseInfo[]> {
    return this.callRpc('listDormantLeases', tenant);
  }

  async renewLease(tenant: string, id: string, ttlMs: number): Promise<LeaseInfo | undefined> {
    validateTtl(ttlMs);
    const renewal = this.callRpc('renewLease', tenant, id, Math.min(ttlMs, this.maxRetentionMs));
    return this.withFlush(renewal, { tenant, leaseId: id });
  }

  releaseLease(tenant: string, id: string): Promise<boolean> {
    return this.withFlush(this.callRpc('releaseLease', tenant, id), { tenant, leaseId: id });
  }

  deleteLeaseAndPrefix(tenant: string, id: string, otherPrefixes?: readonly Int32Array[]): Promise<boolean> {
    this.countDeletion(tenant);
    return this.withFlush(this.callRpc('deleteLeaseAndPrefix', tenant, id, otherPrefixes), { tenant });
  }

  persistLease(tenant: string, id: string): Promise<void> {
    return this.flushTiers({ tenant, leaseId: id });
  }

  async flushTiers(check?: DurabilityCheck): Promise<void> {
    if (check ? !this.hasPersistentTier : this.stats.tiers.length === 0) return;
    const error =
      this.shutdownMessage ??
      (await new Promise<string | undefined>((resolve) => {
        const id = this.nextId++;
        this.pendingFlushes.set(id, resolve);
        this.transport.send({ type: 'flush', id, check });
      }));
    if (check && error) throw new RequestError('storage_failed', error);
  }

  listScopes(tenant?: string): Promise<CachedScope[]> {
    return this.callRpc('listScopes', tenant);
  }

  snapshotTree(maxNodeCount: number, tenant?: string): Promise<TreeSnapshot> {
    return this.callRpc('snapshotTree', maxNodeCount, tenant);
  }

  getDeletionCount(tenant?: string): number {
    if (tenant === undefined) return this.deletionCounts.values().reduce((sum, count) => sum + count, 0);
    return (this.deletionCounts.get(tenant) ?? 0) + (this.deletionCounts.get(undefined) ?? 0);
  }

  subscribeToPageEvents(listener: (events: readonly KvPageEvent[]) => void): void {
    this.pageEventListener = listener;
    // The call fails only on a stopped engine, which emits no more events.
    this.callRpc('startPageEventLog').catch(() => {});
  }

  subscribeToRemoteResets(listener: (reset: RemoteReset) => void): void {
    this.resetListener = listener;
    for (const reset of this.undeliveredResets.splice(0)) listener(reset);
  }

  handleOutputs(outputs: EngineOutputs): void {
    for (const result of outputs.rpcResults ?? []) this.pendingRpcs.shift()?.resolve(result);
    for (const { id, error } of outputs.completedFlushes ?? []) {
      this.pendingFlushes.get(id)?.(error);
      this.pendingFlushes.delete(id);
    }
    for (const reset of outputs.remoteResets ?? []) {
      this.countDeletion(reset.tenant);
      if (this.resetListener) this.resetListener(reset);
      else this.undeliveredResets.push(reset);
    }
    this.stats = outputs.stats ?? this.stats;
    if (outputs.pageEvents) this.pageEventListener?.(outputs.pageEvents);
    forEachEvent(outputs, (id, event) => this.dispatchEvent(id, event));
  }

  /** An exit is a crash unless `close` was called. */
  handleWorkerExit(cause: Error): void {
    if (this.shutdownMessage) return;
    this.stop(`The engine stopped: ${cause.message}`);
    this.crash.resolve(cause);
  }

  private openRequest(request: EngineRequest, listener: EventListener, isPublic: boolean): EngineHandle {
    if (this.shutdownMessage) throw new RequestError('engine_failed', this.shutdownMessage);
    const maxTokens = clampMaxTokens(request, this.limits);
    validateRequest(request, this.limits);
    const id = this.nextId++;
    if (!isPublic) this.queueQuota.acquire(id, request.tenant ?? '');
    this.requests.set(id, { listener, openChoices: new Set(Array(request.choiceCount).keys()) });
    const maxTtlMs = isPublic ? Infinity : this.maxRetentionMs;
    const leases = request.leases?.map((lease) => ({ ...lease, ttlMs: Math.min(lease.ttlMs, maxTtlMs) }));
    this.transport.send({ type: 'submit', id, request: { ...request, maxTokens, leases }, isPublic });
    return {
      cancel: (choice) => {
        if (!this.requests.has(id)) return;
        this.closeChoices(id, choice);
        this.transport.send({ type: 'cancel', id, choice });
      },
      reportToolCall: () => {
        if (!this.shutdownMessage) this.transport.send({ type: 'toolCall', id });
      },
    };
  }

  private countDeletion(tenant: string | undefined): void {
    this.deletionCounts.set(tenant, (this.deletionCounts.get(tenant) ?? 0) + 1);
  }

  private callRpc<Method extends CacheRpcMethod>(
    method: Method,
    ...args: Parameters<CacheRpcHandlers[Method]>
  ): Promise<ReturnType<CacheRpcHandlers[Method]>> {
    return new Promise((resolve, reject) => {
      if (this.shutdownMessage) throw new RequestError('engine_failed', this.shutdownMessage);
      this.pendingRpcs.push({ resolve, reject });
      this.transport.send({ type: 'rpc', method, args });
    });
  }

  private get hasPersistentTier(): boolean {
    return this.stats.tiers.some(({ name }) => name !== 'host');
  }

  /** Resolves to the result of `rpc` once its change has also been applied to the tiers. */
  private async withFlush<Result>(rpc: Promise<Result>, check: DurabilityCheck): Promise<Result> {
    return (await Promise.all([rpc, this.flushTiers(check)]))[0];
  }

  private stop(message: string): void {
    this.shutdownMessage ??= message;
    for (const id of this.requests.keys()) this.dispatchEvent(id, { type: 'failed', message });
    for (const resolve of this.pendingFlushes.values()) resolve(message);
    this.pendingFlushes.clear();
    for (const { reject } of this.pendingRpcs.splice(0)) reject(new RequestError('engine_failed', message));
  }

  private dispatchEvent(id: number, event: EngineEvent): void {
    const request = this.requests.get(id);
    // Events may have been in flight when their request or choice was canceled.
    if (!request || ('choice' in event && !request.openChoices.has(event.choice))) return;
    if (event.type === 'started') this.queueQuota.release(id);
    else if (event.type === 'finished') this.closeChoices(id, event.choice);
    else if (event.type === 'failed') this.closeChoices(id, undefined);
    request.listener(event);
  }

  /** Closes `choice` or, if it is undefined, all choices. The request is removed with its last choice. */
  private closeChoices(id: number, choice: number | undefined): void {
    const { openChoices } = this.requests.get(id)!;
    if (choice === undefined) openChoices.clear();
    else openChoices.delete(choice);
    if (openChoices.size > 0) return;
    this.requests.delete(id);
    this.queueQuota.release(id);
  }
}
