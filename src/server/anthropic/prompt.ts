import { quoteValue } from '../../common/errors.ts';
import type { Conversation, Tool } from '../../generation/input/conversation.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';
import { serializeTemplateJson } from '../../tokenizer/template/template-json.ts';
import { createFieldError, requireField } from '../http/api-error.ts';
import { addHeadings, joinContents, type MessageContent, omitAttachment } from '../protocol/attachments.ts';
import { clearEarlierReasoning } from '../protocol/clear-reasoning.ts';
import { getOrderedJson } from '../protocol/json-source.ts';
import { assertDirectCaller, buildToolDescription } from '../protocol/tool-description.ts';
import { HOSTED_TOOL_BLOCK_PATTERN, type InputBlock, type PromptBody, type TextLikeBlock } from './body.ts';
import type { CacheableBlock } from './breakpoints.ts';

/** `field` is the block's path in the body, for error messages. */
type BlockWithPath = InputBlock & { readonly field: string };

const NON_TEXT_BLOCK_TYPES = new Set(['tool_use', 'tool_result', 'thinking', 'redacted_thinking']);

export function isThinkingEnabled({ thinking }: Pick<PromptBody, 'thinking'>): boolean {
  return (thinking?.type ?? 'disabled') !== 'disabled';
}

/** Returns the conversation, and its cacheable blocks in Anthropic's order: tools, system, messages. */
export function readPrompt(body: PromptBody): { chat: Conversation; blocks: CacheableBlock[] } {
  const reader = new PromptReader(body);
  const tools = reader.readTools();
  if (body.system?.length) reader.addMessage({ role: 'system' }, toBlocks(body.system, 'system'));
  const lastUserIndex = body.messages.findLastIndex(({ role }) => role === 'user');
  for (const [index, { clear_at: clearAt }] of body.messages.entries()) {
    if (clearAt !== 'next_user_message' || index >= lastUserIndex) reader.addTurn(index);
  }
  const generationPromptMode = body.messages.at(-1)!.role === 'assistant' ? 'continue' : 'add';
  const { output_config: config } = body.messages.findLast((turn) => turn.output_config?.effort) ?? body;
  const chat = {
    messages: applyContextEdits(reader.messages, body),
    tools,
    generationPromptMode,
    thinking: isThinkingEnabled(body),
    reasoningEffort: config?.effort ?? undefined,
    templateArguments: body.chat_template_kwargs ?? undefined,
  } as const;
  return { chat, blocks: reader.blocks };
}

/** The body's schema accepts only `clear_thinking` edits. Each keeps one turn by default. */
function applyContextEdits(messages: readonly ChatMessage[], { context_management: management }: PromptBody) {
  const turnCount = (management?.edits ?? []).reduce((count, { keep }) => {
    return typeof keep === 'string' || keep?.type === 'all' ? count : Math.min(count, keep?.value ?? 1);
  }, Infinity);
  return turnCount === Infinity ? messages : clearEarlierReasoning(messages, { turnCount, includesCurrentTurn: false });
}

class PromptReader {
  private readonly body: PromptBody;
  readonly messages: ChatMessage[] = [];
  readonly blocks: CacheableBlock[] = [];

  constructor(body: PromptBody) {
    this.body = body;
  }

  readTools(): Tool[] | undefined {
    const tools: Tool[] = [];
    for (const [index, tool] of (this.body.tools ?? []).entries()) {
      // Other types are tools that Anthropic hosts or defines, which the served model cannot use.
      if ((tool.type ?? 'custom') === 'custom') {
        assertDirectCaller(tool.allowed_callers, `tools[${index}]`);
        const inputExamples = tool.input_examples?.length ? tool.input_examples : undefined;
        tools.push({
          name: requireField(tool.name, `tools[${index}].name`),
          description: buildToolDescription(tool.description, { inputExamples }),
          parameters: requireField(
            getOrderedJson(this.body, 'tools', index, 'input_schema'),
            `tools[${index}].input_schema`,
          ),
          strict: tool.strict ?? undefined,
        });
      }
      if (tools.length === 0) continue;
      this.blocks.push({ type: 'tool', end: { at: 'tool', tool: tools.length - 1 }, cacheControl: tool.cache_control });
    }
    return tools.length > 0 ? tools : undefined;
  }

  addTurn(turnIndex: number): void {
    const { role, content } = this.body.messages[turnIndex]!;
    const blocks = toBlocks(content, `messages[${turnIndex}].content`);
    const results = filterBlocks('user', 'tool_result');
    const calls = filterBlocks('assistant', 'tool_use');
    for (const result of results) {
      const toolCallId = requireField(result.tool_use_id, `${result.field}.tool_use_id`);
      const isError = result.is_error || result.status === 'failed' || undefined;
      this.addMessage({ role: 'tool', toolCallId, isError }, toBlocks(result.content ?? [], `${result.field}.content`));
      this.addMessageEndBlock(result);
    }
    const textBlocks = blocks.filter(({ type }) => !NON_TEXT_BLOCK_TYPES.has(type));
    if (results.length > 0 && textBlocks.length === 0) return;
    const toolCalls = calls.map((call) => ({
      id: requireField(call.id, `${call.field}.id`),
      name: requireField(call.name, `${call.field}.name`),
      argumentsJson: serializeTemplateJson(
        getOrderedJson(this.body, 'messages', turnIndex, 'content', call.index, 'input') ?? {},
      ),
    }));
    const reasoning = blocks.map(({ thinking }) => thinking ?? '').join('') || undefined;
    this.addMessage({ role, reasoning, toolCalls: calls.length > 0 ? toolCalls : undefined }, textBlocks);
    for (const call of calls) this.addMessageEndBlock(call);

    function filterBlocks(requiredRole: typeof role, type: string) {
      const matchingBlocks = blocks.filter((block) => block.type === type);
      if (matchingBlocks[0] && role !== requiredRole)
        throw createFieldError(matchingBlocks[0].field, `is a ${type}, which requires the role ${requiredRole}`);
      return matchingBlocks;
    }
  }

  addMessage(fields: Omit<ChatMessage, 'content'>, textBlocks: readonly BlockWithPath[]): void {
    const message = this.messages.length;
    let offset = -1;
    const contents = textBlocks.flatMap((block) => {
      const blockContent = readBlock(block);
      const cacheControl = block.cache_control;
      if (blockContent) offset += 1 + blockContent.content.length;
      // Text inside a tool result is a cacheable block only if it has `cache_control`.
      if (cacheControl || (blockContent?.content && fields.role !== 'tool')) {
        this.blocks.push({ type: 'text', end: { at: 'message', message, offset: Math.max(offset, 0) }, cacheControl });
      }
      return blockContent ?? [];
    });
    this.messages.push({ ...fields, ...joinContents(contents) });
  }

  private addMessageEndBlock({ type, cache_control: cacheControl }: InputBlock): void {
    this.blocks.push({ type, end: { at: 'message', message: this.messages.length - 1 }, cacheControl });
  }
}

function toBlocks(content: string | readonly InputBlock[], field: string): (BlockWithPath & { index: number })[] {
  const blocks = typeof content === 'string' ? [{ type: 'text', text: content }] : content;
  return blocks.map((block, index) => ({ ...block, index, field: `${field}[${index}]` }));
}

/** Returns undefined for a hosted tool's block. */
function readBlock({ type, field, ...block }: BlockWithPath): MessageContent | undefined {
  const readNestedBlocks = (body: TextLikeBlock['content'] | readonly InputBlock[]) =>
    joinContents(toBlocks(body ?? [], `${field}.content`).flatMap((nested) => readBlock(nested) ?? []));
  const source = typeof block.source === 'object' ? block.source : undefined;
  switch (type) {
    case 'text':
      return { content: requireField(block.text, `${field}.text`) };
    case 'tool_reference':
      return { content: requireField(block.tool_name, `${field}.tool_name`) };
    case 'search_result':
      return addHeadings(readNestedBlocks(block.content), block.title, source ? undefined : (block.source as string));
    case 'document': {
      const { type: sourceType, data, content } = requireField(source, `${field}.source`);
      const isText = sourceType === 'text' || sourceType === 'content';
      const body = isText
        ? readNestedBlocks(requireField(data ?? content, `${field}.source.data`))
        : omitAttachment('file');
      return addHeadings(body, block.title, block.context);
    }
    case 'image':
      return omitAttachment('image');
    case 'container_upload':
      return omitAttachment('file');
  }
  if (HOSTED_TOOL_BLOCK_PATTERN.test(type)) return undefined;
  throw createFieldError(
    `${field}.type`,
    `must be text, an image, a document, a tool call or its result, got ${quoteValue(type)}`,
  );
}
