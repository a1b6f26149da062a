import Type, { type Static } from 'typebox';
import type { Conversation } from '../../generation/input/conversation.ts';
import { LIMITS } from '../../generation/limits.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';
import { createFieldError } from '../http/api-error.ts';
import { resolveAliases } from '../protocol/aliases.ts';
import { type AttachmentKind, appendPlaceholders } from '../protocol/attachments.ts';
import { AnyObject, OptionalBoolean, OptionalString, optional, stringEnum } from '../protocol/schema.ts';
import { defineRequestObject, defineUnsupportedFields } from '../protocol/unsupported-fields.ts';
import { BreakpointFields, type RequestedBreakpoint, readBreakpointFields } from './caching.ts';
import { Content, readContent } from './content.ts';
import { applyReasoningContext, ReasoningFields, readReasoning } from './reasoning.ts';
import { FunctionDefinition, readFunction } from './tools.ts';

export const ROLES = {
  system: 'system',
  developer: 'system',
  user: 'user',
  assistant: 'assistant',
  tool: 'tool',
  function: 'tool',
} as const;

const FunctionCall = Type.Object({ name: Type.String(), arguments: Type.String() });
const ToolCall = Type.Object({ id: Type.String(), function: FunctionCall });
const Message = defineRequestObject(
  {
    role: stringEnum(Object.keys(ROLES) as (keyof typeof ROLES)[]),
    content: optional(Content),
    name: OptionalString,
    reasoning_content: OptionalString,
    reasoning: OptionalString,
    refusal: OptionalString,
    tool_calls: optional(Type.Array(ToolCall)),
    function_call: optional(FunctionCall),
    tool_call_id: OptionalString,
    is_error: OptionalBoolean,
    audio: optional(AnyObject),
    images: optional(Type.Array(Type.Unknown(), { maxItems: LIMITS.messages })),
    ...BreakpointFields.properties,
  },
  defineUnsupportedFields('tools'),
);
const ChatTool = Type.Object({
  type: optional(stringEnum(['function'])),
  function: FunctionDefinition,
  ...BreakpointFields.properties,
});

/** The fields that make up a chat prompt. */
export const ChatPromptFields = Type.Object({
  messages: Type.Array(Message, { minItems: 1, maxItems: LIMITS.messages }),
  tools: optional(Type.Array(ChatTool)),
  documents: optional(Type.Array(AnyObject, { maxItems: LIMITS.messages })),
  ...ReasoningFields.properties,
  add_generation_prompt: OptionalBoolean,
  continue_final_message: OptionalBoolean,
  chat_template_kwargs: optional(AnyObject),
});
type ChatPromptFields = Static<typeof ChatPromptFields>;

/** `body` must be the parsed object itself, not a copy: `getOrderedJson` looks up its source text. */
export function readChat(body: ChatPromptFields): { chat: Conversation; breakpoints: RequestedBreakpoint[] } {
  const breakpoints: RequestedBreakpoint[] = [];
  const tools = body.tools?.map((tool, index) => {
    breakpoints.push(...readBreakpointFields(tool, { at: 'tool', tool: index }));
    return readFunction(tool.function, body, ['tools', index, 'function']);
  });
  const messages = body.messages.map((message, index) => readMessage(message, index, breakpoints));
  const chat = {
    messages: applyReasoningContext(messages, body),
    tools,
    generationPromptMode: readGenerationPromptMode(body, messages),
    ...readReasoning(body),
    ...readTemplateArguments(body),
  };
  return { chat, breakpoints };
}

export function endsWithAssistantPrefill(messages: readonly ChatMessage[]): boolean {
  const last = messages.at(-1);
  return last?.role === 'assistant' && !last.toolCalls?.length;
}

function readTemplateArguments({ chat_template_kwargs: kwargs, documents }: ChatPromptFields) {
  if (!documents?.length) return { templateArguments: kwargs ?? undefined };
  if (kwargs?.documents) throw createFieldError('documents', "conflicts with 'chat_template_kwargs.documents'");
  return { templateArguments: { ...kwargs, documents }, hasDocuments: true };
}

function readGenerationPromptMode(
  body: ChatPromptFields,
  messages: readonly ChatMessage[],
): Conversation['generationPromptMode'] {
  const { continue_final_message: continuesFinalMessage, add_generation_prompt: addsGenerationPrompt } = body;
  if (continuesFinalMessage && addsGenerationPrompt) {
    throw createFieldError('continue_final_message', 'cannot be combined with add_generation_prompt');
  }
  if (continuesFinalMessage ?? (typeof addsGenerationPrompt !== 'boolean' && endsWithAssistantPrefill(messages)))
    return 'continue';
  return addsGenerationPrompt === false ? 'none' : 'add';
}

function readMessage(message: Static<typeof Message>, index: number, breakpoints: RequestedBreakpoint[]): ChatMessage {
  const rawContent = message.role === 'assistant' ? message.content || message.refusal || '' : message.content;
  const content = readContent(rawContent, `messages[${index}].content`, index, breakpoints);
  const kinds: AttachmentKind[] = (message.images ?? []).map(() => 'image');
  if (message.audio) kinds.push('audio');
  breakpoints.push(...readBreakpointFields(message, { at: 'message', message: index }));
  return {
    role: ROLES[message.role],
    ...appendPlaceholders(content, kinds),
    name: message.name ?? undefined,
    reasoning: readMessageReasoning(message, index),
    toolCalls: readToolCalls(message, index),
    toolCallId: message.tool_call_id ?? undefined,
    isError: message.is_error || undefined,
  };
}

/** Some clients send both names, with one of them empty. */
function readMessageReasoning({ reasoning_content, reasoning }: Static<typeof Message>, index: number) {
  if (!reasoning_content || !reasoning) return reasoning_content || (reasoning ?? reasoning_content ?? undefined);
  const field = `messages[${index}]`;
  return resolveAliases({ [`${field}.reasoning_content`]: reasoning_content, [`${field}.reasoning`]: reasoning });
}

/** The deprecated `function_call` has no id. */
function readToolCalls({ role, tool_calls, function_call }: Static<typeof Message>, index: number) {
  const calls = tool_calls?.length || !function_call ? tool_calls : [{ id: '', function: function_call }];
  if (calls?.length && role !== 'assistant') {
    throw createFieldError(
      `messages[${index}].${function_call ? 'function_call' : 'tool_calls'}`,
      `requires the role assistant, got ${role}`,
    );
  }
  return calls?.map(({ id, function: call }) => ({ id, name: call.name, argumentsJson: call.arguments }));
}
