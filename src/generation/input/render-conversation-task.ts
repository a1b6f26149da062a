import { RequestError } from '../../common/errors.ts';
import type { Chat } from '../../tokenizer/chat.ts';
import type { ChatTemplate } from '../../tokenizer/template/chat-template.ts';
import {
  type ChatTemplateConfig,
  createChatTemplate,
  type PackedRenderedChat,
  packRenderedChat,
  renderAndProbeChat,
} from '../../tokenizer/template/rendered-chat.ts';
import { parseToolArguments } from '../../tokenizer/template/template-json.ts';
import { LIMITS } from '../limits.ts';
import type { Conversation, PromptLocation } from './conversation.ts';
import { createForkQuery, type ForkOptions } from './fork-query.ts';
import { mapLocations, normalizeConversation } from './normalize-conversation.ts';

export interface RenderTaskInput {
  readonly templateConfig: ChatTemplateConfig;
  readonly conversation: Conversation;
  readonly locations: readonly PromptLocation[];
  readonly forkOptions: ForkOptions | undefined;
}

/** A task thread belongs to one model's pool, so every task has the same `templateConfig`. */
let template: ChatTemplate | undefined;

/** Normalizes and renders a conversation on a task thread. A location that the template omits has offset 0. */
export function runTask({ templateConfig, conversation, locations, forkOptions }: RenderTaskInput): PackedRenderedChat {
  template ??= createChatTemplate(templateConfig);
  const normalized = normalizeConversation(conversation, template.capabilities);
  checkSummedDepth(normalized.chat);
  const { chatLocations, alignResults } = mapLocations(normalized, locations);
  const forkQuery = forkOptions && createForkQuery(conversation, normalized, forkOptions.breakpointCount);
  const rendering = renderAndProbeChat(template, normalized.chat, chatLocations, forkQuery);
  return packRenderedChat({ ...rendering, offsets: alignResults(rendering.offsets) });
}

/** A template that indents JSON would turn a few megabytes of deeply nested values into gigabytes of text. */
function checkSummedDepth({ tools, templateArguments, messages }: Chat): void {
  let summedDepth = sumDepths(tools, 0) + sumDepths(templateArguments, 0);
  for (const { argumentsJson } of messages.flatMap(({ toolCalls = [] }) => toolCalls)) {
    summedDepth += sumDepths(parseToolArguments(argumentsJson), 0);
  }
  if (summedDepth <= LIMITS.summedJsonDepth) return;
  const message =
    `The nesting depths of the JSON values in 'tools', tool calls and template arguments add up to ${summedDepth}, ` +
    `and the limit is ${LIMITS.summedJsonDepth}.`;
  throw new RequestError('invalid_request', message);
}

function sumDepths(value: unknown, depth: number): number {
  if (typeof value !== 'object' || value === null || value instanceof Number) return depth;
  const members = value instanceof Map || Array.isArray(value) ? value.values() : Object.values(value);
  let sum = depth;
  for (const member of members) sum += sumDepths(member, depth + 1);
  return sum;
}
