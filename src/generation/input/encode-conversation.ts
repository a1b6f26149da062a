import { RequestError } from '../../common/errors.ts';
import type { TaskRunner } from '../../common/threads/task-pool.ts';
import type { EncodedPrompt } from '../../tokenizer/prompt-encoder.ts';
import { getDecodedLength } from '../../tokenizer/token-table.ts';
import type { TokenizerClient } from '../../tokenizer/tokenizer-client.ts';
import { LIMITS } from '../limits.ts';
import type { ChatLayout, Conversation, PromptLocation, SectionKind } from './conversation.ts';
import { listItemEnds } from './conversation.ts';
import { createForkQuery, type ForkOptions } from './fork-query.ts';
import { mapLocations, normalizeConversation } from './normalize-conversation.ts';
import type { RenderTaskInput } from './render-conversation-task.ts';
import { isExpensiveToRender } from './render-cost.ts';

/**
 * Returns a conversation's prompt, and the number of tokens entirely before each of `locations` (0 for a location that
 * the template omits). Any number of locations costs one or two extra renderings, and never changes the tokens. With `runTask`,
 * a large conversation is rendered on a task thread.
 */
export async function encodeConversation(
  tokenizer: TokenizerClient,
  conversation: Conversation,
  locations: readonly PromptLocation[],
  scopeKey: string,
  runTask?: TaskRunner,
  forkOptions?: ForkOptions,
): Promise<EncodedPrompt> {
  if ((conversation.tools?.length ?? 0) > LIMITS.tools) {
    const message = `'tools' must not have more than ${LIMITS.tools} tools, got ${conversation.tools!.length}.`;
    throw new RequestError('invalid_request', message, 'tools');
  }
  if (runTask && isExpensiveToRender(conversation, locations.length)) {
    const input: RenderTaskInput = { templateConfig: tokenizer.templateConfig, conversation, locations, forkOptions };
    return tokenizer.encodeRenderedChat(
      await runTask(new URL('./render-conversation-task.ts', import.meta.url).href, input),
      scopeKey,
    );
  }
  const normalized = normalizeConversation(conversation, tokenizer.templateCapabilities);
  const { chatLocations, alignResults } = mapLocations(normalized, locations);
  const breakpoints = mapLocations(normalized, locations.slice(0, forkOptions?.breakpointCount ?? 0));
  const forkQuery = forkOptions && createForkQuery(conversation, normalized, breakpoints.chatLocations.length);
  const { tokens, tokenCounts, forks } = await tokenizer.encodeChatWithLocations(
    normalized.chat,
    chatLocations,
    scopeKey,
    forkQuery,
  );
  return {
    tokens,
    tokenCounts: alignResults(tokenCounts),
    forks: forks && { ...forks, stableTokenCounts: breakpoints.alignResults(forks.stableTokenCounts) },
  };
}

/** A tool or a message, with the template's text before it. */
interface PromptSpan {
  readonly location: PromptLocation;
  readonly kind: SectionKind;
  readonly contentStart: number;
  readonly end: number;
}

export async function computeChatLayout(
  tokenizer: TokenizerClient,
  conversation: Conversation,
  scopeKey: string,
  runTask?: TaskRunner,
): Promise<ChatLayout> {
  const { messages, tools = [] } = conversation;
  const ends = listItemEnds(conversation);
  const starts = messages.map((_, message): PromptLocation => ({ at: 'message', message, offset: 0 }));
  const { tokens, tokenCounts } = await encodeConversation(
    tokenizer,
    conversation,
    [...ends, ...starts],
    scopeKey,
    runTask,
  );
  const kinds = [...tools.map((): SectionKind => 'tools'), ...getSectionKinds(conversation)];
  const spans = ends
    .map((location, index): PromptSpan => {
      const contentStart = location.at === 'message' ? tokenCounts[ends.length + location.message]! : 0;
      return { location, kind: kinds[index]!, contentStart, end: tokenCounts[index]! };
    })
    .sort((left, right) => left.end - right.end);

  function locateToken(tokenIndex: number): PromptLocation {
    const span = spans.find(({ end }) => end > tokenIndex);
    if (span?.location.at !== 'message') return span?.location ?? { at: 'end' };
    const { content, toolCalls } = messages[span.location.message]!;
    const getTextLength = (start: number, end: number) =>
      getDecodedLength(tokenizer.tokenTable, tokens.subarray(start, end));
    // Count from the end where possible, because a billing header may have been removed from the start.
    const offset = toolCalls?.length
      ? getTextLength(span.contentStart, tokenIndex)
      : content.trimEnd().length - getTextLength(Math.max(tokenIndex, span.contentStart), span.end);
    return { ...span.location, offset: Math.min(Math.max(offset, 0), content.length) };
  }
  return { tokens, sections: mergeIntoSections(spans, tokens.length), locateToken };
}

function getSectionKinds({ messages }: Conversation): SectionKind[] {
  const firstTurnIndex = messages.findIndex(({ role }) => role !== 'system');
  const lastAssistantIndex = messages.slice(0, -1).findLastIndex(({ role }) => role === 'assistant');
  return messages.map((_, index) => {
    if (firstTurnIndex < 0 || index < firstTurnIndex) return 'system';
    return index <= lastAssistantIndex ? 'history' : 'lastTurn';
  });
}

function mergeIntoSections(spans: readonly PromptSpan[], tokenCount: number): ChatLayout['sections'] {
  const sections: { kind: SectionKind; start: number; end: number }[] = [];
  for (const { kind, end } of [...spans, { kind: 'lastTurn' as const, end: tokenCount }]) {
    const last = sections.at(-1);
    if (last?.kind === kind) last.end = end;
    else if (end > (last?.end ?? 0)) sections.push({ kind, start: last?.end ?? 0, end });
  }
  return sections;
}
