import Type from 'typebox';
import { Count, DateTime, describeStreamableResponse, nullable, tagged } from '../protocol/response-schema.ts';
import { AnyObject, stringEnum } from '../protocol/schema.ts';

// A `Type.Null()` field is one that the SDKs' types require and that has no equivalent in this server.

export const AnthropicError = tagged('error', {
  error: Type.Object({ type: Type.String(), message: Type.String() }),
  request_id: Type.String(),
});

export const AnthropicModel = tagged('model', {
  id: Type.String(),
  display_name: Type.String(),
  created_at: DateTime,
  max_input_tokens: Count,
  max_tokens: Count,
  capabilities: Type.Null(),
  allowed_fallback_models: Type.Null(),
  lifecycle: Type.Literal('active'),
  line: Type.Null(),
  deprecated_at: Type.Null(),
  retires_at: Type.Null(),
});

export const AnthropicModelList = Type.Object({
  data: Type.Array(AnthropicModel),
  has_more: Type.Boolean(),
  first_id: Type.String(),
  last_id: Type.String(),
});

export const CountTokensResponse = Type.Object({ input_tokens: Count, context_management: Type.Optional(Type.Null()) });

const ContentBlock = Type.Union([
  tagged('text', { text: Type.String(), citations: Type.Null() }),
  tagged('thinking', { thinking: Type.String(), signature: Type.String() }),
  tagged('tool_use', { id: Type.String(), name: Type.String(), input: AnyObject, caller: tagged('direct', {}) }),
]);

const ContentBlockDelta = Type.Union([
  tagged('text_delta', { text: Type.String() }),
  tagged('thinking_delta', { thinking: Type.String(), estimated_tokens: Type.Null() }),
  tagged('signature_delta', { signature: Type.String() }),
  tagged('input_json_delta', { partial_json: Type.String() }),
]);

const StopFields = Type.Object({
  stop_reason: nullable(
    stringEnum(['end_turn', 'tool_use', 'max_tokens', 'stop_sequence', 'model_context_window_exceeded']),
  ),
  stop_sequence: nullable(Type.String()),
  stop_details: Type.Null(),
  container: Type.Null(),
});

const Usage = Type.Object({
  input_tokens: Count,
  cache_read_input_tokens: Count,
  cache_creation_input_tokens: Count,
  cache_creation: Type.Object({ ephemeral_5m_input_tokens: Count, ephemeral_1h_input_tokens: Count }),
  output_tokens: Count,
  output_tokens_details: Type.Object({ thinking_tokens: Count }),
  server_tool_use: Type.Null(),
  service_tier: Type.Null(),
  inference_geo: Type.Null(),
  speed: Type.Null(),
  iterations: Type.Null(),
  fallback_credit: Type.Null(),
});

const CacheMissReason = Type.Union([
  Type.Object({ type: stringEnum(['unavailable', 'previous_message_not_found']) }),
  Type.Object({
    type: stringEnum(['tools_changed', 'system_changed', 'messages_changed']),
    cache_missed_input_tokens: Count,
  }),
]);

const Message = tagged('message', {
  id: Type.String(),
  role: Type.Literal('assistant'),
  model: Type.String(),
  content: Type.Array(ContentBlock),
  ...StopFields.properties,
  context_management: Type.Null(),
  diagnostics: nullable(Type.Object({ cache_miss_reason: CacheMissReason })),
  usage: Usage,
});

export const MessagesResponse = describeStreamableResponse(
  Message,
  Type.Union([
    tagged('content_block_delta', { index: Count, delta: ContentBlockDelta }),
    tagged('content_block_start', { index: Count, content_block: ContentBlock }),
    tagged('content_block_stop', { index: Count }),
    tagged('message_start', { message: Message }),
    tagged('message_delta', { delta: StopFields, context_management: Type.Null(), usage: Usage }),
    tagged('message_stop', {}),
    tagged('ping', {}),
    AnthropicError,
  ]),
);
