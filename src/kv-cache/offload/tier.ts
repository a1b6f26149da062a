/** In lookup order, fastest first. */
export const TIER_NAMES = ['host', 'disk', 'remote'] as const;
export type TierName = (typeof TIER_NAMES)[number];

export const DEFAULT_DISK_CACHE_BYTES = 16 * 2 ** 30;

/** Described in docs/tiers.md. */
export interface TierConfig {
  /** 0 turns the host tier off. If absent, the device decides. */
  readonly hostCacheBytes?: number;
  readonly dataDirectory?: string;
  readonly diskCacheBytes?: number;
  readonly remoteCacheUrl?: string;
  readonly maxRetentionMs?: number;
  /** How much slower than prefill a load may be. For tests, whose models prefill almost instantly. */
  readonly loadMarginMs?: number;
}

/** Returns the interval between sweeps for state that has exceeded `retentionMs`. */
export function getSweepIntervalMs(retentionMs = Infinity): number {
  return Math.min(60_000, retentionMs / 10);
}

/** Whether pages can outlive the process, and so be read by a server with another model. */
export function hasPersistentTier({ dataDirectory, remoteCacheUrl }: TierConfig): boolean {
  return dataDirectory !== undefined || remoteCacheUrl !== undefined;
}

/**
 * A key-value store for pages outside the pool. It may evict any entry, and expires an entry that has not been accessed
 * for its retention time. Its methods may throw or hang. Buffers come from `allocateAlignedMemory`, and their lengths
 * are multiples of `IO_BLOCK_BYTES`.
 */
export interface Tier {
  readonly name: TierName;
  readonly capacityBytes: number;
  /** Absent if unknown. */
  readonly usedBytes?: number;
  /** Returns which keys are present, and refreshes their recency and TTL. `keys[0]` becomes the most recent. */
  touch(keys: readonly string[]): Promise<boolean[]>;
  /** Copies as much of the entry as fits into `target`. Returns the byte count, or 0 on a miss. */
  read(key: string, target: Uint8Array): Promise<number>;
  /** Writes an entry atomically. Its TTL is the retention time minus `ageMs`. */
  write(key: string, bytes: Uint8Array, ageMs?: number): Promise<void>;
  /** Returns the keys that start with `prefix` and contain `infix`. */
  listKeys(prefix: string, infix?: string): Promise<string[]>;
  remove(keys: readonly string[]): Promise<void>;
  /** Fails the calls in progress. */
  interrupt?(): void;
  close(): Promise<void>;
}

/**
 * Counters since start-up, except for the sizes and `pendingDeleteCount`. `/cache/overview` serializes these fields.
 */
export interface TierStats {
  readonly name: TierName;
  /** Both are undefined for the remote tier, which is shared with other replicas. */
  readonly usedBytes: number | undefined;
  readonly capacityBytes: number | undefined;
  /** Deletions that have not been applied to the tier yet. */
  readonly pendingDeleteCount: number;
  /** Prompts for which the tier loaded at least one page. */
  hits: number;
  loadedTokens: number;
  savedBytes: number;
  loadedBytes: number;
  /** Calls that failed or timed out. */
  failures: number;
  corruptEntries: number;
  /** Lookups and loads skipped because prefill was estimated to be faster. */
  declinedLoads: number;
}
