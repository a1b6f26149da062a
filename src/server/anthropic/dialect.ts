import Type from 'typebox';
import { compactRequest } from '../../generation/compact-request.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import type { ServedModel } from '../../generation/served-model.ts';
import { handleGeneration } from '../http/handle-generation.ts';
import { setOmittedAttachmentsHeader } from '../http/omitted-attachments.ts';
import { readBody } from '../http/read-body.ts';
import type { Dialect } from '../protocol/dialect.ts';
import { MessagesBody, PromptBody } from './body.ts';
import { formatAnthropicError } from './error.ts';
import { readMessagesRequest, readPromptRequest } from './request.ts';
import {
  AnthropicError,
  AnthropicModel,
  AnthropicModelList,
  CountTokensResponse,
  MessagesResponse,
} from './response-schemas.ts';
import { MessageSerializer } from './serializer.ts';

/** Claude Code lists only the ids that contain "claude". */
const CLAUDE_CODE_SUFFIX = '-for-claude-code';
const DISTINCTIVE_FIELDS = ['system', 'stop_sequences', 'thinking', 'output_config', 'cache_control'];
const DISTINCTIVE_NESTED_FIELD_PATTERN =
  /"(input_schema|cache_control|tool_use_id)":|"source":\{[^{}]*"type":"(base64|url|file|text|content)"|"type":"(\w*tool_use|container_upload)"/;

const compact = compactRequest<GenerationRequest>;
export const MESSAGES_READER = { name: 'messages', schema: MessagesBody, read: readMessagesRequest, compact };
export const COUNT_TOKENS_READER = { name: 'countTokens', schema: PromptBody, read: readPromptRequest, compact };

function formatModelCard({ name, maxModelLength }: ServedModel, id: string): object {
  return {
    type: 'model',
    id,
    display_name: name,
    created_at: new Date(performance.timeOrigin).toISOString(),
    max_input_tokens: maxModelLength,
    max_tokens: maxModelLength,
    capabilities: null,
    allowed_fallback_models: null,
    lifecycle: 'active',
    line: null,
    deprecated_at: null,
    retires_at: null,
  };
}

export const anthropicDialect: Dialect = {
  name: 'anthropic',
  matchesRequest: ({ headers, url = '' }) => 'anthropic-version' in headers || url.startsWith('/v1/messages'),
  formatError: formatAnthropicError,
  requestIdHeader: 'request-id',
  formatModelCard,
  toServedName: (name) => name.replace(CLAUDE_CODE_SUFFIX, ''),
  formatModelList(model) {
    const ids = [...model.names, model.name + CLAUDE_CODE_SUFFIX];
    return {
      data: ids.map((id) => formatModelCard(model, id)),
      has_more: false,
      first_id: ids[0],
      last_id: ids.at(-1),
    };
  },
  schemas: { error: AnthropicError, modelList: AnthropicModelList, modelCard: AnthropicModel },
  addRoutes(app, appState) {
    const { model } = appState;
    app.post(
      '/v1/messages',
      { schema: { summary: 'Anthropic: create a message', body: MessagesBody, response: { 200: MessagesResponse } } },
      async (request, reply) => {
        const { fields, value } = await readBody(request, appState, MESSAGES_READER, undefined);
        await handleGeneration(reply, appState, value, new MessageSerializer(fields, appState, request.id));
      },
    );
    app.post(
      '/v1/messages/count_tokens',
      { schema: { summary: 'Anthropic: count tokens', body: PromptBody, response: { 200: CountTokensResponse } } },
      async (request, reply) => {
        const { value } = await readBody(request, appState, COUNT_TOKENS_READER, undefined);
        setOmittedAttachmentsHeader(reply, value.prompts);
        const { promptTokens } = await model.countTokens({ ...value, tenant: request.tenant });
        return { input_tokens: promptTokens, ...('anthropic-beta' in request.headers && { context_management: null }) };
      },
    );
    // Claude Code opens its connection with a HEAD request here.
    app.get(
      '/api/hello',
      {
        config: { audience: 'anyone' },
        schema: {
          summary: 'Anthropic: check the connection',
          security: [],
          response: { 200: Type.Object({ message: Type.String() }) },
        },
      },
      async () => ({ message: 'hello' }),
    );
  },
  savedRequestReaders: [
    {
      // A saved body often has no `max_tokens`.
      schema: { ...MessagesBody, required: ['messages'] },
      matchesBody: (body) =>
        'messages' in body &&
        (DISTINCTIVE_FIELDS.some((field) => field in body) ||
          DISTINCTIVE_NESTED_FIELD_PATTERN.test(JSON.stringify(body))),
      read: readMessagesRequest,
    },
  ],
};
