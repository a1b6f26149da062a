import type { ChatMessage, MessageShape, ToolCall } from '../chat.ts';
import type { Value } from '../jinja/values.ts';
import type { ControlTokenSentinels } from './control-token-sentinels.ts';
import { appendSentinels, insertSentinels, type LocationSentinels } from './location-sentinels.ts';
import { parseToolArguments, serializeTemplateJson, toJinjaValue } from './template-json.ts';

/** What the messages of one chat share. */
export interface MessageFormat {
  readonly shape: MessageShape;
  readonly joinsReasoningBeforeCalls?: boolean;
  readonly controlTokens: ControlTokenSentinels;
}

/** `message` as an item of a template's `messages` variable. */
export function toMessageValue(
  message: ChatMessage,
  { shape, joinsReasoningBeforeCalls, controlTokens }: MessageFormat,
  sentinels: LocationSentinels,
  contentSuffix: string,
): Map<string, Value> {
  const { role, name, toolCalls, toolCallId } = message;
  const reasoning = message.reasoning ?? (shape.hasEmptyReasoning && role === 'assistant' ? '' : undefined);
  const sentinelsAfterCalls = toolCalls?.length ? sentinels.filter(({ offset }) => offset === undefined) : [];
  const taggedContent = insertSentinels(
    shape.hasNoContentWithCalls && toolCalls?.length ? '' : message.content.toWellFormed(),
    sentinels.filter((sentinel) => !sentinelsAfterCalls.includes(sentinel)),
  );
  const content = role === 'assistant' ? controlTokens.tagAssistantText(taggedContent) : taggedContent;
  const fields = new Map<string, Value>().set('role', toJinjaValue(role));
  const joinsReasoning = joinsReasoningBeforeCalls && toolCalls?.length && reasoning && content !== '';
  const text = joinsReasoning ? `${reasoning.toWellFormed()}\n${content}` : content;
  const fullText = text + contentSuffix;
  fields.set('content', shape.hasNullContent && toolCalls?.length && fullText === '' ? null : fullText);
  if (name !== undefined) fields.set('name', toJinjaValue(name));
  if (shape.hasThinkingBlocks) {
    if (reasoning && !joinsReasoning)
      fields.set('content', [createBlock('thinking', reasoning.toWellFormed()), createBlock('text', fullText)]);
  } else if (reasoning !== undefined && !joinsReasoning) {
    // Templates differ in which of these fields they read.
    for (const key of ['reasoning_content', 'reasoning', 'thinking']) fields.set(key, toJinjaValue(reasoning));
  }
  if (toolCallId !== undefined) fields.set('tool_call_id', toJinjaValue(toolCallId));
  if (toolCalls?.length) {
    const calls = toolCalls.map((call) => toToolCallValue(call, shape));
    fields.set('tool_calls', calls.with(-1, appendSentinels(calls.at(-1)!, sentinelsAfterCalls)));
  }
  return fields;
}

function createBlock(type: string, text: string): Value {
  return new Map<Value, Value>().set('type', type).set(type, text);
}

function toToolCallValue({ id, name, argumentsJson }: ToolCall, { hasTextArguments }: MessageShape): Value {
  const value = toArgumentsValue(argumentsJson);
  const shapedValue = hasTextArguments && typeof value !== 'string' ? serializeTemplateJson(value) : value;
  return toJinjaValue({ id, type: 'function', function: { name, arguments: shapedValue } });
}

/** Malformed or truncated arguments reach the template as a string, so that the conversation can continue. */
function toArgumentsValue(argumentsJson: string): unknown {
  return parseToolArguments(argumentsJson.trim() || '{}') ?? argumentsJson;
}
