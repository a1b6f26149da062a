import type { MatchResult } from '../prefix-match.ts';
import type { RadixNode } from '../radix-node.ts';
import type { RadixTree } from '../radix-tree.ts';
import { PUBLIC_SCOPE } from '../scope.ts';

/** A longer branch fills at least two thirds of its pages, so it is never packed and a hit on it copies nothing more. */
const MAX_BRANCH_PAGES = 4;
/** A page is sparse if at most this fraction of its slots has tokens that no other branch shares. */
const MAX_SPARSE_FRACTION = 3 / 4;
/** The newest candidates, up to this fraction of the pool, wait: they may yet be continued or saved to a tier. */
const DELAYED_FRACTION = 1 / 32;
/** Up to this many children, a fork counts as new: its first child may have finished before there was a fork. */
const MAX_NEW_FORK_CHILDREN = 4;

/** Selects the pages to pack: the sparse pages of short branches, oldest first. */
export class PackingQueue {
  private readonly tree: RadixTree;
  /** A ring buffer. A page may have changed its owner since it was added, so `takePage` checks it again. */
  private readonly pages: Int32Array;
  private readonly queuedFlags: Uint8Array;
  private firstIndex = 0;
  private size = 0;

  constructor(tree: RadixTree) {
    this.tree = tree;
    this.pages = new Int32Array(tree.pool.pageCount);
    this.queuedFlags = new Uint8Array(tree.pool.pageCount);
  }

  /** Adds the sparse pages of a finished sequence, which ends at `match`, if it is short after its last fork. */
  addBranch(match: MatchResult, pages: readonly number[]): void {
    const { tree } = this;
    const minStart = match.length - MAX_BRANCH_PAGES * tree.pageSize;
    const { start, parent } = findBranchStart(match.node, minStart);
    if (start < minStart) return;
    // The page before the fork may be sparse too, because of an earlier fork.
    for (let index = Math.max(0, Math.floor(start / tree.pageSize) - 1); index < pages.length; index++) {
      const blockStart = index * tree.pageSize;
      const ownCount = Math.min(match.length, blockStart + tree.pageSize) - Math.max(start, blockStart);
      if (ownCount <= MAX_SPARSE_FRACTION * tree.pageSize) this.addPage(pages[index]!);
    }
    if (start % tree.pageSize === 0 || parent!.children!.size > MAX_NEW_FORK_CHILDREN) return;
    for (const node of parent!.children!.values()) this.addPage(tree.getPartialPage({ node, length: start }));
  }

  /** Does nothing unless `page` is sparse, and has memory. */
  addPage(page: number): void {
    if (this.queuedFlags[page] !== 0 || !this.isSparse(page)) return;
    this.queuedFlags[page] = 1;
    this.pages[(this.firstIndex + this.size++) % this.pages.length] = page;
  }

  /** Removes and returns the next page to pack, if one is due. */
  takePage(): number | undefined {
    while (this.size > DELAYED_FRACTION * this.pages.length) {
      const page = this.pages[this.firstIndex]!;
      this.firstIndex = (this.firstIndex + 1) % this.pages.length;
      this.size--;
      this.queuedFlags[page] = 0;
      if (!this.tree.pool.isReferenced(page) && this.isSparse(page)) return page;
    }
    return undefined;
  }

  private isSparse(page: number): boolean {
    const { tree } = this;
    const owner = tree.pageOwners[page];
    if (!owner || owner.scope === PUBLIC_SCOPE) return false;
    const blockStart = tree.getBlockStart(owner, page);
    const end = Math.min(owner.end, blockStart + tree.pageSize);
    const start = Math.max(blockStart, findBranchStart(owner, blockStart).start);
    return end - start <= MAX_SPARSE_FRACTION * tree.pageSize;
  }
}

/** The first node after the last fork on the path to `node`. The search stops at one that starts before `minStart`. */
function findBranchStart(node: RadixNode, minStart: number): RadixNode {
  while (node.start >= minStart && node.parent?.parent && node.parent.children!.size === 1) node = node.parent;
  return node;
}
