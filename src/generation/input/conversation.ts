import type { UnparsedJson } from '../../common/json/unparsed-json.ts';
import type { TextFormat } from '../../engine/structured-output/grammar-source.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';

export type { TextFormat };

/**
 * A chat as the client sent it. `normalizeConversation` removes the billing header, merges consecutive turns, relocates
 * later system messages and converts tool-call ids, so a dialect does none of that. Every dialect joins text parts with
 * `\n`, gives each tool result its own message, and puts a turn's tool results before its text.
 */
export interface Conversation {
  readonly messages: readonly ChatMessage[];
  readonly tools?: readonly Tool[];
  /** `add` appends the assistant's header, `continue` leaves the last message open (prefill), `none` adds nothing. */
  readonly generationPromptMode: 'add' | 'continue' | 'none';
  /** The local time that `strftime_now` formats, as YYYY-MM-DDTHH:mm:ss. Defaults to the server's. */
  readonly templateTime?: string;
  /** If omitted, the template's default applies. A model without reasoning ignores it. */
  readonly thinking?: boolean;
  /** The template's `reasoning_effort` variable. Most templates have none. */
  readonly reasoningEffort?: string;
  /** True if `templateArguments` has the request's `documents`. A template that ignores them is then an error. */
  readonly hasDocuments?: boolean;
  readonly templateArguments?: Readonly<Record<string, unknown>> | UnparsedJson;
}

export interface Tool {
  readonly name: string;
  readonly description?: string;
  /** JSON Schema, with lower-case type names. Like `JsonFormat.schema`, it is plain, ordered or unparsed JSON. */
  readonly parameters?: unknown;
  /** Enforces all of `parameters` on every call, and rejects an unsupported keyword. It is not rendered. */
  readonly strict?: boolean;
  /** For a strict tool with one string parameter: that string's language, enforced if it has a DFA. It is not rendered. */
  readonly inputFormat?: TextFormat;
}

/** None of these changes the prompt. `name` requires exactly one call; `names` restricts `auto` or `required`. */
export type ToolChoice =
  | 'auto'
  | 'none'
  | 'required'
  | { readonly name: string }
  | { readonly names: readonly string[]; readonly required: boolean };

/** Without `schema`, any JSON object is valid. `field` is the request field that errors name. */
export interface JsonFormat {
  readonly schema?: unknown;
  readonly field: string;
  /** Forbids whitespace between the tokens of the JSON. */
  readonly isCompact?: boolean;
}

/**
 * The end of a prefix. Indices and offsets refer to the conversation before normalization. The field names are also the
 * JSON of `divergence.place` in an explanation.
 */
export type PromptLocation =
  | { readonly at: 'tool'; readonly tool: number }
  /** After `offset` UTF-16 units of the message's content. Without it, after the content and any tool calls. */
  | { readonly at: 'message'; readonly message: number; readonly offset?: number }
  /** After the last message, before the assistant's header; or the end of a raw prompt. */
  | { readonly at: 'end' };

/** Requests a lease of `ttlMs` on the prefix up to a location. Repeating it renews the lease. */
export type Breakpoint = PromptLocation & { readonly ttlMs: number };

/** The token ranges of a chat's sections. */
export interface ChatLayout {
  readonly tokens: Int32Array;
  /** In token order, with no gaps. A kind appears twice if the template splits it. */
  readonly sections: readonly { readonly kind: SectionKind; readonly start: number; readonly end: number }[];
  /** Returns the tool, or the message and offset, that produced a token. Template text belongs to the item after it. */
  locateToken(tokenIndex: number): PromptLocation;
}

export type SectionKind = 'tools' | 'system' | 'history' | 'lastTurn';

/** Returns the end of each tool, then the end of each message. */
export function listItemEnds({ tools = [], messages }: Conversation): PromptLocation[] {
  return [
    ...tools.map((_, tool): PromptLocation => ({ at: 'tool', tool })),
    ...messages.map((_, message): PromptLocation => ({ at: 'message', message })),
  ];
}
