import type { ChatMessage, Prompt } from './client.ts';
import { createSeededText, createSeededTokens } from './seeded-random.ts';

/** `chat` and `text` approximate one token per word. Only `tokens` gives exact prompt lengths. */
export type PromptFormat = 'chat' | 'text' | 'tokens';

/** A prompt segment whose pseudorandom content is seeded by `key`. */
export interface PromptSegment {
  readonly key: string;
  readonly tokenCount: number;
  readonly role: ChatMessage['role'];
  /** An instruction, or the model's actual output. It replaces the seeded content unless the format is `tokens`. */
  readonly text?: string;
}

/** One request: the segments that it appends to the conversation, and its output length. */
export interface Turn {
  readonly segments: readonly PromptSegment[];
  readonly outputTokens: number;
  /** The delay between the previous turn's response and this request. */
  readonly thinkTimeMs?: number;
}

export type Conversation = readonly Turn[];

export function renderPrompt(segments: readonly PromptSegment[], format: PromptFormat, vocabSize?: number): Prompt {
  if (format === 'tokens')
    return { prompt: segments.flatMap(({ key, tokenCount }) => createSeededTokens(key, tokenCount, vocabSize)) };

  const messages: ChatMessage[] = [];
  for (const { key, tokenCount, role, text } of segments) {
    const previousContent = messages.at(-1)?.role === role ? messages.pop()!.content : '';
    messages.push({ role, content: previousContent + (text ?? createSeededText(key, tokenCount)) });
  }
  return format === 'chat' ? { messages } : { prompt: messages.map(({ content }) => content).join('') };
}
