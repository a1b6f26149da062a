import { selectLargest } from '../common/select-largest.ts';
import { type Lease, type LeaseInfo, toLeaseInfo } from './leases/lease.ts';
import type { RadixNode } from './radix-node.ts';
import type { RadixTree } from './radix-tree.ts';
import { isTenantScope, parseScope } from './scope.ts';

const MAX_SNAPSHOT_NODES = 2000;
const PREVIEW_TOKEN_COUNT = 48;

/** Random, because a counter would reveal other tenants' activity. */
const idsByNode = new WeakMap<RadixNode, number>();

export interface CachedScope {
  /** Undefined for the public prefixes. */
  readonly tenant: string | undefined;
  readonly cacheScope: string;
  readonly cachedTokens: number;
  readonly leasedTokens: number;
  /** Absent for a model without cache groups. */
  readonly checkpointCount?: number;
}

export interface TextPreview {
  /** Undefined for the public prefixes. */
  readonly tenant: string | undefined;
  /** Undefined in a salted scope: a salt hides a prompt even from other clients with the tenant's key. */
  readonly firstTokens: readonly number[] | undefined;
}

/** A path without branches, which ends at a branch point or a leaf. */
export interface TreeSegment extends TextPreview {
  readonly start: number;
  readonly tokenCount: number;
  /** The number of requests whose match included the first token. */
  readonly reuseCount: number;
  /** Whether a lease pins the first token. */
  readonly leased: boolean;
}

export interface TreeSnapshotNode extends TreeSegment {
  /** The same in every snapshot. */
  readonly id: number;
  /** An index into `TreeSnapshot.nodes`. Undefined for the children of a scope's root. */
  readonly parent: number | undefined;
  /** This and `subtreeTokens` include the nodes that the snapshot omits. */
  readonly childCount: number;
  /** The tokens of this node and of all its descendants. */
  readonly subtreeTokens: number;
  /** The positions of its checkpoints, from `start + 1` to `start + tokenCount`. Absent if it has none. */
  readonly checkpoints?: readonly number[];
}

/** The counts and totals include what the lists omit. */
export interface TreeSnapshot {
  /** In descending order of `subtreeTokens`. */
  readonly nodes: readonly TreeSnapshotNode[];
  readonly nodeCount: number;
  /** The number of nodes without a parent. */
  readonly topLevelCount: number;
  /** In descending order of `tokenCount`. */
  readonly segments: readonly TreeSegment[];
  readonly segmentCount: number;
  /** Named leases first, then in descending order of `tokenCount`. */
  readonly leases: readonly (LeaseInfo & TextPreview)[];
  readonly leaseCount: number;
  readonly cachedTokens: number;
  readonly leasedTokens: number;
  /** Absent for a model without cache groups. */
  readonly checkpointCount?: number;
}

export function listScopes(tree: RadixTree, tenant: string | undefined): CachedScope[] {
  return listRoots(tree, tenant).map((root) => {
    const { cachedTokens, leasedTokens, checkpointCount } = flattenTrees([root]);
    return { ...parseScope(root.scope), cachedTokens, leasedTokens, ...(tree.checkpoints && { checkpointCount }) };
  });
}

/**
 * Selects the `maxNodeCount` nodes with the largest subtrees. A quarter as many are selected of each of: the most
 * leased subtrees, the most reused subtrees, the longest segments, and `leases`. It visits every node, so it must not
 * be called at every step.
 */
export function snapshotTree(
  tree: RadixTree,
  leases: readonly Lease[],
  maxNodeCount: number,
  tenant: string | undefined,
): TreeSnapshot {
  const roots = listRoots(tree, tenant);
  const flatTree = flattenTrees(roots);
  const { nodes, cachedTokens, leasedTokens, checkpointCount } = flatTree;
  const nodeLimit = Math.min(maxNodeCount, MAX_SNAPSHOT_NODES);
  const listLimit = nodeLimit >> 2;
  // A few pins must not be displaced by many larger breakpoints.
  const leaseScores = leases.map(({ named, tokenCount }) => tokenCount + (named ? 2 ** 32 : 1));
  return {
    nodes: selectNodes(flatTree, nodeLimit, listLimit),
    nodeCount: nodes.length,
    topLevelCount: roots.reduce((sum, { children }) => sum + (children?.size ?? 0), 0),
    ...selectSegments(flatTree, listLimit),
    leases: selectLargest(leaseScores, listLimit).map((index) => describeLease(leases[index]!)),
    leaseCount: leases.length,
    cachedTokens,
    leasedTokens,
    ...(tree.checkpoints && { checkpointCount }),
  };
}

type FlatTree = ReturnType<typeof flattenTrees>;

/** Lists the descendants of `roots` breadth-first. A child of a root has the parent index -1. */
function flattenTrees(roots: readonly RadixNode[]) {
  const nodes: RadixNode[] = [];
  for (const { children } of roots) for (const child of children?.values() ?? []) nodes.push(child);
  const parentIndices = nodes.map(() => -1);
  // Later passes read these arrays, because reading the nodes again would miss the CPU cache.
  const tokenCounts: number[] = [];
  const childCounts: number[] = [];
  const leasedCounts: number[] = [];
  const reusedCounts: number[] = [];
  const totals = { cachedTokens: 0, leasedTokens: 0, checkpointCount: 0 };
  for (let index = 0; index < nodes.length; index++) {
    const { tokens, isPinned, reuseCount, children, checkpoints } = nodes[index]!;
    tokenCounts.push(tokens.length);
    childCounts.push(children?.size ?? 0);
    leasedCounts.push(isPinned ? tokens.length : 0);
    reusedCounts.push(reuseCount * tokens.length);
    totals.cachedTokens += tokens.length;
    if (isPinned) totals.leasedTokens += tokens.length;
    totals.checkpointCount += checkpoints?.length ?? 0;
    if (!children) continue;
    for (const child of children.values()) {
      nodes.push(child);
      parentIndices.push(index);
    }
  }
  return { nodes, parentIndices, tokenCounts, childCounts, leasedCounts, reusedCounts, ...totals };
}

function sumSubtrees(parentIndices: readonly number[], values: readonly number[]): Float64Array {
  const sums = new Float64Array(values);
  for (let index = sums.length - 1; index >= 0 && parentIndices[index]! >= 0; index--) {
    sums[parentIndices[index]!]! += sums[index]!;
  }
  return sums;
}

function selectNodes(flatTree: FlatTree, largestCount: number, extraCount: number): TreeSnapshotNode[] {
  const { nodes, parentIndices, tokenCounts, childCounts, leasedCounts, reusedCounts } = flatTree;
  const sizes = sumSubtrees(parentIndices, tokenCounts);
  // No child has a larger sum or a lower index than its parent, so each selection includes its nodes' ancestors.
  const selection = new Set([
    ...selectLargest(sizes, largestCount),
    ...selectLargest(sumSubtrees(parentIndices, leasedCounts), extraCount),
    ...selectLargest(sumSubtrees(parentIndices, reusedCounts), extraCount),
  ]);
  const selected = [...selection].sort((first, second) => sizes[second]! - sizes[first]!);
  const snapshotIndices = new Map(selected.map((index, snapshotIndex) => [index, snapshotIndex]));
  return selected.map((index) => {
    const node = nodes[index]!;
    return {
      ...describeSegment(node, tokenCounts[index]!, node.tokens),
      id: getNodeId(node),
      parent: snapshotIndices.get(parentIndices[index]!),
      childCount: childCounts[index]!,
      subtreeTokens: sizes[index]!,
      ...(node.checkpoints?.length && { checkpoints: node.checkpoints.map(({ position }) => position) }),
    };
  });
}

/** A conversation is a chain of short nodes, so each node is merged with its only child. */
function selectSegments({ nodes, parentIndices, tokenCounts, childCounts }: FlatTree, maxCount: number) {
  /** At the first node of each segment, and otherwise 0. */
  const lengths = new Float64Array(tokenCounts);
  let segmentCount = nodes.length;
  for (let index = nodes.length - 1; index >= 0 && parentIndices[index]! >= 0; index--) {
    if (childCounts[parentIndices[index]!] !== 1) continue;
    lengths[parentIndices[index]!]! += lengths[index]!;
    lengths[index] = 0;
    segmentCount--;
  }
  const segments = selectLargest(lengths, maxCount).map((index) => {
    let node = nodes[index]!;
    const tokens = node.tokens.slice(0, PREVIEW_TOKEN_COUNT);
    while (tokens.length < PREVIEW_TOKEN_COUNT && node.children?.size === 1) {
      node = node.mostRecentChild!;
      tokens.push(...node.tokens.slice(0, PREVIEW_TOKEN_COUNT));
    }
    return describeSegment(nodes[index]!, lengths[index]!, tokens);
  });
  return { segments, segmentCount };
}

function getNodeId(node: RadixNode): number {
  if (!idsByNode.has(node)) idsByNode.set(node, Math.floor(Math.random() * 2 ** 48));
  return idsByNode.get(node)!;
}

function describeSegment(firstNode: RadixNode, tokenCount: number, tokens: readonly number[]): TreeSegment {
  const { scope, start, reuseCount, isPinned } = firstNode;
  return { start, tokenCount, reuseCount, leased: isPinned, ...createPreview(scope, tokens) };
}

function describeLease(lease: Lease): LeaseInfo & TextPreview {
  let tokens: number[] = [];
  for (let node = lease.node; node; node = node.parent) {
    if (node.start < PREVIEW_TOKEN_COUNT) tokens = node.tokens.slice(0, PREVIEW_TOKEN_COUNT).concat(tokens);
  }
  return { ...createPreview(lease.scope, tokens), ...toLeaseInfo(lease) };
}

function createPreview(scope: string, tokens: readonly number[]): TextPreview {
  const { tenant, cacheScope } = parseScope(scope);
  return { tenant, firstTokens: cacheScope === '' ? tokens.slice(0, PREVIEW_TOKEN_COUNT) : undefined };
}

function listRoots(tree: RadixTree, tenant: string | undefined): RadixNode[] {
  return [...tree.roots.values()].filter(({ scope }) => tenant === undefined || isTenantScope(scope, tenant));
}
