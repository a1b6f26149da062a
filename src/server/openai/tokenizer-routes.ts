import Type, { type Static } from 'typebox';
import { mapInSlices } from '../../common/threads/time-slices.ts';
import { compactRequest } from '../../generation/compact-request.ts';
import type { Prompt } from '../../generation/generation.ts';
import { packTokenIds } from '../../generation/input/token-ids.ts';
import { LIMITS } from '../../generation/limits.ts';
import type { ServedModel } from '../../generation/served-model.ts';
import { createFieldError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { setOmittedAttachmentsHeader } from '../http/omitted-attachments.ts';
import { type RouteBodyReader, readBody } from '../http/read-body.ts';
import { PROMPT_FIELDS } from '../protocol/known-fields.ts';
import { Count, nullable, TokenIds } from '../protocol/response-schema.ts';
import { OptionalBoolean, optional } from '../protocol/schema.ts';
import { defineRequestObject } from '../protocol/unsupported-fields.ts';
import { readSalt, SaltFields } from './caching.ts';
import { formatToken } from './logprobs.ts';
import { ChatPromptFields, readChat } from './messages.ts';

const TokenizeBody = defineRequestObject(
  {
    model: optional(Type.String()),
    ...ChatPromptFields.properties,
    messages: optional(ChatPromptFields.properties.messages),
    prompt: optional(Type.String()),
    add_special_tokens: OptionalBoolean,
    return_token_strs: OptionalBoolean,
    ...SaltFields.properties,
  },
  PROMPT_FIELDS,
);
const DetokenizeBody = defineRequestObject(
  { model: optional(Type.String()), tokens: Type.Array(Type.Integer(), { maxItems: LIMITS.detokenizedTokens }) },
  { skip_special_tokens: [false] },
);

const TokenizeResponse = Type.Object({
  count: Count,
  max_model_len: Count,
  tokens: TokenIds,
  token_strs: nullable(Type.Array(Type.String())),
});
const DetokenizeResponse = Type.Object({ prompt: Type.String() });
const TokenizerInfo = Type.Object(
  {
    tokenizer_class: Type.String(),
    model_max_length: Count,
    chat_template: Type.Optional(Type.String()),
    bos_token: nullable(Type.String()),
    eos_token: nullable(Type.String()),
    pad_token: nullable(Type.String()),
  },
  { additionalProperties: Type.String({ description: "The tokenizer's other named tokens, such as unk_token" }) },
);

export const TOKENIZE_READER: RouteBodyReader<typeof TokenizeBody, { prompts: readonly Prompt[] }> = {
  name: 'tokenize',
  schema: TokenizeBody,
  read: (body) => ({ prompts: [readPrompt(body)] }),
  compact: compactRequest,
};

export const DETOKENIZE_READER: RouteBodyReader<typeof DetokenizeBody, ArrayLike<unknown>> = {
  name: 'detokenize',
  schema: DetokenizeBody,
  acceptsTokenIds: true,
  read: ({ tokens }) => tokens,
  compact: (tokens, vocabularySize) => packTokenIds(tokens, vocabularySize, 'tokens'),
};

/** vLLM's extensions to the OpenAI API, in vLLM's format. */
export function addTokenizerRoutes(app: App, appState: AppState): void {
  const { model } = appState;
  const schema = { summary: 'Tokenize a prompt or a chat', body: TokenizeBody, response: { 200: TokenizeResponse } };
  app.post('/tokenize', { schema }, async (request, reply) => {
    const { fields, value } = await readBody(request, appState, TOKENIZE_READER, undefined);
    setOmittedAttachmentsHeader(reply, value.prompts);
    const namespace = { tenant: request.tenant, cacheScope: readSalt(fields) };
    const tokens = await model.tokenize(value.prompts[0]!, namespace);
    if (fields.return_token_strs && tokens.length > LIMITS.detokenizedTokens) {
      throw createFieldError(
        'return_token_strs',
        `supports at most ${LIMITS.detokenizedTokens} tokens, got ${tokens.length}`,
      );
    }
    const tokenStrings = fields.return_token_strs
      ? await mapInSlices(tokens, (token) => formatToken(model.getTokenBytes(token)))
      : null;
    return {
      count: tokens.length,
      max_model_len: model.maxModelLength,
      tokens,
      token_strs: tokenStrings,
    };
  });
  app.post(
    '/detokenize',
    { schema: { summary: 'Detokenize token ids', body: DetokenizeBody, response: { 200: DetokenizeResponse } } },
    async (request) => ({
      prompt: await model.detokenize((await readBody(request, appState, DETOKENIZE_READER, undefined)).value),
    }),
  );
  app.get(
    '/tokenizer_info',
    { schema: { summary: "Report the tokenizer's named tokens and chat template", response: { 200: TokenizerInfo } } },
    async () => formatTokenizerInfo(model),
  );
}

function formatTokenizerInfo({ tokenizerMetadata, maxModelLength }: ServedModel): Static<typeof TokenizerInfo> {
  const { tokenizerClass, templateConfig } = tokenizerMetadata;
  return {
    tokenizer_class: tokenizerClass,
    model_max_length: maxModelLength,
    chat_template: templateConfig.sources.get('default'),
    // lm-evaluation-harness detects this route by the presence of `eos_token`.
    ...{ bos_token: null, eos_token: null, pad_token: null },
    ...Object.fromEntries(templateConfig.namedTokens),
  };
}

function readPrompt(body: Static<typeof TokenizeBody>): Prompt {
  const { prompt, messages } = body;
  const hasText = typeof prompt === 'string';
  if (messages && body.add_special_tokens) throw createFieldError('add_special_tokens', "requires 'prompt'");
  const chatField = (['tools', 'documents'] as const).find((field) => body[field]?.length);
  if (hasText && chatField) throw createFieldError(chatField, "requires 'messages'");
  if (messages && !hasText) return { kind: 'chat', chat: readChat(body as Static<typeof ChatPromptFields>).chat };
  if (hasText && !messages) return { kind: 'text', text: prompt, addSpecialTokens: body.add_special_tokens ?? true };
  throw createFieldError('prompt', "or 'messages' is required, but not both");
}
