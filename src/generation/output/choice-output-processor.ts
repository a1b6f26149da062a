import { randomInt } from 'node:crypto';
import { listSyntaxMarkers } from '../../common/output-syntax.ts';
import type { TokenLogprobs } from '../../engine/engine.ts';
import type { StopStringMatcher } from '../../tokenizer/stop-string-matcher.ts';
import type { TokenizerClient } from '../../tokenizer/tokenizer-client.ts';
import type { ChoiceEvent, Finish, GenerationRequest, LogprobEntry, Prompt } from '../generation.ts';
import { resolveGenerationPromptMode } from '../input/normalize-conversation.ts';
import { IncrementalDetokenizer } from './detokenizer.ts';
import { LineLimiter } from './line-limiter.ts';
import type { OutputConstraints } from './output-constraint-builder.ts';
import { OutputParser } from './output-parser.ts';

const CALL_ID_CHARACTERS = 'ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789';

/** The inputs that the choices of one prompt share. */
export interface ChoiceConfig {
  readonly tokenizer: TokenizerClient;
  readonly request: GenerationRequest;
  readonly stopMatcher: StopStringMatcher;
  readonly stopTokenIds: readonly number[];
  readonly prompt: Prompt;
  readonly promptTokenIds: Int32Array;
  readonly constraints: OutputConstraints;
}

export interface ChoiceEventSink {
  emit(event: ChoiceEvent): void;
  countReasoningToken(): void;
}

/** Converts one choice's tokens to events. Stop strings are matched in the content, not in reasoning or tool calls. */
export class ChoiceOutputProcessor {
  private readonly choiceIndex: number;
  private readonly config: ChoiceConfig;
  private readonly sink: ChoiceEventSink;
  isFinished = false;
  endsInToolCall = false;
  private readonly detokenizer: IncrementalDetokenizer;
  private readonly parser: OutputParser;
  private readonly stopMatcher: StopStringMatcher;
  private readonly lineLimiter: LineLimiter | undefined;
  private tokenCount = 0;
  private callCount = 0;
  /** The latest token's logprobs, until a text event carries them. */
  private pendingLogprobs?: readonly LogprobEntry[];

  constructor(choiceIndex: number, config: ChoiceConfig, sink: ChoiceEventSink) {
    this.choiceIndex = choiceIndex;
    this.config = config;
    this.sink = sink;
    const { tokenizer, request, prompt, stopMatcher, constraints } = config;
    const { toolCalls, reasoningSyntax, isVerbatim } = constraints.format;
    const capabilities = tokenizer.templateCapabilities;
    this.detokenizer = new IncrementalDetokenizer(tokenizer, {
      skipSpecialTokens: !request.keepSpecialTokens,
      // A grammar counts each of the template's markers as text, even one that is not parsed.
      preservedSpecialTokens: isVerbatim
        ? listSyntaxMarkers(capabilities.reasoningSyntax, capabilities.toolCallSyntax)
        : listSyntaxMarkers(reasoningSyntax, toolCalls?.syntax),
      atTextStart: !isVerbatim && prompt.kind === 'chat' && resolveGenerationPromptMode(prompt.chat) === 'add',
    });
    this.stopMatcher = stopMatcher.fork();
    this.lineLimiter = request.lineLimits && new LineLimiter(request.lineLimits);
    this.parser = new OutputParser(constraints.format, {
      onText: (text) => text !== '' && this.handleContent(text),
      onReasoning: (text) => text !== '' && this.emit({ type: 'reasoning', choiceIndex, text }),
      onToolCall: (name) => this.startToolCall(name),
      onToolArguments: (json) => this.emit({ type: 'toolArguments', choiceIndex, callIndex: this.callCount - 1, json }),
    });
  }

  /** Makes each `textOffset` count from the end of an echoed prompt. */
  setTextOffset(textOffset: number): void {
    this.detokenizer.textOffset = textOffset;
  }

  push(token: number, logprobs?: TokenLogprobs): void {
    if (this.config.stopTokenIds.includes(token)) {
      // Evaluation harnesses discard the last entry of an echo as the generated token's, so a stop token needs one.
      if (logprobs && this.config.request.echo) {
        this.pendingLogprobs = [this.detokenizer.createEntry(token, logprobs)];
        this.emitText('');
      }
      return;
    }
    const { parser } = this;
    const { text, logprobs: entries } = this.detokenizer.push(token, logprobs);
    const wasReasoning = parser.isReasoning;
    this.tokenCount++;
    this.pendingLogprobs = entries;
    if (wasReasoning) this.sink.countReasoningToken();
    parser.push(text);
    if (parser.isReasoning && !wasReasoning) this.sink.countReasoningToken();
    const isContent = !wasReasoning && !parser.isReasoning && !parser.isInToolCall;
    // An empty text event before a tool call would make the response's `content` an empty string instead of null.
    if (this.pendingLogprobs && isContent && (logprobs || !this.config.constraints.format.toolCalls)) this.emitText('');
    this.pendingLogprobs = undefined;
  }

  /** `maxTokens` is the engine request's limit. A `length` finish before it means that the context window is full. */
  finish(reason: 'endToken' | 'length', maxTokens: number): void {
    this.parser.push(this.detokenizer.flush());
    this.parser.flush(reason === 'length');
    this.flushStopMatcher();
    if (reason === 'length') this.emitFinish({ reason, isContextWindowFull: this.tokenCount < maxTokens });
    else this.emitFinish({ reason: this.callCount > 0 ? 'toolCalls' : reason });
  }

  private handleContent(content: string): void {
    const limitOffset = this.lineLimiter?.findLimit(content);
    const delta = content.slice(0, limitOffset);
    const { minTokens = 0, includeStopString } = this.config.request;
    if (this.callCount > 0 && this.config.constraints.requiresCall) this.emitFinish({ reason: 'toolCalls' });
    const { text, stop } = this.tokenCount > minTokens ? this.stopMatcher.push(delta) : { text: delta };
    this.emitText(includeStopString ? text + (stop ?? '') : text);
    if (stop !== undefined) this.emitFinish({ reason: 'stopString', stopString: stop });
    if (limitOffset === undefined) return;
    this.flushStopMatcher();
    this.emitFinish({ reason: 'length' });
  }

  private startToolCall(name: string): void {
    this.flushStopMatcher();
    if (this.callCount > 0 && this.config.request.parallelToolCalls === false) this.emitFinish({ reason: 'toolCalls' });
    const id = Array.from({ length: 9 }, () => CALL_ID_CHARACTERS[randomInt(CALL_ID_CHARACTERS.length)]).join('');
    this.emit({ type: 'toolCall', choiceIndex: this.choiceIndex, callIndex: this.callCount++, id, name });
  }

  private flushStopMatcher(): void {
    const text = this.stopMatcher.flush();
    if (text !== '') this.emitText(text);
  }

  private emitText(text: string): void {
    this.emit({ type: 'text', choiceIndex: this.choiceIndex, text, logprobs: this.pendingLogprobs ?? [] });
    this.pendingLogprobs = undefined;
  }

  private emitFinish(finish: Finish): void {
    this.emit({ type: 'finished', choiceIndex: this.choiceIndex, finish });
    this.endsInToolCall ||= !this.isFinished && finish.reason === 'toolCalls';
    this.isFinished = true;
  }

  /** Drops events that come from the rest of the token that finished the choice. */
  private emit(event: ChoiceEvent): void {
    if (!this.isFinished) this.sink.emit(event);
  }
}
