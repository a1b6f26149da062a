import { randomBytes } from 'node:crypto';
import { RequestError } from '../../common/errors.ts';
import { asBuffer } from '../../common/storage/entry.ts';
import type { RecordStore } from '../../common/storage/record-store.ts';
import { HOUR_MS } from '../../common/time-units.ts';
import type { CacheAdmin, Engine } from '../../engine/engine.ts';
import type { PrefillRequest } from '../../engine/run-prefill.ts';
import { isRevokedByReset, type RemoteReset } from '../../kv-cache/offload/deletion.ts';
import { decodeTokens, encodeTokens } from '../../kv-cache/offload/stored-leases.ts';
import type { GenerationRequest } from '../generation.ts';
import { recoverToolSchemas } from '../input/recover-tool-schemas.ts';
import { RECORD_BYTES_PER_TENANT } from '../records/tenant-records.ts';
import type { PreloadedPrefix } from './checkpoint-positions.ts';
import type { NamedCache, NamedCacheRequest } from './named-cache.ts';
import { fromCacheRecord, type NamedCacheRecord, toCacheRecord } from './named-cache-record.ts';

/** The lease's TTL during prefill. The cache's own expiry then replaces it. */
const PREFILL_LEASE_TTL_MS = 6 * HOUR_MS;
/** Renderings kept per cache. Each comes from another chat template, tokenizer or thinking mode. */
const MAX_RENDERINGS = 8;

export interface NamedCacheRegistryOptions {
  readonly engine: Engine & CacheAdmin;
  readonly prefill: (request: PrefillRequest, signal?: AbortSignal) => Promise<unknown>;
  readonly now: () => number;
  /** Returns the tokens that start every request that uses `cache`. */
  readonly encodePrefix: (cache: Pick<NamedCache, 'tenant' | 'chat' | 'templateTime'>) => Promise<PreloadedPrefix>;
  readonly detokenize: (tokens: Int32Array) => string;
  /** The value of `--template-date`. */
  readonly templateDate?: string;
  readonly enforcesMinTokens: boolean;
  readonly store?: RecordStore<NamedCacheRecord>;
  readonly maxRetentionMs?: number;
}

interface RegistryEntry {
  cache: NamedCache;
  readonly byteCount: number;
  /** True while the cache is being created or deleted. */
  isHidden: boolean;
  /** The tail of the queue that serializes updates to this cache. */
  pendingUpdate?: Promise<unknown>;
}

/**
 * Stores each named cache as a record of its text, plus an engine lease whose name is the cache's id. A cache that has
 * expired, has been deleted or belongs to another tenant is treated as nonexistent.
 */
export class NamedCacheRegistry {
  private readonly options: NamedCacheRegistryOptions;
  private readonly entries = new Map<string, RegistryEntry>();
  /** The token-hours of deleted caches, by tenant. */
  private readonly deletedTokenHours = new Map<string, number>();

  constructor(options: NamedCacheRegistryOptions) {
    this.options = options;
    for (const stored of options.store?.load().values() ?? []) {
      const cache = {
        ...fromCacheRecord(stored),
        templateTime: stored.templateTime ?? this.getTemplateTime(stored.createdAtMs),
      };
      this.entries.set(cache.id, { cache, byteCount: getRecordBytes(cache), isHidden: false });
    }
    this.sweep();
  }

  /** Resolves once the prefix is computed and leased. Rejects if it does not fit or is below the minimum length. */
  async create(
    { vendorRules, startsTtlAfterPrefill, ...request }: NamedCacheRequest,
    signal?: AbortSignal,
  ): Promise<NamedCache> {
    const { engine, now, encodePrefix, enforcesMinTokens } = this.options;
    const { tenant } = request;
    const requestedAtMs = now();
    const templateTime = this.getTemplateTime(Date.now());
    const { promptTokenIds, leasedPositions: checkpointPositions } = await encodePrefix({ ...request, templateTime });
    const tokenCount = promptTokenIds.length;
    const minTokens = (enforcesMinTokens && vendorRules?.minTokens) || 1;
    if (tokenCount < minTokens) {
      const countsText = `total_token_count=${tokenCount}, min_total_token_count=${minTokens}`;
      throw new RequestError('invalid_request', `Cached content is too small. ${countsText}`);
    }
    const id = randomBytes(12).toString('hex');
    const ttlMs = this.clampExpiry(now() + PREFILL_LEASE_TTL_MS) - now();
    const leases = [{ name: id, tokenCount, ttlMs, checkpointPositions }];
    try {
      await this.options.prefill({ promptTokenIds, tenant, cacheScope: '', leases }, signal);
      const createdAtMs = now();
      const expiresAtMs = this.clampExpiry(
        request.expiresAtMs + (startsTtlAfterPrefill ? createdAtMs - requestedAtMs : 0),
      );
      const times = { expiresAtMs, createdAtMs, updatedAtMs: createdAtMs, templateTime };
      return await this.addEntry({ ...request, id, tokenCount, ...times, renderings: [encodeTokens(promptTokenIds)] });
    } catch (error) {
      // The client never received `id`, so nothing else could drop the lease.
      await engine.releaseLease(tenant, id).catch(() => {});
      throw error;
    }
  }

  get(tenant: string, id: string): NamedCache | undefined {
    const entry = this.entries.get(id);
    return entry && this.isVisible(entry, tenant) ? entry.cache : undefined;
  }

  /** Oldest first. */
  list(tenant: string): NamedCache[] {
    this.sweep();
    return [...this.entries.values()].filter((entry) => this.isVisible(entry, tenant)).map(({ cache }) => cache);
  }

  async renew(tenant: string, id: string, requestedExpiryMs: number): Promise<NamedCache | undefined> {
    const { engine, now, store } = this.options;
    const expiresAtMs = this.clampExpiry(requestedExpiryMs);
    if (!this.get(tenant, id)) return undefined;
    return this.runExclusively(id, async (entry) => {
      const cache = { ...entry.cache, expiresAtMs, updatedAtMs: now() };
      try {
        await engine.renewLease(tenant, id, expiresAtMs - now());
        await store?.put(id, toCacheRecord(cache));
      } catch (error) {
        await engine.renewLease(tenant, id, entry.cache.expiresAtMs - now()).catch(() => {});
        throw error;
      }
      entry.cache = cache;
      return cache;
    });
  }

  async delete(tenant: string, id: string): Promise<boolean> {
    if (this.entries.get(id)?.cache.tenant !== tenant) return false;
    const wasVisible = this.get(tenant, id) !== undefined;
    await this.removeEntry(id, (cache) => this.deleteKv(cache));
    return wasVisible;
  }

  /** Returns the tenants that have a cache, including those without an API key in this run. */
  listTenants(): string[] {
    return [...this.entries.values()].map(({ cache }) => cache.tenant);
  }

  /**
   * Call before prefilling a prompt that uses `cache`. If `promptTokenIds` starts with none of `cache.renderings`, adds
   * the result of `encodePrefix` to them, so that deleting the cache deletes that KV too.
   */
  async trackPrompt(cache: NamedCache, promptTokenIds: Int32Array, encodePrefix: () => Promise<Int32Array>) {
    if (cache.renderings?.some((rendering) => startsWith(promptTokenIds, decodeTokens(rendering)))) return;
    const rendering = encodeTokens(await encodePrefix());
    await this.runExclusively(cache.id, async (entry) => {
      const { renderings = [] } = entry.cache;
      if (renderings.includes(rendering)) return;
      // Keep the first rendering, which is the one that the lease covers.
      const retained = renderings.length < MAX_RENDERINGS ? renderings : renderings.toSpliced(1, 1);
      entry.cache = { ...entry.cache, renderings: [...retained, rendering] };
      // A full disk must not fail a read. The store counts the failure, and the rendering remains in memory.
      await this.options.store?.put(cache.id, toCacheRecord(entry.cache)).catch(() => {});
    });
  }

  /** Call at startup with each stored lease. A failed write is counted, and the next startup retries it. */
  async migrateRecord(id: string, leaseTokens: Int32Array): Promise<void> {
    await this.runExclusively(id, async (entry) => {
      const cache = await recoverToolSchemas(entry.cache, leaseTokens, this.options);
      if (!cache) return;
      entry.cache = cache;
      await this.options.store?.put(id, toCacheRecord(cache)).catch(() => {});
    });
  }

  /** Cumulative storage use, including caches that have been deleted. */
  getTokenHoursByTenant(): ReadonlyMap<string, number> {
    const totals = new Map(this.deletedTokenHours);
    for (const { cache } of this.entries.values()) this.addTokenHours(totals, cache);
    return totals;
  }

  /** Returns `request` with its named cache's tools and messages inserted. */
  expandRequest<Request extends Pick<GenerationRequest, 'prompts' | 'tenant' | 'namedCacheId' | 'toolChoice'>>(
    request: Request,
  ): { request: Request; cache?: NamedCache } {
    if (request.namedCacheId === undefined) return { request };
    const cache = this.get(request.tenant ?? '', request.namedCacheId);
    if (!cache) throw new RequestError('not_found', 'No named cache has this id.');
    const prompts = request.prompts.map((prompt) => {
      if (prompt.kind !== 'chat')
        throw new RequestError('invalid_request', `A named cache requires a chat prompt, got a ${prompt.kind} prompt.`);
      const messages = [...cache.chat.messages, ...prompt.chat.messages];
      return {
        ...prompt,
        chat: { ...prompt.chat, messages, tools: cache.chat.tools, templateTime: cache.templateTime },
      };
    });
    return { request: { ...request, prompts, toolChoice: request.toolChoice ?? cache.toolChoice }, cache };
  }

  /** Deletes the records of `tenants`, or of all tenants. The engine's reset drops their leases. */
  async clear(tenants?: readonly string[]): Promise<void> {
    const caches = [...this.entries.values()].filter(({ cache }) => tenants?.includes(cache.tenant) ?? true);
    await Promise.all(caches.map(({ cache }) => this.removeEntry(cache.id)));
  }

  /** Deletes the caches that predate another replica's reset. The engine drops their leases. */
  applyRemoteReset(reset: RemoteReset): void {
    for (const entry of this.entries.values()) {
      if (!isRevokedByReset(reset, { ...entry.cache, named: true })) continue;
      // Mark it expired, so that it stays hidden if deleting its record fails, and `sweep` retries.
      entry.cache = { ...entry.cache, expiresAtMs: Math.min(entry.cache.expiresAtMs, this.options.now()) };
      this.removeEntry(entry.cache.id).catch(() => {});
    }
  }

  /** Deletes expired caches with their KV, which no client could delete afterward. */
  sweep(): void {
    const nowMs = this.options.now();
    for (const { cache, pendingUpdate } of this.entries.values()) {
      if (cache.expiresAtMs > nowMs || pendingUpdate) continue;
      // The tiers retry a failed deletion themselves. Keeping the record helps only if a store persists it across
      // restarts.
      const deleteKv = () => this.deleteKv(cache).catch((error) => this.options.store && Promise.reject(error));
      this.removeEntry(cache.id, deleteKv).catch(() => {});
    }
  }

  /** Sets the final expiry on the lease of a prefilled cache, and stores its record. */
  private async addEntry(cache: NamedCache): Promise<NamedCache> {
    const { engine, now, store } = this.options;
    const { tenant, id, expiresAtMs } = cache;
    const byteCount = getRecordBytes(cache);
    // The lease started with the prefill, and a reset may have dropped it since.
    if (expiresAtMs <= now() || !(await engine.renewLease(tenant, id, expiresAtMs - now()))) {
      throw new RequestError('invalid_request', 'The cache expired or was reset before it had been computed.');
    }
    const tenantEntries = [...this.entries.values()].filter(
      (entry) => entry.cache.tenant === tenant && entry.cache.expiresAtMs > now(),
    );
    const totalBytes = tenantEntries.reduce((sum, entry) => sum + entry.byteCount, byteCount);
    if (totalBytes > RECORD_BYTES_PER_TENANT) {
      const message =
        `This cache does not fit: the tenant's named caches would total ${totalBytes} bytes of text, ` +
        `and the limit is ${RECORD_BYTES_PER_TENANT}.`;
      throw new RequestError('invalid_request', message);
    }
    this.entries.set(id, { cache, byteCount, isHidden: true });
    await this.runExclusively(id, async (entry) => {
      await store?.put(id, toCacheRecord(cache)).catch((error) => {
        this.entries.delete(id);
        throw error;
      });
      entry.isHidden = false;
    });
    return cache;
  }

  private async deleteKv(cache: NamedCache): Promise<void> {
    const { engine, encodePrefix } = this.options;
    // A record without `renderings` has only its text, which the current template may reject.
    const prefixes =
      cache.renderings?.map(decodeTokens) ??
      (await encodePrefix(cache).then(
        ({ promptTokenIds }) => [promptTokenIds],
        () => [],
      ));
    await engine.deleteLeaseAndPrefix(cache.tenant, cache.id, prefixes);
  }

  /** Deletes the record last, so that a failed deletion can be retried. */
  private async removeEntry(id: string, deleteKv?: (cache: NamedCache) => Promise<unknown>): Promise<void> {
    await this.runExclusively(id, async (entry) => {
      entry.isHidden = true;
      try {
        await deleteKv?.(entry.cache);
        await this.options.store?.delete(id);
      } finally {
        entry.isHidden = false;
      }
      this.entries.delete(id);
      this.addTokenHours(this.deletedTokenHours, entry.cache);
    });
  }

  /** Runs `update` after the cache's pending updates, unless one of those deletes the cache. */
  private runExclusively<Result>(
    id: string,
    update: (entry: RegistryEntry) => Promise<Result>,
  ): Promise<Result | undefined> {
    const entry = this.entries.get(id);
    if (!entry) return Promise.resolve(undefined);
    const run = async () => (this.entries.has(id) ? update(entry) : undefined);
    const pendingUpdate = (entry.pendingUpdate?.then(run, run) ?? run()).finally(() => {
      if (entry.pendingUpdate === pendingUpdate) entry.pendingUpdate = undefined;
    });
    entry.pendingUpdate = pendingUpdate;
    return pendingUpdate;
  }

  private isVisible({ cache, isHidden }: RegistryEntry, tenant: string): boolean {
    return !isHidden && cache.tenant === tenant && cache.expiresAtMs > this.options.now();
  }

  private getTemplateTime(atMs: number): string {
    if (this.options.templateDate) return `${this.options.templateDate}T00:00:00`;
    return new Date(atMs - new Date(atMs).getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
  }

  private clampExpiry(expiresAtMs: number): number {
    return Math.min(expiresAtMs, this.options.now() + (this.options.maxRetentionMs ?? Infinity));
  }

  private addTokenHours(totals: Map<string, number>, cache: NamedCache): void {
    const hours = Math.max(0, Math.min(this.options.now(), cache.expiresAtMs) - cache.createdAtMs) / HOUR_MS;
    totals.set(cache.tenant, (totals.get(cache.tenant) ?? 0) + hours * cache.tokenCount);
  }
}

function getRecordBytes({ renderings, ...fields }: NamedCache): number {
  return Buffer.byteLength(JSON.stringify(toCacheRecord(fields)));
}

function startsWith(tokens: Int32Array, prefix: Int32Array): boolean {
  return asBuffer(tokens.subarray(0, prefix.length)).equals(asBuffer(prefix));
}
