import type { PackedLogprobs } from '../common/packed-logprobs.ts';
import type { Checkpoint } from './checkpoints/checkpoint.ts';
import type { Segment } from './eviction/access-record.ts';
import type { KvAllocation } from './kv-allocation.ts';
import type { Extent } from './packing/slot-allocator.ts';

/** A node of the radix tree, with the tokens on the edge from its parent. The root of a scope has no tokens. */
export class RadixNode {
  readonly scope: string;
  parent: RadixNode | undefined;
  /** The position of `tokens[0]`. */
  start: number;
  private copiedTokens: number[];
  private appender: KvAllocation | undefined = undefined;
  /** The full pages whose last position is in this node and, on a leaf, the partial page after them. */
  readonly pages: number[];
  /** By first token. Undefined on a leaf. */
  children: Map<number, RadixNode> | undefined = undefined;
  /** The most likely continuation. It also allows descending without iterating over `children`. */
  mostRecentChild: RadixNode | undefined = undefined;
  /** A circular list of siblings. Iterating over `children` instead would scan all its deleted entries. */
  private nextSibling: RadixNode = this;
  private previousSibling: RadixNode = this;
  /** These four belong to the eviction policy. */
  lruPrevious: RadixNode | undefined = undefined;
  lruNext: RadixNode | undefined = undefined;
  candidateIndex = -1;
  segment: Segment | undefined = undefined;
  /** The number of pins on the prefix that ends at this node. */
  pinCount = 0;
  /** The number of children with `isPinned`. */
  pinnedChildCount = 0;
  /** The number of allocations whose initial match included this node. */
  reuseCount = 0;
  /** The part of `reuseCount` that diverged inside this node. The next split counts it for the upper half only. */
  partialMatchCount = 0;
  /** `RadixTree.clockMs` when an allocation on this node was last freed. */
  lastAccessMs = 0;
  /** `CheckpointStore.tick` at the same time. */
  lastCheckpointTick = 0;
  /** The checkpoints after `start` and up to `end`, by position. Only a model with cache groups has any. */
  checkpoints: Checkpoint[] | undefined = undefined;
  /** Those of the first of `tokens`, if a request has scored them. */
  logprobs: PackedLogprobs | undefined = undefined;
  /** The slots with this node's tokens in packed blocks, in no order. */
  extents: Extent[] | undefined = undefined;
  /** The number of children that need the extents of the block in which this node ends. */
  packedChildCount = 0;

  constructor(scope: string, parent: RadixNode | undefined, start: number, tokens: number[], pages: number[]) {
    this.scope = scope;
    this.parent = parent;
    this.start = start;
    this.copiedTokens = tokens;
    this.pages = pages;
  }

  get tokens(): number[] {
    if (this.appender) this.copyDeferredTokens(this.appender);
    return this.copiedTokens;
  }

  set tokens(tokens: number[]) {
    this.copiedTokens = tokens;
  }

  get end(): number {
    return this.start + this.tokens.length;
  }

  /** Whether this node or a descendant has a pin. A pinned node cannot be evicted. */
  get isPinned(): boolean {
    return this.pinCount > 0 || this.pinnedChildCount > 0;
  }

  /**
   * Makes this leaf grow with `allocation.length`, so that a decode step need not visit the tree. The next read of
   * `tokens` or `end`, which precedes every match, split and pin, copies the new tokens and ends the arrangement.
   */
  deferAppends(allocation: KvAllocation, tokens: Int32Array): void {
    this.appender = allocation;
    allocation.deferredTokens = tokens;
  }

  /** Replaces any child with the same first token. */
  addChild(child: RadixNode): void {
    this.children ??= new Map();
    if (this.mostRecentChild) child.linkAfterSibling(this.mostRecentChild);
    this.children.get(child.tokens[0]!)?.unlinkFromSiblings();
    this.children.set(child.tokens[0]!, child);
    this.mostRecentChild = child;
    child.parent = this;
  }

  removeChild(child: RadixNode): void {
    const children = this.children!;
    children.delete(child.tokens[0]!);
    if (children.size === 0) this.children = undefined;
    if (this.mostRecentChild === child) this.mostRecentChild = this.children && child.previousSibling;
    child.unlinkFromSiblings();
  }

  private copyDeferredTokens(allocation: KvAllocation): void {
    const { start, copiedTokens } = this;
    for (let position = start + copiedTokens.length; position < allocation.length; position++) {
      copiedTokens.push(allocation.deferredTokens![position]!);
    }
    this.appender = allocation.deferredTokens = undefined;
  }

  private linkAfterSibling(previous: RadixNode): void {
    this.previousSibling = previous;
    this.nextSibling = previous.nextSibling;
    this.nextSibling.previousSibling = this;
    previous.nextSibling = this;
  }

  private unlinkFromSiblings(): void {
    this.previousSibling.nextSibling = this.nextSibling;
    this.nextSibling.previousSibling = this.previousSibling;
    this.previousSibling = this;
    this.nextSibling = this;
  }
}

/** The tokens from the root to the end of `lastNode`. */
export function getPrefixTokens(lastNode: RadixNode): Int32Array {
  const tokens = new Int32Array(lastNode.end);
  for (let node: RadixNode | undefined = lastNode; node; node = node.parent) tokens.set(node.tokens, node.start);
  return tokens;
}
