import { hash } from 'node:crypto';
import Type, { type Static } from 'typebox';
import { HOUR_MS, MINUTE_MS } from '../../common/time-units.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import type { Breakpoint, PromptLocation } from '../../generation/input/conversation.ts';
import { LIMITS } from '../../generation/limits.ts';
import { scopeRulesToModel, VENDOR_RULES } from '../../generation/prompt-cache/vendor-rules.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';
import type { ReaderOptions } from '../protocol/dialect.ts';
import { optional, stringEnum } from '../protocol/schema.ts';

export const TTLS_MS = {
  '5m': 5 * MINUTE_MS,
  '30m': 30 * MINUTE_MS,
  '1h': HOUR_MS,
  '12h': 12 * HOUR_MS,
  '24h': 24 * HOUR_MS,
} as const;
/** Includes the implicit breakpoint. */
const MAX_BREAKPOINTS = 4;
/** A scope is copied and hashed repeatedly and outlives its request, so a longer key is replaced by its hash. */
const MAX_VERBATIM_KEY_LENGTH = 16_384;

const Ttl = optional(stringEnum(['30m', '12h']));
const CacheSalt = optional(Type.String({ maxLength: LIMITS.cacheSaltCharacters }));

/** SGLang's `extra_key` is a second salt. */
export const SaltFields = Type.Object({ cache_salt: CacheSalt, extra_key: CacheSalt });

export function readSalt({ cache_salt: salt, extra_key: extraKey }: Static<typeof SaltFields>): string | undefined {
  return extraKey ? JSON.stringify({ salt: salt ?? '', extraKey }) : (salt ?? undefined);
}

/** Breakpoint fields of a part, a message or a tool. Gateways forward Anthropic's `cache_control` as any type. */
export const BreakpointFields = Type.Object({
  prompt_cache_breakpoint: optional(Type.Object({ mode: optional(stringEnum(['explicit'])), ttl: Ttl })),
  cache_control: Type.Optional(
    Type.Unsafe<{ ttl?: unknown } | null>({
      type: ['object', 'array', 'string', 'number', 'boolean', 'null'],
      properties: { ttl: {} },
    }),
  ),
});

export const CachingFields = Type.Object({
  ...SaltFields.properties,
  prompt_cache_key: optional(Type.String()),
  prompt_cache_retention: optional(stringEnum(['in_memory', 'in-memory', '24h'])),
  prompt_cache_options: optional(
    Type.Object({
      mode: optional(stringEnum(['implicit', 'explicit'])),
      ttl: Ttl,
      prewarm: optional(Type.Boolean()),
      comparison_response_id: optional(Type.String()),
    }),
  ),
  cache_control: BreakpointFields.properties.cache_control,
});

/** A breakpoint as the request gives it. Without `ttlMs` it takes the request's default TTL. */
export type RequestedBreakpoint = PromptLocation & { readonly ttlMs?: number };

export function readBreakpointFields(
  { prompt_cache_breakpoint, cache_control }: Static<typeof BreakpointFields>,
  location: PromptLocation,
): RequestedBreakpoint[] {
  const ttl = prompt_cache_breakpoint ? prompt_cache_breakpoint.ttl : cache_control?.ttl === '1h' ? '1h' : '5m';
  return prompt_cache_breakpoint || cache_control ? [{ ...location, ttlMs: ttl ? TTLS_MS[ttl] : undefined }] : [];
}

/** `breakpoints` must be in prompt order. */
export function readCachingFields(
  body: Static<typeof CachingFields> & { readonly model?: string | null },
  {
    messages,
    breakpoints,
  }: { readonly messages: readonly ChatMessage[]; readonly breakpoints: readonly RequestedBreakpoint[] },
  { partitionByCacheKey }: ReaderOptions,
): Partial<GenerationRequest> {
  const { prompt_cache_options: options, prompt_cache_key: key } = body;
  const salt = readSalt(body);
  const lastInputIndex = messages.findLastIndex(({ role }) => role !== 'assistant');
  const lastTurn: PromptLocation = lastInputIndex < 0 ? { at: 'end' } : { at: 'message', message: lastInputIndex };
  const explicit = [...breakpoints, ...readBreakpointFields({ cache_control: body.cache_control }, lastTurn)];
  const has24HourRetention = body.prompt_cache_retention === '24h';
  const hasBreakpoints = Boolean(options) || explicit.length > 0 || supportsBreakpoints(body.model ?? '');
  // A request with no caching options takes no lease. Otherwise single-use prompts would exhaust the tenant's quota.
  const implicit: RequestedBreakpoint[] =
    (hasBreakpoints || has24HourRetention) && options?.mode !== 'explicit' ? [lastTurn] : [];
  const defaultTtlMs = TTLS_MS[options?.ttl ?? (has24HourRetention ? '24h' : '30m')];
  const resolvedBreakpoints = [...explicit, ...implicit]
    .slice(-MAX_BREAKPOINTS)
    .map((breakpoint): Breakpoint => ({ ...breakpoint, ttlMs: breakpoint.ttlMs ?? defaultTtlMs }));
  const systemMessageCount = messages.findIndex(({ role }) => role !== 'system');
  const { openai, openaiBreakpoints } = VENDOR_RULES;
  const automaticRules = has24HourRetention
    ? { ...openai, automatic: { ...openai.automatic, ttlMs: defaultTtlMs } }
    : openai;
  return {
    cacheScope: partitionByCacheKey && key ? getPartitionScope(salt ?? '', key) : salt,
    breakpoints: resolvedBreakpoints,
    lookupLocations: [
      ...explicit,
      ...(systemMessageCount > 0 ? [{ at: 'message', message: systemMessageCount - 1 } as const] : []),
    ],
    vendorRules: scopeRulesToModel(hasBreakpoints ? openaiBreakpoints : automaticRules, body.model ?? ''),
    ...(options?.prewarm && { maxTokens: 0, minTokens: 0 }),
  };
}

function getPartitionScope(salt: string, key: string): string {
  return JSON.stringify([salt, key.length > MAX_VERBATIM_KEY_LENGTH ? [hash('sha256', JSON.stringify(key))] : key]);
}

/** OpenAI uses breakpoints from GPT-5.6 on. The major version is one digit, because Azure names 3.5 `gpt-35`. */
function supportsBreakpoints(model: string): boolean {
  const [, major = 0, minor = 0] = /\bgpt-(\d)(?!\d)(?:\.(\d+))?/.exec(model) ?? [];
  return Number(major) > 5 || (Number(major) === 5 && Number(minor) >= 6);
}
