import { listNodes, type RecordNode } from './record-graph.ts';

/**
 * The stored format of a record: the nodes that it added to its tenant's graph. Once the record is deleted, the file
 * has no `rootHash`, and keeps only the nodes that other records reference.
 */
export interface RecordFile {
  readonly tenant: string;
  readonly id: string;
  readonly expiresAtMs: number;
  readonly rootHash?: string;
  /** True if the file on disk is still a `FlatRecord`. */
  readonly needsMigration?: boolean;
  /** `value` is a Buffer of JSON text until it is written. */
  readonly nodes: readonly (readonly [hash: string, childHashes: readonly string[], value: unknown])[];
}

/** The older stored format: one self-contained JSON value per record. */
export interface FlatRecord {
  readonly tenant: string;
  readonly id: string;
  readonly expiresAtMs: number;
}

export function encodeNodes(nodes: readonly RecordNode[]): RecordFile['nodes'] {
  return nodes.map(({ hash, children, json }) => [hash, children.map((child) => child.hash), json]);
}

export function convertFlatRecord({ tenant, id, expiresAtMs }: FlatRecord, root: RecordNode): RecordFile {
  return { tenant, id, expiresAtMs, rootHash: root.hash, needsMigration: true, nodes: encodeNodes(listNodes(root)) };
}

/** Links the nodes in one tenant's files. A node is omitted if a descendant is missing, as after file corruption. */
export function decodeNodes(files: readonly RecordFile[]): Map<string, RecordNode> {
  const nodesByHash = new Map<string, RecordNode>();
  const childHashesByNode = new Map<RecordNode, readonly string[]>();
  for (const { id, nodes } of files) {
    for (const [hash, childHashes, value] of nodes) {
      if (nodesByHash.has(hash)) continue;
      const node = { hash, json: encodeValue(value), children: [], refCount: 0, ownerId: id };
      nodesByHash.set(hash, node);
      childHashesByNode.set(node, childHashes);
    }
  }
  const parentHashes = new Map<string, string[]>();
  const incompleteHashes = new Set<string>();
  for (const [node, childHashes] of childHashesByNode) {
    for (const hash of childHashes) {
      const child = nodesByHash.get(hash);
      if (child) node.children.push(child);
      else incompleteHashes.add(hash);
      parentHashes.getOrInsertComputed(hash, () => []).push(node.hash);
    }
  }
  for (const hash of incompleteHashes) {
    nodesByHash.delete(hash);
    for (const parentHash of parentHashes.get(hash) ?? []) incompleteHashes.add(parentHash);
  }
  return nodesByHash;
}

function encodeValue(value: unknown): Buffer {
  if (value instanceof Buffer) return value;
  return Buffer.from(new TextEncoder().encode(JSON.stringify(value)).buffer);
}
