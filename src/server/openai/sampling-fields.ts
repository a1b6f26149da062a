import Type, { type Static } from 'typebox';
import type { GenerationRequest } from '../../generation/generation.ts';
import { LIMITS } from '../../generation/limits.ts';
import { createFieldError } from '../http/api-error.ts';
import { resolveAliases } from '../protocol/aliases.ts';
import { numberInRange, OptionalBoolean, optional, typeUnion } from '../protocol/schema.ts';
import { readSalt, SaltFields } from './caching.ts';

const StopString = Type.String({ maxLength: LIMITS.stopStringCharacters });
const ChoiceCount = optional(Type.Integer({ minimum: 1, maximum: LIMITS.choices }));
const RepetitionPenalty = optional(numberInRange(0.01, 100));
export const TokenCount = optional(Type.Integer({ minimum: 0 }));
export const TopLogprobCount = optional(Type.Integer({ minimum: 0, maximum: LIMITS.topLogprobs }));

/** The fields that all of OpenAI's generation routes accept. */
export const SamplingFields = Type.Object({
  model: optional(Type.String()),
  stream: OptionalBoolean,
  stream_options: optional(Type.Object({ include_usage: OptionalBoolean, continuous_usage_stats: OptionalBoolean })),
  n: ChoiceCount,
  n_cmpl: ChoiceCount,
  best_of: optional(Type.Integer()),
  max_tokens: TokenCount,
  n_predict: optional(Type.Integer({ minimum: -1 })),
  max_completion_tokens: TokenCount,
  min_tokens: TokenCount,
  temperature: optional(numberInRange(0, 2)),
  top_p: optional(numberInRange(0, 1)),
  top_k: optional(Type.Integer({ minimum: -1 })),
  min_p: optional(numberInRange(0, 1)),
  presence_penalty: optional(numberInRange(-2, 2)),
  frequency_penalty: optional(numberInRange(-2, 2)),
  repetition_penalty: RepetitionPenalty,
  repeat_penalty: RepetitionPenalty,
  repeat_last_n: optional(Type.Integer()),
  logit_bias: optional(
    Type.Unsafe<Record<string, number>>({
      type: 'object',
      maxProperties: LIMITS.logitBiasEntries,
      propertyNames: { pattern: '^\\d+$' },
      additionalProperties: numberInRange(-100, 100),
    }),
  ),
  seed: optional(Type.Integer()),
  priority: optional(Type.Integer()),
  stop: optional(typeUnion(StopString, Type.Array(StopString, { maxItems: LIMITS.stopStrings }))),
  stop_token_ids: optional(Type.Array(Type.Integer(), { maxItems: LIMITS.stopTokens })),
  include_stop_str_in_output: OptionalBoolean,
  no_stop_trim: OptionalBoolean,
  ignore_eos: OptionalBoolean,
  skip_special_tokens: OptionalBoolean,
  ...SaltFields.properties,
});
export type SamplingFields = Static<typeof SamplingFields>;

export function readSamplingFields(
  body: SamplingFields,
  defaultMaxTokens?: number,
): Omit<GenerationRequest, 'prompts'> {
  const minTokens = body.min_tokens ?? 0;
  const maxTokens = readMaxTokens(body, defaultMaxTokens && Math.max(defaultMaxTokens, minTokens));
  if (maxTokens !== undefined && minTokens > maxTokens)
    throw createFieldError('min_tokens', `must not exceed max_tokens (${maxTokens}), got ${minTokens}`);
  return {
    choicesPerPrompt: readChoiceCount(body),
    priority: body.priority ?? undefined,
    cacheScope: readSalt(body),
    maxTokens,
    minTokens,
    sampling: {
      temperature: body.temperature ?? undefined,
      topP: body.top_p ?? undefined,
      topK: body.top_k === -1 ? 0 : (body.top_k ?? undefined),
      minP: body.min_p ?? undefined,
      presencePenalty: body.presence_penalty ?? undefined,
      frequencyPenalty: body.frequency_penalty ?? undefined,
      repetitionPenalty: readRepetitionPenalty(body),
      logitBias: new Map(Object.entries(body.logit_bias ?? {}).map(([token, bias]) => [Number(token), bias])),
      seed: body.seed ?? undefined,
    },
    stopStrings: [body.stop ?? []].flat(),
    includeStopString: body.include_stop_str_in_output === true || body.no_stop_trim === true,
    stopTokenIds: body.stop_token_ids ?? undefined,
    ignoreEos: body.ignore_eos === true,
    keepSpecialTokens: body.skip_special_tokens === false,
  };
}

/** llama.cpp's `n_predict` is -1 for no limit. */
function readMaxTokens(body: SamplingFields, defaultMaxTokens?: number): number | undefined {
  const maxTokens = body.max_completion_tokens ?? body.max_tokens ?? undefined;
  if (body.n_predict === -1) return maxTokens;
  return resolveAliases({ max_tokens: maxTokens, n_predict: body.n_predict }) ?? defaultMaxTokens;
}

export function readChoiceCount({ n, n_cmpl, best_of: bestOf }: SamplingFields): number | undefined {
  const choiceCount = resolveAliases({ n, n_cmpl });
  if (![1, choiceCount].includes(bestOf ?? 1))
    throw createFieldError('best_of', `must be 1 or equal to n, got ${bestOf}`);
  return choiceCount;
}

/** Penalties apply to the entire context, which is llama.cpp's `repeat_last_n: -1`. */
function readRepetitionPenalty(body: SamplingFields): number | undefined {
  const { repetition_penalty, repeat_penalty, repeat_last_n: repeatLastN } = body;
  const penalty = resolveAliases({ repetition_penalty, repeat_penalty });
  const hasPenalty = (penalty ?? 1) !== 1 || body.presence_penalty || body.frequency_penalty;
  if (hasPenalty && (repeatLastN ?? -1) !== -1) {
    throw createFieldError('repeat_last_n', `must be -1, got ${repeatLastN}: penalties apply to the entire context`);
  }
  return penalty;
}
