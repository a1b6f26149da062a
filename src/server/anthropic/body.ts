import Type, { type Static } from 'typebox';
import { LIMITS } from '../../generation/limits.ts';
import { GENERATION_FIELDS, PROMPT_FIELDS } from '../protocol/known-fields.ts';
import {
  AnyArray,
  AnyObject,
  numberInRange,
  OptionalBoolean,
  OptionalString,
  objectWithExemptTypes,
  optional,
  stringEnum,
  typeUnion,
} from '../protocol/schema.ts';
import { defineRequestObject } from '../protocol/unsupported-fields.ts';

const CacheControl = optional(
  Type.Object({ type: stringEnum(['ephemeral']), ttl: optional(stringEnum(['5m', '1h'])) }),
);

const TextBlock = Type.Object({ type: Type.String(), text: OptionalString, cache_control: CacheControl });
const TextContent = typeUnion(Type.String(), Type.Array(TextBlock));

/** A block that renders as text: text, an attachment, a search result or a tool reference. */
const TextLikeBlock = Type.Object({
  ...TextBlock.properties,
  title: OptionalString,
  context: OptionalString,
  tool_name: OptionalString,
  source: optional(
    typeUnion(
      Type.String(),
      Type.Object({ type: Type.String(), data: OptionalString, content: optional(TextContent) }),
    ),
  ),
  content: optional(TextContent),
});
export type TextLikeBlock = Static<typeof TextLikeBlock>;

/** The blocks of the tools that Anthropic hosts or defines, and its marker of a model fallback. All are omitted. */
export const HOSTED_TOOL_BLOCK_PATTERN = /^(\w+_tool_(use|result|listing)|browser_state|fallback)$/;

const { content: _, ...textLikeProperties } = TextLikeBlock.properties;
const InputBlock = objectWithExemptTypes(
  {
    ...textLikeProperties,
    thinking: OptionalString,
    id: OptionalString,
    name: OptionalString,
    tool_use_id: OptionalString,
    is_error: OptionalBoolean,
  },
  {
    input: optional(AnyObject),
    status: optional(stringEnum(['completed', 'failed'])),
    content: optional(typeUnion(Type.String(), Type.Array(TextLikeBlock))),
  },
  HOSTED_TOOL_BLOCK_PATTERN,
);
export type InputBlock = Static<typeof InputBlock>;

const Tool = Type.Object({
  type: OptionalString,
  name: OptionalString,
  description: OptionalString,
  input_schema: optional(AnyObject),
  input_examples: optional(AnyArray),
  allowed_callers: optional(Type.Array(Type.String())),
  strict: OptionalBoolean,
  cache_control: CacheControl,
});

const InputMessage = Type.Object({
  role: stringEnum(['user', 'assistant', 'system']),
  content: typeUnion(Type.String(), Type.Array(InputBlock)),
  clear_at: optional(stringEnum(['never', 'next_user_message'])),
  output_config: optional(Type.Object({ effort: OptionalString })),
});

const ClearThinking = Type.Object({
  type: stringEnum(['clear_thinking_20251015']),
  keep: optional(
    typeUnion(
      Type.String({ pattern: '^all$' }),
      Type.Object({ type: stringEnum(['all', 'thinking_turns']), value: optional(Type.Integer({ minimum: 0 })) }),
    ),
  ),
});

const OutputFormat = optional(Type.Object({ type: stringEnum(['json_schema']), schema: AnyObject }));

/** Creating a thread changes nothing in the response. Continuing one is rejected. */
const ANTHROPIC_UNSUPPORTED_FIELDS = {
  thread: [{ type: 'create' }],
  resumption: [{ type: 'disabled' }, { type: 'enabled' }],
};

/** The body of `count_tokens`. */
export const PromptBody = defineRequestObject(
  {
    model: optional(Type.String({ maxLength: 256 })),
    system: optional(TextContent),
    messages: Type.Array(InputMessage, { minItems: 1, maxItems: LIMITS.messages }),
    tools: optional(Type.Array(Tool)),
    thinking: optional(Type.Object({ type: Type.String() })),
    cache_control: CacheControl,
    cache_salt: optional(Type.String({ maxLength: LIMITS.cacheSaltCharacters })),
    output_config: optional(defineRequestObject({ format: OutputFormat, effort: OptionalString }, { task_budget: [] })),
    context_management: optional(Type.Object({ edits: optional(Type.Array(ClearThinking)) })),
    chat_template_kwargs: optional(AnyObject),
  },
  { ...PROMPT_FIELDS, ...ANTHROPIC_UNSUPPORTED_FIELDS },
);
export type PromptBody = Static<typeof PromptBody>;

const UnitInterval = optional(numberInRange(0, 1));

export const MessagesBody = defineRequestObject(
  {
    ...PromptBody.properties,
    max_tokens: Type.Integer({ minimum: 0 }),
    stream: OptionalBoolean,
    temperature: UnitInterval,
    top_p: UnitInterval,
    top_k: optional(Type.Integer({ minimum: 0 })),
    stop_sequences: optional(
      Type.Array(Type.String({ maxLength: LIMITS.stopStringCharacters }), { maxItems: LIMITS.stopStrings }),
    ),
    tool_choice: optional(
      Type.Object({
        type: stringEnum(['auto', 'any', 'tool', 'none']),
        name: OptionalString,
        disable_parallel_tool_use: OptionalBoolean,
      }),
    ),
    output_format: OutputFormat,
    diagnostics: optional(Type.Object({ previous_message_id: OptionalString })),
  },
  { ...GENERATION_FIELDS, ...ANTHROPIC_UNSUPPORTED_FIELDS },
);
export type MessagesBody = Static<typeof MessagesBody>;
