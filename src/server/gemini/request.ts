import { quoteValue } from '../../common/errors.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import type { JsonFormat } from '../../generation/input/conversation.ts';
import { scopeRulesToModel, VENDOR_RULES } from '../../generation/prompt-cache/vendor-rules.ts';
import { ApiError, createFieldError } from '../http/api-error.ts';
import { resolveFormats } from '../protocol/aliases.ts';
import type { GenerateBody, GenerationConfig } from './body.ts';
import { toJsonSchema } from './json-schema.ts';
import { readMessages, readTools } from './prompt.ts';

export const CACHE_NAME_PREFIX = 'cachedContents/';

export function readGenerateRequest(body: GenerateBody, model = ''): GenerationRequest {
  const config = body.generationConfig ?? {};
  rejectUnsupportedConfig(config);
  if (body.cachedContent && (body.systemInstruction || body.tools?.length || body.toolConfig)) {
    const message =
      'CachedContent can not be used with GenerateContent request setting system_instruction, tools or tool_config.';
    throw new ApiError('invalid_request', message, 'cachedContent');
  }
  const messages = readMessages(body);
  if (messages.every(({ role }) => role === 'system')) throw createFieldError('contents', 'must not be empty');
  const { tools, toolChoice } = readTools(body);
  const generationPromptMode = messages.at(-1)!.role === 'assistant' ? 'continue' : 'add';
  const level = config.thinkingConfig?.thinkingLevel?.toLowerCase();
  const reasoningEffort = level?.endsWith('unspecified') ? undefined : level;
  return {
    prompts: [
      {
        kind: 'chat',
        chat: { messages, tools, generationPromptMode, thinking: readThinking(config), reasoningEffort },
      },
    ],
    namedCacheId: body.cachedContent ? body.cachedContent.replace(CACHE_NAME_PREFIX, '') : undefined,
    choicesPerPrompt: config.candidateCount ?? undefined,
    maxTokens: config.maxOutputTokens ?? undefined,
    sampling: {
      temperature: config.temperature ?? undefined,
      topP: config.topP ?? undefined,
      topK: config.topK ?? undefined,
      presencePenalty: config.presencePenalty ?? undefined,
      frequencyPenalty: config.frequencyPenalty ?? undefined,
      seed: config.seed ?? undefined,
    },
    stopStrings: config.stopSequences ?? undefined,
    toolChoice,
    jsonFormat: readFormat(config),
    vendorRules: scopeRulesToModel(VENDOR_RULES.gemini, model),
  };
}

function rejectUnsupportedConfig({ responseModalities, responseLogprobs }: GenerationConfig): void {
  const otherModality = responseModalities?.find((modality) => modality.toUpperCase() !== 'TEXT');
  if (otherModality !== undefined) {
    throw createFieldError(
      'generationConfig.responseModalities',
      `must be TEXT, got ${quoteValue(otherModality)}: images and audio are not supported`,
    );
  }
  if (responseLogprobs) {
    throw createFieldError(
      'generationConfig.responseLogprobs',
      'is not supported. Use /v1/chat/completions for logprobs',
    );
  }
}

function readThinking({ thinkingConfig }: GenerationConfig): boolean | undefined {
  const { thinkingBudget, thinkingLevel, includeThoughts } = thinkingConfig ?? {};
  if (thinkingBudget === 0 || thinkingLevel?.toUpperCase() === 'MINIMAL') return false;
  return thinkingBudget || thinkingLevel || includeThoughts ? true : undefined;
}

function readFormat(config: GenerationConfig): JsonFormat | undefined {
  const { responseMimeType, responseSchema, responseJsonSchema, responseFormat } = config;
  const { mimeType, schema } = responseFormat?.[0]?.text ?? {};
  const mimeTypeField = 'generationConfig.responseFormat.text.mimeType';
  // The API accepts either the MIME type or the enum name.
  const formatType = mimeType?.toLowerCase().replace('_', '/');
  if (formatType && !['text/plain', 'application/json', 'mime/type_unspecified'].includes(formatType)) {
    throw createFieldError(mimeTypeField, `must be one of: TEXT_PLAIN, APPLICATION_JSON, got ${quoteValue(mimeType!)}`);
  }
  const formats = [
    { schema, field: 'generationConfig.responseFormat.text.schema' },
    { schema: responseJsonSchema, field: 'generationConfig.responseJsonSchema' },
    { schema: responseSchema && toJsonSchema(responseSchema), field: 'generationConfig.responseSchema' },
  ].filter((format) => format.schema);
  if (formats.length > 0) return resolveFormats(formats);
  if (formatType === 'application/json') return { field: mimeTypeField };
  return responseMimeType === 'application/json' ? { field: 'generationConfig.responseMimeType' } : undefined;
}
