import { RequestError, SetupError } from '../../common/errors.ts';
import { listSyntaxMarkers } from '../../common/output-syntax.ts';
import type { Chat, ChatLocation } from '../chat.ts';
import type { PromptPart } from '../encoding/added-tokens.ts';
import type { BpeTokenizer } from '../encoding/bpe-tokenizer.ts';
import type { Block } from '../jinja/ast.ts';
import { parseTemplate } from '../jinja/parser.ts';
import { toPythonJson } from '../jinja/python-format.ts';
import { renderTemplate } from '../jinja/render.ts';
import { SENTINEL, SENTINELS } from '../jinja/sentinel.ts';
import { stripEnd } from '../jinja/strings.ts';
import type { Value } from '../jinja/values.ts';
import type { TemplateSources } from '../tokenizer-files.ts';
import { ControlTokenSentinels, removeEscapes } from './control-token-sentinels.ts';
import {
  appendSentinels,
  appendToLastString,
  appendToToolFields,
  createLocationSentinel,
  findLocationOffsets,
  type LocationSentinels,
  type Tagger,
} from './location-sentinels.ts';
import { toMessageValue } from './message-value.ts';
import { detectTemplateCapabilities, type TemplateCapabilities } from './template-capabilities.ts';
import { createTemplateGlobals, defineStrftimeNow, TemplateRejection } from './template-globals.ts';
import { TOJSON_STYLE, toJinjaValue } from './template-json.ts';

/** Marks where to truncate a continued message. A space after it reveals whether the template trims the message. */
const CONTINUATION_SENTINEL = `${SENTINEL}CONTINUE`;

export interface RenderedChat {
  readonly text: string;
  readonly parts: Iterable<PromptPart>;
  /** The offset in `text` of each `ChatLocation`. */
  readonly offsets: readonly number[];
}

/** A model's chat templates, rendered as transformers' `apply_chat_template` renders them. */
export class ChatTemplate {
  readonly capabilities: TemplateCapabilities;
  private readonly programs = new Map<string, Block>();
  private readonly sentinels: ControlTokenSentinels;
  private readonly globals: Map<string, Value>;
  /** `--default-chat-template-kwargs`. It is empty while the capabilities are detected. */
  private readonly defaultArguments = new Map<string, unknown>();

  constructor(
    sources: TemplateSources,
    tokenizer: Pick<BpeTokenizer, 'controlTokenMatcher' | 'namedTokens'>,
    templateDate?: string,
    defaultArguments: Readonly<Record<string, unknown>> = {},
  ) {
    this.sentinels = new ControlTokenSentinels(tokenizer.controlTokenMatcher);
    this.globals = createTemplateGlobals(templateDate);
    for (const [name, content] of tokenizer.namedTokens)
      this.globals.set(name, this.sentinels.tagTemplateText(content));
    for (const name of ['default', 'tool_use']) {
      const source = sources.get(name);
      if (source === undefined) continue;
      try {
        this.programs.set(
          name,
          parseTemplate(source, (literal) => this.sentinels.tagTemplateText(literal)),
        );
      } catch (error) {
        throw new SetupError(`The chat template '${name}' cannot be parsed (${(error as Error).message}).`);
      }
    }
    this.capabilities = detectTemplateCapabilities((chat) => this.render(chat).text);
    for (const [name, value] of Object.entries(defaultArguments)) {
      if (this.globals.has(name) || ['messages', 'tools', 'add_generation_prompt'].includes(name))
        throw new SetupError(`--default-chat-template-kwargs cannot set ${name}: the server defines that variable.`);
      this.defaultArguments.set(name, value);
    }
    const { reasoningSyntax, rendersToolCalls, toolCallSyntax } = this.capabilities;
    this.sentinels.addAssistantTokens(
      listSyntaxMarkers(
        reasoningSyntax?.messages ? undefined : reasoningSyntax,
        rendersToolCalls ? undefined : toolCallSyntax,
      ),
    );
  }

  /** `text` and `parts` come from a rendering without location sentinels, so `locations` cannot change the prompt. */
  render(chat: Chat, locations: readonly ChatLocation[] = []): RenderedChat {
    const { text, parts } = this.sentinels.split(this.renderSource(chat, []));
    return { text, parts, offsets: locations.length > 0 ? this.findOffsets(chat, text, locations) : [] };
  }

  private findOffsets(chat: Chat, text: string, locations: readonly ChatLocation[]): number[] {
    const offsets = findLocationOffsets(text, this.renderSource(chat, locations), locations.length);
    const isOmittedTool = (index: number) => offsets[index] === 0 && 'tool' in locations[index]!;
    if (!locations.some((_, index) => isOmittedTool(index))) return offsets;
    // A template with its own schema syntax may omit a tool's last string, such as `additionalProperties`.
    const taggedText = this.renderSource(chat, locations, appendToToolFields);
    const fieldOffsets = findLocationOffsets(text, taggedText, locations.length);
    return offsets.map((offset, index) => (isOmittedTool(index) ? fieldOffsets[index]! : offset));
  }

  private renderSource(chat: Chat, locations: readonly ChatLocation[], tagTool: Tagger = appendToLastString): string {
    const program = (chat.tools?.length ? this.programs.get('tool_use') : undefined) ?? this.programs.get('default');
    if (!program) {
      throw createMessagesError(
        'This model has no chat template. Use /v1/completions, or start the server with --chat-template.',
      );
    }
    let rendered: string;
    try {
      rendered = this.renderProgram(program, this.createVariables(chat, locations, tagTool));
    } catch (error) {
      if (error instanceof RequestError) throw error;
      throw createMessagesError(
        `The model's chat template rejected the conversation: ${(error as Error).message.replace(SENTINELS, '')}`,
      );
    }
    return chat.generationPromptMode === 'continue' ? truncateAtContinuation(rendered) : rendered;
  }

  /** gpt-oss's template rejects a message that quotes its control tokens, although a quotation is encoded as text. */
  private renderProgram(program: Block, variables: Map<string, Value>): string {
    try {
      return renderTemplate(program, variables);
    } catch (error) {
      const messages = error instanceof TemplateRejection && this.sentinels.escapeMessages(variables.get('messages')!);
      if (!messages) throw error;
      return removeEscapes(renderTemplate(program, variables.set('messages', messages)));
    }
  }

  private createVariables(chat: Chat, locations: readonly ChatLocation[], tagTool: Tagger): Map<string, Value> {
    const { messages, tools = [], generationPromptMode, templateArguments = {} } = chat;
    const [toolSentinels, messageSentinels]: [LocationSentinels[], LocationSentinels[]] = [
      tools.map(() => []),
      messages.map(() => []),
    ];
    for (const [index, location] of locations.entries()) {
      ('tool' in location ? toolSentinels[location.tool] : messageSentinels[location.message])?.push({
        ...location,
        sentinel: createLocationSentinel(index),
      });
    }
    const continuedIndex = generationPromptMode === 'continue' ? messages.length - 1 : -1;
    const format = {
      shape: chat.messageShape ?? this.capabilities.messageShape ?? {},
      joinsReasoningBeforeCalls: chat.joinsReasoningBeforeCalls,
      controlTokens: this.sentinels,
    };
    const messageValues = messages.map((message, index) =>
      toMessageValue(
        message,
        format,
        messageSentinels[index]!,
        index === continuedIndex ? `${CONTINUATION_SENTINEL} ` : '',
      ),
    );
    const toolValues = tools.map((tool, index) => appendSentinels(toJinjaValue(tool), toolSentinels[index]!, tagTool));
    if (chat.hasToolsInSystemMessage) messageValues[0]?.set('tools', toPythonJson(toolValues, TOJSON_STYLE));
    const variables = new Map(this.globals)
      .set('messages', messageValues)
      .set('tools', tools.length > 0 ? toolValues : null)
      .set('add_generation_prompt', toJinjaValue(generationPromptMode === 'add'));
    if (chat.templateTime) variables.set(...defineStrftimeNow(new Date(chat.templateTime)));
    for (const [name, value] of Object.entries(templateArguments)) {
      if (variables.has(name)) {
        throw new RequestError(
          'invalid_request',
          `The template variable ${name} cannot be set in 'chat_template_kwargs': the server defines it.`,
          'chat_template_kwargs',
        );
      }
      if (value !== undefined) variables.set(name, toJinjaValue(value));
    }
    for (const [name, value] of this.defaultArguments)
      if (!variables.has(name)) variables.set(name, toJinjaValue(value));
    return variables.has('documents') ? variables : variables.set('documents', toJinjaValue(null));
  }
}

function truncateAtContinuation(rendered: string): string {
  const end = rendered.lastIndexOf(CONTINUATION_SENTINEL);
  if (end < 0)
    throw createMessagesError("The model's chat template drops the last message, so it cannot be continued.");
  const prefix = rendered.slice(0, end);
  return rendered[end + CONTINUATION_SENTINEL.length] === ' ' ? prefix : stripEnd(prefix);
}

function createMessagesError(message: string): RequestError {
  return new RequestError('invalid_request', message, 'messages');
}
