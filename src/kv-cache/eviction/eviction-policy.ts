import type { SequenceSummary } from '../kv-allocation.ts';
import type { Prefix } from '../offload/protocol.ts';
import { RadixNode } from '../radix-node.ts';

export interface FinishedRequest extends SequenceSummary {
  readonly scope: string;
  /** The first `length` tokens are cached. */
  readonly tokens: Int32Array;
  readonly length: number;
  /** The tree's `clockMs` when the allocation was created, and when it was freed. */
  readonly startedMs: number;
  readonly finishedMs: number;
}

/** Orders the radix tree's nodes for eviction. */
export interface EvictionPolicy {
  /** Called before `touch` on the request's path. Returns the ascending positions at which to split that path. */
  onRequestFinished?(request: FinishedRequest): number[];
  /** The finished request with `requestId` ended in a tool call. */
  recordToolCall?(requestId: number): void;
  /** Deletes the access history of `prefix` and its continuations. */
  deletePrefix?(prefix: Prefix): void;
  /** Deletes the policy's access history for the matching scopes. */
  deleteScopes?(matchesScope: (scope: string) => boolean): void;
  /** Deletes the access history of prompts last used at or before `cutoffMs`. */
  expire?(cutoffMs: number): void;
  /** Records an access. Called for every node on a finished request's path, deepest first. */
  touch(node: RadixNode): void;
  /** `node` has become a leaf, so it is a candidate again even after `remove`. */
  markEvictable(node: RadixNode): void;
  /** Removes `node` from the candidates, if present: it is deleted, referenced or has children. */
  remove(node: RadixNode): void;
  /** Returns the next node to trim, or undefined if there are no candidates. `clockMs` is the tree's. */
  selectVictim(clockMs: number): RadixNode | undefined;
}

/** LRU in constant time. Paths are touched deepest first, so a node is never older than its children. */
export class LruPolicy implements EvictionPolicy {
  /** Sentinel of a circular list: `lruNext` is the oldest node and `lruPrevious` the newest. */
  private readonly sentinel = new RadixNode('', undefined, 0, [], []);

  constructor() {
    this.sentinel.lruPrevious = this.sentinel;
    this.sentinel.lruNext = this.sentinel;
  }

  touch(node: RadixNode): void {
    this.remove(node);
    linkAfter(this.sentinel.lruPrevious!, node);
  }

  markEvictable(node: RadixNode): void {
    if (!node.lruPrevious) linkAfter(this.sentinel, node);
  }

  remove(node: RadixNode): void {
    if (!node.lruPrevious) return;
    node.lruPrevious.lruNext = node.lruNext;
    node.lruNext!.lruPrevious = node.lruPrevious;
    node.lruPrevious = undefined;
    node.lruNext = undefined;
  }

  selectVictim(): RadixNode | undefined {
    return this.sentinel.lruNext === this.sentinel ? undefined : this.sentinel.lruNext;
  }
}

function linkAfter(previous: RadixNode, node: RadixNode): void {
  node.lruPrevious = previous;
  node.lruNext = previous.lruNext;
  previous.lruNext!.lruPrevious = node;
  previous.lruNext = node;
}
