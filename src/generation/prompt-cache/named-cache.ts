import type { Conversation, ToolChoice } from '../input/conversation.ts';
import type { VendorRules } from './vendor-rules.ts';

export interface NamedCacheRequest {
  readonly tenant: string;
  readonly chat: Pick<Conversation, 'messages' | 'tools'>;
  /** The default for requests that use the cache. */
  readonly toolChoice?: ToolChoice;
  readonly expiresAtMs: number;
  /** Extends `expiresAtMs` by the duration of the prefill, for a client that specified a TTL. */
  readonly startsTtlAfterPrefill?: boolean;
  /** Dialect-specific fields, such as a display name, which are stored and returned unchanged. */
  readonly labels?: Readonly<Record<string, string>>;
  /** With `--usage vendor`, a cache shorter than `vendorRules.minTokens` is rejected. */
  readonly vendorRules?: VendorRules;
}

/**
 * A prefix that requests refer to by id, such as Gemini's `cachedContents`. `toCacheRecord` writes it to disk, so the
 * names of its fields, and of those in `chat` and `toolChoice`, are a stored format.
 */
export interface NamedCache extends Omit<NamedCacheRequest, 'vendorRules' | 'startsTtlAfterPrefill'> {
  /** Lower-case letters and digits. */
  readonly id: string;
  readonly tokenCount: number;
  readonly createdAtMs: number;
  readonly updatedAtMs: number;
  /** The local time that is passed to the chat template. It is fixed at creation, so that the prefix never changes. */
  readonly templateTime?: string;
  /** Each distinct token sequence that `chat` has rendered to, in base64. KV may be cached under any of them. */
  readonly renderings?: readonly string[];
}
