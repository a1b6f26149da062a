import { crc32 } from 'node:zlib';
import { getCommonPrefixLength, splitRadixNode } from '../../common/radix.ts';
import type { LeaseRequest } from '../../engine/engine.ts';
import type { RequestTimeline } from '../../generation/request-trace.ts';
import { type ChatChecksums, getChatChecksum } from './chat-checksums.ts';
import { computeAnchors } from './matching-blocks.ts';

/** A node's fixed memory overhead, expressed in tokens. */
const NODE_OVERHEAD_TOKENS = 128;
const NO_TOKENS = new Int32Array(0);

/** An earlier request. */
export interface PromptRecord {
  readonly id: string;
  readonly scope: string;
  readonly atMs: number;
  readonly tokenCount: number;
  readonly checksums: ChatChecksums | undefined;
  readonly hasBreakpoints: boolean;
  readonly timeline: RequestTimeline;
  /** Requests that waited for this one to compute their prefix. */
  waiterCount: number;
  /** Consecutive requests with this exact prompt that were truncated by their token limit. */
  truncationCount: number;
  endNode?: HistoryNode;
}

/** A radix tree node: a token range that the same set of requests shares. */
export class HistoryNode {
  tokens: Int32Array;
  start: number;
  parent: HistoryNode | undefined = undefined;
  readonly children = new Map<number, HistoryNode>();
  lastUsedBy: PromptRecord;
  /** The latest request that had to compute these tokens. */
  computedBy: PromptRecord;
  /** The latest request whose prompt ends at this node. */
  lastEndedBy: PromptRecord | undefined = undefined;
  /** The longest TTL requested for a lease that ends at this node, or 0. */
  leaseTtlMs = 0;
  indexKeys: number[] = [];
  /** The node's contribution to `PromptHistory.size`, in tokens. */
  size = 0;

  constructor(start: number, tokens: Int32Array, promptRecord: PromptRecord) {
    this.start = start;
    this.tokens = tokens;
    this.lastUsedBy = promptRecord;
    this.computedBy = promptRecord;
  }

  get end(): number {
    return this.start + this.tokens.length;
  }

  addChild(child: HistoryNode): void {
    this.children.set(child.tokens[0]!, child);
    child.parent = this;
  }
}

/** A prompt's longest match with earlier prompts. The last node may match only partly. */
export interface MatchPath {
  readonly nodes: readonly HistoryNode[];
  readonly tokenCount: number;
}

/** One tenant's recent prompts, as a radix tree per scope, with LRU eviction above `maxTokens`. */
export class PromptHistory {
  private readonly maxTokens: number;
  size = 0;
  private readonly roots = new Map<string, HistoryNode>();
  /** In LRU order. A parent always comes after its children, so the oldest node is a leaf. */
  private readonly nodes = new Set<HistoryNode>();
  /** Nodes by anchor hash or chat checksum, each salted with the scope. */
  private readonly index = new Map<number, HistoryNode>();

  constructor(maxTokens: number) {
    this.maxTokens = maxTokens;
  }

  matchPrefix(scope: string, tokens: Int32Array): MatchPath {
    const nodes: HistoryNode[] = [];
    let tokenCount = 0;
    for (
      let node = this.roots.get(scope)?.children.get(tokens[0]!);
      node;
      node = node.children.get(tokens[tokenCount]!)
    ) {
      nodes.push(node);
      tokenCount += getCommonPrefixLength(node.tokens, tokens.subarray(tokenCount));
      if (tokenCount < node.end) break;
    }
    return { nodes, tokenCount };
  }

  /** Returns the earlier request that shares the most anchors with `tokens`, at any position. */
  findMostSimilar(scope: string, tokens: Int32Array): PromptRecord | undefined {
    const salt = crc32(scope);
    const sharedAnchorCounts = new Map<PromptRecord, number>();
    let bestMatch: PromptRecord | undefined;
    for (const anchor of computeAnchors(tokens)) {
      const promptRecord = this.index.get(toIndexKey(anchor, salt))?.lastUsedBy;
      if (promptRecord?.scope !== scope) continue;
      sharedAnchorCounts.set(promptRecord, (sharedAnchorCounts.get(promptRecord) ?? 0) + 1);
      if (!bestMatch || sharedAnchorCounts.get(promptRecord)! > sharedAnchorCounts.get(bestMatch)!)
        bestMatch = promptRecord;
    }
    return bestMatch;
  }

  getLatestRecord(scope: string): PromptRecord | undefined {
    return this.roots.get(scope)?.lastUsedBy;
  }

  hasChat(scope: string, checksum: number): boolean {
    return this.index.get(toIndexKey(checksum, crc32(scope)))?.lastUsedBy.scope === scope;
  }

  /** Returns a record's prompt, or the prefix of it that has not been evicted. */
  getTokens({ endNode }: PromptRecord): Int32Array {
    let node = endNode;
    while (node && !this.nodes.has(node)) node = node.parent;
    const tokens = new Int32Array(node ? node.end : 0);
    for (; node; node = node.parent) tokens.set(node.tokens, node.start);
    return tokens;
  }

  /** `matchPath` must be the result of `matchPrefix` for `tokens`, with no insertion since. */
  insert(
    promptRecord: PromptRecord,
    tokens: Int32Array,
    matchPath: MatchPath,
    reusedTokens: number,
    leases: readonly LeaseRequest[],
  ): void {
    const root = this.roots.get(promptRecord.scope) ?? this.createNode(promptRecord, undefined, NO_TOKENS);
    this.roots.set(promptRecord.scope, root);
    let endNode = matchPath.nodes.length > 0 ? this.splitAt(matchPath.nodes.at(-1)!, matchPath.tokenCount) : root;
    const salt = crc32(promptRecord.scope);
    if (matchPath.tokenCount < tokens.length) {
      endNode = this.createNode(promptRecord, endNode, tokens.slice(matchPath.tokenCount));
      for (const anchor of computeAnchors(endNode.tokens)) this.addIndexKey(endNode, toIndexKey(anchor, salt));
    }
    if (promptRecord.checksums) this.addIndexKey(endNode, toIndexKey(getChatChecksum(promptRecord.checksums), salt));
    promptRecord.endNode = endNode;
    endNode.lastEndedBy = promptRecord;
    for (const { tokenCount, ttlMs } of leases.filter((lease) => lease.tokenCount > 0)) {
      let node = endNode;
      while (node.start >= tokenCount) node = node.parent!;
      node = this.splitAt(node, tokenCount);
      node.leaseTtlMs = Math.max(node.leaseTtlMs, ttlMs);
    }
    for (let node: HistoryNode | undefined = endNode; node; node = node.parent) {
      node.lastUsedBy = promptRecord;
      if (node.end > reusedTokens + 1) node.computedBy = promptRecord;
      this.nodes.delete(node);
      this.nodes.add(node);
    }
    this.updateSize(endNode);
    this.evictWhile(() => this.size > this.maxTokens);
  }

  expire(cutoffMs: number): void {
    this.evictWhile((node) => node.lastUsedBy.atMs <= cutoffMs);
  }

  private createNode(promptRecord: PromptRecord, parent: HistoryNode | undefined, tokens: Int32Array): HistoryNode {
    const node = new HistoryNode(parent?.end ?? 0, tokens, promptRecord);
    parent?.addChild(node);
    this.updateSize(node);
    return node;
  }

  /** Returns the node that ends at `position`, splitting `node` if necessary. */
  private splitAt(node: HistoryNode, position: number): HistoryNode {
    if (position >= node.end) return node;
    const prefixNode = splitRadixNode(node, position, (tokens) => new HistoryNode(node.start, tokens, node.computedBy));
    this.updateSize(prefixNode);
    this.updateSize(node);
    return prefixNode;
  }

  private addIndexKey(node: HistoryNode, key: number): void {
    if (this.index.get(key) !== node) node.indexKeys.push(key);
    this.index.set(key, node);
  }

  private updateSize(node: HistoryNode): void {
    const checksumCount = node.computedBy.checksums?.messages.length ?? 0;
    const size = NODE_OVERHEAD_TOKENS + node.tokens.length + 8 * node.indexKeys.length + checksumCount;
    this.size += size - node.size;
    node.size = size;
  }

  private evictWhile(shouldEvict: (oldest: HistoryNode) => boolean): void {
    for (const node of this.nodes) {
      if (!shouldEvict(node)) return;
      this.nodes.delete(node);
      this.size -= node.size;
      if (node.parent) node.parent.children.delete(node.tokens[0]!);
      else this.roots.delete(node.lastUsedBy.scope);
      for (const key of node.indexKeys) if (this.index.get(key) === node) this.index.delete(key);
      // A `PromptRecord` may still reference the node, so release its contents.
      Object.assign(node, {
        tokens: NO_TOKENS,
        indexKeys: [],
        lastUsedBy: undefined,
        computedBy: undefined,
        lastEndedBy: undefined,
      });
    }
  }
}

/** Whether a lease ends at this node and has not been used within its TTL. */
export function hasExpired({ leaseTtlMs, lastUsedBy }: HistoryNode, nowMs: number): boolean {
  return leaseTtlMs > 0 && lastUsedBy.atMs + leaseTtlMs <= nowMs;
}

/** Truncates to 31 bits, so that V8 stores the key unboxed. */
function toIndexKey(hash: number, salt: number): number {
  return ((hash ^ salt) << 1) >> 1;
}
