import { createHash } from 'node:crypto';
import { RequestError } from '../../common/errors.ts';
import type { OrderedObject } from '../../common/json/ordered-json.ts';
import { isUnparsedJson, parseIfUnparsed } from '../../common/json/unparsed-json.ts';
import type { Chat, ChatLocation, ChatMessage, MutableChatMessage } from '../../tokenizer/chat.ts';
import { createReasoningArguments } from '../../tokenizer/template/reasoning-format.ts';
import type { TemplateCapabilities } from '../../tokenizer/template/template-capabilities.ts';
import { parseToolArguments, serializeTemplateJson } from '../../tokenizer/template/template-json.ts';
import type { Conversation, PromptLocation } from './conversation.ts';
import { formatToolCalls, formatToolListEnd, TOOL_LIST_START, TOOL_RESULT_TAGS } from './generic-tools.ts';
import { PendingCalls } from './pending-calls.ts';
import { createToolDefinition } from './tool-definition.ts';

/**
 * Claude Code starts its system prompt with this line, which varies between requests and would prevent prefix reuse.
 */
const BILLING_HEADER = /^x-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;)*(?: *[\w-]+=\S*$)? *\r?\n?/my;
const SYSTEM_TAGS = ['<system>\n', '\n</system>'] as const;
/** No chat template has a field for a failed tool call. */
const ERROR_TAGS = ['Error: ', ''] as const;
const NO_TAGS = ['', ''] as const;

/** A conversation in the form that the model's chat template accepts. Appending to the input only appends to `chat`. */
export interface NormalizedChat {
  readonly chat: Chat;
  /** Returns undefined if no content precedes `location`. */
  mapLocation(location: PromptLocation): ChatLocation | undefined;
}

/** The location of one input message in the normalized chat. */
interface MessageMapping {
  /** Absent if the message has no content. `droppedLength` characters were removed from its start. */
  readonly content?: { readonly message: number; readonly start: number; readonly droppedLength: number };
  readonly before?: ChatLocation;
  readonly end?: ChatLocation;
}

export function normalizeConversation(conversation: Conversation, capabilities: TemplateCapabilities): NormalizedChat {
  return new ChatNormalizer(conversation, capabilities);
}

/**
 * Maps `locations` into the normalized chat, omitting those that have no equivalent. `alignResults` maps one number per
 * remaining location back to the order of `locations`, with 0 for the omitted ones.
 */
export function mapLocations(normalized: NormalizedChat, locations: readonly PromptLocation[]) {
  const mappedLocations = locations.map((location) => normalized.mapLocation(location));
  function alignResults(results: readonly number[]): number[] {
    let nextIndex = 0;
    return mappedLocations.map((location) => (location ? results[nextIndex++]! : 0));
  }
  return { chatLocations: mappedLocations.filter((location) => location !== undefined), alignResults };
}

export function resolveGenerationPromptMode({
  generationPromptMode,
  messages,
}: Conversation): Chat['generationPromptMode'] {
  // A turn with tool calls is complete, and cannot be continued.
  return generationPromptMode === 'continue' && messages.at(-1)?.toolCalls?.length ? 'add' : generationPromptMode;
}

/** If not, an empty user turn precedes the assistant's. */
function acceptsAssistantFirst({ messages, tools }: Conversation, capabilities: TemplateCapabilities): boolean {
  if (!capabilities.supportsAssistantWithoutUser && !messages.some(({ role }) => role === 'user')) return false;
  return tools?.length ? capabilities.supportsAssistantFirstWithTools : capabilities.supportsAssistantFirst;
}

class ChatNormalizer implements NormalizedChat {
  private readonly capabilities: TemplateCapabilities;
  readonly chat: Chat;
  private readonly turns: MutableChatMessage[] = [];
  private readonly toolEnds: ChatLocation[] = [];
  private readonly messageMappings: MessageMapping[] = [];
  /** The end of the last appended content. */
  private end?: ChatLocation;
  /** The last assistant turn's calls that have no result yet, if the template accepts one call per turn. */
  private pendingCalls = new PendingCalls();
  private readonly systemRole: 'system' | 'user';
  /** A template that reads tool calls from the content reads the reasoning before them there too. */
  private readonly inlinesReasoning: boolean;

  constructor(conversation: Conversation, capabilities: TemplateCapabilities) {
    this.capabilities = capabilities;
    const {
      messages,
      tools = [],
      thinking,
      reasoningEffort,
      hasDocuments,
      templateArguments: rawArguments,
    } = conversation;
    const templateArguments = isUnparsedJson(rawArguments)
      ? Object.fromEntries(parseIfUnparsed(rawArguments) as OrderedObject)
      : rawArguments;
    if (hasDocuments && !capabilities.supportsDocuments) {
      const message =
        "'documents' is not supported: the model's chat template does not print them. Put them in a message.";
      throw new RequestError('invalid_request', message, 'documents');
    }
    const dropsSystemMessage =
      !capabilities.rendersSystemWhenAssistantIsLast && (tools.length > 0 || messages.at(-1)?.role !== 'user');
    this.systemRole = capabilities.supportsLeadingSystemMessage && !dropsSystemMessage ? 'system' : 'user';
    this.inlinesReasoning =
      capabilities.toolListLocation !== undefined && !capabilities.rendersToolCalls && thinking !== false;
    const definitions = tools.map((tool) => createToolDefinition(tool, capabilities));
    this.addTools(definitions);
    let isLeading = true;
    for (const message of messages) {
      if (isLeading && message.role === 'assistant' && !acceptsAssistantFirst(conversation, capabilities))
        this.getOrStartTurn('user');
      isLeading &&= message.role === 'system';
      this.messageMappings.push(isLeading ? this.addLeadingSystemMessage(message) : this.addMessage(message));
    }
    const needsNoUserTurn =
      capabilities.supportsSystemWithoutUser && (capabilities.supportsToolsWithoutUser || tools.length === 0);
    if (isLeading && !(needsNoUserTurn && this.turns.length > 0)) this.getOrStartTurn('user');
    this.chat = {
      messages: this.turns,
      tools: capabilities.toolListLocation && definitions,
      hasToolsInSystemMessage: capabilities.toolListLocation === 'systemMessage' && tools.length > 0,
      ...(!capabilities.supportsReasoningAndContentWithCalls && { joinsReasoningBeforeCalls: true }),
      generationPromptMode: resolveGenerationPromptMode(conversation),
      templateTime: conversation.templateTime,
      templateArguments: {
        ...createReasoningArguments(capabilities, thinking, reasoningEffort),
        ...templateArguments,
      },
    };
  }

  mapLocation(location: PromptLocation): ChatLocation | undefined {
    if (location.at === 'tool') return this.toolEnds[location.tool];
    if (location.at === 'end') return this.end;
    const { content, before, end } = this.messageMappings[location.message] ?? {};
    if (location.offset === undefined) return end;
    if (!content) return before;
    return { message: content.message, offset: content.start + Math.max(0, location.offset - content.droppedLength) };
  }

  private addTools(definitions: readonly unknown[]): void {
    if (definitions.length === 0) return;
    const usesGenericFormat = this.capabilities.toolListLocation === undefined;
    if (this.capabilities.requiresSystemMessageForTools) this.getOrStartTurn('system');
    if (usesGenericFormat) this.appendText(this.systemRole, TOOL_LIST_START);
    for (const [tool, definition] of definitions.entries()) {
      if (usesGenericFormat) this.appendText(this.systemRole, serializeTemplateJson(definition));
      else this.end = { tool };
      this.toolEnds.push(this.end!);
    }
    if (usesGenericFormat) this.appendText(this.systemRole, formatToolListEnd(this.capabilities.toolCallSyntax));
  }

  private addLeadingSystemMessage({ content }: ChatMessage): MessageMapping {
    BILLING_HEADER.lastIndex = 0;
    const droppedLength = BILLING_HEADER.exec(content)?.[0].length ?? 0;
    if (droppedLength > 0 && droppedLength === content.length) return { before: this.end, end: this.end };
    return this.appendText(this.systemRole, content.slice(droppedLength), NO_TAGS, droppedLength);
  }

  private addMessage(message: ChatMessage): MessageMapping {
    const { role, content, name } = message;
    if (role === 'assistant') return this.addAssistantMessage(message);
    if (role === 'tool') return this.addToolResult(message);
    const tags = role === 'system' ? SYSTEM_TAGS : NO_TAGS;
    if (role === 'system' && this.capabilities.supportsNonLeadingSystemMessage) return this.appendText(role, content);
    const joinsToolResult =
      this.turns.at(-1)?.role === 'tool' && (role === 'system' || !this.capabilities.supportsUserAfterToolResult);
    const mapping = this.appendText(joinsToolResult ? 'tool' : 'user', content, tags);
    this.turns.at(-1)!.name ??= name;
    return mapping;
  }

  private addAssistantMessage({ content, name, reasoning, toolCalls = [] }: ChatMessage): MessageMapping {
    const { rendersToolCalls, supportsParallelToolCalls, toolCallSyntax, reasoningSyntax } = this.capabilities;
    if (this.inlinesReasoning && reasoningSyntax && reasoning && toolCalls.length > 0)
      this.appendText('assistant', `${reasoningSyntax.start}\n${reasoning}\n${reasoningSyntax.end}\n`);
    const mapping = this.appendText('assistant', content);
    const turn = this.turns.at(-1)!;
    turn.name ??= name;
    if (reasoning !== undefined) turn.reasoning = (turn.reasoning ?? '') + reasoning;
    if (toolCalls.length === 0) return mapping;
    if (!rendersToolCalls)
      return { ...mapping, end: this.appendText('assistant', formatToolCalls(toolCalls, toolCallSyntax)).end };
    if (!turn.toolCalls) [turn.toolCalls, this.pendingCalls] = [[], new PendingCalls()];
    for (const call of toolCalls) {
      const normalizedCall = {
        ...call,
        id: this.normalizeCallId(call.id),
        argumentsJson: this.normalizeArguments(call.argumentsJson),
      };
      if (supportsParallelToolCalls || turn.toolCalls.length === 0) turn.toolCalls.push(normalizedCall);
      if (!supportsParallelToolCalls) this.pendingCalls.add(normalizedCall);
    }
    this.end = { message: this.turns.length - 1 };
    return { ...mapping, end: this.end };
  }

  private addToolResult({ content, name, toolCallId = '', isError }: ChatMessage): MessageMapping {
    const tags = isError ? ERROR_TAGS : NO_TAGS;
    if (!this.capabilities.rendersToolResults)
      return this.appendText('user', content, [TOOL_RESULT_TAGS[0] + tags[0], TOOL_RESULT_TAGS[1]]);
    const id = this.normalizeCallId(toolCallId);
    const [previous, call] = [this.turns.at(-1), this.pendingCalls.take(id)];
    if (call && previous?.role === 'tool') this.turns.push({ role: 'assistant', content: '', toolCalls: [call] });
    else if (call && previous?.toolCalls) previous.toolCalls = [call];
    this.turns.push({ role: 'tool', content: '', name, toolCallId: id });
    return this.appendText('tool', content, tags);
  }

  /**
   * Mistral's template requires nine letters and digits. The ids that this server generates end in nine such
   * characters.
   */
  private normalizeCallId(id: string): string {
    if (!this.capabilities.toolCallSyntax.hasCallIds) return id;
    return /(?:^|_)([a-zA-Z0-9]{9})$/.exec(id)?.[1] ?? createHash('sha256').update(id).digest('hex').slice(0, 9);
  }

  /** A template that requires an object gets malformed or truncated arguments as the value of one argument. */
  private normalizeArguments(json: string): string {
    const isAccepted = this.capabilities.supportsMalformedArguments || parseToolArguments(json.trim() || '{}');
    return isAccepted ? json : JSON.stringify({ invalid_json: json });
  }

  private getOrStartTurn(role: MutableChatMessage['role']): MutableChatMessage {
    if (this.turns.at(-1)?.role !== role) this.turns.push({ role, content: '' });
    return this.turns.at(-1)!;
  }

  /** Appends a line to the last turn, or to a new turn if the last has another role. */
  private appendText(
    role: MutableChatMessage['role'],
    text: string,
    tags: readonly [string, string] = NO_TAGS,
    droppedLength = 0,
  ): MessageMapping {
    const [turn, before] = [this.getOrStartTurn(role), this.end];
    const message = this.turns.length - 1;
    turn.content += (turn.content !== '' && tags[0] + text !== '' ? '\n' : '') + tags[0];
    const start = turn.content.length;
    turn.content += text + tags[1];
    if (!/\S/.test(text)) return { before, end: before };
    this.end = { message, offset: start + text.length };
    return { content: { message, start, droppedLength }, before, end: this.end };
  }
}
