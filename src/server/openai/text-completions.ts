import Type, { type Static } from 'typebox';
import { compactRequest } from '../../generation/compact-request.ts';
import type { GenerationRequest, Prompt } from '../../generation/generation.ts';
import { LIMITS } from '../../generation/limits.ts';
import { scopeRulesToModel, VENDOR_RULES } from '../../generation/prompt-cache/vendor-rules.ts';
import { createFieldError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { readBody } from '../http/read-body.ts';
import type { SavedRequestReader } from '../protocol/dialect.ts';
import { GENERATION_FIELDS } from '../protocol/known-fields.ts';
import { AnyArray, OptionalBoolean, OptionalString, typeUnion } from '../protocol/schema.ts';
import { defineRequestObject } from '../protocol/unsupported-fields.ts';
import { type CompletionFormat, sendCompletion } from './completion-serializer.ts';
import { formatTextLogprobs } from './logprobs.ts';
import { OutputFormatFields, readOutputFormat } from './output-format.ts';
import { TextCompletionResponse } from './response-schemas.ts';
import { readChoiceCount, readSamplingFields, SamplingFields, TopLogprobCount } from './sampling-fields.ts';

/** OpenAI's default for this route. */
const DEFAULT_MAX_TOKENS = 16;

const TextCompletionBody = defineRequestObject(
  {
    prompt: typeUnion(Type.String(), AnyArray),
    suffix: OptionalString,
    ...SamplingFields.properties,
    logprobs: TopLogprobCount,
    echo: OptionalBoolean,
    add_special_tokens: OptionalBoolean,
    ...OutputFormatFields.properties,
  },
  GENERATION_FIELDS,
);

const TEXT_FORMAT: CompletionFormat = {
  idPrefix: 'cmpl',
  bodyObjectType: 'text_completion',
  chunkObjectType: 'text_completion',
  formatChoice: ({ text }) => ({ text }),
  formatDelta: (event) => ({ text: event.type === 'text' ? event.text : '' }),
  formatLogprobs: formatTextLogprobs,
};

export const SAVED_COMPLETIONS_READER: SavedRequestReader = {
  schema: TextCompletionBody,
  matchesBody: (body) => 'prompt' in body,
  read: readCompletionRequest,
};

export const COMPLETIONS_READER = {
  name: 'completions',
  schema: TextCompletionBody,
  acceptsTokenIds: true,
  read: readCompletionRequest,
  compact: compactRequest<GenerationRequest>,
};

export function addTextCompletionRoute(app: App, appState: AppState): void {
  const schema = {
    summary: 'Create a text completion',
    body: TextCompletionBody,
    response: { 200: TextCompletionResponse },
  };
  app.post('/v1/completions', { schema }, async (request, reply) => {
    const { fields, value } = await readBody(request, appState, COMPLETIONS_READER, undefined);
    await sendCompletion(reply, appState, { format: TEXT_FORMAT, body: fields, request: value });
  });
}

function readCompletionRequest(body: Static<typeof TextCompletionBody>): GenerationRequest {
  return {
    ...readSamplingFields(body, DEFAULT_MAX_TOKENS),
    prompts: readPrompts(body),
    ...readOutputFormat(body),
    topLogprobs: body.logprobs ?? undefined,
    echo: body.echo === true,
    vendorRules: scopeRulesToModel(VENDOR_RULES.openai, body.model ?? ''),
  };
}

function readPrompts(body: Static<typeof TextCompletionBody>): Prompt[] {
  const { prompt, suffix } = body;
  const addSpecialTokens = body.add_special_tokens ?? true;
  if (suffix && body.echo) throw createFieldError('suffix', "cannot be combined with 'echo'");
  const isList = Array.isArray(prompt) && (typeof prompt[0] === 'string' || Array.isArray(prompt[0]));
  const prompts: unknown[] = isList ? prompt : [prompt];
  const choiceCount = prompts.length * (readChoiceCount(body) ?? 1);
  if (choiceCount > LIMITS.choices) {
    throw createFieldError(
      'prompt',
      `has too many items: prompts times n must be at most ${LIMITS.choices}, got ${choiceCount}`,
    );
  }
  // Each prompt has its own copy of the suffix, so this keeps the total within the size of a body.
  if (prompts.length * (suffix?.length ?? 0) > LIMITS.bodyBytes) {
    const reason = `times ${prompts.length} prompts must have at most ${LIMITS.bodyBytes} characters, got ${suffix!.length} each`;
    throw createFieldError('suffix', reason);
  }
  return prompts.map((item, index): Prompt => {
    if (suffix && typeof item === 'string')
      return { kind: 'infill', infill: { prefix: item, suffix }, addSpecialTokens };
    if (suffix) throw createFieldError('suffix', "requires 'prompt' to be text, not token ids");
    if (Array.isArray(item)) return { kind: 'tokens', tokens: item };
    if (typeof item === 'string') return { kind: 'text', text: item, addSpecialTokens };
    throw createFieldError(`prompt[${index}]`, 'must be a string or an array of token ids');
  });
}
