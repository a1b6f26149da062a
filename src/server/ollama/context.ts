import { LIMITS } from '../../generation/limits.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';
import { createFieldError } from '../http/api-error.ts';
import { parseJsonBody, scanJsonBody } from '../http/json-body.ts';

// `context` is an opaque array of integers that continues a conversation. Here it is the messages as UTF-8 JSON, not
// token ids, so the next turn is rendered by the chat template and shares its prefix with the equivalent chat.

const BYTES_PER_ITEM = 3;
const ROLES = ['system', 'user', 'assistant'];

export function encodeContext(messages: readonly ChatMessage[]): Int32Array {
  const json = JSON.stringify(messages.map(({ role, content }) => [role, content]));
  const bytes = Buffer.from(json + ' '.repeat(BYTES_PER_ITEM - 1));
  const context = new Int32Array(Math.floor(bytes.length / BYTES_PER_ITEM));
  for (let index = 0; index < context.length; index++)
    context[index] = bytes.readUIntBE(index * BYTES_PER_ITEM, BYTES_PER_ITEM);
  return context;
}

export function decodeContext(context: readonly number[]): ChatMessage[] {
  if (context.length === 0) return [];
  const entries = parseContext(context);
  if (!Array.isArray(entries) || !entries.every(isEntry))
    throw createFieldError('context', "must be the 'context' of a response from this server, not token ids");
  if (entries.length >= LIMITS.messages)
    throw createFieldError('context', `must have fewer than ${LIMITS.messages} messages, got ${entries.length}`);
  return entries.map(([role, content]) => ({ role, content }));
}

/** Returns undefined if `context` is not an encoding of JSON. */
function parseContext(context: readonly number[]): unknown {
  const bytes = Buffer.alloc(context.length * BYTES_PER_ITEM);
  try {
    for (let index = 0; index < context.length; index++)
      bytes.writeUIntBE(context[index]!, index * BYTES_PER_ITEM, BYTES_PER_ITEM);
    scanJsonBody(bytes);
    return parseJsonBody(bytes);
  } catch {
    return undefined;
  }
}

function isEntry(entry: unknown): entry is [ChatMessage['role'], string] {
  return Array.isArray(entry) && ROLES.includes(entry[0]) && typeof entry[1] === 'string';
}
