import { createHash } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { type Coroutine, mapInSlices, runInSlices } from '../../common/threads/time-slices.ts';
import type { LeaseRequest } from '../../engine/engine.ts';
import type { CacheNamespace } from '../generation.ts';
import { type CacheUsageCounter, countCacheWrites, EMPTY_CACHE_USAGE } from './cache-usage.ts';
import type { VendorRules } from './vendor-rules.ts';

const MAX_ENTRIES_PER_TENANT = 200_000;

interface VendorCacheEntry {
  readonly ttlMs: number;
  readonly expiresAtMs: number;
}

export interface PromptWithBreakpoints {
  readonly promptTokenIds: Int32Array;
  readonly breakpoints: readonly LeaseRequest[];
  /** Token positions, as are `blockEnds`, which are sorted. */
  readonly lookupPositions: readonly number[];
  readonly blockEnds: readonly number[];
}

/** Emulates a vendor's prompt cache for `--usage vendor`. It stores only hashes, and does not affect actual reuse. */
export class VendorUsageEmulator {
  private readonly now: () => number;
  private readonly entriesByTenant = new Map<string, LRUCache<string, VendorCacheEntry>>();

  constructor(now: () => number) {
    this.now = now;
  }

  /**
   * Looks up entries now, and writes them when the prompt is scheduled. Concurrent cold requests therefore each count a
   * write, as they do at the vendors.
   */
  async createUsageCounter(
    rules: VendorRules,
    prompt: PromptWithBreakpoints,
    { tenant = '', cacheScope = '' }: CacheNamespace,
  ): Promise<CacheUsageCounter> {
    const entries = this.entriesByTenant.getOrInsertComputed(
      tenant,
      () => new LRUCache({ maxSize: MAX_ENTRIES_PER_TENANT, sizeCalculation: () => 1 }),
    );
    const writes = listWrittenEntries(rules, prompt).filter(({ tokenCount }) => tokenCount >= rules.minTokens);
    const searchedLengths = writes.flatMap(({ tokenCount }) => [
      tokenCount,
      ...getLookbackPositions(tokenCount, rules, prompt),
    ]);
    const lengths = [...searchedLengths, ...prompt.lookupPositions];
    const keys = await runInSlices(hashPrefixes([rules.name, cacheScope], prompt.promptTokenIds, lengths));
    const findLiveEntry = (tokenCount: number) => {
      const entry = entries.get(keys.get(tokenCount)!);
      return entry && entry.expiresAtMs > this.now() ? { tokenCount, ttlMs: entry.ttlMs } : undefined;
    };
    const hit = (await mapInSlices(keys.keys(), findLiveEntry)).findLast(Boolean);
    const cachedTokens = hit?.tokenCount ?? 0;
    return () => {
      for (const { tokenCount, ttlMs: requestedTtlMs } of hit ? [hit, ...writes] : writes) {
        // An entry that was read is not billed as a write, so it keeps its TTL.
        const ttlMs = (!rules.automatic && findLiveEntry(tokenCount)?.ttlMs) || requestedTtlMs;
        const expiresAtMs = Math.max(this.now() + ttlMs, entries.get(keys.get(tokenCount)!)?.expiresAtMs ?? 0);
        entries.set(keys.get(tokenCount)!, { ttlMs, expiresAtMs });
      }
      return { ...(rules.automatic ? EMPTY_CACHE_USAGE : countCacheWrites(cachedTokens, writes)), cachedTokens };
    };
  }

  /** Clears the entries of `tenant`, or of all tenants. */
  clear(tenant?: string): void {
    if (tenant === undefined) this.entriesByTenant.clear();
    else this.entriesByTenant.delete(tenant);
  }
}

function listWrittenEntries(
  { automatic }: VendorRules,
  { promptTokenIds, breakpoints }: PromptWithBreakpoints,
): readonly LeaseRequest[] {
  if (!automatic) return breakpoints;
  const { incrementTokens, ttlMs } = automatic;
  const length = Math.floor(promptTokenIds.length / incrementTokens);
  return Array.from({ length }, (_, index) => ({ tokenCount: (index + 1) * incrementTokens, ttlMs }));
}

function getLookbackPositions(
  tokenCount: number,
  { lookbackBlocks }: VendorRules,
  { blockEnds }: PromptWithBreakpoints,
): number[] {
  return lookbackBlocks ? blockEnds.filter((end) => end < tokenCount).slice(-lookbackBlocks) : [];
}

/** Returns the hash of each prefix by its length, in ascending order. */
function* hashPrefixes(
  scope: readonly string[],
  tokens: Int32Array,
  lengths: readonly number[],
): Coroutine<Map<number, string>> {
  const hash = createHash('sha256').update(JSON.stringify(scope));
  const keys = new Map<number, string>();
  let start = 0;
  for (const end of new Int32Array(lengths).sort()) {
    if (keys.has(end)) continue;
    keys.set(end, hash.update(tokens.subarray(start, end)).copy().digest('base64'));
    start = end;
    yield;
  }
  return keys;
}
