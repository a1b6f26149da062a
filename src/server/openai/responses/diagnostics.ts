import type { PromptComparison } from '../../../observability/explain/cache-miss-analyzer.ts';
import type { ReaderOptions } from '../../protocol/dialect.ts';
import type { ResponseObject } from './response-object.ts';

export type ComparedResponse = Pick<ResponseObject, 'prompt_cache_key' | 'reasoning' | 'usage'>;

/** Builds `prompt_cache_diagnostics`. `previous` is the compared response, if it is stored. */
export function getCacheDiagnostics(
  comparison: PromptComparison | undefined,
  { current, previous }: { readonly current: ResponseObject; readonly previous: ComparedResponse | undefined },
  { partitionByCacheKey }: ReaderOptions,
): object {
  if (!comparison) {
    if (!previous) return { type: 'comparison_response_not_found' };
    if (!partitionByCacheKey || previous.prompt_cache_key === current.prompt_cache_key) return { type: 'unavailable' };
    const { input_tokens, input_tokens_details } = current.usage!;
    const reusableTokens = Math.min(previous.usage!.input_tokens, input_tokens - 1);
    const missedTokens = reusableTokens - input_tokens_details.cached_tokens;
    return formatDiagnostics('prompt_cache_key_changed', { reusableTokens, missedTokens });
  }
  const { changeSource: changed } = comparison;
  const effortChanged = changed === 'template' && previous && previous.reasoning?.effort !== current.reasoning?.effort;
  const part = effortChanged ? 'reasoning_effort' : changed === 'tools' ? 'tools' : 'input';
  return formatDiagnostics(changed && `${part}_changed`, comparison);
}

function formatDiagnostics(reason: string | undefined, { missedTokens, reusableTokens }: PromptComparison): object {
  if (missedTokens <= 0) return { type: 'cache_hit' };
  // OpenAI defines no reason for eviction.
  if (!reason) return { type: 'unavailable' };
  return { type: 'cache_miss', reason, cache_missed_tokens: missedTokens, comparison_reusable_tokens: reusableTokens };
}
