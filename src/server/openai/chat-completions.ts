import type { Static } from 'typebox';
import { compactRequest } from '../../generation/compact-request.ts';
import type { ChoiceEvent, CollectedChoice, GenerationRequest } from '../../generation/generation.ts';
import { createFieldError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { readBody } from '../http/read-body.ts';
import { getReaderOptions, type ReaderOptions, type SavedRequestReader } from '../protocol/dialect.ts';
import { GENERATION_FIELDS } from '../protocol/known-fields.ts';
import { OptionalBoolean } from '../protocol/schema.ts';
import { defineRequestObject } from '../protocol/unsupported-fields.ts';
import { CachingFields, readCachingFields } from './caching.ts';
import { type CompletionFormat, sendCompletion } from './completion-serializer.ts';
import { formatChatLogprobs } from './logprobs.ts';
import { ChatPromptFields, readChat } from './messages.ts';
import { OutputFormatFields, readOutputFormat } from './output-format.ts';
import { ChatCompletionResponse } from './response-schemas.ts';
import { readSamplingFields, SamplingFields, TopLogprobCount } from './sampling-fields.ts';
import { readToolChoiceFields, ToolChoiceFields } from './tools.ts';

const ChatCompletionBody = defineRequestObject(
  {
    ...ChatPromptFields.properties,
    ...SamplingFields.properties,
    ...ToolChoiceFields.properties,
    ...CachingFields.properties,
    ...OutputFormatFields.properties,
    include_reasoning: OptionalBoolean,
    logprobs: OptionalBoolean,
    top_logprobs: TopLogprobCount,
  },
  GENERATION_FIELDS,
);

const CHAT_FORMAT: CompletionFormat = {
  idPrefix: 'chatcmpl',
  bodyObjectType: 'chat.completion',
  chunkObjectType: 'chat.completion.chunk',
  formatChoice: (choice) => ({ message: formatMessage(choice) }),
  // The role is sent with the first token, because load generators measure TTFT at the first chunk.
  formatDelta: (event, isFirst) => ({
    delta: isFirst
      ? { role: 'assistant', content: event.type === 'finished' ? '' : null, ...formatDelta(event) }
      : formatDelta(event),
  }),
  formatLogprobs: formatChatLogprobs,
};

const CHAT_FORMAT_WITHOUT_REASONING: CompletionFormat = {
  ...CHAT_FORMAT,
  formatChoice: (choice) => CHAT_FORMAT.formatChoice({ ...choice, reasoning: '' }),
  formatDelta: (event, isFirst) =>
    CHAT_FORMAT.formatDelta(
      event.type === 'reasoning' ? { ...event, type: 'text', text: '', logprobs: [] } : event,
      isFirst,
    ),
};

export const SAVED_CHAT_READER: SavedRequestReader = {
  schema: ChatCompletionBody,
  matchesBody: (body) => 'messages' in body,
  read: readChatRequest,
};

export const CHAT_READER = {
  name: 'chat',
  schema: ChatCompletionBody,
  read: readChatRequest,
  compact: compactRequest<GenerationRequest>,
};

export function addChatCompletionRoute(app: App, appState: AppState): void {
  const schema = {
    summary: 'Create a chat completion',
    body: ChatCompletionBody,
    response: { 200: ChatCompletionResponse },
  };
  app.post('/v1/chat/completions', { schema }, async (request, reply) => {
    const { fields, value } = await readBody(request, appState, CHAT_READER, getReaderOptions(appState));
    const format = fields.include_reasoning === false ? CHAT_FORMAT_WITHOUT_REASONING : CHAT_FORMAT;
    await sendCompletion(reply, appState, { format, body: fields, request: value });
  });
}

function readChatRequest(body: Static<typeof ChatCompletionBody>, options: ReaderOptions): GenerationRequest {
  if (body.top_logprobs && !body.logprobs) throw createFieldError('top_logprobs', "requires 'logprobs' to be true");
  const { chat, breakpoints } = readChat(body);
  return {
    ...readSamplingFields(body),
    ...readToolChoiceFields(body),
    ...readCachingFields(body, { messages: chat.messages, breakpoints }, options),
    prompts: [{ kind: 'chat', chat }],
    ...readOutputFormat(body),
    topLogprobs: body.logprobs ? (body.top_logprobs ?? 0) : undefined,
  };
}

function formatMessage({ text, reasoning, toolCalls = [] }: CollectedChoice): object {
  const calls = toolCalls.map(({ id, name, argumentsJson }) => formatToolCall(id, name, argumentsJson));
  return {
    role: 'assistant',
    content: text === '' && calls.length > 0 ? null : text,
    reasoning_content: reasoning || undefined,
    tool_calls: calls.length > 0 ? calls : undefined,
    refusal: null,
  };
}

function formatDelta(event: ChoiceEvent): object {
  switch (event.type) {
    case 'text':
      return { content: event.text };
    case 'reasoning':
      return { reasoning_content: event.text };
    case 'toolCall':
      return { tool_calls: [{ index: event.callIndex, ...formatToolCall(event.id, event.name, '') }] };
    case 'toolArguments':
      return { tool_calls: [{ index: event.callIndex, function: { arguments: event.json } }] };
    case 'finished':
      return {};
  }
}

function formatToolCall(id: string, name: string, json: string): object {
  return { id: `call_${id}`, type: 'function', function: { name, arguments: json } };
}
