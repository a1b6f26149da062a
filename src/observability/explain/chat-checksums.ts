import { crc32 } from 'node:zlib';
import type { ChatLayout, Conversation } from '../../generation/input/conversation.ts';

/** Checksums of a chat before template rendering. They distinguish a client's change from a template's. */
export interface ChatChecksums {
  readonly tools: number;
  /** Cumulative: each checksum covers its message and all earlier ones. */
  readonly messages: Uint32Array;
  /** The number of leading system messages. */
  readonly systemMessageCount: number;
  /** The index of the first system message, or -1. */
  readonly firstSystemIndex: number;
}

export function computeChatChecksums({ messages }: Conversation, { tokens, sections }: ChatLayout): ChatChecksums {
  let checksum = 0;
  const messageChecksums = Uint32Array.from(
    messages,
    ({ role, content, name = '', reasoning = '', toolCalls = [], isError }) => {
      const calls = toolCalls.map((call) => call.id + call.name + call.argumentsJson);
      checksum = crc32([role, name, reasoning, isError, ...calls, content].join('\0'), checksum);
      return checksum;
    },
  );
  const toolSections = sections.filter(({ kind }) => kind === 'tools');
  const tools = toolSections.reduce((total, { start, end }) => crc32(tokens.subarray(start, end), total), 0);
  const firstTurnIndex = messages.findIndex(({ role }) => role !== 'system');
  const firstSystemIndex = messages.findIndex(({ role }) => role === 'system');
  return {
    tools,
    messages: messageChecksums,
    systemMessageCount: firstTurnIndex < 0 ? messages.length : firstTurnIndex,
    firstSystemIndex,
  };
}

/** Returns the checksum of the chat before its last assistant turn, or `undefined` if there is no such chat. */
export function getPreviousTurnChecksum({ messages }: Conversation, checksums: ChatChecksums): number | undefined {
  let assistantIndex = messages.findLastIndex(({ role }) => role === 'assistant');
  while (messages[assistantIndex - 1]?.role === 'assistant') assistantIndex--;
  return assistantIndex > 0 ? getChatChecksum(checksums, assistantIndex) : undefined;
}

export function getChatChecksum({ tools, messages }: ChatChecksums, messageCount = messages.length): number {
  return tools ^ (messages[messageCount - 1] ?? 0);
}
