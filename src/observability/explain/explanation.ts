import type { RequestOutcome } from '../../generation/generation.ts';
import type { PromptLocation, SectionKind } from '../../generation/input/conversation.ts';

// These types are the JSON of the /cache routes, the request log and `reprise explain --json`, so field names are fixed.

export const CACHE_REASONS = [
  'hit',
  'first_seen',
  'diverged',
  'evicted',
  'expired',
  'missing_checkpoint',
  'missing_logprobs',
] as const;
export type CacheReason = (typeof CACHE_REASONS)[number];

/** Why a prompt diverged from an earlier one, before text that the two have in common. */
export type DivergenceCause =
  | 'timestamp'
  | 'identifier'
  | 'whitespace'
  | 'reordered'
  | 'tools_changed'
  | 'history_edited'
  | 'dynamic_first'
  | 'template'
  | 'other';

/** Any cause of lost tokens. */
export type MissCause = DivergenceCause | 'evicted' | 'expired' | 'missing_checkpoint' | 'missing_logprobs';

/** Usage patterns that cost money or time, whether or not this request hit. */
export type WarningKind =
  | 'retry_loop'
  | 'no_breakpoint'
  | 'under_minimum'
  | 'breakpoint_after_change'
  | 'writes_never_read'
  | 'cold_burst'
  | 'idle_named_cache';

export interface Warning {
  readonly kind: WarningKind;
  /** One sentence. */
  readonly fix: string;
}

export interface Divergence {
  readonly cause: DivergenceCause;
  /** The first token that differs. */
  readonly token: number;
  /** Absent for a raw prompt. */
  readonly section?: SectionKind;
  /** The location of `token` in the request. */
  readonly place?: PromptLocation;
  /** Prompt text: the end of the common prefix, then the continuation of each prompt. */
  readonly excerpt: { readonly shared: string; readonly previous: string; readonly current: string };
}

/** Why a prompt hit or missed the cache. */
export interface CacheDiagnosis {
  readonly reason: CacheReason;
  /** Tokens that were computed although an earlier request had them. 0 for `hit` and `first_seen`. */
  readonly lostTokens: number;
  /** The response id of that earlier request. */
  readonly comparedWith?: string;
  /** Only for `diverged`. */
  readonly divergence?: Divergence;
  /** One sentence. Present if tokens were lost. */
  readonly fix?: string;
}

/** In US dollars, at the prices of the vendor whose API was called. */
export interface Cost {
  readonly withCache: number;
  readonly withoutCache: number;
}

export interface TokenCounts {
  readonly prompt: number;
  readonly reused: number;
  /** Tokens after `reused` that a lease was created for. */
  readonly written: number;
  readonly output: number;
}

/** `GET /cache/requests/{response id}`. A request with several prompts is explained by its first. */
export interface Explanation extends CacheDiagnosis {
  /** The response id. */
  readonly id: string;
  /** Increases with each of the tenant's finished requests. */
  readonly sequence: number;
  /** Arrival time, as Unix time in milliseconds. */
  readonly atMs: number;
  readonly tenant: string;
  /** From the `x-feature` header, or empty. */
  readonly feature: string;
  readonly dialect: string;
  readonly outcome: RequestOutcome;
  readonly tokens: TokenCounts;
  /** Tokens that matched a cached prefix but had no checkpoint, even if another `reason` lost more. Absent if 0. */
  readonly missingCheckpointTokens?: number;
  /** When `--max-retention` expires the earlier prompt that `divergence.excerpt` quotes. Absent without either. */
  readonly excerptExpiresAtMs?: number;
  /** Adds up to `tokens.reused`. `memory` is always present. */
  readonly reusedByTier: Readonly<Record<string, number>>;
  /** In prompt order. Empty for a raw prompt. */
  readonly sections: readonly { readonly kind: SectionKind; readonly tokens: number; readonly reused: number }[];
  /** The first four add up to `totalMs`, and the first three to the time to the first token. */
  readonly time: {
    readonly tokenizeMs: number;
    readonly queueMs: number;
    readonly prefillMs: number;
    readonly decodeMs: number;
    readonly totalMs: number;
    /** An estimate of what the reused tokens would have added to `prefillMs`. */
    readonly savedMs: number;
  };
  readonly cost: Cost;
  readonly warnings: readonly Warning[];
}

/** `GET /cache/requests?after=SEQUENCE&limit=COUNT`, for the caller's tenant. */
export interface RecentRequests {
  /** Newest first. */
  readonly requests: readonly Explanation[];
  /** The `after` for the next poll. */
  readonly latest: number;
}

export interface RankedCause {
  readonly cause: MissCause;
  readonly requests: number;
  readonly lostTokens: number;
  readonly fix: string;
  /** The id of the latest such request. */
  readonly example: string;
}

/** `GET /cache/causes`, for the caller's tenant, since start-up or the last cache reset. */
export interface CauseReport {
  /** Sorted by `lostTokens`, descending. */
  readonly causes: readonly RankedCause[];
  readonly warnings: readonly (Warning & { readonly requests: number })[];
  readonly totals: {
    readonly requests: number;
    readonly byReason: Readonly<Record<CacheReason, number>>;
    readonly tokens: TokenCounts;
    readonly lostTokens: number;
    /** Reused tokens over prompt tokens, or 0. */
    readonly hitRate: number;
    readonly savedMs: number;
  };
  /** `withoutLosses` is the cost if `lostTokens` were 0. */
  readonly cost: Cost & { readonly withoutLosses: number };
}
