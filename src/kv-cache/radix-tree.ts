import { viewPackedLogprobs } from '../common/packed-logprobs.ts';
import { splitRadixNode } from '../common/radix.ts';
import { splitLogprobs } from './cached-logprobs.ts';
import type { CheckpointStore } from './checkpoints/checkpoint-store.ts';
import type { EvictionPolicy } from './eviction/eviction-policy.ts';
import { PrefixReservations } from './eviction/prefix-reservations.ts';
import type { KvEventLog } from './kv-event-log.ts';
import type { PagePacker } from './packing/page-packer.ts';
import type { PagePool } from './page-pool.ts';
import type { MatchResult } from './prefix-match.ts';
import { RadixNode } from './radix-node.ts';
import { PUBLIC_SCOPE } from './scope.ts';

/**
 * The cached prefixes of every scope, and the pages with their KV. Each page has one owner: a node that ends inside a
 * page uses a descendant's page, which starts with the same tokens. A path therefore depends only on the pages that a
 * sequence on it reads, and every page that is neither referenced nor pinned can be evicted.
 *
 * Nodes of other scopes may list full public pages, but `PUBLIC_SCOPE` owns those, and it is never evicted.
 */
export class RadixTree {
  readonly pool: PagePool;
  readonly pageSize: number;
  readonly policy: EvictionPolicy;
  readonly roots = new Map<string, RadixNode>();
  readonly reservations = new PrefixReservations(this);
  /** Indexed by page number. */
  readonly pageOwners: (RadixNode | undefined)[];
  evictedTokens = 0;
  /** The full pages that are pinned in the pool, plus `pinnedPartialPageCount` and the pinned checkpoints' pages. */
  pinnedPageCount = 0;
  /** One per pinned path that ends inside a page. It is only a count, because the page changes with the descendants. */
  pinnedPartialPageCount = 0;
  /** The time source of `lastAccessMs` and of the eviction policy. `CacheExpirer` advances it. */
  clockMs = 0;
  /** Undefined until a client subscribes to page events. */
  eventLog: KvEventLog | undefined;
  /** Undefined unless the model has cache groups. */
  checkpoints: CheckpointStore | undefined;
  /** Undefined unless the runner can copy slots. */
  packer: PagePacker | undefined;
  /** True in a model without full attention. Placeholder pages have no memory, so pinning them costs nothing. */
  hasPlaceholderPages = false;

  constructor(pool: PagePool, pageSize: number, policy: EvictionPolicy) {
    this.pool = pool;
    this.pageSize = pageSize;
    this.policy = policy;
    this.pageOwners = new Array(pool.pageCount).fill(undefined);
  }

  /** A root is in `roots` only while it has children, so empty scopes use no memory. */
  getRoot(scope: string): RadixNode {
    return this.roots.get(scope) ?? new RadixNode(scope, undefined, 0, [], []);
  }

  /** False once `node` has been evicted or deleted. */
  hasNode(node: RadixNode): boolean {
    let ancestor = node;
    while (ancestor.parent?.children?.get(ancestor.tokens[0]!) === ancestor) ancestor = ancestor.parent!;
    return ancestor === this.roots.get(node.scope);
  }

  isPublicPage(page: number): boolean {
    return this.pageOwners[page]?.scope === PUBLIC_SCOPE;
  }

  /** The full pages of `match`, starting at page index `firstIndex`. */
  getFullPages(match: MatchResult, firstIndex: number): number[] {
    const pages: number[] = [];
    let node = match.node;
    for (let index = this.getPageIndex(match.length) - 1; index >= firstIndex; index--) {
      while (this.getPageIndex(node.start) > index) node = node.parent!;
      pages.push(node.pages[index - this.getPageIndex(node.start)]!);
    }
    return pages.reverse();
  }

  /** A page that starts with the tokens between the last page boundary and the end of `match`. */
  getPartialPage(match: MatchResult): number {
    const index = this.getPageIndex(match.length);
    let node = match.node;
    while (index - this.getPageIndex(node.start) >= node.pages.length) node = node.mostRecentChild!;
    return node.pages[index - this.getPageIndex(node.start)]!;
  }

  /** The position at which the block of `page`, one of the pages of `owner`, starts. */
  getBlockStart(owner: RadixNode, page: number): number {
    return (this.getPageIndex(owner.start) + owner.pages.lastIndexOf(page)) * this.pageSize;
  }

  /** Puts `newPage`, which has the same KV, in the position of `page`. The caller disposes of `page`. */
  replacePage(page: number, newPage: number): void {
    const { pool, pageOwners } = this;
    const owner = pageOwners[page]!;
    const index = owner.pages.lastIndexOf(page);
    owner.pages[index] = newPage;
    pageOwners[page] = undefined;
    pageOwners[newPage] = owner;
    pool.markCached(newPage);
    if (pool.isPinned(page)) {
      pool.setPinned(page, false);
      pool.setPinned(newPage, true);
    }
    const isFull = this.getPageIndex(owner.start) + index < this.getPageIndex(owner.end);
    if (isFull) this.eventLog?.recordMove(owner.scope, page, newPage);
  }

  /** Inserts `tokens` from the end of their longest `match` to `end`. `pages` is their page table. Returns the leaf. */
  insert(match: MatchResult, tokens: Int32Array, end: number, pages: readonly number[]): RadixNode {
    let leaf = this.splitAt(match);
    if (leaf.children || !leaf.parent || leaf.isPinned) {
      const parent = leaf;
      if (!parent.children && parent.end % this.pageSize !== 0) this.releasePage(parent, parent.pages.pop()!);
      if (!parent.parent) this.roots.set(parent.scope, parent);
      leaf = new RadixNode(parent.scope, parent, match.length, [tokens[match.length]!], []);
      parent.addChild(leaf);
    } else if (leaf.end % this.pageSize !== 0 && leaf.pages.at(-1) !== pages[this.getPageIndex(leaf.end)]) {
      this.releasePage(leaf, leaf.pages.pop()!);
    }
    for (let position = leaf.end; position < end; position++) leaf.tokens.push(tokens[position]!);
    for (let index = this.getPageIndex(leaf.start) + leaf.pages.length; index * this.pageSize < end; index++) {
      this.assignPage(leaf, pages[index]!);
    }
    this.eventLog?.recordInsertion(leaf, match.length);
    return leaf;
  }

  /** Records an access to exactly the matched prefix, after splitting its path at `splitPositions`. */
  touchPath(match: MatchResult, splitPositions: readonly number[]): void {
    for (let node = this.splitAt(match); node.parent; node = node.parent) {
      const splitPosition = splitPositions.findLast((position) => position < node.end) ?? 0;
      if (splitPosition > node.start) this.splitAt({ node, length: splitPosition });
      this.policy.touch(node);
      node.lastAccessMs = this.clockMs;
      node.lastCheckpointTick = this.checkpoints?.tick ?? 0;
      node.parent.mostRecentChild = node;
    }
  }

  /** Protects the matched prefix from eviction until `unpin` is called with the returned node. Pins are counted. */
  pin(match: MatchResult): RadixNode {
    const node = this.splitAt(match);
    this.changePinCount(node, 1);
    return node;
  }

  unpin(node: RadixNode): void {
    this.changePinCount(node, -1);
  }

  /** Removes the last page of `leaf` with its tokens, and `leaf` itself if it becomes empty. */
  removeLastPage(leaf: RadixNode): void {
    this.eventLog?.recordEviction(leaf);
    const page = leaf.pages.pop()!;
    const retainedLength = Math.max(0, this.getPageIndex(leaf.end - 1) * this.pageSize - leaf.start);
    this.checkpoints?.deleteAfter(leaf, leaf.start + retainedLength);
    if (!this.isPublicPage(page)) this.evictedTokens += leaf.tokens.length - retainedLength;
    if (retainedLength > 0) {
      leaf.tokens.length = retainedLength;
      leaf.logprobs &&= viewPackedLogprobs(leaf.logprobs, 0, retainedLength);
      this.releasePage(leaf, page);
      return;
    }
    const parent = leaf.parent!;
    this.policy.remove(leaf);
    parent.removeChild(leaf);
    // A parent that ends inside this page becomes its owner when its last child is removed.
    if (!parent.children && parent.end % this.pageSize !== 0) {
      this.assignPage(parent, page);
      this.pool.listener?.onPageEvicted?.(page);
      this.packer?.onPageInherited(leaf, page);
    } else {
      this.releasePage(leaf, page);
    }
    if (parent.children) return;
    if (parent.parent) this.policy.markEvictable(parent);
    else this.roots.delete(parent.scope);
  }

  /** `scope` must have no pins. `PUBLIC_SCOPE` may be deleted only after all other scopes. */
  deleteScope(scope: string): void {
    const nodes = [this.getRoot(scope)];
    this.roots.delete(scope);
    this.eventLog?.recordScopeDeletion(scope);
    for (const node of nodes) {
      this.policy.remove(node);
      this.checkpoints?.deleteAfter(node, 0);
      for (const page of node.pages) this.releasePage(node, page);
      for (const child of node.children?.values() ?? []) nodes.push(child);
    }
  }

  /** Also updates the pages and the counts of each ancestor whose `isPinned` changes. */
  private changePinCount(target: RadixNode, delta: 1 | -1): void {
    let childDelta = 0;
    for (let node: RadixNode | undefined = target; node; node = node.parent) {
      const wasPinned = node.isPinned;
      const hadPartialPage = this.countsAsPinnedPartialPage(node);
      if (node === target) node.pinCount += delta;
      node.pinnedChildCount += childDelta;
      const partialPageDelta = Number(this.countsAsPinnedPartialPage(node)) - Number(hadPartialPage);
      this.pinnedPartialPageCount += partialPageDelta;
      this.pinnedPageCount += partialPageDelta;
      childDelta = Number(node.isPinned) - Number(wasPinned);
      if (childDelta === 0) return;
      for (const page of node.pages.slice(0, this.getPageIndex(node.end) - this.getPageIndex(node.start))) {
        if (this.hasPlaceholderPages || this.isForeignPublicPage(node, page)) continue;
        this.pool.setPinned(page, node.isPinned);
        this.pinnedPageCount += childDelta;
      }
      if (!node.isPinned && !node.children) this.policy.markEvictable(node);
    }
  }

  /**
   * Whether a pinned path ends at `node`, inside a page or on a public page. Without the second case, unpinning a path
   * that ends on a public page could expose a shorter pin's partial page, and so increase `pinnedPageCount`.
   */
  private countsAsPinnedPartialPage(node: RadixNode): boolean {
    if (node.pinCount === 0 || node.pinnedChildCount > 0 || this.hasPlaceholderPages) return false;
    return node.end % this.pageSize !== 0 || this.isForeignPublicPage(node, node.pages.at(-1)!);
  }

  /** Returns the node that ends at the end of the match. After a split, the existing node is the lower half. */
  private splitAt({ node, length }: MatchResult): RadixNode {
    if (length === node.end) return node;
    const upper = splitRadixNode(
      node,
      length,
      (tokens) => new RadixNode(node.scope, node.parent, node.start, tokens, []),
    );
    for (const page of node.pages.splice(0, this.getPageIndex(length) - this.getPageIndex(upper.start)))
      this.assignPage(upper, page);
    upper.pinnedChildCount = Number(node.isPinned);
    upper.reuseCount = node.reuseCount;
    node.reuseCount -= node.partialMatchCount;
    node.partialMatchCount = 0;
    upper.segment = node.segment;
    upper.lastAccessMs = node.lastAccessMs;
    upper.lastCheckpointTick = node.lastCheckpointTick;
    this.checkpoints?.moveToUpperNode(node, upper);
    this.packer?.splitExtents(upper, node);
    splitLogprobs(upper, node);
    return upper;
  }

  private isForeignPublicPage(node: RadixNode, page: number): boolean {
    return this.isPublicPage(page) && node.scope !== PUBLIC_SCOPE;
  }

  private assignPage(node: RadixNode, page: number): void {
    node.pages.push(page);
    if (this.isForeignPublicPage(node, page)) return;
    this.pageOwners[page] = node;
    this.pool.markCached(page);
  }

  private releasePage(node: RadixNode, page: number): void {
    if (this.isForeignPublicPage(node, page)) return;
    if (this.packer?.isPacked(page)) this.packer.freeBlock(node, page);
    this.pageOwners[page] = undefined;
    this.pool.markUncached(page);
    this.checkpoints?.detachWindowBlock(page);
  }

  private getPageIndex(position: number): number {
    return Math.floor(position / this.pageSize);
  }
}
