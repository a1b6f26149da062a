import Type, { type Static } from 'typebox';
import { quoteValue } from '../../../common/errors.ts';
import type { MutableChatMessage, ToolCall } from '../../../tokenizer/chat.ts';
import { createFieldError, requireField } from '../../http/api-error.ts';
import { OptionalString, objectWithExemptTypes, optional, stringEnum } from '../../protocol/schema.ts';
import type { RequestedBreakpoint } from '../caching.ts';
import { Content, readContent } from '../content.ts';
import { ROLES } from '../messages.ts';
import { declaresTools, flattenToolName, ToolList } from './tool-list.ts';

/** The calls, outputs and bookkeeping of the tools that OpenAI hosts or defines. They are omitted, as those tools are. */
const HOSTED_TOOL_ITEM_PATTERN = /^(?!function_call|custom_tool_call)(\w+_call(_output)?|mcp_\w+|program(_output)?)$/;

/** One schema for all item types, because a union would report the errors of every member. */
export const Item = objectWithExemptTypes(
  {
    type: OptionalString,
    id: OptionalString,
    role: optional(stringEnum(['system', 'developer', 'user', 'assistant'])),
    content: optional(Content),
    summary: optional(Type.Array(Type.Object({ text: OptionalString }))),
    encrypted_content: OptionalString,
    call_id: OptionalString,
    namespace: OptionalString,
    name: OptionalString,
    status: OptionalString,
  },
  { arguments: OptionalString, input: OptionalString, output: optional(Content), tools: ToolList },
  HOSTED_TOOL_ITEM_PATTERN,
);
export type Item = Static<typeof Item>;

/** `encrypted_content` is only encoded: the response shows the reasoning anyway. Some clients replay no other field. */
const ENCODED_REASONING_PREFIX = 'plain:';

export function encodeReasoning(text: string): string {
  return ENCODED_REASONING_PREFIX + Buffer.from(text).toString('base64');
}

export function getItemType({ type, role, id }: Item): string {
  return type ?? (id && !role ? 'item_reference' : 'message');
}

/** Returns `item` itself if it has no logprobs. */
export function omitLogprobs<Kind extends Item>(item: Kind): Kind {
  // A long list is lazy, and so is not an array.
  const hasLogprobs = (part: object) => {
    const logprobs = 'logprobs' in part && part.logprobs;
    return Array.isArray(logprobs) ? logprobs.length > 0 : Boolean(logprobs);
  };
  if (!Array.isArray(item.content) || !item.content.some(hasLogprobs)) return item;
  return { ...item, content: item.content.map((part) => (hasLogprobs(part) ? { ...part, logprobs: [] } : part)) };
}

/** Converts items to chat messages. The reasoning, text and tool calls of one turn form one message. */
export class MessageListBuilder {
  readonly messages: MutableChatMessage[] = [];
  readonly breakpoints: RequestedBreakpoint[] = [];

  addItem(item: Item, field: string): void {
    const getRequired = <Key extends keyof Item>(key: Key) => requireField(item[key], `${field}.${key}`);
    const type = getItemType(item);
    if (type === 'message') {
      const role = ROLES[getRequired('role')];
      const last = this.messages.at(-1);
      const followsReasoning = role === 'assistant' && last?.role === role && !last.content && !last.toolCalls;
      if (!followsReasoning) this.messages.push({ role, content: '' });
      this.setLastContent(item.content, `${field}.content`);
    } else if (type === 'reasoning') {
      const reasoning = readItemReasoning(item);
      if (reasoning) this.messages.push({ role: 'assistant', content: '', reasoning });
    } else if (type === 'function_call' || type === 'custom_tool_call') {
      const argumentsJson =
        type === 'function_call' ? getRequired('arguments') : JSON.stringify({ input: getRequired('input') });
      this.addToolCall({
        id: getRequired('call_id'),
        name: flattenToolName(getRequired('name'), item.namespace),
        argumentsJson,
      });
    } else if (type === 'function_call_output' || type === 'custom_tool_call_output') {
      const isError = item.status === 'incomplete' || item.status === 'failed' || undefined;
      this.messages.push({ role: 'tool', content: '', toolCallId: getRequired('call_id'), isError });
      this.setLastContent(item.output, `${field}.output`);
    } else if (!declaresTools(item) && !HOSTED_TOOL_ITEM_PATTERN.test(type)) {
      throw createFieldError(
        `${field}.type`,
        `must be a message, reasoning, additional tools, a tool call or its output, got ${quoteValue(type)}`,
      );
    }
  }

  private setLastContent(content: Item['content'], field: string): void {
    const index = this.messages.length - 1;
    Object.assign(this.messages[index]!, readContent(content, field, index, this.breakpoints));
  }

  private addToolCall(call: ToolCall): void {
    if (this.messages.at(-1)?.role !== 'assistant') this.messages.push({ role: 'assistant', content: '' });
    const turn = this.messages.at(-1)!;
    turn.toolCalls ??= [];
    turn.toolCalls.push(call);
  }
}

function readItemReasoning({ content, summary, encrypted_content: encoded }: Item): string {
  if (encoded?.startsWith(ENCODED_REASONING_PREFIX)) {
    return Buffer.from(encoded.slice(ENCODED_REASONING_PREFIX.length), 'base64').toString();
  }
  const parts = content?.length || !Array.isArray(summary) ? content : summary;
  return Array.isArray(parts) ? parts.map(({ text }) => text).join('\n') : (parts ?? '');
}
