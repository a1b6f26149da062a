import type { PageCopy } from '../../common/page-layout.ts';
import type { KvAllocation, SequenceSummary } from '../kv-allocation.ts';
import type { KvCacheManager } from '../kv-cache-manager.ts';
import type { Prefix } from '../offload/protocol.ts';
import { createPrefixCopy } from './prefix-copy.ts';

export interface HostSaveRequest extends Prefix {
  /** The sequence's allocation in the pool. It must be live until `summary` is set. */
  readonly allocation: KvAllocation;
  /** Whether a deletion covers the sequence, which must then add nothing. */
  readonly isDeleted?: () => boolean;
}

/**
 * Adds one sequence to a tier's index while it runs, and after it has ended. Its allocation there follows the one in the
 * pool, so the tier's eviction policy sees each sequence once, and keeps its pages until it ends.
 */
export class HostSave {
  readonly scope: string;
  readonly isDeleted: (() => boolean) | undefined;
  /** Set when the sequence has ended. The save is closed after its next `update`. */
  summary: SequenceSummary | undefined;
  private readonly pool: KvCacheManager;
  private readonly cache: KvCacheManager;
  private readonly poolAllocation: KvAllocation;
  tokens: Int32Array;
  private allocation: KvAllocation | undefined;
  /** The lengths to save, in ascending order. With cache groups, each has a checkpoint. */
  private positions: number[] = [];

  /** `tokens` are those that the sequence has at its admission. */
  constructor(pool: KvCacheManager, cache: KvCacheManager, { scope, tokens, allocation, isDeleted }: HostSaveRequest) {
    this.pool = pool;
    this.cache = cache;
    this.poolAllocation = allocation;
    this.isDeleted = isDeleted;
    this.scope = scope;
    this.tokens = tokens;
  }

  get hasPendingPositions(): boolean {
    return this.positions.length > 0;
  }

  /** `tokens` must extend the sequence's earlier tokens. */
  addPositions(tokens: Int32Array, positions: readonly number[]): void {
    if (tokens.length > this.tokens.length) this.tokens = tokens;
    if (this.cache.cacheGroups) {
      for (const position of positions) if (position > (this.positions.at(-1) ?? 0)) this.positions.push(position);
    } else {
      this.positions = positions.slice(-1);
    }
  }

  /** References the tier's pages of the sequence, and adds the pending positions. `onCopy` gets each new page's source. */
  update(onCopy: (copy: PageCopy) => void): void {
    this.allocation ??= this.allocateCachedPrefix(this.tokens.length);
    if (this.positions.length === 0) return;
    for (const position of this.positions.splice(0)) if (this.allocation) this.savePosition(position, onCopy);
  }

  /** Releases the tier's pages. A later `update` continues the save. */
  close(): void {
    if (this.allocation) this.cache.free(this.allocation, this.tokens, this.summary);
    this.allocation = undefined;
  }

  /** Does nothing if the tier already has `position`, or has no room for it. */
  private savePosition(position: number, onCopy: (copy: PageCopy) => void): void {
    const { pool, cache, scope, tokens } = this;
    const { length } = this.allocation!;
    if (!cache.cacheGroups && position <= length) return;
    const matchLength = cache.cacheGroups
      ? cache.getMatchLength(scope, tokens, position)
      : cache.findPages(scope, tokens, Math.floor(length / cache.pageSize), position, this.allocation).length;
    if (matchLength - length >= cache.pageSize || (position <= length && matchLength < position))
      this.moveAllocation(position);
    if (matchLength === position || this.allocation!.length >= position) return;
    const prefix = { scope, tokens: tokens.subarray(0, position) };
    const sourceAllocation = this.summary ? undefined : this.poolAllocation;
    const copy = createPrefixCopy({
      source: pool,
      target: cache,
      allocation: this.allocation!,
      sourceAllocation,
      prefix,
    });
    const batch = copy.takeBatch(Infinity);
    batch?.copies.forEach(onCopy);
    batch?.commit();
  }

  /** Moves past what other sequences have saved, or back to before a checkpoint that the tier lacks. */
  private moveAllocation(maxLength: number): void {
    const allocation = this.allocateCachedPrefix(maxLength);
    if (!allocation) return;
    // Without a scope, freeing records no access. The longer allocation will record it.
    if (allocation.length > this.allocation!.length) this.allocation!.scope = undefined;
    this.close();
    this.allocation = allocation;
  }

  private allocateCachedPrefix(maxLength: number): KvAllocation | undefined {
    const { cache, scope, tokens } = this;
    const matchLength = cache.getMatchLength(scope, tokens, maxLength);
    const length = cache.cacheGroups ? matchLength : matchLength - (matchLength % cache.pageSize);
    const allocation = cache.allocate({ scope, tokens, tokenCount: length, maxMatchLength: length });
    // Pages are not copied within the tier. A partial page is filled from the pool instead.
    cache.takePageCopies();
    return allocation;
  }
}
