import type { ChoiceEvent, Finish, Generation, Usage } from '../../generation/generation.ts';
import { parseToolArguments, serializeTemplateJson } from '../../tokenizer/template/template-json.ts';
import type { AppState } from '../http/app-state.ts';
import type { ResponseSerializer } from '../http/handle-generation.ts';
import type { ScalarFields } from '../http/read-body.ts';
import { formatSseFrame } from '../http/sse.ts';
import type { MessagesBody } from './body.ts';
import { TTLS_MS } from './breakpoints.ts';
import { getCacheDiagnostics } from './diagnostics.ts';
import { formatAnthropicError } from './error.ts';
import { isThinkingEnabled } from './prompt.ts';

/** Clients drop a thinking block that has no signature. Signatures in requests are not verified. */
const SIGNATURE = 'unsigned';

const STOP_REASONS = { endToken: 'end_turn', toolCalls: 'tool_use', length: 'max_tokens', stopString: 'stop_sequence' };

/** `content` is the block's text, reasoning or arguments so far. */
type ContentBlock = { content: string } & (
  | { type: 'text' | 'thinking' }
  | { type: 'tool_use'; id: string; name: string }
);
type StreamEvent = { readonly type: string } & Readonly<Record<string, unknown>>;

/** The non-streaming response is accumulated from the stream events, so the two cannot differ. */
export class MessageSerializer implements ResponseSerializer {
  private readonly body: ScalarFields<MessagesBody>;
  private readonly appState: Pick<AppState, 'model' | 'explainer'>;
  private readonly requestId: string;
  readonly id: string;
  readonly isStreaming: boolean;
  /** The SDKs repair partial JSON, so a streamed call that is malformed or truncated would look valid to clients. */
  readonly buffersToolCalls = true;
  private pendingCall: { id: string; name: string; json: string } | undefined;
  private readonly blocks: ContentBlock[] = [];
  private usage!: Usage;
  private finish?: Finish;
  private diagnostics: object | null = null;

  constructor(body: ScalarFields<MessagesBody>, appState: Pick<AppState, 'model' | 'explainer'>, requestId: string) {
    this.body = body;
    this.appState = appState;
    this.requestId = requestId;
    this.id = `msg_${requestId}`;
    this.isStreaming = body.stream === true;
  }

  async serializeBody(generation: Generation): Promise<string> {
    for await (const _event of this.generateEvents(generation));
    return serializeTemplateJson(this.formatMessage());
  }

  async *serializeStream(generation: Generation): AsyncIterable<string> {
    for await (const event of this.generateEvents(generation)) yield formatSseFrame(event, event.type);
  }

  formatKeepAliveFrame(): string {
    return formatSseFrame({ type: 'ping' }, 'ping');
  }

  formatErrorFrame: ResponseSerializer['formatErrorFrame'] = (error) =>
    formatSseFrame(formatAnthropicError(error, this.requestId), 'error');

  private async *generateEvents(generation: Generation): AsyncIterable<StreamEvent> {
    for await (const event of generation.events) {
      this.usage = event.usage;
      if (event.type === 'started') yield await this.startMessage(generation);
      else if (event.type === 'finished') this.finish = event.finish;
      else yield* this.handleEvent(event);
    }
    yield* this.flushCall(this.finish?.reason === 'length');
    // Clients read `content[0].text` unconditionally.
    if (this.blocks.length === 0 && this.body.max_tokens > 0) yield* this.openBlock({ type: 'text', content: '' });
    yield* this.closeBlock();
    yield {
      type: 'message_delta',
      delta: this.formatStopFields(),
      context_management: null,
      usage: formatUsage(this.usage),
    };
    yield { type: 'message_stop' };
  }

  private async startMessage(generation: Generation): Promise<StreamEvent> {
    const previousId = this.body.diagnostics?.previous_message_id;
    if (previousId) this.diagnostics = await getCacheDiagnostics(this.appState.explainer, generation, previousId);
    return { type: 'message_start', message: this.formatMessage() };
  }

  private *handleEvent(event: Exclude<ChoiceEvent, { type: 'finished' }>): Iterable<StreamEvent> {
    if (event.type === 'toolCall') {
      yield* this.flushCall();
      this.pendingCall = { id: event.id, name: event.name, json: '' };
    } else if (event.type === 'toolArguments') {
      this.pendingCall!.json += event.json;
    } else if (event.text !== '' && (event.type === 'text' || isThinkingEnabled(this.body))) {
      yield* this.flushCall();
      yield* this.writeText(event.type === 'text' ? 'text' : 'thinking', event.text);
    }
  }

  private *writeText(type: 'text' | 'thinking', text: string): Iterable<StreamEvent> {
    if (this.blocks.at(-1)?.type !== type) yield* this.openBlock({ type, content: '' });
    const fields = type === 'text' ? { text } : { thinking: text, estimated_tokens: null };
    yield this.appendDelta(text, { type: `${type}_delta`, ...fields });
  }

  /** `input` must be an object, so a malformed call becomes text and a truncated one is dropped. */
  private *flushCall(isTruncated = false): Iterable<StreamEvent> {
    if (!this.pendingCall) return;
    const { id, name, json } = this.pendingCall;
    this.pendingCall = undefined;
    if (parseToolArguments(json)) {
      yield* this.openBlock({ type: 'tool_use', id: `toolu_${id}`, name, content: '' });
      yield this.appendDelta(json, { type: 'input_json_delta', partial_json: json });
    } else if (!isTruncated) {
      yield* this.writeText('text', `{"name": ${JSON.stringify(name)}, "arguments": ${json}}`);
    }
  }

  private *openBlock(block: ContentBlock): Iterable<StreamEvent> {
    yield* this.closeBlock();
    yield { type: 'content_block_start', index: this.blocks.push(block) - 1, content_block: formatBlock(block) };
  }

  private appendDelta(text: string, delta: object): StreamEvent {
    this.blocks.at(-1)!.content += text;
    return { type: 'content_block_delta', index: this.blocks.length - 1, delta };
  }

  private *closeBlock(): Iterable<StreamEvent> {
    const last = this.blocks.at(-1);
    if (last?.type === 'thinking') yield this.appendDelta('', { type: 'signature_delta', signature: SIGNATURE });
    if (last) yield { type: 'content_block_stop', index: this.blocks.length - 1 };
  }

  private formatMessage(): object {
    return {
      id: this.id,
      type: 'message',
      role: 'assistant',
      model: this.appState.model.name,
      content: this.blocks.map(formatBlock),
      ...this.formatStopFields(),
      context_management: null,
      diagnostics: this.diagnostics,
      usage: formatUsage(this.usage),
    };
  }

  private formatStopFields(): object {
    const { finish } = this;
    const isContextWindowFull = finish?.reason === 'length' && finish.isContextWindowFull;
    const hasOnlyInvalidCalls = finish?.reason === 'toolCalls' && !this.blocks.some(({ type }) => type === 'tool_use');
    const reason = hasOnlyInvalidCalls ? 'endToken' : finish?.reason;
    return {
      stop_reason: isContextWindowFull ? 'model_context_window_exceeded' : reason ? STOP_REASONS[reason] : null,
      stop_sequence: finish?.reason === 'stopString' ? finish.stopString : null,
      stop_details: null,
      container: null,
    };
  }
}

function formatBlock({ content, ...block }: ContentBlock): object {
  if (block.type === 'text') return { ...block, text: content, citations: null };
  if (block.type === 'thinking') return { ...block, thinking: content, signature: content && SIGNATURE };
  return { ...block, input: content === '' ? {} : parseToolArguments(content), caller: { type: 'direct' } };
}

/** The three input counts are disjoint and sum to `promptTokens`. */
function formatUsage(usage: Usage): object {
  const getWrittenTokens = (ttl: keyof typeof TTLS_MS) => usage.cacheWriteTokensByTtlMs[TTLS_MS[ttl]] ?? 0;
  return {
    input_tokens: usage.promptTokens - usage.cachedTokens - usage.cacheWriteTokens,
    cache_read_input_tokens: usage.cachedTokens,
    cache_creation_input_tokens: usage.cacheWriteTokens,
    cache_creation: {
      ephemeral_5m_input_tokens: getWrittenTokens('5m'),
      ephemeral_1h_input_tokens: getWrittenTokens('1h'),
    },
    output_tokens: usage.outputTokens,
    output_tokens_details: { thinking_tokens: usage.reasoningTokens },
    server_tool_use: null,
    service_tier: null,
    inference_geo: null,
    speed: null,
    iterations: null,
    fallback_credit: null,
  };
}
