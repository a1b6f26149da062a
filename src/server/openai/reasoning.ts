import Type, { type Static } from 'typebox';
import type { Conversation } from '../../generation/input/conversation.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';
import { resolveAliases } from '../protocol/aliases.ts';
import { clearEarlierReasoning } from '../protocol/clear-reasoning.ts';
import { OptionalBoolean, OptionalString, optional, stringEnum, typeUnion } from '../protocol/schema.ts';
import { defineRequestObject, EMPTY_VALUES } from '../protocol/unsupported-fields.ts';

/** The fields that enable or disable reasoning: OpenAI's two, then the names that other compatible servers use. */
export const ReasoningFields = Type.Object({
  reasoning_effort: OptionalString,
  reasoning: optional(
    defineRequestObject(
      {
        effort: OptionalString,
        context: optional(stringEnum(['auto', 'all_turns', 'current_turn'])),
        enabled: OptionalBoolean,
      },
      { mode: ['standard'], experimental: EMPTY_VALUES, max_tokens: [], exclude: [false] },
    ),
  ),
  think: optional(typeUnion(Type.Boolean(), Type.String())),
  thinking: optional(typeUnion(Type.Boolean(), Type.Object({ type: Type.String() }))),
  enable_thinking: OptionalBoolean,
});

export function readReasoning(
  body: Static<typeof ReasoningFields>,
): Pick<Conversation, 'thinking' | 'reasoningEffort'> {
  const { reasoning, think, thinking } = body;
  const reasoningEffort = resolveAliases({
    reasoning_effort: body.reasoning_effort || undefined,
    'reasoning.effort': reasoning?.effort || undefined,
    think: typeof think === 'string' ? think : undefined,
  });
  const isEnabled = resolveAliases({
    enable_thinking: body.enable_thinking,
    'reasoning.enabled': reasoning?.enabled,
    think: typeof think === 'boolean' ? think : undefined,
    thinking: typeof thinking === 'object' && thinking ? thinking.type !== 'disabled' : thinking,
  });
  const isEnabledByEffort = reasoningEffort ? !['none', 'minimal'].includes(reasoningEffort) : undefined;
  return { thinking: isEnabled ?? isEnabledByEffort, reasoningEffort };
}

/** `reasoning.context: current_turn` removes the reasoning that precedes the last user message. */
export function applyReasoningContext(messages: readonly ChatMessage[], { reasoning }: Static<typeof ReasoningFields>) {
  if (reasoning?.context !== 'current_turn') return messages;
  return clearEarlierReasoning(messages, { turnCount: 1, includesCurrentTurn: true });
}
