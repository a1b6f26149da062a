/** The part of a radix tree node that `splitRadixNode` needs. */
interface SplittableNode {
  tokens: number[] | Int32Array;
  /** The position of `tokens[0]` in the sequence. */
  start: number;
  readonly parent: SplittableNode | undefined;
  /** Makes `child` a child of this node, replacing any child with the same first token. */
  addChild(child: this): void;
}

/**
 * Splits `node` at `position`, which must be strictly inside it, and returns the new parent from `createPrefixNode`.
 * `node` keeps the suffix, so its end position, its children and references to it stay valid.
 */
export function splitRadixNode<Node extends SplittableNode>(
  node: Node,
  position: number,
  createPrefixNode: (tokens: Node['tokens']) => Node,
): Node {
  const prefixLength = position - node.start;
  const prefixNode = createPrefixNode(node.tokens.slice(0, prefixLength));
  node.tokens = node.tokens.slice(prefixLength);
  node.start = position;
  node.parent!.addChild(prefixNode);
  prefixNode.addChild(node);
  return prefixNode;
}

export function getCommonPrefixLength(first: ArrayLike<number>, second: ArrayLike<number>): number {
  let length = 0;
  while (length < first.length && first[length] === second[length]) length++;
  return length;
}
