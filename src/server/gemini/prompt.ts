import { quoteValue } from '../../common/errors.ts';
import type { Tool, ToolChoice } from '../../generation/input/conversation.ts';
import { LIMITS } from '../../generation/limits.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';
import { serializeTemplateJson } from '../../tokenizer/template/template-json.ts';
import { createFieldError } from '../http/api-error.ts';
import { addHeadings, joinContents, type MessageContent, readAttachment } from '../protocol/attachments.ts';
import { buildToolDescription } from '../protocol/tool-description.ts';
import type { Part, PromptFields } from './body.ts';
import { toJsonSchema } from './json-schema.ts';
import { decodeThoughtSignature } from './thought-signature.ts';

type ToolCalls = NonNullable<ChatMessage['toolCalls']>;
type FunctionResponse = NonNullable<Part['functionResponse']>;

const TOOL_CHOICE_BY_MODE = new Map<string, ToolChoice>([
  ['MODE_UNSPECIFIED', 'auto'],
  ['AUTO', 'auto'],
  ['VALIDATED', 'auto'],
  ['ANY', 'required'],
  ['NONE', 'none'],
]);

export function readMessages({ systemInstruction, contents }: PromptFields): ChatMessage[] {
  const messages: ChatMessage[] = [];
  /** The calls that have no result yet, by function name, latest first. */
  let pendingCalls = new Map<string, ToolCalls[number][]>();
  for (const { role, parts } of readTurns({ systemInstruction, contents })) {
    if (role === 'assistant') {
      messages.push(toAssistantMessage(parts, messages.length));
      pendingCalls = Map.groupBy((messages.at(-1)!.toolCalls ?? []).toReversed(), ({ name }) => name);
      continue;
    }
    const { results, contents } = splitUserParts(parts);
    for (const { result, contents: resultContents } of results) {
      // Ids are optional. Without one, a result belongs to the earliest pending call of that name.
      const toolCallId = result.id || (pendingCalls.get(result.name)?.pop()?.id ?? result.name);
      messages.push({ role: 'tool', toolCallId, ...joinContents(resultContents) });
    }
    if (contents.length > 0) messages.push({ role, ...joinContents(contents) });
  }
  return messages;
}

/** An attachment that directly follows a function response belongs to it: Gemini CLI returns a file that way. */
function splitUserParts(parts: readonly Part[]) {
  const results: { result: FunctionResponse; contents: MessageContent[] }[] = [];
  const contents: MessageContent[] = [];
  let currentContents = contents;
  for (const part of parts) {
    const result = part.functionResponse;
    if (result) {
      currentContents = [{ content: getFunctionResponseText(result) }, ...(result.parts ?? []).flatMap(readPart)];
      results.push({ result, contents: currentContents });
    }
    if (typeof part.text === 'string') currentContents = contents;
    currentContents.push(...readPart(part));
  }
  return { results, contents };
}

/** Empty for a part of any other kind, such as a hosted tool's call or result. */
function readPart({ text, inlineData, fileData }: Part): MessageContent[] {
  const contents: MessageContent[] = typeof text === 'string' ? [{ content: text }] : [];
  const attachment = inlineData ?? fileData;
  if (attachment)
    contents.push(addHeadings(readAttachment(attachment.mimeType, inlineData?.data), attachment.displayName));
  return contents;
}

/** The SDKs store a streamed response as one content per chunk, so consecutive model contents form one turn. */
function readTurns({ systemInstruction, contents }: PromptFields) {
  const turns: { role: 'system' | 'user' | 'assistant'; parts: Part[] }[] = [];
  if (systemInstruction)
    turns.push({ role: 'system', parts: validateParts(systemInstruction.parts, 'systemInstruction', 'system') });
  for (const [index, content] of (contents ?? []).entries()) {
    const role = content.role === 'model' ? 'assistant' : content.role === 'system' ? 'system' : 'user';
    if (role !== 'assistant' || turns.at(-1)?.role !== role) turns.push({ role, parts: [] });
    for (const part of validateParts(content.parts, `contents[${index}]`, role)) turns.at(-1)!.parts.push(part);
  }
  const functionResponseCount = turns.reduce(
    (sum, { parts }) => sum + parts.filter((part) => part.functionResponse).length,
    0,
  );
  if (turns.length + functionResponseCount > LIMITS.messages) {
    throw createFieldError(
      'contents',
      `must not have more than ${LIMITS.messages} turns and function responses, got ${turns.length + functionResponseCount}`,
    );
  }
  return turns;
}

function validateParts(parts: Part[], field: string, role: string): Part[] {
  for (const [index, part] of parts.entries()) {
    const createPartError = (reason: string) => createFieldError(`${field}.parts[${index}]`, reason);
    if (part.functionCall && role !== 'assistant')
      throw createPartError('is a functionCall, which requires the role model');
    if (part.functionResponse && role !== 'user')
      throw createPartError('is a functionResponse, which requires the role user');
  }
  return parts;
}

/** `parts` are stream chunks of one text, so they are joined without a separator. */
function toAssistantMessage(parts: readonly Part[], messageIndex: number): ChatMessage {
  const joinParts = (isThought: boolean) =>
    joinContents(parts.filter(({ thought }) => Boolean(thought) === isThought).flatMap(readPart), '');
  const signedReasoning = parts.map(({ thoughtSignature }) => decodeThoughtSignature(thoughtSignature)).join('');
  const toolCalls = parts
    .flatMap(({ functionCall }) => functionCall ?? [])
    .map(({ id, name, args }, index) => ({
      id: id || `call_${messageIndex}_${index}`,
      name,
      argumentsJson: serializeTemplateJson(args ?? {}),
    }));
  return {
    role: 'assistant',
    ...joinParts(false),
    reasoning: joinParts(true).content || signedReasoning || undefined,
    toolCalls: toolCalls.length > 0 ? toolCalls : undefined,
  };
}

/** `response` must be an object, so clients wrap plain text in `output` or `result`. The prompt gets the text. */
function getFunctionResponseText({ response }: FunctionResponse): string {
  const wrappedValue = response?.size === 1 ? (response.get('output') ?? response.get('result')) : undefined;
  return typeof wrappedValue === 'string' ? wrappedValue : serializeTemplateJson(response ?? {});
}

/** Hosted tools, such as search, declare no functions and so are omitted. */
export function readTools(body: PromptFields): { tools?: Tool[]; toolChoice?: ToolChoice } {
  const field = 'toolConfig.functionCallingConfig';
  const config = body.toolConfig?.functionCallingConfig;
  const mode = config?.mode?.toUpperCase();
  if (mode && !TOOL_CHOICE_BY_MODE.has(mode))
    throw createFieldError(`${field}.mode`, `must be one of: AUTO, ANY, NONE, VALIDATED, got ${quoteValue(mode)}`);
  const tools = (body.tools ?? [])
    .flatMap(({ functionDeclarations }) => functionDeclarations ?? [])
    .map(({ name, description, parameters, parametersJsonSchema, response, responseJsonSchema }) => ({
      name,
      description: buildToolDescription(description, {
        outputSchema: responseJsonSchema ?? (response && toJsonSchema(response)),
      }),
      parameters: parametersJsonSchema ?? (parameters ? toJsonSchema(parameters) : undefined),
      strict: mode === 'VALIDATED' || undefined,
    }));
  const toolChoice = mode ? TOOL_CHOICE_BY_MODE.get(mode) : undefined;
  const names = [...new Set(config?.allowedFunctionNames)];
  if (names.length === 0 || toolChoice === 'none') return { tools: tools.length > 0 ? tools : undefined, toolChoice };
  const [undeclaredName] = new Set(names).difference(new Set(tools.map(({ name }) => name)));
  if (undeclaredName !== undefined) {
    throw createFieldError(
      `${field}.allowedFunctionNames`,
      `must name declared functions, got ${quoteValue(undeclaredName)}`,
    );
  }
  const required = toolChoice === 'required';
  return { tools, toolChoice: required && names.length === 1 ? { name: names[0]! } : { names, required } };
}
