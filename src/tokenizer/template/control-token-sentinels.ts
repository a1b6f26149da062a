import { AddedTokenMatcher, type PromptPart } from '../encoding/added-tokens.ts';
import { SENTINEL, SENTINELS } from '../jinja/sentinel.ts';
import type { Dict, Value } from '../jinja/values.ts';

/** The control tokens that a model generates within its output, and that clients send back in assistant messages. */
const ASSISTANT_CONTROL_TOKEN = /^(?:<\/?(?:think|tool_call)>|<\|\/?tool_call\|>)$/;
/** Captures the prefix of a token that a template may concatenate with a role, as in `'<|' + role + '|>'`. */
const ROLE_TOKEN_PREFIX = /^(.{2,}?)(?:system|user|assistant|tool)\W+$/;
/** Hides a quoted control token from a template's searches. Client text is well formed, so it cannot contain this. */
const ESCAPE = `${SENTINEL}~;`;

/**
 * Puts `SENTINEL` before each control token that a template itself writes, and only those are encoded as control
 * tokens. Client strings are made well formed, so they cannot contain that lone surrogate, however the template joins,
 * trims or replaces them.
 */
export class ControlTokenSentinels {
  private readonly controlTokenMatcher: AddedTokenMatcher;
  private assistantTokenMatcher: AddedTokenMatcher;
  private readonly roleTokenPrefixes: readonly string[];

  constructor(controlTokenMatcher: AddedTokenMatcher) {
    this.controlTokenMatcher = controlTokenMatcher;
    this.assistantTokenMatcher = new AddedTokenMatcher(
      controlTokenMatcher.tokens.filter(({ content }) => ASSISTANT_CONTROL_TOKEN.test(content)),
    );
    this.roleTokenPrefixes = controlTokenMatcher.tokens.flatMap(
      ({ content }) => ROLE_TOKEN_PREFIX.exec(content)?.[1] ?? [],
    );
  }

  /** Adds those of `markers` that are control tokens to the ones that an assistant message may contain. */
  addAssistantTokens(markers: readonly string[]): void {
    const { tokens } = this.assistantTokenMatcher;
    this.assistantTokenMatcher = new AddedTokenMatcher(
      this.controlTokenMatcher.tokens.filter((token) => tokens.includes(token) || markers.includes(token.content)),
    );
  }

  /** Puts `ESCAPE` into each control token that the text of `messages` quotes. Undefined if there is none. */
  escapeMessages(messages: Value): Value | undefined {
    let isChanged = false;
    const escapeText = (text: string) =>
      replaceMatches(text, this.controlTokenMatcher, (content, index) => {
        if (text[index - 1] === SENTINEL) return content;
        isChanged = true;
        return content.replace(/^./su, (first) => first + ESCAPE);
      });
    const escaped = (messages as readonly Dict[]).map(
      (message) =>
        new Map(message.entries().map(([key, field]) => [key, typeof field === 'string' ? escapeText(field) : field])),
    );
    return isChanged ? escaped : undefined;
  }

  tagTemplateText(text: string): string {
    const tagged = tagMatches(text, this.controlTokenMatcher);
    const rolePrefix = this.roleTokenPrefixes.find((start) => text.endsWith(start));
    return rolePrefix ? tagged.slice(0, -rolePrefix.length) + SENTINEL + rolePrefix : tagged;
  }

  tagAssistantText(text: string): string {
    return this.assistantTokenMatcher.tokens.length === 0 ? text : tagMatches(text, this.assistantTokenMatcher);
  }

  /** Removes the sentinels from `rendered`, and splits the text at the control tokens that they tag. */
  split(rendered: string): { text: string; parts: Iterable<PromptPart> } {
    const offsets: number[] = [];
    const text = rendered.replace(SENTINELS, (_sentinel, offset: number) => {
      offsets.push(offset - offsets.length);
      return '';
    });
    return { text, parts: this.controlTokenMatcher.splitAt(text, offsets) };
  }
}

export function removeEscapes(rendered: string): string {
  return rendered.replaceAll(ESCAPE, '');
}

function tagMatches(text: string, matcher: AddedTokenMatcher): string {
  return replaceMatches(text, matcher, (content) => SENTINEL + content);
}

function replaceMatches(
  text: string,
  matcher: AddedTokenMatcher,
  replace: (content: string, index: number) => string,
): string {
  let replaced = '';
  let copiedEnd = 0;
  for (let match = matcher.find(text, 0); match; match = matcher.find(text, copiedEnd)) {
    replaced += text.slice(copiedEnd, match.index) + replace(match.token.content, match.index);
    copiedEnd = match.index + match.token.content.length;
  }
  return replaced + text.slice(copiedEnd);
}
