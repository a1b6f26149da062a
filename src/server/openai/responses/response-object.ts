import type { Usage } from '../../../generation/generation.ts';
import { TTLS_MS } from '../caching.ts';
import type { OutputItem } from './output-builder.ts';
import type { ResponsesBody } from './request.ts';

export type ResponseObject = ReturnType<typeof createInitialResponse>;

/** A response before its first token, with the request's settings echoed and their required defaults filled in. */
export function createInitialResponse(id: string, model: string, nowMs: number, body: ResponsesBody) {
  const cacheOptions = body.prompt_cache_options;
  return {
    id,
    object: 'response',
    created_at: Math.floor(nowMs / 1000),
    status: 'in_progress' as 'in_progress' | 'completed' | 'incomplete' | 'failed',
    model,
    output: [] as OutputItem[],
    usage: undefined as ReturnType<typeof formatResponseUsage> | undefined,
    error: null as object | null,
    incomplete_details: null as object | null,
    prompt_cache_diagnostics: undefined as object | undefined,
    instructions: body.instructions ?? null,
    previous_response_id: body.previous_response_id ?? null,
    store: body.store ?? true,
    tools: body.echoedTools,
    tool_choice: body.tool_choice ?? 'auto',
    parallel_tool_calls: body.parallel_tool_calls ?? true,
    max_output_tokens: body.max_output_tokens ?? null,
    temperature: body.temperature ?? null,
    top_p: body.top_p ?? null,
    reasoning: body.reasoning ?? null,
    text: { format: body.text?.format ?? { type: 'text' } },
    truncation: 'disabled',
    metadata: body.metadata ?? {},
    prompt_cache_key: body.prompt_cache_key ?? null,
    prompt_cache_retention: body.prompt_cache_retention ?? null,
    prompt_cache_options: cacheOptions
      ? { ...cacheOptions, mode: cacheOptions.mode ?? 'implicit', ttl: cacheOptions.ttl ?? '30m' }
      : undefined,
    access_programs: null,
  };
}

export function formatResponseUsage(usage: Usage) {
  const { promptTokens, cachedTokens, cacheWriteTokens, outputTokens } = usage;
  // The two counts must sum to the total, so TTLs below 12 hours count as `30m` and the rest as `12h`.
  const longTtlTokens = Object.entries(usage.cacheWriteTokensByTtlMs)
    .filter(([ttlMs]) => Number(ttlMs) >= TTLS_MS['12h'])
    .reduce((sum, [, tokens]) => sum + tokens, 0);
  return {
    input_tokens: promptTokens,
    input_tokens_details: {
      cached_tokens: cachedTokens,
      cache_write_tokens: cacheWriteTokens,
      cache_write_tokens_details: { ttl_30m_tokens: cacheWriteTokens - longTtlTokens, ttl_12h_tokens: longTtlTokens },
    },
    output_tokens: outputTokens,
    output_tokens_details: { reasoning_tokens: usage.reasoningTokens },
    total_tokens: promptTokens + outputTokens,
  };
}
