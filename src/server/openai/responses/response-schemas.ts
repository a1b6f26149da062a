import Type, { type TProperties } from 'typebox';
import { Count, describeStreamableResponse, nullable, tagged } from '../../protocol/response-schema.ts';
import { AnyArray, AnyObject, stringEnum, typeUnion } from '../../protocol/schema.ts';
import { TokenLogprobs } from '../response-schemas.ts';

const OutputText = tagged('output_text', { text: Type.String(), annotations: AnyArray, logprobs: TokenLogprobs });
const ReasoningText = tagged('reasoning_text', { text: Type.String() });

const ITEM_FIELDS = { id: Type.String(), status: stringEnum(['in_progress', 'completed', 'incomplete']) };
const CALL_FIELDS = { call_id: Type.String(), name: Type.String(), namespace: Type.Optional(Type.String()) };
const OutputItem = Type.Union([
  tagged('message', { role: Type.Literal('assistant'), content: Type.Array(OutputText), ...ITEM_FIELDS }),
  tagged('reasoning', {
    summary: AnyArray,
    content: Type.Array(ReasoningText),
    encrypted_content: Type.Optional(Type.String()),
    ...ITEM_FIELDS,
  }),
  tagged('function_call', { ...CALL_FIELDS, arguments: Type.String(), ...ITEM_FIELDS }),
  tagged('custom_tool_call', { ...CALL_FIELDS, input: Type.String(), ...ITEM_FIELDS }),
]);

const Usage = Type.Object({
  input_tokens: Count,
  input_tokens_details: Type.Object({
    cached_tokens: Count,
    cache_write_tokens: Count,
    cache_write_tokens_details: Type.Object({ ttl_30m_tokens: Count, ttl_12h_tokens: Count }),
  }),
  output_tokens: Count,
  output_tokens_details: Type.Object({ reasoning_tokens: Count }),
  total_tokens: Count,
});

const CacheDiagnostics = Type.Union([
  Type.Object({ type: stringEnum(['cache_hit', 'unavailable', 'comparison_response_not_found']) }),
  tagged('cache_miss', {
    reason: stringEnum(['input_changed', 'tools_changed', 'reasoning_effort_changed', 'prompt_cache_key_changed']),
    cache_missed_tokens: Count,
    comparison_reusable_tokens: Count,
  }),
]);

/** The fields from `instructions` on echo the request, including any nested keys that the server ignores. */
export const ResponseJson = Type.Object({
  id: Type.String(),
  object: Type.Literal('response'),
  created_at: Count,
  status: stringEnum(['in_progress', 'completed', 'incomplete', 'failed']),
  model: Type.String(),
  output: Type.Array(OutputItem),
  usage: Type.Optional(Usage),
  error: nullable(Type.Object({ code: Type.String(), message: Type.String() })),
  incomplete_details: nullable(Type.Object({ reason: Type.Literal('max_output_tokens') })),
  prompt_cache_diagnostics: Type.Optional(CacheDiagnostics),
  access_programs: Type.Null(),
  instructions: nullable(Type.String()),
  previous_response_id: nullable(Type.String()),
  store: Type.Boolean(),
  tools: Type.Array(AnyObject),
  tool_choice: typeUnion(Type.String(), AnyObject),
  parallel_tool_calls: Type.Boolean(),
  max_output_tokens: nullable(Count),
  temperature: nullable(Type.Number()),
  top_p: nullable(Type.Number()),
  reasoning: nullable(AnyObject),
  text: Type.Object({ format: AnyObject }),
  truncation: Type.Literal('disabled'),
  metadata: AnyObject,
  prompt_cache_key: nullable(Type.String()),
  prompt_cache_retention: nullable(Type.String()),
  prompt_cache_options: Type.Optional(AnyObject),
});

function defineEvent(names: readonly string[], fields: TProperties) {
  return Type.Object({ type: stringEnum(names.map((name) => `response.${name}`)), sequence_number: Count, ...fields });
}

const ITEM_INDEX_FIELDS = { item_id: Type.String(), output_index: Count };
const PART_INDEX_FIELDS = { ...ITEM_INDEX_FIELDS, content_index: Count };
const StreamEvent = Type.Union([
  defineEvent(['output_text.delta'], { ...PART_INDEX_FIELDS, delta: Type.String(), logprobs: TokenLogprobs }),
  defineEvent(['output_text.done'], { ...PART_INDEX_FIELDS, text: Type.String(), logprobs: TokenLogprobs }),
  defineEvent(['reasoning_text.delta'], { ...PART_INDEX_FIELDS, delta: Type.String() }),
  defineEvent(['reasoning_text.done'], { ...PART_INDEX_FIELDS, text: Type.String() }),
  defineEvent(['function_call_arguments.delta', 'custom_tool_call_input.delta'], {
    ...ITEM_INDEX_FIELDS,
    delta: Type.String(),
  }),
  defineEvent(['function_call_arguments.done'], {
    ...ITEM_INDEX_FIELDS,
    name: Type.String(),
    arguments: Type.String(),
  }),
  defineEvent(['custom_tool_call_input.done'], { ...ITEM_INDEX_FIELDS, input: Type.String() }),
  defineEvent(['content_part.added', 'content_part.done'], {
    ...PART_INDEX_FIELDS,
    part: Type.Union([OutputText, ReasoningText]),
  }),
  defineEvent(['output_item.added', 'output_item.done'], { output_index: Count, item: OutputItem }),
  defineEvent(['created', 'in_progress', 'completed', 'incomplete', 'failed'], { response: ResponseJson }),
]);

export const CreateResponseResult = describeStreamableResponse(ResponseJson, StreamEvent);

/** Read from storage as JSON fragments, so its TypeScript type is opaque. */
export const StoredResponseJson = Type.Unsafe<object>(ResponseJson);

export const InputTokenCount = Type.Object({ object: Type.Literal('response.input_tokens'), input_tokens: Count });

export const DeletedResponse = Type.Object({
  id: Type.String(),
  object: Type.Literal('response'),
  deleted: Type.Literal(true),
});

/** An input item keeps every field that the client sent. */
const InputItem = Type.Object({ id: Type.String(), type: Type.String() }, { additionalProperties: true });

export const InputItemList = Type.Object({
  object: Type.Literal('list'),
  data: Type.Array(Type.Unsafe<object>(InputItem)),
  first_id: nullable(Type.String()),
  last_id: nullable(Type.String()),
  has_more: Type.Boolean(),
});
