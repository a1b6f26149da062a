import type { ForkQuery, QuestionStart } from '../../tokenizer/chat.ts';
import type { Conversation, PromptLocation } from './conversation.ts';
import type { NormalizedChat } from './normalize-conversation.ts';

/** Requests a prompt's `PromptForks`. */
export type ForkOptions = Pick<ForkQuery, 'breakpointCount'>;

/** Asks about the first and the last question of `conversation`, or about one after it if it has none. */
export function createForkQuery(
  { messages }: Conversation,
  normalized: NormalizedChat,
  breakpointCount: number,
): ForkQuery {
  const isQuestion = ({ role }: Conversation['messages'][number]) => role === 'user';
  const questionIndices = new Set([messages.findIndex(isQuestion), messages.findLastIndex(isQuestion)]);
  const questionStarts = [...questionIndices].map((message) =>
    locateQuestion(normalized, message < 0 ? { at: 'end' } : { at: 'message', message, offset: 0 }),
  );
  return { questionStarts, breakpointCount };
}

/** A blank or absent question maps to the end of the content before it, which may be in a turn with another role. */
function locateQuestion(normalized: NormalizedChat, location: PromptLocation): QuestionStart {
  const mapped = normalized.mapLocation(location);
  if (!mapped || 'tool' in mapped) return { message: 0, offset: 0 };
  const { message, offset = 0 } = mapped;
  return normalized.chat.messages[message]!.role === 'user' ? { message, offset } : { message: message + 1, offset: 0 };
}
