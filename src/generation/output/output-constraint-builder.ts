import { quoteValue, RequestError } from '../../common/errors.ts';
import { toUnparsedJson } from '../../common/json/unparsed-json.ts';
import { listSyntaxMarkers, type ReasoningSyntax } from '../../common/output-syntax.ts';
import type { TaskPool } from '../../common/threads/task-pool.ts';
import { type GrammarHandle, GrammarPool } from '../../engine/structured-output/grammar-pool.ts';
import type { SchemaSource } from '../../engine/structured-output/grammar-source.ts';
import {
  createGrammarSource,
  type GrammarSpec,
  type ReasoningState,
} from '../../engine/structured-output/grammar-source.ts';
import { isSkippedSpecialToken } from '../../tokenizer/token-table.ts';
import type { TokenizerClient } from '../../tokenizer/tokenizer-client.ts';
import type { CollectedChoice, GenerationRequest, Prompt } from '../generation.ts';
import type { Conversation, TextFormat, ToolChoice } from '../input/conversation.ts';
import { resolveGenerationPromptMode } from '../input/normalize-conversation.ts';
import { LIMITS } from '../limits.ts';
import { decodeRawText } from './detokenizer.ts';
import type { OutputFormat } from './output-parser.ts';
import { OutputValidator, type SchemaViolation } from './output-validator.ts';
import { createToolCallRules } from './tool-call-rules.ts';

/** Enough tokens for a reasoning marker and its line breaks, even at one byte per token. */
const PROMPT_TAIL_TOKENS = 32;

/** How one prompt's output is parsed, and the grammar that constrains it. */
export interface OutputConstraints {
  readonly format: OutputFormat;
  readonly grammar?: GrammarHandle;
  /** Present with a `grammar` for schemas. */
  readonly enforcer?: SchemaEnforcer;
  /** If true, any text after the tool calls ends the choice. */
  readonly requiresCall?: boolean;
}

/** Post-hoc validation, for the schema keywords that a grammar cannot express. */
export interface SchemaEnforcer {
  findViolation(choice: CollectedChoice): Promise<SchemaViolation | undefined>;
  /** Opens the grammar in its initial state, for one retry. The caller must close it. */
  reopenGrammar(): Promise<GrammarHandle>;
}

interface TokenizedPrompt {
  readonly prompt: Prompt;
  readonly promptTokenIds: Int32Array;
}

/** Builds the output constraints of a request. An unconstrained request gets no grammar, and has no overhead. */
export class OutputConstraintBuilder {
  private readonly tokenizer: TokenizerClient;
  private readonly grammarPool: GrammarPool;
  private readonly taskPool?: TaskPool;

  constructor(
    tokenizer: TokenizerClient,
    vocabularySize: number,
    eosTokenIds: readonly number[],
    taskPool?: TaskPool,
    prestartsThreads = false,
  ) {
    this.taskPool = taskPool;
    this.tokenizer = tokenizer;
    const { tokenTable } = tokenizer;
    const { reasoningSyntax, toolCallSyntax } = tokenizer.templateCapabilities;
    const markers = listSyntaxMarkers(reasoningSyntax, toolCallSyntax);
    const vocabulary = {
      size: vocabularySize,
      bytes: tokenTable.bytes,
      offsets: tokenTable.offsets,
      nonTextTokenIds: new Set(
        [...tokenTable.specialTokenIds].filter((token) => isSkippedSpecialToken(tokenTable, token, markers)),
      ),
      stopTokenIds: eosTokenIds.filter((token) => token < vocabularySize),
    };
    this.grammarPool = new GrammarPool(vocabulary, { prestartsThreads });
  }

  /** Call `release` to free the prompts' grammars once generation has ended. */
  async build(request: GenerationRequest, prompts: readonly TokenizedPrompt[], signal?: AbortSignal) {
    const constraintsByPrompt: OutputConstraints[] = [];
    function release(): void {
      for (const { grammar } of constraintsByPrompt) grammar?.close();
    }
    try {
      for (const prompt of prompts) constraintsByPrompt.push(await this.buildForPrompt(request, prompt, signal));
      signal?.throwIfAborted();
      return { constraintsByPrompt, release };
    } catch (error) {
      release();
      throw error;
    }
  }

  close(): Promise<void> {
    return this.grammarPool.close();
  }

  private async buildForPrompt(
    request: GenerationRequest,
    tokenized: TokenizedPrompt,
    signal?: AbortSignal,
  ): Promise<OutputConstraints> {
    const { prompt, promptTokenIds } = tokenized;
    const chat = prompt.kind === 'chat' ? prompt.chat : undefined;
    const assistantPrefill =
      chat && resolveGenerationPromptMode(chat) === 'continue' ? (chat.messages.at(-1)?.content ?? '') : undefined;
    const { tenant = '', choicesPerPrompt = 1 } = request;
    const syntax = chat && this.tokenizer.templateCapabilities.reasoningSyntax;
    const reasoning = syntax ? this.getReasoningState(syntax, promptTokenIds, assistantPrefill) : 'closed';
    // After the reasoning, only the delimiters of messages are still markup.
    const reasoningSyntax = reasoning !== 'closed' || syntax?.messages ? syntax : undefined;
    const calls = this.resolveToolCalls(request, chat);
    const prefillParts = syntax ? assistantPrefill?.split(syntax.end) : [assistantPrefill];
    const rawPrefill = reasoning === 'closed' ? (prefillParts?.at(-1) ?? '') : '';
    const { textFormat: text } = request;
    if (text) {
      assertTextFormatUsable(text, calls);
      if (request.maxTokens === 0) return { format: { reasoning, reasoningSyntax } };
      const source = { reasoning, reasoningSyntax, text };
      const outputPrefix = prefillParts?.length === 1 ? rawPrefill : rawPrefill.replace(/^\n{1,2}/, '');
      const grammarRequest = { tenant, source, outputPrefix, field: text.field, choiceCount: choicesPerPrompt };
      const grammar = await this.grammarPool.open(grammarRequest, signal);
      return { format: { reasoning, reasoningSyntax, isConstrained: true, isVerbatim: true }, grammar };
    }
    const toolCalls = calls && (await createToolCallRules(calls, this.taskPool?.getTaskRunner(tenant)));
    const textHeader = chat && this.tokenizer.templateCapabilities.toolCallSyntax.textHeader;
    const format = {
      reasoning,
      reasoningSyntax,
      toolCalls,
      textHeader,
      hasContentGrammar: Boolean(request.jsonFormat),
    };
    const isRestricted = calls && calls.tools.length < chat!.tools!.length;
    const constrainsCalls = calls && (calls.required || isRestricted || calls.tools.some(({ strict }) => strict));
    if (!(request.jsonFormat || constrainsCalls) || request.maxTokens === 0) return { format };

    const { schema = { type: 'object' }, field } = request.jsonFormat ?? { field: 'tools' };
    const json = request.jsonFormat && unparseSchema({ schema, field, strict: true });
    const tools = calls?.tools.map(unparseSchema) ?? [];
    const isCompact = request.jsonFormat?.isCompact;
    const spec = { reasoning, reasoningSyntax, json, isCompact, calls: calls && { ...calls, tools } };
    const source = createGrammarSource(spec);
    const serialized = [source.json, ...(source.calls?.tools ?? [])];
    const schemaLength = serialized.reduce((sum, schema) => sum + (schema?.text.length ?? 0), 0);
    if (schemaLength > LIMITS.schemaCharacters) {
      const message = `The schemas to enforce in '${field}' have over ${LIMITS.schemaCharacters} characters: ${schemaLength}.`;
      throw new RequestError('invalid_request', message, field);
    }
    const contentPrefill = rawPrefill.trimStart();
    const validator = new OutputValidator(spec, format, contentPrefill);
    const grammarRequest = { tenant, source, schemas: validator.schemas, outputPrefix: contentPrefill, field };
    const grammar = await this.grammarPool.open({ ...grammarRequest, choiceCount: choicesPerPrompt }, signal);
    const enforcer: SchemaEnforcer = {
      findViolation: (choice) => validator.findViolation(grammar, choice),
      reopenGrammar: () => this.grammarPool.open({ ...grammarRequest, choiceCount: 1 }, signal),
    };
    return { format: { ...format, isConstrained: true }, grammar, enforcer, requiresCall: calls?.required };
  }

  private getReasoningState(
    { start, end, messages }: ReasoningSyntax,
    promptTokenIds: Int32Array,
    assistantPrefill = '',
  ): ReasoningState {
    if (assistantPrefill !== '') {
      return assistantPrefill.trimStart().startsWith(start) && !assistantPrefill.includes(end) ? 'open' : 'closed';
    }
    const tail = decodeRawText(this.tokenizer, promptTokenIds.subarray(-PROMPT_TAIL_TOKENS)).trimEnd();
    if (tail.endsWith(start)) return 'open';
    return tail.endsWith(messages?.recipientEnd ?? end) ? 'closed' : 'possible';
  }

  private resolveToolCalls(request: GenerationRequest, chat?: Conversation): GrammarSpec['calls'] {
    const { toolChoice = 'auto', parallelToolCalls = true } = request;
    const declaredTools = chat?.tools ?? [];
    const { names, required, isSingleCall } = parseToolChoice(toolChoice);
    const allowedTools = declaredTools.filter(({ name }) => names?.has(name) ?? true);
    const [unknownName] = names?.difference(new Set(allowedTools.map(({ name }) => name))) ?? [];
    if (unknownName !== undefined || (required && allowedTools.length === 0)) {
      const reason = unknownName === undefined ? 'there are no tools' : `no tool is named ${quoteValue(unknownName)}`;
      throw new RequestError('invalid_request', `'tool_choice' cannot be met: ${reason}.`, 'tool_choice');
    }
    if (declaredTools.length === 0) return undefined;
    const tools = allowedTools.map(({ name, parameters = { properties: {} }, strict = false, inputFormat }) => ({
      name,
      inputFormat,
      schema: parameters,
      field: `tools.${name}`,
      strict,
    }));
    return {
      syntax: this.tokenizer.templateCapabilities.toolCallSyntax,
      tools,
      required,
      parallel: parallelToolCalls && !isSingleCall,
    };
  }
}

function assertTextFormatUsable({ definition, field }: TextFormat, calls: GrammarSpec['calls']): void {
  const { length } = definition;
  if (length > LIMITS.schemaCharacters)
    throw new RequestError(
      'invalid_request',
      `'${field}' has over ${LIMITS.schemaCharacters} characters: ${length}.`,
      field,
    );
  if (!calls?.tools.length) return;
  const message = `'${field}' conflicts with 'tools', because it allows no tool call. Set 'tool_choice' to "none", or omit one of them.`;
  throw new RequestError('invalid_request', message, field);
}

/** Without `names`, every tool may be called. */
function parseToolChoice(choice: ToolChoice): {
  names?: ReadonlySet<string>;
  required: boolean;
  isSingleCall?: boolean;
} {
  if (choice === 'none') return { names: new Set(), required: false };
  if (typeof choice === 'string') return { required: choice === 'required' };
  if ('name' in choice) return { names: new Set([choice.name]), required: true, isSingleCall: true };
  return { names: new Set(choice.names), required: choice.required };
}

/** Ordered JSON is passed as text, which preserves the digits of large integers. */
function unparseSchema<Source extends SchemaSource>(source: Source): Source {
  return source.schema instanceof Map ? { ...source, schema: toUnparsedJson(source.schema) } : source;
}
