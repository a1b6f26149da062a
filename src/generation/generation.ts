import type { SamplingOptions } from '../engine/engine.ts';
import type { Infill } from '../tokenizer/infill.ts';
import type {
  Breakpoint,
  Conversation,
  JsonFormat,
  PromptLocation,
  TextFormat,
  ToolChoice,
} from './input/conversation.ts';
import type { LineLimits } from './output/line-limiter.ts';
import type { VendorRules } from './prompt-cache/vendor-rules.ts';
import type { RequestTrace } from './request-trace.ts';

export type Prompt =
  | { readonly kind: 'chat'; readonly chat: Conversation }
  | { readonly kind: 'text'; readonly text: string; readonly addSpecialTokens: boolean }
  | { readonly kind: 'infill'; readonly infill: Infill; readonly addSpecialTokens: boolean }
  /** `ServedModel` validates the ids against the vocabulary, so a dialect need not. */
  | { readonly kind: 'tokens'; readonly tokens: ArrayLike<unknown> };

export interface CacheNamespace {
  /** Determined by the API key. Defaults to the empty string, the tenant of a server without keys. */
  readonly tenant?: string;
  /** The client's `cache_salt`. Requests share cached prefixes only if both `tenant` and `cacheScope` are equal. */
  readonly cacheScope?: string;
}

/** The dialect-neutral request. An omitted setting takes the model's default. */
export interface GenerationRequest extends CacheNamespace {
  /** The choices of prompt `p` start at index `p * choicesPerPrompt`. */
  readonly prompts: readonly Prompt[];
  readonly choicesPerPrompt?: number;
  /** Among the tenant's requests, a lower value runs sooner. The default is 0. */
  readonly priority?: number;
  /** With 0, the prompt is only prefilled and leased, and each choice finishes by `length` with no text. */
  readonly maxTokens?: number;
  /** Neither a stop token nor a stop string ends a choice within this many tokens. */
  readonly minTokens?: number;
  readonly sampling?: Partial<SamplingOptions>;
  readonly stopStrings?: readonly string[];
  readonly includeStopString?: boolean;
  readonly stopTokenIds?: readonly number[];
  /** A choice that reaches one of them finishes by `length`. */
  readonly lineLimits?: LineLimits;
  /** Continues past the model's EOS tokens. */
  readonly ignoreEos?: boolean;
  readonly keepSpecialTokens?: boolean;
  /** Returns each token's logprob, with this many alternatives. */
  readonly topLogprobs?: number;
  /** Starts each choice with its prompt, including prompt logprobs if `topLogprobs` is set. */
  readonly echo?: boolean;
  /** Defaults to `auto`. It never changes the prompt, so it cannot cause a cache miss. */
  readonly toolChoice?: ToolChoice;
  /** False allows at most one tool call. */
  readonly parallelToolCalls?: boolean;
  readonly jsonFormat?: JsonFormat;
  /** Constrains the content to a choice, a regular expression or a grammar. It excludes `jsonFormat` and tool calls. */
  readonly textFormat?: TextFormat;
  /**
   * Which events the client receives before a choice ends: `text` is everything except tool calls. Under a schema the
   * other events are buffered until the choice is validated, and an invalid choice is retried only if none of it was
   * sent.
   */
  readonly streaming?: 'text' | 'all';
  /** In any order. They only add leases, and are never needed for a hit. A raw prompt supports only `end`. */
  readonly breakpoints?: readonly Breakpoint[];
  /** The named cache whose tools and messages precede the chat's own. An unknown id fails with `not_found`. */
  readonly namedCacheId?: string;
  /** Used only with `--usage vendor`. */
  readonly vendorRules?: VendorRules;
  /** The block boundaries for a vendor's lookback, in order. Defaults to the end of each tool and message. */
  readonly blockEnds?: readonly PromptLocation[];
  /** Locations at which a vendor also looks up an entry, regardless of lookback distance, without writing one. */
  readonly lookupLocations?: readonly PromptLocation[];
}

/** A request that the engine has accepted. */
export interface Generation {
  /** Ends when every choice has finished, and throws if the engine fails. Closing the iterator cancels the request. */
  readonly events: AsyncIterable<GenerationEvent>;
  readonly choiceCount: number;
  /** Absent for a response-cache hit. */
  readonly trace?: RequestTrace;
}

/** Each event carries the request's cumulative usage, so the last one carries the total. */
export type GenerationEvent = { readonly usage: Usage } & (
  | /** Emitted once, when all prompts are scheduled and their usage is final. */ { readonly type: 'started' }
  | ChoiceEvent
);

/** Reasoning comes first. A tool call's arguments follow it contiguously, until the next call, text or finish. */
export type ChoiceEvent =
  /** Content or an echoed prompt, never the assistant prefill. `text` is empty while output is being buffered. */
  | {
      readonly type: 'text';
      readonly choiceIndex: number;
      readonly text: string;
      readonly logprobs: readonly LogprobEntry[];
    }
  | { readonly type: 'reasoning'; readonly choiceIndex: number; readonly text: string }
  /** `callIndex` starts at 0. `id` is nine letters and digits, to which a dialect may add a prefix such as `call_`. */
  | {
      readonly type: 'toolCall';
      readonly choiceIndex: number;
      readonly callIndex: number;
      readonly id: string;
      readonly name: string;
    }
  /** The `json` deltas concatenate to the JSON object that the model generated, which may be malformed or truncated. */
  | { readonly type: 'toolArguments'; readonly choiceIndex: number; readonly callIndex: number; readonly json: string }
  | { readonly type: 'finished'; readonly choiceIndex: number; readonly finish: Finish };

/** The values of `reason` are part of the library's API. */
export type Finish =
  /** `toolCalls` replaces `endToken` in a choice that called a tool. */
  | { readonly reason: 'endToken' | 'toolCalls' }
  /** `isContextWindowFull` if the context window, not `maxTokens`, was the limit. */
  | { readonly reason: 'length'; readonly isContextWindowFull?: boolean }
  | { readonly reason: 'stopString'; readonly stopString: string };

export interface Usage {
  /** Each prompt counts once, whatever the number of choices. */
  readonly promptTokens: number;
  /** The part of `promptTokens` that was read from the prefix cache. */
  readonly cachedTokens: number;
  /** The part of `promptTokens`, after `cachedTokens`, on which a lease was granted. */
  readonly cacheWriteTokens: number;
  /** `cacheWriteTokens` by the breakpoints' `ttlMs`. A TTL with no tokens is absent. */
  readonly cacheWriteTokensByTtlMs: Readonly<Record<number, number>>;
  /** Includes the tokens of attempts that failed schema validation. */
  readonly outputTokens: number;
  /** Part of `outputTokens`. */
  readonly reasoningTokens: number;
}

export interface LogprobEntry {
  readonly bytes: Uint8Array;
  /** Where the token begins in the choice's text, in code points. */
  readonly textOffset: number;
  /** Null for a prompt's first token, which has no logprob. */
  readonly logprob: number | null;
  readonly alternatives: readonly { readonly bytes: Uint8Array; readonly logprob: number }[];
}

export type RequestOutcome = 'completed' | 'cancelled' | 'failed';

/** One choice's events, accumulated by `collectGeneration`. */
export interface CollectedChoice {
  text: string;
  reasoning: string;
  readonly toolCalls: { readonly id: string; readonly name: string; argumentsJson: string }[];
  readonly logprobs: LogprobEntry[];
  finish?: Finish;
}

export function countChoices({ prompts, choicesPerPrompt = 1 }: GenerationRequest): number {
  return prompts.length * choicesPerPrompt;
}

/** Counts each token's own logprob and its alternatives. */
export function countLogprobs(entries: readonly LogprobEntry[]): number {
  return entries.reduce((count, { alternatives }) => count + 1 + alternatives.length, 0);
}
