/** Set in an edge's label if its node has no children. The label's low bits are the node's byte. */
export const LEAF_FLAG = 0x100;

/** The edges from node `n` are from `starts[n + 1]` up to `starts[n + 2]`. The root is node -1. */
interface TrieEdges {
  readonly starts: Uint32Array;
  readonly labels: Uint16Array;
  readonly nodes: Uint32Array;
}

/** Tokens by their bytes. The nodes are in preorder, so a walk is one loop that skips the subtrees that it rejects. */
export class TokenTrie {
  readonly nodeCount: number;
  readonly nodeBytes: Uint8Array;
  /** The index of each node's byte within a token. */
  readonly depths: Uint16Array;
  /** The first node after each node's subtree. */
  readonly subtreeEnds: Uint32Array;
  /** Sorted by their bytes. */
  readonly tokens: Uint32Array;
  /** The tokens that end at node `n` are from `tokenStarts[n]` up to `tokenStarts[n + 1]`. */
  readonly tokenStarts: Uint32Array;
  /** Siblings are adjacent here, so a walk that rejects most nodes has far fewer cache misses than in preorder. */
  readonly edges: TrieEdges;

  /** `tokens` are not empty, and are sorted by `texts`, which has one character for each byte of each token. */
  constructor(tokens: readonly number[], texts: readonly string[]) {
    const capacity = tokens.reduce((sum, token) => sum + texts[token]!.length, 1);
    const [nodeBytes, depths] = [new Uint8Array(capacity), new Uint16Array(capacity)];
    const [subtreeEnds, tokenStarts] = [new Uint32Array(capacity), new Uint32Array(capacity)];
    const path: number[] = [];
    let nodeCount = 0;
    for (let index = 0; index < tokens.length; index++) {
      const text = texts[tokens[index]!]!;
      let depth = 0;
      while (depth < path.length && nodeBytes[path[depth]!] === text.charCodeAt(depth)) depth++;
      while (path.length > depth) subtreeEnds[path.pop()!] = nodeCount;
      for (; depth < text.length; depth++) {
        nodeBytes[nodeCount] = text.charCodeAt(depth);
        depths[nodeCount] = depth;
        tokenStarts[nodeCount] = index;
        path.push(nodeCount++);
      }
    }
    for (const node of path) subtreeEnds[node] = nodeCount;
    tokenStarts[nodeCount] = tokens.length;
    this.nodeCount = nodeCount;
    this.nodeBytes = nodeBytes.slice(0, nodeCount);
    this.depths = depths.slice(0, nodeCount);
    this.subtreeEnds = subtreeEnds.slice(0, nodeCount);
    this.tokenStarts = tokenStarts.slice(0, nodeCount + 1);
    this.tokens = Uint32Array.from(tokens);
    this.edges = listEdges(this);
  }

  /** Sets the bits of the tokens that end at `node`. */
  allowTokens(node: number, mask: Int32Array): void {
    for (let index = this.tokenStarts[node]!; index < this.tokenStarts[node + 1]!; index++) {
      setBit(mask, this.tokens[index]!);
    }
  }

  getSubtreeTokens(node: number): Uint32Array {
    return this.tokens.subarray(this.tokenStarts[node], this.tokenStarts[this.subtreeEnds[node]!]);
  }
}

function listEdges({ nodeCount, nodeBytes, subtreeEnds }: TokenTrie): TrieEdges {
  const starts = new Uint32Array(nodeCount + 2);
  const [labels, nodes] = [new Uint16Array(nodeCount), new Uint32Array(nodeCount)];
  for (let parent = -1, edge = 0; parent < nodeCount; parent++) {
    const end = parent < 0 ? nodeCount : subtreeEnds[parent]!;
    for (let node = parent + 1; node < end; node = subtreeEnds[node]!, edge++) {
      labels[edge] = nodeBytes[node]! | (subtreeEnds[node] === node + 1 ? LEAF_FLAG : 0);
      nodes[edge] = node;
    }
    starts[parent + 2] = edge;
  }
  return { starts, labels, nodes };
}

/** Sorts `tokens` in place, as `TokenTrie` requires. */
export function sortByText(tokens: number[], texts: readonly string[]): number[] {
  return tokens.sort((first, second) => (texts[first]! < texts[second]! ? -1 : texts[first] === texts[second] ? 0 : 1));
}

export function createMask(tokenCount: number): Int32Array {
  return new Int32Array(Math.ceil(tokenCount / 32));
}

export function setBit(mask: Int32Array, token: number): void {
  mask[token >>> 5]! |= 1 << (token & 31);
}

export function clearBits(mask: Int32Array, tokens: Uint32Array): void {
  for (let index = 0; index < tokens.length; index++) mask[tokens[index]! >>> 5]! &= ~(1 << (tokens[index]! & 31));
}
