import { countCheckpointPages, type PoolGeometry } from '../common/cache-groups.ts';
import { findLastCheckpoint } from './checkpoints/checkpoint.ts';
import { matchPrefix } from './prefix-match.ts';
import type { RadixNode } from './radix-node.ts';
import type { RadixTree } from './radix-tree.ts';

/** Called on a deletion or an expiry. What the listener has derived from a matching prefix must be deleted too. */
export type DeletionListener = (isDeleted: (prefix: TrackedPrefix) => boolean) => void;

/** A weak reference to a cached prefix. `update` follows splits and evictions without matching the tokens again. */
export class TrackedPrefix {
  /** The node with the last cached token, as of the last update. */
  node: RadixNode;
  /** The number of cached tokens, as of the last update. */
  length = 0;
  readonly scope: string;
  /** On the tree's clock. */
  readonly createdMs: number;
  private readonly tree: RadixTree;
  private root: RadixNode;

  constructor(tree: RadixTree, scope: string) {
    this.tree = tree;
    this.scope = scope;
    this.createdMs = tree.clockMs;
    this.node = this.root = tree.getRoot(scope);
  }

  /** With cache groups, a sequence resumes only at a checkpoint. */
  get resumableLength(): number {
    return this.tree.checkpoints ? (findLastCheckpoint(this.node, this.length)?.position ?? 0) : this.length;
  }

  /** Shortens the prefix to the part that is still cached. */
  update(): void {
    const { scope } = this;
    if (this.tree.roots.get(scope) !== this.root) this.node = this.root = this.tree.getRoot(scope);
    let { node } = this;
    while (node.parent && (node.start >= this.length || node.parent.children?.get(node.tokens[0]!) !== node)) {
      this.length = Math.min(this.length, node.start);
      node = node.parent;
    }
    this.node = node;
    this.length = Math.min(this.length, node.end);
  }

  /** Updates the prefix, and extends it to the longest match of `tokens`, which start with it. */
  extend(tokens: Int32Array, maxLength: number): void {
    this.update();
    ({ node: this.node, length: this.length } = matchPrefix(this.node, this.length, tokens, maxLength));
  }
}

/** Counts the evictable pages in the union of several prefixes, which must be up to date. */
export class PrefixPageCounter {
  private readonly tree: RadixTree;
  private readonly geometry: PoolGeometry;
  private readonly countedNodes = new Set<RadixNode>();

  constructor(tree: RadixTree, geometry: PoolGeometry) {
    this.tree = tree;
    this.geometry = geometry;
  }

  /** Returns the pages that `prefix` adds to the union, with those of the checkpoint at which it resumes. */
  addPrefix(prefix: TrackedPrefix): number {
    const pageCount = this.countPrefix(prefix) + countCheckpointPages(this.geometry, prefix.resumableLength);
    for (let { node } = prefix; node.parent && !this.countedNodes.has(node); node = node.parent) {
      this.countedNodes.add(node);
    }
    return pageCount;
  }

  /** The full-attention pages of `prefix` that are evictable and not in the union. */
  countPrefix({ node: lastNode, length }: TrackedPrefix): number {
    const { pool, pageSize, hasPlaceholderPages } = this.tree;
    let pageCount = 0;
    for (let node = lastNode; node.parent && !hasPlaceholderPages && !this.countedNodes.has(node); node = node.parent) {
      const usedCount = Math.min(node.pages.length, Math.ceil(length / pageSize) - Math.floor(node.start / pageSize));
      if (node.isPinned || (usedCount > 0 && pool.isReferenced(node.pages[usedCount - 1]!))) break;
      pageCount += usedCount;
    }
    return pageCount;
  }
}
