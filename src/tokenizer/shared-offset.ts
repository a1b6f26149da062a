import { getCommonPrefixLength } from '../common/radix.ts';
import type { Coroutine } from '../common/threads/time-slices.ts';
import { getPositionAfter, type PromptPart } from './encoding/added-tokens.ts';
import type { BpeTokenizer } from './encoding/bpe-tokenizer.ts';
import { FORK_CONTEXT_LENGTH, type TextFork } from './template/fork-probes.ts';
import { getTokenByteCount } from './token-table.ts';

/**
 * Returns the offset in `text` up to which it has the same tokens as the prompt that `fork` describes. That is before
 * `fork.offset` if a BPE merge crosses the fork in either prompt. Only the text around the fork is encoded.
 */
export function* findSharedOffset(
  tokenizer: BpeTokenizer,
  text: string,
  { offset, continuation }: TextFork,
  scopeKey: string,
): Coroutine<number> {
  const contextStart = Math.max(0, offset - FORK_CONTEXT_LENGTH);
  const context = text.slice(contextStart, offset + FORK_CONTEXT_LENGTH).toWellFormed();
  const otherContext = (text.slice(contextStart, offset) + continuation).toWellFormed();
  const otherParts = [...tokenizer.controlTokenMatcher.split(otherContext)];
  let [partIndex, partEnd] = [0, 0];
  for (const part of tokenizer.controlTokenMatcher.split(context)) {
    const previousEnd = Math.min(offset, contextStart + partEnd);
    // A control token with `lstrip` or `rstrip` may have consumed the whitespace between two parts.
    const partStart = context.indexOf(getPartText(part), partEnd);
    partEnd = partStart + getPartText(part).length;
    const otherPart = otherParts[partIndex++];
    if (part === otherPart) continue;
    if (typeof part !== 'string' || typeof otherPart !== 'string') return previousEnd;
    const previousPart = otherParts[partIndex - 2];
    const position = typeof previousPart === 'object' ? getPositionAfter(previousPart) : 'continued';
    const tokens = yield* tokenizer.encode(part, position, scopeKey);
    const otherTokens = yield* tokenizer.encode(otherPart, position, scopeKey);
    const sharedTokenCount = getCommonPrefixLength(tokens, otherTokens);
    // The tokenizer may prepend a space to a part. A token for it would count as being before `partStart`.
    if (sharedTokenCount === 0) return previousEnd;
    const unsharedByteCount = tokens
      .subarray(sharedTokenCount)
      .reduce((sum, token) => sum + getTokenByteCount(tokenizer.tokenTable, token), 0);
    const bytes = Buffer.from(part);
    const sharedLength = bytes.toString('utf8', 0, Math.max(0, bytes.length - unsharedByteCount)).length;
    return Math.min(offset, contextStart + partStart + sharedLength);
  }
  return offset;
}

function getPartText(part: PromptPart): string {
  return typeof part === 'string' ? part : part.content;
}
