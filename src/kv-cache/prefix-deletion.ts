import { createHash } from 'node:crypto';
import { pruneSubtree } from './eviction/evict-page.ts';
import type { DormantLeases } from './leases/dormant-leases.ts';
import { toLeaseInfo } from './leases/lease.ts';
import type { LeaseRegistry } from './leases/lease-registry.ts';
import { isRevokedByReset, type RemoteReset } from './offload/deletion.ts';
import type { Prefix } from './offload/protocol.ts';
import type { PrefixCache } from './prefix-cache.ts';
import { matchPrefix } from './prefix-match.ts';
import { getPrefixTokens, type RadixNode } from './radix-node.ts';
import type { RadixTree } from './radix-tree.ts';
import { isTenantScope } from './scope.ts';

export interface AppliedReset {
  /** The prefixes that remain, because their leases were not revoked. */
  readonly leasedPrefixes: Prefix[];
  /** Whether the reset deleted the first page of `tokens` from `scope`. */
  wasDeleted(scope: string, tokens: Int32Array): boolean;
}

/**
 * Deletes `prefix` and its continuations, except for pinned nodes and the leading tokens that another prompt shares.
 * Returns the number of leading tokens that stay cached, which is less than the length of `prefix`.
 */
export function deletePrefix(tree: RadixTree, { scope, tokens }: Prefix): number {
  tree.policy.deletePrefix?.({ scope, tokens });
  const { node, length } = matchPrefix(tree.getRoot(scope), 0, tokens, tokens.length);
  const matchesOnlyOtherPrompts = length < tokens.length && (length < node.end || node.children || !node.parent);
  if (matchesOnlyOtherPrompts) return length;
  // Ascend to the nearest pin or branch point.
  let subtree = node;
  while (subtree.parent!.parent && subtree.parent!.children!.size === 1 && !subtree.parent!.isPinned) {
    subtree = subtree.parent!;
  }
  const retainedLength = node.isPinned ? Math.min(length, tokens.length - 1) : subtree.start;
  pruneSubtree(tree, subtree, () => true);
  return retainedLength;
}

/** The cached prefix of `tokenCount` tokens whose SHA-256 is `digest`. */
export function findPrefixByDigest(
  tree: RadixTree,
  scope: string,
  tokenCount: number,
  digest: string,
): Prefix | undefined {
  const stack = [{ node: tree.getRoot(scope), hash: createHash('sha256') }];
  for (let parent = stack.pop(); parent; parent = stack.pop()) {
    for (const node of parent.node.children?.values() ?? []) {
      const hash = parent.hash.copy().update(new Int32Array(node.tokens.slice(0, tokenCount - node.start)));
      if (node.end < tokenCount) stack.push({ node, hash });
      else if (hash.digest('hex') === digest) return { scope, tokens: getPrefixTokens(node).slice(0, tokenCount) };
    }
  }
  return undefined;
}

/** The longest pinned prefixes that start with `prefix`. */
export function listPinnedPrefixes(tree: RadixTree, { scope, tokens }: Prefix): Prefix[] {
  const match = matchPrefix(tree.getRoot(scope), 0, tokens, tokens.length);
  const nodes: RadixNode[] = match.length === tokens.length && match.node.isPinned ? [match.node] : [];
  for (const node of nodes) for (const child of node.children?.values() ?? []) if (child.isPinned) nodes.push(child);
  return nodes.filter((node) => node.pinnedChildCount === 0).map((node) => ({ scope, tokens: getPrefixTokens(node) }));
}

/**
 * Applies another replica's reset. Public prefixes are retained: they come from this replica's configuration, and
 * would only be recomputed.
 */
export function applyRemoteReset(
  cache: PrefixCache,
  leases: LeaseRegistry,
  dormantLeases: DormantLeases,
  reset: RemoteReset,
): AppliedReset {
  const { tree, pageSize } = cache;
  // The roots of deleted scopes keep their tokens, so `wasDeleted` can still match against them.
  const previousRoots = new Map([...tree.roots].filter(([scope]) => isTenantScope(scope, reset.tenant)));
  dormantLeases.deleteWhere((lease) => isRevokedByReset(reset, lease));
  for (const lease of leases.list(reset.tenant)) if (isRevokedByReset(reset, toLeaseInfo(lease))) leases.release(lease);

  // A scope with a remaining lease is pruned instead of deleted.
  const leasedScopes = new Set(leases.list(reset.tenant).map(({ scope }) => scope));
  cache.deleteScopes((scope) => isTenantScope(scope, reset.tenant) && !leasedScopes.has(scope));
  for (const scope of leasedScopes) pruneSubtree(tree, tree.getRoot(scope), () => true);
  tree.policy.deleteScopes?.((scope) => leasedScopes.has(scope));
  cache.deletionListener?.(({ scope }) => leasedScopes.has(scope));
  return {
    leasedPrefixes: [...leasedScopes].flatMap((scope) => listPinnedPrefixes(tree, { scope, tokens: new Int32Array() })),
    wasDeleted(scope, tokens) {
      const root = previousRoots.get(scope);
      const tokenCount = Math.min(pageSize, tokens.length);
      return root !== undefined && matchPrefix(root, 0, tokens, tokenCount).length === tokenCount;
    },
  };
}
