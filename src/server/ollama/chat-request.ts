import Type, { type Static } from 'typebox';
import { stringifyOrderedJson } from '../../common/json/unparsed-json.ts';
import { compactRequest } from '../../generation/compact-request.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import type { Conversation } from '../../generation/input/conversation.ts';
import { LIMITS } from '../../generation/limits.ts';
import type { ChatMessage, ToolCall } from '../../tokenizer/chat.ts';
import { createFieldError } from '../http/api-error.ts';
import { endsWithAssistantPrefill, ROLES } from '../openai/messages.ts';
import { FunctionDefinition, readFunction } from '../openai/tools.ts';
import { appendPlaceholders, type MessageContent } from '../protocol/attachments.ts';
import { getOrderedJson } from '../protocol/json-source.ts';
import { GENERATION_FIELDS } from '../protocol/known-fields.ts';
import { AnyObject, OptionalString, optional, stringEnum } from '../protocol/schema.ts';
import { defineRequestObject } from '../protocol/unsupported-fields.ts';
import { CommonFields, readCommonFields, readThink } from './options.ts';

/** A placeholder is longer than the shortest image, so this bounds the growth of a body. */
const MAX_IMAGES_PER_MESSAGE = 64;
export const Images = optional(Type.Array(Type.String(), { maxItems: MAX_IMAGES_PER_MESSAGE }));

const Message = Type.Object({
  role: Type.String(),
  content: OptionalString,
  thinking: OptionalString,
  images: Images,
  tool_calls: optional(
    Type.Array(
      Type.Object({
        id: OptionalString,
        function: Type.Object({ name: Type.String(), arguments: optional(AnyObject) }),
      }),
    ),
  ),
  tool_name: OptionalString,
  tool_call_id: OptionalString,
});
type Message = Static<typeof Message>;

export const ChatBody = defineRequestObject(
  {
    ...CommonFields.properties,
    messages: optional(Type.Array(Message, { maxItems: LIMITS.messages })),
    tools: optional(
      Type.Array(Type.Object({ type: optional(stringEnum(['function', ''])), function: FunctionDefinition })),
    ),
  },
  GENERATION_FIELDS,
);
type ChatBody = Static<typeof ChatBody>;

export const OLLAMA_CHAT_READER = {
  name: 'ollamaChat',
  schema: ChatBody,
  read: readChatRequest,
  compact: compactRequest<GenerationRequest>,
};

/** The result has no prompts if the body has no messages, which only asks Ollama to load the model. */
function readChatRequest(body: ChatBody): GenerationRequest {
  const messages = readMessages(body);
  const chat: Conversation = {
    messages,
    tools: body.tools?.map((tool, index) => readFunction(tool.function, body, ['tools', index, 'function'])),
    generationPromptMode: endsWithAssistantPrefill(messages) ? 'continue' : 'add',
    ...readThink(body),
  };
  return { ...readCommonFields(body), prompts: messages.length > 0 ? [{ kind: 'chat', chat }] : [] };
}

export function readContent(content: string, images: readonly string[] | null | undefined): MessageContent {
  return appendPlaceholders({ content }, images?.map(() => 'image') ?? []);
}

function readMessages(body: ChatBody): ChatMessage[] {
  let findCall = createCallFinder([]);
  return (body.messages ?? []).map((message, index) => {
    const role = readRole(message, index);
    const content = readContent(message.content ?? '', message.images);
    if (role === 'tool') {
      const call = findCall(message.tool_name);
      return { role, ...content, name: message.tool_name || undefined, toolCallId: message.tool_call_id || call?.id };
    }
    if (role !== 'assistant') return { role, ...content };
    const toolCalls = readToolCalls(body, index);
    findCall = createCallFinder(toolCalls ?? []);
    return { role, ...content, reasoning: message.thinking || undefined, toolCalls };
  });
}

/** Ollama ignores the case of a role. */
function readRole({ role, tool_calls: calls }: Message, index: number): ChatMessage['role'] {
  const name = role.toLowerCase() as keyof typeof ROLES;
  if (!Object.hasOwn(ROLES, name))
    throw createFieldError(`messages[${index}].role`, 'must be one of: system, user, assistant, tool');
  if (calls?.length && name !== 'assistant')
    throw createFieldError(`messages[${index}].tool_calls`, `requires the role assistant, got ${name}`);
  return ROLES[name];
}

/** Most clients drop a call's id. Its substitute depends only on its position, so it is the same in every later turn. */
function readToolCalls(body: ChatBody, messageIndex: number): ToolCall[] | undefined {
  return body.messages![messageIndex]!.tool_calls?.map((call, index) => ({
    id: call.id || `call_${messageIndex}_${index}`,
    name: call.function.name,
    argumentsJson: stringifyOrderedJson(
      getOrderedJson(body, 'messages', messageIndex, 'tool_calls', index, 'function', 'arguments') ?? {},
    ),
  }));
}

/** Pairs each of a turn's results with the next call of the tool that it names, or else with the call at its position. */
function createCallFinder(calls: readonly ToolCall[]): (toolName: string | null | undefined) => ToolCall | undefined {
  const callsByName = Map.groupBy(calls.toReversed(), ({ name }) => name);
  let resultCount = 0;
  return (toolName) => {
    const positionalCall = calls[resultCount++];
    return callsByName.get(toolName ?? '')?.pop() ?? positionalCall;
  };
}
