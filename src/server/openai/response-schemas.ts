import Type, { type TProperties, type TSchema } from 'typebox';
import { Count, describeStreamableResponse, nullable } from '../protocol/response-schema.ts';
import { stringEnum } from '../protocol/schema.ts';

export const OpenAiError = Type.Object({
  error: Type.Object({
    message: Type.String(),
    type: stringEnum(['invalid_request_error', 'rate_limit_error', 'server_error']),
    param: nullable(Type.String()),
    code: Type.String(),
  }),
});

export const OpenAiModel = Type.Object({
  id: Type.String(),
  object: Type.Literal('model'),
  created: Count,
  owned_by: Type.String(),
  max_model_len: Count,
});
export const OpenAiModelList = Type.Object({ object: Type.Literal('list'), data: Type.Array(OpenAiModel) });

const Logprob = nullable(Type.Number());
const TopLogprob = Type.Object({ token: Type.String(), logprob: Logprob, bytes: Type.Array(Count) });
export const TokenLogprobs = Type.Array(
  Type.Object({ ...TopLogprob.properties, top_logprobs: Type.Array(TopLogprob) }),
);

const FinishReason = stringEnum(['stop', 'length', 'tool_calls']);
const Usage = Type.Object({
  prompt_tokens: Count,
  completion_tokens: Count,
  total_tokens: Count,
  prompt_tokens_details: Type.Object({ cached_tokens: Count, cache_write_tokens: Count }),
  completion_tokens_details: Type.Object({ reasoning_tokens: Count }),
});

function defineCompletion(objectType: string, choiceFields: TProperties, usage: TSchema) {
  return Type.Object({
    id: Type.String(),
    object: Type.Literal(objectType),
    created: Count,
    model: Type.String(),
    choices: Type.Array(Type.Object({ index: Count, ...choiceFields })),
    usage,
  });
}

function defineBody(objectType: string, choiceFields: TProperties) {
  return defineCompletion(objectType, { ...choiceFields, finish_reason: FinishReason }, Usage);
}

function defineEvent(objectType: string, choiceFields: TProperties) {
  const fields = { ...choiceFields, finish_reason: nullable(FinishReason) };
  const chunk = defineCompletion(objectType, fields, Type.Optional(nullable(Usage)));
  return Type.Union([chunk, OpenAiError, Type.Literal('[DONE]', { description: 'Sent as plain text, not as JSON' })]);
}

const ChatLogprobs = nullable(Type.Object({ content: TokenLogprobs, refusal: Type.Null() }));
const ToolCall = Type.Object({
  id: Type.String(),
  type: Type.Literal('function'),
  function: Type.Object({ name: Type.String(), arguments: Type.String() }),
});
const ToolCallDelta = Type.Union([
  Type.Object({ index: Count, ...ToolCall.properties }),
  Type.Object({ index: Count, function: Type.Object({ arguments: Type.String() }) }),
]);
const Message = Type.Object({
  role: Type.Literal('assistant'),
  content: nullable(Type.String()),
  reasoning_content: Type.Optional(Type.String()),
  tool_calls: Type.Optional(Type.Array(ToolCall)),
  refusal: Type.Null(),
});
const MessageDelta = Type.Object({
  role: Type.Optional(Type.Literal('assistant')),
  content: Type.Optional(nullable(Type.String())),
  reasoning_content: Type.Optional(Type.String()),
  tool_calls: Type.Optional(Type.Array(ToolCallDelta)),
});

export const ChatCompletionResponse = describeStreamableResponse(
  defineBody('chat.completion', { message: Message, logprobs: ChatLogprobs }),
  defineEvent('chat.completion.chunk', { delta: MessageDelta, logprobs: ChatLogprobs }),
);

const TEXT_CHOICE_FIELDS = {
  text: Type.String(),
  logprobs: nullable(
    Type.Object({
      tokens: Type.Array(Type.String()),
      token_logprobs: Type.Array(Logprob),
      top_logprobs: Type.Array(nullable(Type.Record(Type.String(), Logprob))),
      text_offset: Type.Array(Count),
    }),
  ),
};

export const TextCompletionResponse = describeStreamableResponse(
  defineBody('text_completion', TEXT_CHOICE_FIELDS),
  defineEvent('text_completion', TEXT_CHOICE_FIELDS),
);
