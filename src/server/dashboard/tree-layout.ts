import type { TreeView } from '../routes/dashboard-schemas.ts';

/** The part of the height that rows share equally, in a chart with `maxRowCount` rows. Tokens divide the rest. */
const EQUAL_HEIGHT_FRACTION = 0.8;

type Tree = Pick<TreeView, 'nodes' | 'topLevelCount' | 'cachedTokens'>;

/** Disjoint subtrees. */
export interface BranchSet {
  /** The indices of those that the server listed. */
  readonly nodeIndices: readonly number[];
  readonly branchCount: number;
  readonly tokenCount: number;
}

/** A node, or the branches that have no row of their own. Coordinates are fractions of the chart's size. */
export type TreeRect = { left: number; top: number; width: number; height: number } & TreeItem;
type TreeItem = { readonly nodeIndex: number } | { readonly remainder: BranchSet };

interface Subtree {
  readonly item: TreeItem;
  readonly children: readonly Subtree[];
  /** The tokens of the node or, for a remainder, of its mean branch. */
  readonly length: number;
  /** `length` plus the longest path below. */
  readonly pathLength: number;
  readonly rowCount: number;
  /** The tokens that it draws. */
  readonly weight: number;
}

/** The children of the node `parent`, or the top-level nodes. */
export function getChildren({ nodes, topLevelCount, cachedTokens }: Tree, parent: number | undefined): BranchSet {
  const node = nodes[parent ?? -1];
  return {
    nodeIndices: nodes.flatMap((child, index) => (child.parent === parent ? index : [])),
    branchCount: node?.childCount ?? topLevelCount,
    tokenCount: node ? node.subtreeTokens - node.tokenCount : cachedTokens,
  };
}

export const sumSubtreeTokens = ({ nodes }: Tree, indices: readonly number[]) =>
  indices.reduce((sum, index) => sum + nodes[index]!.subtreeTokens, 0);

/**
 * An icicle layout of `roots` in at most `maxRowCount` rows, each tall enough for a label. A prompt reads from left to
 * right, and the nodes of a path divide the width by their token counts.
 */
export function computeTreeLayout(tree: Tree, roots: BranchSet, maxRowCount: number): TreeRect[] {
  const subtrees = buildSubtrees(tree, roots, selectVisibleNodes(tree, roots, maxRowCount - 1));
  const rowHeight = EQUAL_HEIGHT_FRACTION / maxRowCount;
  const rects: TreeRect[] = [];
  function addRects(siblings: readonly Subtree[], left: number, firstTop: number, totalHeight: number): void {
    const heightPerToken = (totalHeight - rowHeight * sumField(siblings, 'rowCount')) / sumField(siblings, 'weight');
    let top = firstTop;
    for (const { item, children, length, pathLength, rowCount, weight } of siblings) {
      const width = ((1 - left) * length) / pathLength;
      const height = rowCount * rowHeight + weight * heightPerToken;
      rects.push({ ...item, left, top, width, height });
      addRects(children, left + width, top, height);
      top += height;
    }
  }
  addRects(subtrees, 0, 0, 1);
  return rects;
}

const sumField = (subtrees: readonly Subtree[], field: 'rowCount' | 'weight') =>
  subtrees.reduce((sum, subtree) => sum + subtree[field], 0);

/** Leased paths take up to half of the rows. The others go to nodes by their tokens and reuse count. */
function selectVisibleNodes({ nodes }: Tree, roots: BranchSet, maxRowCount: number): Set<number> {
  const scores = nodes.map(({ tokenCount, reuseCount }) => tokenCount * (1 + reuseCount));
  // A conversation is a chain of short nodes, which ranks as one.
  for (let index = nodes.length - 1; index >= 0; index--) {
    const { parent = -1 } = nodes[index]!;
    if (nodes[parent]?.childCount === 1) scores[parent]! += scores[index]!;
  }
  const rootIndices = new Set(roots.nodeIndices);
  const visible = new Set<number>();
  const leaves = new Set<number>();
  function showPath(lastIndex: number, rowLimit: number): void {
    const path: number[] = [];
    let index: number | undefined = lastIndex;
    while (index !== undefined && !visible.has(index)) {
      path.push(index);
      index = rootIndices.has(index) ? undefined : nodes[index]!.parent;
    }
    if (path.length === 0 || (index === undefined && !rootIndices.has(path.at(-1)!))) return;
    // Without a free row, a leaf is extended only by an only child, so that it still shows its number of branches.
    const isChain = index !== undefined && path.every((child) => nodes[nodes[child]!.parent!]!.childCount === 1);
    if (leaves.size >= rowLimit && !isChain) return;
    leaves.add(lastIndex).delete(index ?? -1);
    for (const pathIndex of path) visible.add(pathIndex);
  }
  const rankedIndices = [...nodes.keys()].sort((first, second) => scores[second]! - scores[first]!);
  for (const index of rankedIndices) if (nodes[index]!.leased) showPath(index, maxRowCount / 2);
  for (const index of rankedIndices) showPath(index, maxRowCount);
  return visible;
}

/** The hidden children of a visible leaf continue its row. All other hidden branches share the last row. */
function buildSubtrees(tree: Tree, roots: BranchSet, visible: ReadonlySet<number>): Subtree[] {
  const hidden = { nodeIndices: [] as number[], branchCount: 0, tokenCount: 0 };
  function buildSiblings({ nodeIndices, branchCount, tokenCount }: BranchSet): Subtree[] {
    const visibleIndices = nodeIndices.filter((index) => visible.has(index));
    hidden.nodeIndices.push(...nodeIndices.filter((index) => !visible.has(index)));
    hidden.branchCount += branchCount - visibleIndices.length;
    hidden.tokenCount += tokenCount - sumSubtreeTokens(tree, visibleIndices);
    return visibleIndices.map((nodeIndex) => {
      const branches = getChildren(tree, nodeIndex);
      const hasVisibleChild = branches.nodeIndices.some((index) => visible.has(index));
      const children = hasVisibleChild ? buildSiblings(branches) : buildRemainder(branches);
      const { tokenCount: length } = tree.nodes[nodeIndex]!;
      const pathLength = length + Math.max(0, ...children.map((child) => child.pathLength));
      const [rowCount, weight] = [sumField(children, 'rowCount') || 1, length + sumField(children, 'weight')];
      return { item: { nodeIndex }, children, length, pathLength, rowCount, weight };
    });
  }
  return [...buildSiblings(roots), ...buildRemainder(hidden)];
}

function buildRemainder(remainder: BranchSet): Subtree[] {
  if (remainder.branchCount === 0) return [];
  const length = remainder.tokenCount / remainder.branchCount;
  return [{ item: { remainder }, children: [], length, pathLength: length, rowCount: 1, weight: remainder.tokenCount }];
}
