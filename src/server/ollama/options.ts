import Type, { type Static } from 'typebox';
import { quoteValue } from '../../common/errors.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import type { Conversation, JsonFormat } from '../../generation/input/conversation.ts';
import { createFieldError } from '../http/api-error.ts';
import { SaltFields } from '../openai/caching.ts';
import { ReasoningFields, readReasoning } from '../openai/reasoning.ts';
import { readSamplingFields, SamplingFields, TopLogprobCount } from '../openai/sampling-fields.ts';
import { getOrderedJson } from '../protocol/json-source.ts';
import { AnyObject, OptionalBoolean, OptionalString, optional, typeUnion } from '../protocol/schema.ts';
import { defineRequestObject } from '../protocol/unsupported-fields.ts';

const PENALTY_NAMES = ['repeat_penalty', 'presence_penalty', 'frequency_penalty'] as const;
const SHARED_NAMES = ['temperature', 'top_p', 'top_k', 'min_p', 'seed', 'stop', 'repeat_last_n'] as const;

/** The undeclared options, such as `num_ctx` and `num_gpu`, only allocate resources, and are ignored. */
const Options = defineRequestObject(
  {
    ...Type.Pick(SamplingFields, [...SHARED_NAMES, ...PENALTY_NAMES]).properties,
    num_predict: optional(Type.Integer()),
  },
  { typical_p: [1], tfs_z: [1], mirostat: [0], penalize_newline: [true] },
);

/** The fields that /api/chat and /api/generate share. */
export const CommonFields = Type.Object({
  model: OptionalString,
  stream: OptionalBoolean,
  options: optional(Options),
  format: optional(typeUnion(Type.String(), AnyObject)),
  think: ReasoningFields.properties.think,
  logprobs: OptionalBoolean,
  top_logprobs: TopLogprobCount,
  keep_alive: optional(typeUnion(Type.String(), Type.Number())),
  priority: SamplingFields.properties.priority,
  ...SaltFields.properties,
});
export type CommonFields = Static<typeof CommonFields>;

/** `body` must be the parsed object itself, not a copy: `getOrderedJson` looks up its source text. */
export function readCommonFields(body: CommonFields): Omit<GenerationRequest, 'prompts'> {
  const { cache_salt, extra_key, priority, options } = body;
  return {
    ...readSamplingFields({ ...toSamplingFields(options ?? {}), cache_salt, extra_key, priority }),
    jsonFormat: readFormat(body),
    topLogprobs: body.logprobs ? (body.top_logprobs ?? 0) : undefined,
  };
}

export function readThink({ think }: CommonFields): Pick<Conversation, 'thinking' | 'reasoningEffort'> {
  return readReasoning({ think });
}

/** A negative `num_predict` is no limit, a `seed` of -1 is random, and a `repeat_last_n` of 0 disables the penalties. */
function toSamplingFields(options: Static<typeof Options>): SamplingFields {
  const names = [...SHARED_NAMES, ...(options.repeat_last_n === 0 ? [] : PENALTY_NAMES)];
  return {
    ...Object.fromEntries(names.map((name) => [name, options[name]])),
    seed: options.seed === -1 ? undefined : options.seed,
    n_predict: Math.max(options.num_predict ?? -1, -1),
  };
}

function readFormat(body: CommonFields): JsonFormat | undefined {
  const { format } = body;
  if (!format) return undefined;
  if (format === 'json') return { field: 'format' };
  if (typeof format === 'object') return { schema: getOrderedJson(body, 'format'), field: 'format' };
  throw createFieldError('format', `must be "json" or a JSON Schema object, got ${quoteValue(format)}`);
}
