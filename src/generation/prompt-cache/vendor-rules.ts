import { MINUTE_MS } from '../../common/time-units.ts';

/** One vendor's prompt-cache accounting rules. With `--usage vendor`, usage follows them instead of actual reuse. */
export interface VendorRules {
  /** The entries' namespace. */
  readonly name: string;
  /** A shorter prefix is neither read nor written. */
  readonly minTokens: number;
  /**
   * Entries are written at every multiple of `incrementTokens`, at no charge, and expire `ttlMs` after their last use.
   */
  readonly automatic?: { readonly incrementTokens: number; readonly ttlMs: number };
  /**
   * Without `automatic`, entries are written only at breakpoints, and looked up at most this many blocks before one.
   */
  readonly lookbackBlocks?: number;
}

/** Bounds the cost of hashing the name for each prompt. */
const MAX_MODEL_NAME_LENGTH = 1024;

/** A dialect passes one of these with every request, adjusted for the model or the request. */
export const VENDOR_RULES = {
  anthropic: { name: 'anthropic', minTokens: 1024, lookbackBlocks: 19 },
  /** Before GPT-5.6. */
  openai: { name: 'openai', minTokens: 1024, automatic: { incrementTokens: 128, ttlMs: 5 * MINUTE_MS } },
  /** From GPT-5.6. The dialect adds the implicit breakpoint. */
  openaiBreakpoints: { name: 'openaiBreakpoints', minTokens: 1024, lookbackBlocks: 20 },
  /** Implicit caching. Its increment and TTL are undocumented. */
  gemini: { name: 'gemini', minTokens: 1024, automatic: { incrementTokens: 128, ttlMs: 5 * MINUTE_MS } },
} as const satisfies Record<string, VendorRules>;

/** Vendors keep a separate cache for each model. */
export function scopeRulesToModel(rules: VendorRules, model: string): VendorRules {
  return { ...rules, name: `${rules.name} ${model.slice(0, MAX_MODEL_NAME_LENGTH)}` };
}
