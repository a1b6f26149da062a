import type { RadixNode } from './radix-node.ts';
import { PUBLIC_SCOPE } from './scope.ts';

/** A matched prefix of `length` tokens, the last of which is in `node`. */
export interface MatchResult {
  readonly node: RadixNode;
  readonly length: number;
}

/**
 * The longest prefix match of `tokens`, up to `maxLength`. The search resumes at `length` tokens, which end in `node`.
 */
export function matchPrefix(node: RadixNode, length: number, tokens: Int32Array, maxLength: number): MatchResult {
  for (;;) {
    const { start, tokens: nodeTokens } = node;
    const end = start + nodeTokens.length;
    const matchEnd = Math.min(end, maxLength);
    for (let index = length - start; length < matchEnd && nodeTokens[index] === tokens[length]; index++) length++;
    const child = length === end && length < maxLength ? node.children?.get(tokens[length]!) : undefined;
    if (!child) return { node, length };
    node = child;
  }
}

/** The first `length` tokens of `match`. */
export function truncateMatch(match: MatchResult, length: number): MatchResult {
  let { node } = match;
  while (node.parent && node.start >= length) node = node.parent;
  return { node, length };
}

export interface ScopedMatch {
  /** The match in the request's own scope. */
  readonly own: MatchResult | undefined;
  /** The longer of `own` and the match in `PUBLIC_SCOPE`. */
  readonly longest: MatchResult | undefined;
}

/** Matches a request's `tokens` in its `scope` and in `PUBLIC_SCOPE`. `roots` is `RadixTree.roots`. */
export function matchPrefixInScopes(
  roots: ReadonlyMap<string, RadixNode>,
  scope: string | undefined,
  tokens: Int32Array,
  maxLength: number,
): ScopedMatch {
  if (scope === undefined) return { own: undefined, longest: undefined };
  const [own, publicMatch] = [scope, PUBLIC_SCOPE].map((key) => {
    const root = roots.get(key);
    return root && matchPrefix(root, 0, tokens, maxLength);
  });
  return { own, longest: publicMatch && publicMatch.length > (own?.length ?? 0) ? publicMatch : own };
}

/** Up to `maxCount` tokens that follow `match` on its most recently used path. */
export function getContinuation(match: MatchResult, maxCount: number): number[] {
  const tokens: number[] = [];
  for (let node: RadixNode | undefined = match.node; node && tokens.length < maxCount; node = node.mostRecentChild) {
    const offset = match.length + tokens.length - node.start;
    const end = Math.min(node.tokens.length, offset + maxCount - tokens.length);
    for (let index = offset; index < end; index++) tokens.push(node.tokens[index]!);
  }
  return tokens;
}
