/** The input of a chat template. */
export interface Chat {
  readonly messages: readonly ChatMessage[];
  /** JSON tool definitions, in the format that chat templates expect. */
  readonly tools?: readonly unknown[];
  /** Whether the first message also gets `tools`, as JSON text in a field of that name, where Phi-4-mini reads them. */
  readonly hasToolsInSystemMessage?: boolean;
  /** Whether a message that has reasoning, content and tool calls gets its reasoning at the start of its content. */
  readonly joinsReasoningBeforeCalls?: boolean;
  /** Defaults to the shape that the template was found to accept. */
  readonly messageShape?: MessageShape;
  /** `add` is transformers' `add_generation_prompt`, `continue` its `continue_final_message`, and `none` neither. */
  readonly generationPromptMode: 'add' | 'continue' | 'none';
  /** The local time that `strftime_now` formats instead of the current time, as YYYY-MM-DDTHH:mm:ss. */
  readonly templateTime?: string;
  /** Additional template variables, such as `enable_thinking`. */
  readonly templateArguments?: Readonly<Record<string, unknown>>;
}

/** How a template expects the fields of an assistant message, where that differs from transformers' convention. */
export interface MessageShape {
  /** A call's arguments are JSON text instead of an object. */
  readonly hasTextArguments?: boolean;
  /** The content of a message that has only calls is `none` instead of an empty string. */
  readonly hasNullContent?: boolean;
  /** A message with calls has no content, because the template would then omit or reject the calls. */
  readonly hasNoContentWithCalls?: boolean;
  /** The reasoning is a `thinking` block at the start of the content. */
  readonly hasThinkingBlocks?: boolean;
  /** A message without reasoning has an empty string for it. */
  readonly hasEmptyReasoning?: boolean;
}

/** Named caches persist messages as they are, so these field names are part of the storage format. */
export interface ChatMessage {
  readonly role: 'system' | 'user' | 'assistant' | 'tool';
  readonly content: string;
  readonly name?: string;
  readonly reasoning?: string;
  readonly toolCalls?: readonly ToolCall[];
  readonly toolCallId?: string;
  /** Whether a tool result reports a failure. */
  readonly isError?: boolean;
  /** The number of placeholders in `content` that stand for an image, audio, video or file. */
  readonly omittedAttachmentCount?: number;
}

export type MutableChatMessage = {
  -readonly [Key in keyof ChatMessage]: Key extends 'toolCalls' ? ToolCall[] : ChatMessage[Key];
};

export interface ToolCall {
  readonly id: string;
  readonly name: string;
  readonly argumentsJson: string;
}

/**
 * The end of the tool at index `tool`, or `offset` in the content of the message at index `message`. Without `offset`,
 * the end of that message's content and tool calls.
 */
export type ChatLocation = { readonly tool: number } | { readonly message: number; readonly offset?: number };

/** The start of a question in a user message, or where a user message would be inserted. */
export interface QuestionStart {
  readonly message: number;
  readonly offset: number;
}

/** Asks where likely later prompts diverge from a chat. */
export interface ForkQuery {
  readonly questionStarts: readonly QuestionStart[];
  /** The number of leading locations that are breakpoints, after which a later prompt may have any text. */
  readonly breakpointCount: number;
}
