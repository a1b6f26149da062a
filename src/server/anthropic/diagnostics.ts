import type { Generation } from '../../generation/generation.ts';
import type { Explainer } from '../../observability/explain/explainer.ts';

/** Builds a message's `diagnostics`. Returns null if the prompt does not diverge from that of `previousId`. */
export async function getCacheDiagnostics(
  explainer: Explainer,
  { trace }: Generation,
  previousId: string,
): Promise<object | null> {
  // A response cache hit has no trace, because it never reaches the engine.
  if (!trace) return { cache_miss_reason: { type: 'unavailable' } };
  const comparison = await explainer.compareWithRequest(trace, previousId);
  if (!comparison) return { cache_miss_reason: { type: 'previous_message_not_found' } };
  const { changeSource: changed, missedTokens } = comparison;
  // Anthropic does not report expiry as a miss reason.
  if (!changed) return null;
  const type = `${changed === 'template' ? 'messages' : changed}_changed`;
  return { cache_miss_reason: { type, cache_missed_input_tokens: missedTokens } };
}
