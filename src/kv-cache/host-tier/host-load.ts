import type { KvAllocation } from '../kv-allocation.ts';
import type { KvCacheManager } from '../kv-cache-manager.ts';
import type { Prefix } from '../offload/protocol.ts';
import { type CopyBatch, createPrefixCopy, type PrefixCopy } from './prefix-copy.ts';

export interface HostLoadRequest extends Prefix {
  /** In the pool, with pages for all of `tokens`. */
  readonly allocation: KvAllocation;
  /** A shorter load is not started. */
  readonly minTokenCount: number;
  /** Called once. The pool has `tokenCount` more tokens, which may be fewer than planned. */
  onLoaded(tokenCount: number): void;
}

/** The lengths up to which `cache` can extend `allocation`, in ascending order. */
export function listLoadPositions(cache: KvCacheManager, { scope, tokens, allocation }: HostLoadRequest): number[] {
  const { length, groups } = allocation;
  // A state cannot be rewound, so a load passes a lease only after loading the checkpoint there.
  const leasePositions = groups?.plan.leasePositions.filter((stop) => stop > length && stop < tokens.length) ?? [];
  const positions: number[] = [];
  for (const stop of [...leasePositions.sort((first, second) => first - second), tokens.length]) {
    const position = cache.getMatchLength(scope, tokens, stop);
    if (position > (positions.at(-1) ?? length)) positions.push(position);
    if (position < stop) break;
  }
  return positions;
}

/** Copies a prefix from the host tier to the pool. Pages are committed once they have arrived, so no step waits for them. */
export class HostLoad {
  isFinished = false;
  private readonly pool: KvCacheManager;
  private readonly cache: KvCacheManager;
  readonly request: HostLoadRequest;
  private readonly positions: number[];
  private readonly startLength: number;
  private copy: PrefixCopy | undefined;
  private pendingBatchCount = 0;

  constructor(pool: KvCacheManager, cache: KvCacheManager, request: HostLoadRequest, positions: number[]) {
    this.pool = pool;
    this.cache = cache;
    this.request = request;
    this.positions = positions;
    this.startLength = request.allocation.length;
  }

  /** The caller starts the batch's copies at once, and calls `completeBatch` when they have ended. */
  takeBatch(maxPageCount: number): CopyBatch | undefined {
    const { scope, tokens, allocation } = this.request;
    // The next position starts from the committed one.
    if (!this.copy && this.pendingBatchCount > 0) return undefined;
    const prefix = { scope, tokens: tokens.subarray(0, this.positions[0]) };
    this.copy ??= createPrefixCopy({ source: this.cache, target: this.pool, allocation, prefix });
    const batch = this.copy.takeBatch(maxPageCount);
    if (batch) this.pendingBatchCount++;
    if (!batch || this.copy.isExhausted) {
      this.positions.splice(0, batch ? 1 : Infinity);
      this.copy = undefined;
    }
    this.finishIfDone();
    return batch;
  }

  completeBatch(batch: CopyBatch): void {
    if (this.isFinished) return;
    this.pendingBatchCount--;
    if (!batch.commit()) this.positions.length = 0;
    this.finishIfDone();
  }

  /** Ends the load with the pages that have been committed so far. */
  finish(): void {
    if (this.isFinished) return;
    this.isFinished = true;
    this.request.onLoaded(this.request.allocation.length - this.startLength);
  }

  private finishIfDone(): void {
    if (this.positions.length === 0 && this.pendingBatchCount === 0) this.finish();
  }
}
