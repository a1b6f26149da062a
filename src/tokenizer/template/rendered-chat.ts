import type { Chat, ChatLocation, ForkQuery } from '../chat.ts';
import { AddedTokenMatcher, type PromptPart } from '../encoding/added-tokens.ts';
import type { AddedToken } from '../encoding/tokenizer-json.ts';
import type { TemplateSources } from '../tokenizer-files.ts';
import { ChatTemplate, type RenderedChat } from './chat-template.ts';
import { findTextForks, type TextFork } from './fork-probes.ts';

/** Everything that a task thread needs to render a model's chats. It excludes the vocabulary, so it is small. */
export interface ChatTemplateConfig {
  readonly sources: TemplateSources;
  readonly controlTokens: readonly AddedToken[];
  readonly namedTokens: ReadonlyMap<string, string>;
  readonly templateDate?: string;
  readonly defaultTemplateArguments?: Readonly<Record<string, unknown>>;
}

export function createChatTemplate({
  sources,
  controlTokens,
  namedTokens,
  templateDate,
  defaultTemplateArguments,
}: ChatTemplateConfig): ChatTemplate {
  return new ChatTemplate(
    sources,
    { controlTokenMatcher: new AddedTokenMatcher(controlTokens), namedTokens },
    templateDate,
    defaultTemplateArguments,
  );
}

/** A rendering, with the text forks that its `ForkQuery` asked for. */
export interface ProbedChat extends RenderedChat {
  readonly forks?: { readonly textForks: readonly TextFork[]; readonly breakpointCount: number };
}

export function renderAndProbeChat(
  template: ChatTemplate,
  chat: Chat,
  locations?: readonly ChatLocation[],
  forkQuery?: ForkQuery,
): ProbedChat {
  const rendering = template.render(chat, locations);
  if (!forkQuery) return rendering;
  const textForks = findTextForks(template, chat, rendering.text, forkQuery.questionStarts);
  return { ...rendering, forks: { textForks, breakpointCount: forkQuery.breakpointCount } };
}

/** A `ProbedChat` that is cloned between threads with a constant number of copies, regardless of its part count. */
export interface PackedRenderedChat extends Omit<ProbedChat, 'parts'> {
  /** For each part: its start and end in `text`, and its control token's id or `NO_TOKEN`. */
  readonly spans: Int32Array;
}

const NO_TOKEN = -1;
const FIELDS_PER_SPAN = 3;

export function packRenderedChat({ text, parts, offsets, forks }: ProbedChat): PackedRenderedChat {
  const spans: number[] = [];
  let end = 0;
  for (const part of parts) {
    const content = typeof part === 'string' ? part : part.content;
    // A control token with `lstrip` or `rstrip` may have consumed the whitespace between two parts.
    const start = text.indexOf(content, end);
    end = start + content.length;
    spans.push(start, end, typeof part === 'string' ? NO_TOKEN : part.id);
  }
  return { text, spans: Int32Array.from(spans), offsets, forks };
}

export function unpackRenderedChat({ text, spans, offsets, forks }: PackedRenderedChat): ProbedChat {
  function* readParts(): Generator<PromptPart> {
    for (let index = 0; index < spans.length; index += FIELDS_PER_SPAN) {
      const [content, id] = [text.slice(spans[index], spans[index + 1]), spans[index + 2]!];
      yield id === NO_TOKEN ? content : { id, content };
    }
  }
  return { text, parts: readParts(), offsets, forks };
}
