// Prompt logprobs are kept on the radix tree's nodes, so that they are scoped, evicted and deleted with their tokens.

import {
  copyPackedLogprobs,
  countPackedTokens,
  createPackedLogprobs,
  type PackedLogprobs,
  viewPackedLogprobs,
} from '../common/packed-logprobs.ts';
import type { MatchResult } from './prefix-match.ts';
import type { RadixNode } from './radix-node.ts';

/**
 * Copies the cached logprobs of the tokens of `match` from position `start` on to `target`, up to the first token that has
 * none or too few alternatives. Returns that token's position, or `start` if it is earlier.
 */
export function loadLogprobs(match: MatchResult, start: number, target: PackedLogprobs): number {
  const path: RadixNode[] = [];
  for (let node = match.node; node.parent && node.end > start; node = node.parent) path.push(node);
  let position = start;
  for (const node of path.reverse()) {
    const end = Math.min(match.length, getScoredEnd(node, target.topCount));
    if (end <= position || node.start > position) break;
    copyPackedLogprobs(viewPackedLogprobs(node.logprobs!, position - node.start, end - node.start), target, position);
    position = end;
  }
  return position;
}

/** Caches the logprobs of the tokens of `match`, except on nodes that have as many with as many alternatives. */
export function storeLogprobs(match: MatchResult, source: PackedLogprobs): void {
  for (let node = match.node; node.parent; node = node.parent) {
    const end = Math.min(node.end, match.length);
    if (getScoredEnd(node, source.topCount) < end) extendLogprobs(node, source, end);
  }
}

/** A prefill extends its leaf once per chunk, so the memory of a leaf's logprobs grows geometrically. */
function extendLogprobs(node: RadixNode, source: PackedLogprobs, end: number): void {
  const { start, logprobs } = node;
  const { topCount } = source;
  let memory =
    logprobs?.topCount === topCount ? { topCount, values: new Float64Array(logprobs.values.buffer) } : undefined;
  let copyStart = getScoredEnd(node, topCount);
  if (!memory || start + countPackedTokens(memory) < end) {
    const maxEnd = node.children ? end : countPackedTokens(source);
    memory = createPackedLogprobs(Math.min(2 * (end - start), maxEnd - start), topCount);
    copyStart = start;
  }
  copyPackedLogprobs(viewPackedLogprobs(source, copyStart, end), memory, copyStart - start);
  node.logprobs = viewPackedLogprobs(memory, 0, end - start);
}

/** Divides the logprobs of a node that has been split into `upper` and `lower`. */
export function splitLogprobs(upper: RadixNode, lower: RadixNode): void {
  const { logprobs } = lower;
  if (!logprobs) return;
  upper.logprobs = sliceLogprobs(logprobs, 0, upper.tokens.length);
  lower.logprobs = sliceLogprobs(logprobs, upper.tokens.length);
}

function getScoredEnd({ start, logprobs }: RadixNode, topCount: number): number {
  return start + (logprobs && logprobs.topCount >= topCount ? countPackedTokens(logprobs) : 0);
}

function sliceLogprobs(logprobs: PackedLogprobs, start: number, end?: number): PackedLogprobs {
  return { topCount: logprobs.topCount, values: viewPackedLogprobs(logprobs, start, end).values.slice() };
}
