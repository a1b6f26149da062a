import type { Chat, ChatMessage } from '../chat.ts';

// Small chats whose renderings reveal what a template supports.

/** Returns an empty string if the template raises an error. `generationPromptMode` defaults to `add`. */
export type ProbeRenderer = (messages: readonly ChatMessage[], fields?: Partial<Chat>) => string;

export const createMessage = (role: ChatMessage['role'], content: string): ChatMessage => ({ role, content });
export const USER_MESSAGE = createMessage('user', 'First question');
export const ASSISTANT_MESSAGE = createMessage('assistant', 'First answer');
export const SECOND_USER_MESSAGE = createMessage('user', 'Second question');
export const SYSTEM_MESSAGE = createMessage('system', 'A rule');

export const TOOL_CALL_ID = 'abcdefghi';
export const TOOL_RESULT = { ...createMessage('tool', 'A result'), toolCallId: TOOL_CALL_ID };
export const TOOL = {
  name: 'probe',
  description: 'A tool',
  parameters: { type: 'object', properties: { x: { type: 'integer', description: 'A number' } } },
};
export const TOOLS = [{ type: 'function', function: TOOL }];

/** A question, calls to `TOOL` and one result. */
export function createToolLoop({
  argumentsJson = '{"x": 1}',
  callCount = 1,
  reasoning = '',
  content = '',
} = {}): ChatMessage[] {
  const toolCalls = Array(callCount).fill({ id: TOOL_CALL_ID, name: TOOL.name, argumentsJson });
  return [
    USER_MESSAGE,
    { ...createMessage('assistant', content), toolCalls, reasoning: reasoning || undefined },
    TOOL_RESULT,
  ];
}
