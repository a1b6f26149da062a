import Type, { type Static } from 'typebox';
import { compactRequest } from '../../generation/compact-request.ts';
import type { GenerationRequest, Prompt } from '../../generation/generation.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';
import { createFieldError } from '../http/api-error.ts';
import { GENERATION_FIELDS } from '../protocol/known-fields.ts';
import { OptionalBoolean, OptionalString, optional } from '../protocol/schema.ts';
import { defineRequestObject, EMPTY_VALUES } from '../protocol/unsupported-fields.ts';
import { Images, readContent } from './chat-request.ts';
import { decodeContext } from './context.ts';
import { CommonFields, readCommonFields, readThink } from './options.ts';

export const GenerateBody = defineRequestObject(
  {
    ...CommonFields.properties,
    prompt: OptionalString,
    suffix: OptionalString,
    system: OptionalString,
    context: optional(Type.Array(Type.Integer())),
    images: Images,
    raw: OptionalBoolean,
  },
  { ...GENERATION_FIELDS, template: EMPTY_VALUES },
);
type GenerateBody = Static<typeof GenerateBody>;

export const OLLAMA_GENERATE_READER = {
  name: 'ollamaGenerate',
  schema: GenerateBody,
  acceptsTokenIds: true,
  read: readGenerateRequest,
  compact: compactRequest<GenerationRequest>,
};

/** The result has no prompts if the body has no text, which only asks Ollama to load the model. */
function readGenerateRequest(body: GenerateBody): GenerationRequest {
  return { ...readCommonFields(body), prompts: body.prompt || body.suffix ? [readPrompt(body)] : [] };
}

function readPrompt(body: GenerateBody): Prompt {
  const { raw, suffix } = body;
  const text = body.prompt ?? '';
  if (!raw && !suffix)
    return { kind: 'chat', chat: { messages: readMessages(body), generationPromptMode: 'add', ...readThink(body) } };
  if (raw && suffix) throw createFieldError('suffix', "cannot be combined with 'raw'");
  const chatField = (['system', 'context', 'images'] as const).find((field) => body[field]?.length);
  if (chatField) throw createFieldError(chatField, `cannot be combined with '${raw ? 'raw' : 'suffix'}'`);
  return suffix
    ? { kind: 'infill', infill: { prefix: text, suffix }, addSpecialTokens: true }
    : { kind: 'text', text, addSpecialTokens: true };
}

/** `system` replaces the system message of `context`. */
function readMessages({ prompt, system, context, images }: GenerateBody): ChatMessage[] {
  const history = decodeContext(context ?? []);
  const question: ChatMessage = { role: 'user', ...readContent(prompt!, images) };
  if (!system) return [...history, question];
  return [{ role: 'system', content: system }, ...history.filter(({ role }) => role !== 'system'), question];
}
