/** In lookup order. */
export const RESPONSE_CACHE_LAYERS = ['idempotency', 'exact', 'semantic'] as const;
export type ResponseCacheLayer = (typeof RESPONSE_CACHE_LAYERS)[number];

export const RESPONSE_CACHE_DEFAULTS = { bytes: 32 * 2 ** 20, ttlMs: 3_600_000, threshold: 0.92 } as const;

/** docs/response-caches.md describes each setting. */
export interface ResponseCacheSettings {
  readonly responseCache?: boolean;
  readonly semanticCache?: boolean;
  readonly semanticThreshold?: number;
  /** Per tenant, shared by the three layers. */
  readonly responseCacheBytes?: number;
  readonly responseCacheTtlMs?: number;
  readonly maxRetentionMs?: number;
  readonly embeddings?: boolean;
}
