import { toUnparsedJson } from '../common/json/unparsed-json.ts';
import type { GenerationRequest, Prompt } from './generation.ts';
import type { Conversation, Tool } from './input/conversation.ts';
import { packTokenIds } from './input/token-ids.ts';

/**
 * Returns an equivalent request that is cheap to retain and to pass between threads: client-supplied JSON is left
 * unparsed, and token ids are in typed arrays. Throws a `RequestError` for an invalid token id.
 */
export function compactRequest<Request extends Pick<GenerationRequest, 'prompts' | 'jsonFormat'>>(
  request: Request,
  vocabularySize: number,
): Request {
  const { prompts, jsonFormat } = request;
  const compacted = { ...request, prompts: prompts.map((prompt) => compactPrompt(prompt, vocabularySize)) };
  return jsonFormat
    ? { ...compacted, jsonFormat: { ...jsonFormat, schema: toUnparsedJson(jsonFormat.schema) } }
    : compacted;
}

export function compactTool(tool: Tool): Tool {
  return { ...tool, parameters: toUnparsedJson(tool.parameters) };
}

function compactPrompt(prompt: Prompt, vocabularySize: number): Prompt {
  if (prompt.kind === 'tokens') return { ...prompt, tokens: packTokenIds(prompt.tokens, vocabularySize, 'prompt') };
  return prompt.kind === 'chat' ? { ...prompt, chat: compactConversation(prompt.chat) } : prompt;
}

function compactConversation(chat: Conversation): Conversation {
  return { ...chat, tools: chat.tools?.map(compactTool), templateArguments: toUnparsedJson(chat.templateArguments) };
}
