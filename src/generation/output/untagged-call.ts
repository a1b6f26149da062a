import type { ToolCallSyntax } from '../../common/output-syntax.ts';

// Some models, such as Qwen2.5-Coder, write a call's JSON bare, in a code fence or in a tag that they invent.
// Some system prompts ask for a list after the word `functools`, which their templates do not render.

const OPENING = /^\s*(?:(```\w*)|<(\w+)>|functools)?\s*(?:\[\s*)?\{/;
const OPENING_PREFIX = /^\s*(?:`{1,2}|<\w*|(?:```\w*|<\w+>|functools)?\s*(?:\[\s*)?)$/;
const LEADING_TAG = /^\s*(<\w+>)/;
/** Bounds the text that is buffered before it is known to be no call. */
const MAX_OPENING_LENGTH = 64;

export interface UntaggedCallStart {
  /** The length of the text before the opening brace. */
  readonly openingLength: number;
  /** What may come between and after the calls. Longer texts precede their prefixes. */
  readonly markup: readonly string[];
}

/** Whether `content` starts with a JSON object, or a list of them, that has none of the markers of `syntax`. */
export function findUntaggedCall(content: string, syntax: ToolCallSyntax): UntaggedCallStart | 'incomplete' | 'absent' {
  const text = content.slice(0, MAX_OPENING_LENGTH);
  const markers = [syntax.startMarker, syntax.otherStartMarker];
  const leadingTag = LEADING_TAG.exec(text)?.[1];
  if (leadingTag && markers.some((marker) => marker?.startsWith(leadingTag))) return 'absent';
  const [opening, fence, tag] = OPENING.exec(text) ?? [];
  if (opening === undefined) {
    const isPrefix = OPENING_PREFIX.test(text) || 'functools'.startsWith(text.trimStart());
    return isPrefix && text.length < MAX_OPENING_LENGTH ? 'incomplete' : 'absent';
  }
  const markup = tag ? [`<${tag}>`, `</${tag}>`] : fence ? [fence, '```'] : [];
  return { openingLength: opening.length - 1, markup };
}
