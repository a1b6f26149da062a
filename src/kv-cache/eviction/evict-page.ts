import type { RadixNode } from '../radix-node.ts';
import type { RadixTree } from '../radix-tree.ts';
import { selectCheckpointVictim } from './checkpoint-victim.ts';

/** Bounds the tokens in the tree of a model without full attention, whose pages do not. */
const PLACEHOLDERS_PER_PAGE = 16;
const MIN_PLACEHOLDER_LIMIT = 2 ** 13;

/** Ensures that the pool has a free page. Some page must be free or evictable. */
export function evictPage(tree: RadixTree): void {
  const { pool } = tree;
  while (pool.freeCount === 0) {
    if (!tryEvict(tree))
      throw new Error(`No page can be evicted: pageCount=${pool.pageCount}, lockedCount=${pool.lockedCount}`);
  }
}

/**
 * Takes one step towards a free page, and returns false if there is none. Sparse pages are packed and loose window blocks
 * are evicted first, and then the last page of the `EvictionPolicy`'s victim, or a checkpoint that is worth less.
 */
export function tryEvict(tree: RadixTree): boolean {
  const { checkpoints, packer } = tree;
  if (packer?.tryPack() || checkpoints?.evictLooseBlock()) return true;
  const leaf = tree.hasPlaceholderPages ? undefined : selectLeafVictim(tree);
  const checkpoint = checkpoints && selectCheckpointVictim(tree, leaf);
  if (checkpoint) {
    checkpoints.delete(checkpoint);
    checkpoints.evictedCount++;
  } else if (leaf) {
    tree.removeLastPage(leaf);
  } else {
    return packer?.tryEvacuate(0) ?? false;
  }
  return true;
}

/** Evicts leaves while the placeholder pages are at their limit. Those in use may exceed it. */
export function evictPlaceholder(tree: RadixTree): void {
  const { pool } = tree;
  while (pool.placeholderCount >= Math.max(MIN_PLACEHOLDER_LIMIT, PLACEHOLDERS_PER_PAGE * pool.pageCount)) {
    const leaf = selectLeafVictim(tree);
    if (!leaf) return;
    tree.removeLastPage(leaf);
  }
}

function selectLeafVictim(tree: RadixTree): RadixNode | undefined {
  const { policy, reservations } = tree;
  for (let node = policy.selectVictim(tree.clockMs); node; node = policy.selectVictim(tree.clockMs)) {
    if (isEvictableLeaf(tree, node)) {
      if (!reservations.hasLastPage(node)) return node;
      reservations.deferLeaf(node);
    }
    policy.remove(node);
  }
  // The leaf that was deferred last is about the most recently used, so its request is the furthest from admission.
  return reservations.deferredLeaves.findLast((node) => tree.hasNode(node) && isEvictableLeaf(tree, node));
}

function isEvictableLeaf(tree: RadixTree, node: RadixNode): boolean {
  return !node.children && !node.isPinned && isEvictablePage(tree, node.pages.at(-1)!);
}

/** Evicts the evictable pages of the nodes in `subtree` that satisfy `shouldPrune`, leaves first. */
export function pruneSubtree(tree: RadixTree, subtree: RadixNode, shouldPrune: (node: RadixNode) => boolean): void {
  const nodes = [subtree];
  for (const node of nodes) for (const child of node.children?.values() ?? []) nodes.push(child);
  for (const node of nodes.reverse()) {
    if (!node.parent || node.children || node.isPinned || !shouldPrune(node)) continue;
    while (node.pages.length > 0 && isEvictablePage(tree, node.pages.at(-1)!)) tree.removeLastPage(node);
  }
}

/**
 * Ignores the reference count of a public page: a sequence in another scope may hold it, and freeing that sequence
 * would not return the node to the eviction policy.
 */
function isEvictablePage(tree: RadixTree, page: number): boolean {
  return !tree.pool.isReferenced(page) || tree.isPublicPage(page);
}
