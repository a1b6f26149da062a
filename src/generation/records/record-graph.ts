import { createHash } from 'node:crypto';
import { serializeJson } from '../../common/json/json-chunks.ts';
import type { Coroutine } from '../../common/threads/time-slices.ts';

/** The approximate memory of a node's objects and index entry, excluding its JSON. */
const NODE_OVERHEAD_BYTES = 384;
const BYTES_PER_CHILD = 32;
/** 132 bits in base64. */
const HASH_LENGTH = 22;

/** An immutable JSON value and the nodes that it refers to. Equal nodes have equal hashes, and are stored once. */
export interface RecordNode {
  readonly hash: string;
  /** A `Buffer` has an exact size and stays off the JavaScript heap. */
  readonly json: Buffer;
  /** The graph may replace a child with an equal node. */
  readonly children: RecordNode[];
  refCount: number;
  /** The id of the record whose file holds it, once it has been stored. */
  ownerId: string | undefined;
}

export function* createNode(value: unknown, children: RecordNode[] = []): Coroutine<RecordNode> {
  const hasher = createHash('sha256').update(`${children.map(({ hash }) => hash).join()}\n`);
  const chunks: string[] = [];
  let byteCount = 0;
  for (const chunk of serializeJson(value)) {
    const text = chunk.toString();
    chunks.push(text);
    hasher.update(text);
    byteCount += Buffer.byteLength(text);
    yield;
  }
  // A slice of Node's buffer pool would keep its whole slab allocated.
  const json = Buffer.allocUnsafeSlow(byteCount);
  let offset = 0;
  for (const chunk of chunks) {
    offset += json.write(chunk, offset);
    yield;
  }
  return { hash: hasher.digest('base64url').slice(0, HASH_LENGTH), json, children, refCount: 0, ownerId: undefined };
}

export function parseNode<Value>({ json }: RecordNode): Value {
  return JSON.parse(json.toString());
}

export function countNodeBytes({ json, children }: RecordNode): number {
  return NODE_OVERHEAD_BYTES + json.length + children.length * BYTES_PER_CHILD;
}

/** Lists `root` and its descendants, each once. It does not descend below a node for which `isBoundary` is true. */
export function listNodes(root: RecordNode, isBoundary?: (node: RecordNode) => boolean): RecordNode[] {
  const nodesByHash = new Map([[root.hash, root]]);
  for (const node of nodesByHash.values()) {
    if (!isBoundary?.(node)) for (const child of node.children) nodesByHash.getOrInsert(child.hash, child);
  }
  return [...nodesByHash.values()];
}

/** One tenant's stored nodes, reference-counted. No traversal recurses, since a path may be arbitrarily long. */
export class RecordGraph {
  byteCount = 0;
  private readonly nodesByHash = new Map<string, RecordNode>();
  private readonly nodesByOwner = new Map<string, Set<RecordNode>>();

  has({ hash }: RecordNode): boolean {
    return this.nodesByHash.has(hash);
  }

  listOwnedNodes(ownerId: string): RecordNode[] {
    return [...(this.nodesByOwner.get(ownerId) ?? [])];
  }

  /**
   * Adds a reference to `root`, and returns the graph's equal node. Nodes that are new to the graph are assigned to
   * `ownerId` if it is given, and otherwise keep their own `ownerId`.
   */
  retain(root: RecordNode, ownerId?: string): RecordNode {
    const addedNodes: RecordNode[] = [];
    const addReference = (node: RecordNode) => {
      const stored = this.nodesByHash.getOrInsert(node.hash, node);
      if (stored.refCount++ === 0) addedNodes.push(stored);
      return stored;
    };
    const storedRoot = addReference(root);
    for (const node of addedNodes) {
      node.ownerId = ownerId ?? node.ownerId!;
      this.nodesByOwner.getOrInsertComputed(node.ownerId, () => new Set()).add(node);
      this.byteCount += countNodeBytes(node);
      for (const [index, child] of node.children.entries()) node.children[index] = addReference(child);
    }
    return storedRoot;
  }

  /** Removes a reference to a node that `retain` returned. Returns the ids of the owners that lost a node. */
  release(root: RecordNode): Set<string> {
    const ownerIds = new Set<string>();
    const releasedNodes = [root];
    for (const node of releasedNodes) {
      if (--node.refCount > 0) continue;
      const ownerId = node.ownerId!;
      const ownedNodes = this.nodesByOwner.get(ownerId)!;
      ownedNodes.delete(node);
      if (ownedNodes.size === 0) this.nodesByOwner.delete(ownerId);
      ownerIds.add(ownerId);
      this.nodesByHash.delete(node.hash);
      this.byteCount -= countNodeBytes(node);
      for (const child of node.children) releasedNodes.push(child);
    }
    return ownerIds;
  }
}
