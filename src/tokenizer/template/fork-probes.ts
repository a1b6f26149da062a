import { RequestError } from '../../common/errors.ts';
import type { Chat, ChatMessage, QuestionStart } from '../chat.ts';
import type { ChatTemplate } from './chat-template.ts';

/** A likely later prompt, which has this prompt's text up to `offset` and then `continuation`. */
export interface TextFork {
  readonly offset: number;
  readonly continuation: string;
}

/** The text that is tokenized on each side of a fork, in UTF-16 units. */
export const FORK_CONTEXT_LENGTH = 64;
/** An abbreviated chat keeps the whole turns within this many messages before the last user message. */
const RECENT_MESSAGE_COUNT = 8;
/** Precedes the probe question, to reveal whether the template trims it. */
const PROBE_PADDING = '\n\t';
/** A question that starts with whitespace can change the last token of its role header. */
const LEADING_WHITESPACE = ['', '\n', '  '];
const PROBE_CALL = { id: 'abcdefghi', name: 'probe', argumentsJson: '{}' };

type Template = Pick<ChatTemplate, 'render' | 'capabilities'>;

/** Returns the texts of some later prompts that could follow `chat`. */
type Probe = (chat: Chat) => string[];

/**
 * Finds where likely later prompts diverge from `text`, the rendering of `chat`: those with another question at one of
 * `questionStarts`, the next turn, and the next step of a tool loop. It renders examples of them, so it needs no
 * knowledge of the template.
 */
export function findTextForks(
  template: Template,
  chat: Chat,
  text: string,
  questionStarts: readonly QuestionStart[],
): TextFork[] {
  const prober = new ForkProber(template, chat, text);
  const { messages } = chat;
  const lastUserIndex = messages.findLastIndex(({ role }) => role === 'user');
  const recentStart = messages.findIndex(
    ({ role }, index) => role === 'user' && index >= lastUserIndex - RECENT_MESSAGE_COUNT,
  );
  const recentChat = prober.abbreviate((index) => index >= recentStart);
  const questionForks = questionStarts.flatMap((start) =>
    prober.findForks(
      (base) => prober.renderOtherQuestions(base, start),
      start.message >= lastUserIndex ? recentChat : chat,
    ),
  );
  const responseForks = prober.findForks((base) => prober.renderNextTurn(base), recentChat);
  if (chat.tools?.length) {
    const lastAssistantIndex = messages.findLastIndex(({ role }) => role === 'assistant');
    const lastStepStart = Math.max(lastUserIndex, lastAssistantIndex);
    const lastStepChat = prober.abbreviate((index) => index === lastUserIndex || index >= lastStepStart);
    responseForks.push(...prober.findForks((base) => prober.renderNextToolStep(base), lastStepChat));
  }
  // The probes have no reasoning, so one that extends the whole prompt differs only from a response that has some.
  const { reasoningSyntax } = template.capabilities;
  const mayReason = reasoningSyntax !== undefined && !text.trimEnd().endsWith(reasoningSyntax.end);
  return [...questionForks, ...responseForks.filter(({ offset }) => mayReason || offset < text.length)];
}

class ForkProber {
  private readonly template: Template;
  private readonly chat: Chat;
  private readonly text: string;
  /** The renderings of `chat` and of its abbreviations. Undefined if the template rejects one. */
  private readonly renderings = new Map<Chat, string | undefined>();

  constructor(template: Template, chat: Chat, text: string) {
    this.template = template;
    this.chat = chat;
    this.text = text;
    this.renderings.set(chat, text);
  }

  /** Keeps one tool, the leading system message and the selected messages, so that a probe is cheap to render. */
  abbreviate(isSelected: (messageIndex: number) => boolean): Chat {
    const { chat } = this;
    const messages = chat.messages.filter(({ role }, index) => isSelected(index) || (index === 0 && role === 'system'));
    // An abbreviation must be rendered itself, which costs more than it saves unless it omits most items.
    const toolCount = chat.tools?.length ?? 0;
    const keepsMost = 2 * (messages.length + Math.min(1, toolCount)) > chat.messages.length + toolCount;
    return keepsMost ? chat : { ...chat, messages, tools: chat.tools?.slice(0, 1) };
  }

  /** Measures each fork from the end of `base`. Probes the whole chat if the prompt does not end in the same text. */
  findForks(probe: Probe, base: Chat): TextFork[] {
    const { text } = this;
    const baseText = this.renderings.getOrInsertComputed(base, () => this.tryRender(base)[0]);
    const probeTexts = baseText === undefined ? [] : probe(base);
    const forks = probeTexts.flatMap((probeText) => {
      const sharedLength = getCommonTextLength(baseText!, probeText);
      const suffix = baseText!.slice(sharedLength);
      const continuation = probeText.slice(sharedLength, sharedLength + FORK_CONTEXT_LENGTH);
      return text.endsWith(suffix) ? [{ offset: text.length - suffix.length, continuation }] : [];
    });
    const isConclusive = forks.length > 0 && forks.length === probeTexts.length;
    return isConclusive || base === this.chat ? forks : this.findForks(probe, this.chat);
  }

  renderOtherQuestions(base: Chat, { message, offset }: QuestionStart): string[] {
    const index = message - (this.chat.messages.length - base.messages.length);
    const original = base.messages[index];
    const { content, ...fields } = original?.role === 'user' ? original : { content: '' };
    // Both words are common enough to be merged with a space that ends the role header.
    const question = `${content.slice(offset).trimStart().startsWith('t') ? 'a' : 'the'} question of the fork probe`;
    const probeContent = content.slice(0, offset) + PROBE_PADDING + question;
    const texts = this.renderMessages(base, index, [{ ...fields, role: 'user', content: probeContent }]);
    return texts.flatMap((text) =>
      text.includes(PROBE_PADDING + question)
        ? LEADING_WHITESPACE.map((whitespace) => text.replace(PROBE_PADDING + question, whitespace + question))
        : [text],
    );
  }

  renderNextTurn(base: Chat): string[] {
    return this.renderAfterResponse(base, { role: 'assistant', content: 'Yes' }, { role: 'user', content: 'Why' });
  }

  renderNextToolStep(base: Chat): string[] {
    const result = { role: 'tool', content: 'Done', name: PROBE_CALL.name, toolCallId: PROBE_CALL.id } as const;
    return this.renderAfterResponse(base, { role: 'assistant', content: '', toolCalls: [PROBE_CALL] }, result);
  }

  private renderAfterResponse(base: Chat, response: ChatMessage, next: ChatMessage): string[] {
    const { length } = base.messages;
    const last = base.messages.at(-1);
    return last?.role === 'assistant'
      ? this.renderMessages(base, length - 1, [{ ...response, ...last }, next])
      : this.renderMessages(base, length, [response, next]);
  }

  private renderMessages(base: Chat, keptCount: number, appended: readonly ChatMessage[]): string[] {
    const messages = [...base.messages.slice(0, keptCount), ...appended];
    return this.tryRender({ ...base, messages, generationPromptMode: 'add' });
  }

  /** Returns no text if the template rejects `chat`. */
  private tryRender(chat: Chat): string[] {
    try {
      return [this.template.render(chat).text];
    } catch (error) {
      if (error instanceof RequestError) return [];
      throw error;
    }
  }
}

function getCommonTextLength(first: string, second: string): number {
  let length = 0;
  while (length < first.length && first.charCodeAt(length) === second.charCodeAt(length)) length++;
  return length;
}
