import type { MemoryAccount } from './in-flight-response.ts';
import { ResponseStore } from './response-store.ts';
import {
  RESPONSE_CACHE_DEFAULTS,
  RESPONSE_CACHE_LAYERS,
  type ResponseCacheLayer,
  type ResponseCacheSettings,
} from './settings.ts';

const SWEEP_INTERVAL_MS = 60_000;

export interface LookupResult {
  readonly layer: ResponseCacheLayer;
  readonly isHit: boolean;
  /** The cosine similarity of a semantic hit. */
  readonly similarity?: number;
}

/** One client's options for the response caches. */
export interface LookupContext {
  /** Charged for a response that this request starts, while the response is being recorded. */
  readonly memory?: MemoryAccount;
  /** Skips the exact and semantic layers, for both reading and writing. */
  readonly bypassCache: boolean;
  readonly allowSemanticMatch: boolean;
  /** Called for each layer that is searched, before any output. */
  onLookup(result: LookupResult): void;
}

export type LookupCounts = Record<ResponseCacheLayer, { hit: number; miss: number }>;

/** The storage and counters that the idempotency, exact and semantic layers share. Each tenant has one byte budget. */
export class ResponseCaches {
  readonly lookupsByTenant = new Map<string, LookupCounts>();
  private readonly settings: ResponseCacheSettings & { readonly now?: () => number };
  private readonly storesByTenant = new Map<string, ResponseStore>();
  private readonly sweepTimer = setInterval(() => {
    for (const store of this.storesByTenant.values()) store.deleteExpired();
  }, SWEEP_INTERVAL_MS).unref();

  constructor(settings: ResponseCacheSettings & { readonly now?: () => number }) {
    this.settings = settings;
  }

  getStore(tenant: string): ResponseStore {
    const {
      responseCacheBytes: maxBytes = RESPONSE_CACHE_DEFAULTS.bytes,
      responseCacheTtlMs = RESPONSE_CACHE_DEFAULTS.ttlMs,
      maxRetentionMs = Infinity,
      now = Date.now,
    } = this.settings;
    const ttlMs = Math.min(responseCacheTtlMs, maxRetentionMs);
    return this.storesByTenant.getOrInsertComputed(tenant, () => new ResponseStore({ maxBytes, ttlMs, now }));
  }

  recordLookup(tenant: string, context: LookupContext, result: LookupResult): void {
    const counts = this.lookupsByTenant.getOrInsertComputed(tenant, createLookupCounts);
    counts[result.layer][result.isHit ? 'hit' : 'miss']++;
    context.onLookup(result);
  }

  /** Clears one tenant's responses, or all. In-flight responses still reach their clients, but are not stored. */
  reset(tenant?: string): void {
    if (tenant === undefined) this.storesByTenant.clear();
    else this.storesByTenant.delete(tenant);
  }

  getByteCount(tenant: string): number {
    return this.storesByTenant.get(tenant)?.byteCount ?? 0;
  }

  async close(): Promise<void> {
    clearInterval(this.sweepTimer);
  }
}

function createLookupCounts(): LookupCounts {
  return Object.fromEntries(RESPONSE_CACHE_LAYERS.map((layer) => [layer, { hit: 0, miss: 0 }])) as LookupCounts;
}
