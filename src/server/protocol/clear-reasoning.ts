import type { ChatMessage } from '../../tokenizer/chat.ts';

/**
 * Removes the reasoning of all but the last `turnCount` assistant turns. A turn runs from one user message to the next,
 * tool calls included. The turn that is about to be generated counts only if `includesCurrentTurn` is set.
 */
export function clearEarlierReasoning(
  messages: readonly ChatMessage[],
  { turnCount, includesCurrentTurn }: { readonly turnCount: number; readonly includesCurrentTurn: boolean },
): ChatMessage[] {
  let [seenCount, isCounted] = [Number(includesCurrentTurn), includesCurrentTurn];
  return messages
    .toReversed()
    .map((message) => {
      if (message.role === 'user') isCounted = false;
      if (message.reasoning === undefined) return message;
      if (!isCounted) seenCount++;
      isCounted = true;
      return seenCount > turnCount ? { ...message, reasoning: undefined } : message;
    })
    .reverse();
}
