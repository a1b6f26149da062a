import { RequestError } from '../common/errors.ts';
import type { EngineEvent, EngineRequest } from '../engine/engine.ts';
import { AttemptBuffer } from './output/attempt-buffer.ts';
import { type ChoiceConfig, type ChoiceEventSink, ChoiceOutputProcessor } from './output/choice-output-processor.ts';
import type { DecodedText } from './output/detokenizer.ts';
import type { SchemaEnforcer } from './output/output-constraint-builder.ts';
import type { SchemaViolation } from './output/output-validator.ts';
import { createRetryRequest, MAX_ATTEMPTS } from './output/retry-request.ts';
import type { SubmitToEngine } from './request-observer.ts';

/** The state and callbacks that the choices of one prompt share. */
export interface ChoiceContext extends ChoiceEventSink {
  readonly submitToEngine: SubmitToEngine;
  readonly request: EngineRequest;
  readonly config: ChoiceConfig;
  /** Cancels one choice of `request`. */
  cancelChoice(engineChoiceIndex: number): void;
  reportToolCall(engineChoiceIndex: number): void;
  /** Receives a retry's engine events, with the choice index mapped back to its index in `request`. */
  onRetryEvent(event: EngineEvent): void;
  onRetry(): void;
  onComplete(): void;
  onError(error: unknown): void;
}

/** One choice, from its first token to a valid finish. Under a schema, that can take several attempts. */
export class RunningChoice {
  private readonly context: ChoiceContext;
  /** The index among the prompt's choices. */
  private readonly engineChoiceIndex: number;
  /** The index among the choices of all the request's prompts. */
  private readonly choiceIndex: number;
  private processor!: ChoiceOutputProcessor;
  private outputBuffer: AttemptBuffer | undefined;
  private echoEndOffset = 0;
  private attemptCount = 0;
  private isCancelled = false;
  private cancelAttempt: () => void;
  private reportToolCall: () => void;

  constructor(context: ChoiceContext, engineChoiceIndex: number, choiceIndex: number) {
    this.context = context;
    this.engineChoiceIndex = engineChoiceIndex;
    this.choiceIndex = choiceIndex;
    this.cancelAttempt = () => context.cancelChoice(engineChoiceIndex);
    this.reportToolCall = () => context.reportToolCall(engineChoiceIndex);
    this.beginAttempt();
  }

  /** `endOffset` is the `textOffset` of the first generated token, in code points. */
  emitEcho(decoded: DecodedText, endOffset = 0): void {
    this.echoEndOffset = endOffset;
    this.processor.setTextOffset(endOffset);
    this.context.emit({ type: 'text', choiceIndex: this.choiceIndex, ...decoded });
  }

  handleEvent(event: Extract<EngineEvent, { type: 'token' | 'finished' }>): void {
    const { processor, context } = this;
    if (event.type === 'token') processor.push(event.token, event.logprobs);
    else processor.finish(event.reason === 'stop' ? 'endToken' : 'length', context.request.maxTokens);
    if (!processor.isFinished) return;
    // Stop strings are matched here, so the engine may still be generating.
    this.cancelAttempt();
    if (processor.endsInToolCall) this.reportToolCall();
    if (this.outputBuffer)
      this.validateAttempt(this.outputBuffer, context.config.constraints.enforcer!).catch(context.onError);
    else context.onComplete();
  }

  cancel(): void {
    this.isCancelled = true;
    this.cancelAttempt();
  }

  private beginAttempt(): void {
    const { context } = this;
    const { request, constraints } = context.config;
    const outputBuffer = constraints.enforcer && new AttemptBuffer(request.streaming, context.emit);
    this.outputBuffer = outputBuffer;
    this.processor = new ChoiceOutputProcessor(
      this.choiceIndex,
      context.config,
      outputBuffer ? { ...context, emit: (event) => outputBuffer.push(event) } : context,
    );
    this.processor.setTextOffset(this.echoEndOffset);
    this.attemptCount++;
  }

  private async validateAttempt(outputBuffer: AttemptBuffer, enforcer: SchemaEnforcer): Promise<void> {
    const isTruncated = outputBuffer.collected.finish!.reason === 'length';
    const violation = isTruncated ? undefined : await enforcer.findViolation(outputBuffer.collected);
    if (this.isCancelled) return;
    if (violation && (outputBuffer.hasSentOutput || this.attemptCount === MAX_ATTEMPTS))
      throw this.createError(violation);
    if (violation) return this.retry(enforcer);
    outputBuffer.flush();
    this.context.onComplete();
  }

  private async retry(enforcer: SchemaEnforcer): Promise<void> {
    const { context, engineChoiceIndex } = this;
    const { constraint, close } = await enforcer.reopenGrammar();
    if (this.isCancelled) return close();
    this.cancelAttempt = close;
    const request = { ...createRetryRequest(context.request, engineChoiceIndex, this.attemptCount - 1), constraint };
    this.beginAttempt();
    const handle = context.submitToEngine(request, (event) => {
      if (event.type !== 'started')
        context.onRetryEvent('choice' in event ? { ...event, choice: engineChoiceIndex } : event);
    });
    this.cancelAttempt = () => {
      handle.cancel();
      close();
    };
    this.reportToolCall = () => handle.reportToolCall(0);
    context.onRetry();
  }

  private createError({ description, field }: SchemaViolation): RequestError {
    const { hasSentOutput, collected } = this.outputBuffer!;
    const sentences = [
      description,
      ...(collected.finish!.reason === 'stopString' ? ['A stop string ended it'] : []),
      hasSentOutput ? 'It had been streamed, so it was not retried' : `All ${MAX_ATTEMPTS} attempts were invalid`,
    ];
    return new RequestError('invalid_output', `${sentences.join('. ')}.`, field);
  }
}
