import type { KvAllocation } from './kv-allocation.ts';
import { type MatchResult, matchPrefix } from './prefix-match.ts';
import type { RadixNode } from './radix-node.ts';
import type { RadixTree } from './radix-tree.ts';
import { PUBLIC_SCOPE } from './scope.ts';

/**
 * Replaces the pages that `allocation` fills by growing to `length` tokens with the tree's copies, which attention then
 * reads once. `match` is that of its tokens in its scope.
 *
 * Public pages count too, so a scope never gets its own copy of an existing one. Its sequences would prefer that copy,
 * and one that was admitted because the public page is pinned might not fit when it resumes.
 */
export function deduplicatePages(
  tree: RadixTree,
  allocation: KvAllocation,
  tokens: Int32Array,
  length: number,
  match: MatchResult,
): void {
  const { pageSize } = tree;
  let index = Math.floor(allocation.length / pageSize);
  if (length < (index + 1) * pageSize) return;
  for (const page of tree.getFullPages(match, index)) sharePage(tree, allocation.pages, index++, page);
  const publicRoot = tree.roots.get(PUBLIC_SCOPE);
  if (!publicRoot) return;
  const publicMatch = matchPublicPrefix(tree, publicRoot, allocation, tokens, length);
  for (const page of tree.getFullPages(publicMatch, index)) sharePage(tree, allocation.pages, index++, page);
}

/**
 * The match can start after any public page that `allocation` has committed. Those normally precede its other pages, so
 * a binary search finds the last.
 */
function matchPublicPrefix(
  tree: RadixTree,
  publicRoot: RadixNode,
  { pages, length }: KvAllocation,
  tokens: Int32Array,
  maxLength: number,
): MatchResult {
  let pageCount = 0;
  for (let maxCount = Math.floor(length / tree.pageSize); pageCount < maxCount;) {
    const index = (pageCount + maxCount) >>> 1;
    if (tree.isPublicPage(pages[index]!)) pageCount = index + 1;
    else maxCount = index;
  }
  const node = pageCount > 0 ? tree.pageOwners[pages[pageCount - 1]!]! : publicRoot;
  return matchPrefix(node, pageCount * tree.pageSize, tokens, maxLength);
}

/** If `treePage` stands for a packed block, the tree takes `pages[index]` instead. */
function sharePage({ pool, packer }: RadixTree, pages: number[], index: number, treePage: number): void {
  const page = pages[index]!;
  if (packer?.isPacked(treePage)) {
    packer.unpackBlock(treePage, () => page);
    return;
  }
  pool.retain(treePage);
  pool.release(page);
  pages[index] = treePage;
}
