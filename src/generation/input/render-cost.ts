import { isUnparsedJson } from '../../common/json/unparsed-json.ts';
import type { Conversation } from './conversation.ts';

/** Costs are in units of one JSON value, which takes about 2 microseconds to normalize, copy and render. */
export const MAX_INLINE_COST = 24_000;
const MESSAGE_COST = 20;
const CHARACTERS_PER_UNIT = 48;
/** Indented JSON takes time that is quadratic in its depth. */
const MAX_INLINE_DEPTH = 24;
const VALUE_START = /[,:[{]/g;

/**
 * Whether normalizing and rendering `conversation` could block the event loop or the tokenizer worker for more than
 * tens of milliseconds. Counting stops at `MAX_INLINE_COST`.
 */
export function isExpensiveToRender(conversation: Conversation, locationCount: number): boolean {
  const { messages, tools = [], templateArguments } = conversation;
  let cost = locationCount + MESSAGE_COST * messages.length;

  function addText(text = ''): void {
    cost += text.length / CHARACTERS_PER_UNIT;
  }

  function addJsonText(json: string): void {
    addText(json);
    VALUE_START.lastIndex = 0;
    while (cost <= MAX_INLINE_COST && VALUE_START.test(json)) cost++;
  }

  function addValue(value: unknown, depth: number): void {
    cost += depth > MAX_INLINE_DEPTH ? Infinity : 1;
    if (typeof value === 'string') addText(value);
    else if (typeof value === 'bigint') cost += MESSAGE_COST;
    else if (isUnparsedJson(value)) cost = Infinity;
    if (typeof value !== 'object' || value === null || cost > MAX_INLINE_COST) return;
    for (const member of Array.isArray(value) || value instanceof Map ? value : Object.entries(value)) {
      if (cost > MAX_INLINE_COST) return;
      if (Array.isArray(value)) addValue(member, depth + 1);
      else {
        addText(member[0]);
        addValue(member[1], depth + 1);
      }
    }
  }

  addValue(tools, 0);
  addValue(templateArguments, 0);
  for (const { content, name, reasoning, toolCallId, toolCalls = [] } of messages) {
    if (cost > MAX_INLINE_COST) return true;
    for (const text of [content, name, reasoning, toolCallId]) addText(text);
    for (const call of toolCalls) {
      cost += MESSAGE_COST;
      if (cost > MAX_INLINE_COST) return true;
      addText(call.id);
      addText(call.name);
      addJsonText(call.argumentsJson);
    }
  }
  return cost > MAX_INLINE_COST;
}
