import { type CacheGroups, countFullPages } from '../common/cache-groups.ts';
import type { PageCopy } from '../common/page-layout.ts';
import { deduplicatePages } from './deduplicate-pages.ts';
import { evictPage, pruneSubtree } from './eviction/evict-page.ts';
import { type EvictionPolicy, LruPolicy } from './eviction/eviction-policy.ts';
import type { AllocationRequest, CachedPages, KvAllocation, SequenceSummary } from './kv-allocation.ts';
import { gatherSlots } from './packing/gather-slots.ts';
import { type CopySource, PagePacker } from './packing/page-packer.ts';
import { PagePool } from './page-pool.ts';
import {
  getContinuation,
  type MatchResult,
  matchPrefix,
  matchPrefixInScopes,
  type ScopedMatch,
  truncateMatch,
} from './prefix-match.ts';
import { RadixTree } from './radix-tree.ts';
import { PUBLIC_SCOPE } from './scope.ts';
import type { DeletionListener } from './tracked-prefix.ts';

const NO_TOKENS: readonly number[] = [];

/** Token-exact prefix caching over one page pool and one radix tree. The engine uses it through `KvCacheManager`. */
export class PrefixCache {
  readonly pageSize: number;
  readonly cacheGroups: CacheGroups | undefined = undefined;
  readonly policy: EvictionPolicy;
  readonly pool: PagePool;
  readonly tree: RadixTree;
  readonly pageCopies: PageCopy[] = [];
  deletionListener: DeletionListener | undefined;
  /** See `RunnerLimits.canCopySlots`. */
  private readonly scratchPage: number;
  /** The live allocations, each with the tree's `clockMs` at its creation. */
  private readonly allocations = new Map<KvAllocation, number>();

  constructor(pageCount: number, pageSize: number, policy: EvictionPolicy = new LruPolicy()) {
    this.pageSize = pageSize;
    this.scratchPage = pageCount;
    this.policy = policy;
    this.pool = new PagePool(pageCount);
    this.tree = new RadixTree(this.pool, pageSize, policy);
  }

  /** Requires `RunnerLimits.canCopySlots`, and a model without cache groups. */
  enablePacking(): void {
    this.tree.packer = new PagePacker(this.tree, this.pageCopies);
  }

  /** The number of pages that are free or evictable. */
  get availablePageCount(): number {
    return Math.max(0, this.pool.pageCount - this.pool.lockedCount - this.tree.pinnedPartialPageCount);
  }

  /** The length of the longest cached prefix of `tokens`, up to `maxLength`. Has no side effects. */
  getMatchLength(scope: string | undefined, tokens: Int32Array, maxLength: number): number {
    return matchPrefixInScopes(this.tree.roots, scope, tokens, maxLength).longest?.length ?? 0;
  }

  /** The full pages that `allocate(request)` would share. Has no side effects. */
  getMatchedPages({ scope, tokens, maxMatchLength }: AllocationRequest): number[] {
    return this.getSharedPages(matchPrefixInScopes(this.tree.roots, scope, tokens, maxMatchLength));
  }

  /** The number of pinned pages that `allocate(request)` shares for as long as their leases last. */
  countPinnedMatchPages(request: AllocationRequest): number {
    return this.getMatchedPages(request).filter((page) => this.pool.isPinned(page)).length;
  }

  /** The number of additional available pages that `allocate` needs in order to succeed. Has no side effects. */
  getMissingPageCount(request: AllocationRequest, headroomPageCount: number): number {
    return this.countMissingPages(request.tokenCount, headroomPageCount, this.getMatchedPages(request));
  }

  /**
   * Matches the longest cached prefix, references its pages and allocates the rest, evicting as needed. Returns
   * undefined, with no side effects, unless `headroomPageCount` pages would remain available afterwards.
   */
  allocate(request: AllocationRequest, headroomPageCount = 0): KvAllocation | undefined {
    const { scope, tokens, tokenCount, maxMatchLength } = request;
    const scopedMatch = matchPrefixInScopes(this.tree.roots, scope, tokens, maxMatchLength);
    const pages = this.getSharedPages(scopedMatch);
    if (this.countMissingPages(tokenCount, headroomPageCount, pages) > 0) return undefined;
    const allocation = this.createAllocation(request, scopedMatch, pages);
    this.growAllocation(allocation, tokenCount);
    return allocation;
  }

  /**
   * Extends `allocation` to `tokenCount` tokens, evicting as needed. Returns false, with no side effects, on failure.
   */
  growAllocation(allocation: KvAllocation, tokenCount: number): boolean {
    const { pages } = allocation;
    if (tokenCount <= pages.length * this.pageSize) return true;
    if (countFullPages(this, tokenCount) - pages.length > this.availablePageCount) return false;
    while (pages.length * this.pageSize < tokenCount) pages.push(this.allocatePage());
    return true;
  }

  /** Frees the last `pageCount` pages of `allocation`, which must not contain KV yet. */
  shrinkAllocation(allocation: KvAllocation, pageCount: number): void {
    for (const page of allocation.pages.splice(allocation.pages.length - pageCount)) this.pool.release(page);
  }

  /** The pending copies. The caller must execute them in order, before it reads or writes any page. */
  takePageCopies(): PageCopy[] {
    return this.pageCopies.splice(0);
  }

  /** Records that the first `length` tokens have KV, and inserts that prefix into the tree for reuse. */
  commit(allocation: KvAllocation, tokens: Int32Array, length: number): void {
    const { pageSize } = this;
    // Within one page, an insertion changes only the leaf's tokens.
    const isDeferred =
      allocation.deferredTokens === tokens && length < pageSize * Math.ceil(allocation.length / pageSize);
    if (!isDeferred && allocation.scope !== undefined) {
      const match = this.matchAllocation(allocation, tokens, length);
      deduplicatePages(this.tree, allocation, tokens, length, match);
      if (match.length < length)
        this.tree.insert(match, tokens, length, allocation.pages).deferAppends(allocation, tokens);
    }
    if (length - (length % pageSize) > allocation.length) allocation.onPageFilled?.();
    allocation.length = length;
  }

  /** Releases the pages of `allocation`. Its committed tokens stay cached. */
  free(allocation: KvAllocation, tokens: Int32Array, summary?: SequenceSummary): void {
    const { scope, length } = allocation;
    const startedMs = this.allocations.get(allocation);
    if (startedMs === undefined) throw new Error(`Double free of a KV allocation: length=${length}`);
    if (scope !== undefined) {
      const finished = {
        scope,
        tokens,
        length,
        startedMs,
        finishedMs: this.tree.clockMs,
        requestId: summary?.requestId,
        promptLength: summary?.promptLength ?? length,
        outputTokenCount: summary?.outputTokenCount ?? 0,
        endReason: summary?.endReason ?? 'finished',
      };
      const splitPositions = this.policy.onRequestFinished?.(finished) ?? [];
      const match = this.matchAllocation(allocation, tokens, length);
      this.tree.packer?.queue.addBranch(match, allocation.pages);
      this.tree.touchPath(match, splitPositions);
    }
    this.release(allocation);
  }

  /** Up to `maxTokenCount` cached tokens that follow the first `length` tokens in the scope of `allocation`. */
  getContinuation(
    allocation: KvAllocation,
    tokens: Int32Array,
    length: number,
    maxTokenCount: number,
  ): readonly number[] {
    // An allocation with `deferredTokens` ends at the end of a leaf.
    if (allocation.deferredTokens || allocation.scope === undefined) return NO_TOKENS;
    const match = this.matchAllocation(allocation, tokens, length);
    return match.length === length ? getContinuation(match, maxTokenCount) : NO_TOKENS;
  }

  /**
   * The page that contains position `length - 1` of `tokens`, or undefined if that prefix is not cached in `scope`. It
   * has its KV after the pending copies. For a packed block it is the scratch page, which must be read at once.
   */
  findLastPage(scope: string, tokens: Int32Array, length: number): number | undefined {
    const match = matchPrefix(this.tree.getRoot(scope), 0, tokens, length);
    if (match.length < length) return undefined;
    const { tree, pageSize, scratchPage } = this;
    const slotCount = length % pageSize || pageSize;
    const page =
      slotCount < pageSize ? tree.getPartialPage(match) : tree.getFullPages(match, length / pageSize - 1)[0]!;
    if (!tree.packer?.isPacked(page)) return page;
    for (const source of tree.packer.locateSlots(match.node, page, slotCount)) {
      this.pageCopies.push({ ...source, to: scratchPage });
    }
    return scratchPage;
  }

  /**
   * The longest cached prefix of `tokens` in `scope`, up to `maxLength`, and its pages from `firstIndex` on.
   * It ends before a packed block. `allocation`, a live one with these tokens, saves matching them from the root.
   */
  findPages(
    scope: string,
    tokens: Int32Array,
    firstIndex: number,
    maxLength: number,
    allocation?: KvAllocation,
  ): CachedPages {
    let match =
      allocation?.scope === scope
        ? this.matchAllocation(allocation, tokens, maxLength)
        : matchPrefix(this.tree.getRoot(scope), 0, tokens, maxLength);
    if (match.length > maxLength) match = truncateMatch(match, maxLength);
    const pages = this.tree.getFullPages(match, firstIndex);
    if (match.length % this.pageSize !== 0) pages.push(this.tree.getPartialPage(match));
    const packedIndex = pages.findIndex((page) => this.tree.packer?.isPacked(page));
    if (packedIndex < 0) return { pages, length: match.length };
    return { pages: pages.slice(0, packedIndex), length: (firstIndex + packedIndex) * this.pageSize };
  }

  /** Takes `pageCount` available pages out of use, evicting as needed, until each is passed to `pool.release`. */
  withholdPages(pageCount: number): number[] {
    return Array.from({ length: pageCount }, () => {
      evictPage(this.tree);
      return this.pool.allocate();
    });
  }

  /** Deletes the evictable prefixes that were last accessed at or before `cutoffMs`. */
  expire(cutoffMs: number): void {
    this.policy.expire?.(cutoffMs);
    this.deletionListener?.(({ createdMs }) => createdMs <= cutoffMs);
    for (const root of [...this.tree.roots.values()])
      pruneSubtree(this.tree, root, (node) => node.lastAccessMs <= cutoffMs);
  }

  /** Deletes scopes, which must have no pins. Allocations in them keep their pages, and insert no more prefixes. */
  deleteScopes(matchesScope: (scope: string) => boolean): void {
    this.policy.deleteScopes?.(matchesScope);
    this.deletionListener?.(({ scope }) => matchesScope(scope));
    for (const allocation of this.allocations.keys()) {
      if (allocation.scope !== undefined && matchesScope(allocation.scope)) allocation.scope = undefined;
    }
    for (const scope of this.tree.roots.keys()) {
      if (scope !== PUBLIC_SCOPE && matchesScope(scope)) this.tree.deleteScope(scope);
    }
    if (matchesScope(PUBLIC_SCOPE)) this.tree.deleteScope(PUBLIC_SCOPE);
  }

  /** Starts from the last page of `allocation` that is in the tree, so the cost does not grow with its length. */
  matchAllocation(allocation: KvAllocation, tokens: Int32Array, maxLength: number): MatchResult {
    for (let index = Math.ceil(allocation.length / this.pageSize) - 1; index >= 0; index--) {
      const owner = this.tree.pageOwners[allocation.pages[index]!];
      if (owner && owner.scope === allocation.scope) {
        return matchPrefix(owner, Math.min(allocation.length, (index + 1) * this.pageSize), tokens, maxLength);
      }
    }
    return matchPrefix(this.tree.getRoot(allocation.scope!), 0, tokens, maxLength);
  }

  /** References the matched `pages`, and makes the page in which the match ends writable. */
  protected createAllocation(
    { scope, tokens, maxMatchLength }: AllocationRequest,
    scopedMatch = matchPrefixInScopes(this.tree.roots, scope, tokens, maxMatchLength),
    pages = this.getSharedPages(scopedMatch),
  ): KvAllocation {
    const match = scopedMatch.longest;
    for (const page of pages) this.pool.retain(page);
    for (let node = match?.node; node; node = node.parent) node.reuseCount++;
    if (match && match.length < Math.min(match.node.end, maxMatchLength)) match.node.partialMatchCount++;
    if (match && match.length % this.pageSize !== 0) pages.push(this.getWritablePage(match, match === scopedMatch.own));
    this.unpackPages(pages);
    const allocation = {
      scope,
      pages,
      length: match?.length ?? 0,
      groups: undefined,
      deferredTokens: undefined,
      onPageFilled: undefined,
    };
    this.allocations.set(allocation, this.tree.clockMs);
    return allocation;
  }

  protected release(allocation: KvAllocation): void {
    this.allocations.delete(allocation);
    for (const page of allocation.pages) this.pool.release(page);
  }

  protected countMissingPages(tokenCount: number, extraPageCount: number, sharedPages: readonly number[]): number {
    let lockedCount = 0;
    for (const page of sharedPages) if (this.pool.isReferenced(page) || this.pool.isPinned(page)) lockedCount++;
    const requiredCount = countFullPages(this, tokenCount - lockedCount * this.pageSize) + extraPageCount;
    return Math.max(0, requiredCount - this.availablePageCount);
  }

  /**
   * Prefers the pages of the own scope, because the path that the allocation commits makes those unevictable anyway.
   */
  private getSharedPages({ own, longest }: ScopedMatch): number[] {
    const pages = own ? this.tree.getFullPages(own, 0) : [];
    return longest && longest !== own ? pages.concat(this.tree.getFullPages(longest, pages.length)) : pages;
  }

  /** Replaces the placeholders of packed blocks in `pages`. Their references keep them from being evicted meanwhile. */
  private unpackPages(pages: number[]): void {
    const { packer } = this.tree;
    for (let index = 0; packer && index < pages.length; index++) {
      const placeholder = pages[index]!;
      if (!packer.isPacked(placeholder)) continue;
      pages[index] = packer.unpackBlock(placeholder, (sources) => this.copyToNewPage(sources, this.pageSize));
      this.pool.release(placeholder);
    }
  }

  /** Copy-on-write for a match that ends inside a page. The unreferenced last page of a leaf is extended in place. */
  protected getWritablePage(match: MatchResult, isOwnScope: boolean): number {
    const from = this.tree.getPartialPage(match);
    const slotCount = match.length % this.pageSize;
    const { packer } = this.tree;
    if (packer?.isPacked(from)) return this.copyToNewPage(packer.locateSlots(match.node, from, slotCount), slotCount);
    const isLeafEnd = !match.node.children && match.length === match.node.end;
    if (isOwnScope && isLeafEnd && this.tree.pageOwners[from] === match.node && !this.pool.isReferenced(from)) {
      this.pool.retain(from);
      return from;
    }
    return this.copyToNewPage([{ from }], slotCount);
  }

  private copyToNewPage(sources: readonly CopySource[], slotCount: number): number {
    return gatherSlots(this.pageCopies, this.scratchPage, sources, slotCount, () => this.allocatePage());
  }

  protected allocatePage(): number {
    evictPage(this.tree);
    return this.pool.allocate();
  }
}
