import { splitRadixNode } from '../../common/radix.ts';
import { matchPrefix } from '../prefix-match.ts';
import { RadixNode } from '../radix-node.ts';
import type { AccessRecord } from './access-record.ts';

/** A radix node whose `tokens` are block hashes. Only a root has no `segment`. */
export class GhostNode extends RadixNode {
  accessCount = 0;
}

/**
 * The recent requests of each scope, cached or not, as a radix tree of block hashes with no KV. Its contents are
 * independent of eviction, so the policy's decisions cannot bias what it learns.
 */
export class GhostCache {
  private readonly maxBlocks: number;
  readonly maxRecords: number;
  blockCount = 0;
  private readonly roots = new Map<string, GhostNode>();
  /** A ring buffer of the records from `startIndex` to `endIndex`, oldest first. */
  private readonly records: (AccessRecord | undefined)[];
  startIndex = 0;
  endIndex = 0;

  constructor(maxBlocks: number, maxRecords: number) {
    this.maxBlocks = maxBlocks;
    this.maxRecords = maxRecords;
    this.records = new Array(maxRecords).fill(undefined);
  }

  getRecord(index: number): AccessRecord {
    return this.records[index % this.records.length]!;
  }

  /** Makes room for a record, and returns the node that ends at the longest match of `blockHashes`. */
  prepareInsertion(scope: string, blockHashes: Int32Array): GhostNode {
    while (this.blockCount > this.maxBlocks || this.endIndex - this.startIndex >= this.records.length)
      this.evictOldest();
    if (!this.roots.has(scope)) this.roots.set(scope, new GhostNode(scope, undefined, 0, [], []));
    const match = matchPrefix(this.roots.get(scope)!, 0, blockHashes, blockHashes.length);
    const node = match.node as GhostNode;
    if (match.length === node.end) return node;
    const upper = splitRadixNode(
      node,
      match.length,
      (tokens) => new GhostNode(scope, node.parent, node.start, tokens, []),
    );
    upper.segment = node.segment;
    upper.accessCount = node.accessCount;
    return upper;
  }

  /** Assigns the path of `matchedNode`, from `prepareInsertion`, to the segments of `record`, and extends it. */
  insert(record: AccessRecord, matchedNode: GhostNode, blockHashes: Int32Array): void {
    const { segments } = record;
    let segmentIndex = segments.length - 1;
    for (let node = matchedNode; node.parent; node = node.parent as GhostNode) {
      while (segmentIndex > 0 && segments[segmentIndex - 1]!.end >= node.end) segmentIndex--;
      const previousRecord = node.segment!.record;
      if (previousRecord.lastNode === node) previousRecord.lastNode = undefined;
      node.segment = segments[segmentIndex];
      node.accessCount++;
    }
    let parent = matchedNode;
    for (const segment of segments) {
      if (segment.end <= parent.end) continue;
      const node = new GhostNode(parent.scope, parent, parent.end, [], []);
      for (let position = parent.end; position < segment.end; position++) node.tokens.push(blockHashes[position]!);
      node.segment = segment;
      node.accessCount = 1;
      parent.addChild(node);
      parent = node;
    }
    this.blockCount += parent.end - matchedNode.end;
    record.lastNode = parent;
    this.records[this.endIndex++ % this.records.length] = record;
  }

  expire(cutoffMs: number): void {
    while (this.startIndex < this.endIndex && this.getRecord(this.startIndex).finishedMs <= cutoffMs)
      this.evictOldest();
  }

  deleteScopes(matchesScope: (scope: string) => boolean): void {
    for (const root of this.roots.values()) if (matchesScope(root.scope)) this.deleteSubtree(root);
  }

  /** Deletes the continuations of the longest match of `blockHashes`, and its blocks after the last fork. */
  deletePrefix(scope: string, blockHashes: Int32Array): void {
    const root = this.roots.get(scope);
    if (!root) return;
    let { node, length } = matchPrefix(root, 0, blockHashes, blockHashes.length);
    const matchesOnlyOtherPrompts = length < blockHashes.length && (length < node.end || node.children);
    if (matchesOnlyOtherPrompts) return;
    while (node.parent?.children?.size === 1) node = node.parent;
    this.deleteSubtree(node);
  }

  private deleteSubtree(subtree: RadixNode): void {
    const nodes = [subtree];
    for (const node of nodes) for (const child of node.children?.values() ?? []) nodes.push(child);
    for (const node of nodes.reverse()) if (node.parent) this.deleteLeaf(node);
  }

  private evictOldest(): void {
    const record = this.getRecord(this.startIndex);
    this.records[this.startIndex++ % this.records.length] = undefined;
    while (record.lastNode) this.deleteLeaf(record.lastNode);
  }

  private deleteLeaf(leaf: RadixNode): void {
    const parent = leaf.parent!;
    const { record } = leaf.segment!;
    leaf.segment!.idleBlockCount -= leaf.tokens.length;
    record.lastNode = parent.segment?.record === record ? parent : undefined;
    parent.removeChild(leaf);
    this.blockCount -= leaf.tokens.length;
    if (!parent.parent && !parent.children) this.roots.delete(parent.scope);
  }
}
