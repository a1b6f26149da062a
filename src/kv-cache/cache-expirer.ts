import type { DormantLeases } from './leases/dormant-leases.ts';
import type { LeaseRegistry } from './leases/lease-registry.ts';
import { getSweepIntervalMs } from './offload/tier.ts';
import type { PrefixCache } from './prefix-cache.ts';

/** The wall clock can jump, so an idle engine checks for expiry at least this often. */
const MAX_DELAY_MS = 60_000;

/** Releases expired leases, and deletes each prefix before it has been unused for `maxRetentionMs`. */
export class CacheExpirer {
  private readonly cache: PrefixCache;
  private readonly leases: LeaseRegistry;
  private readonly dormantLeases: DormantLeases;
  private readonly maxRetentionMs: number | undefined;
  private nextSweepMs = 0;

  constructor(cache: PrefixCache, leases: LeaseRegistry, dormantLeases: DormantLeases, maxRetentionMs?: number) {
    this.cache = cache;
    this.leases = leases;
    this.dormantLeases = dormantLeases;
    this.maxRetentionMs = maxRetentionMs;
  }

  /** The delay until `expire` is next due, or undefined if nothing can expire. */
  getDelayMs(nowMs: number): number | undefined {
    const needsSweep = this.maxRetentionMs !== undefined && this.cache.tree.roots.size > 0;
    const sweepMs = needsSweep ? this.nextSweepMs : Infinity;
    const dueMs = Math.min(this.leases.nextExpiryMs, this.dormantLeases.nextExpiryMs, sweepMs);
    return dueMs === Infinity ? undefined : Math.max(0, Math.min(dueMs - nowMs, MAX_DELAY_MS));
  }

  expire(nowMs: number): void {
    this.leases.expire(nowMs);
    this.dormantLeases.expire(nowMs);
    this.cache.tree.clockMs = nowMs;
    if (this.maxRetentionMs === undefined || nowMs < this.nextSweepMs) return;
    this.nextSweepMs = nowMs + getSweepIntervalMs(this.maxRetentionMs);
    this.cache.expire(this.nextSweepMs - this.maxRetentionMs);
  }
}
