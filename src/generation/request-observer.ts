import type { Engine, EngineEvent, EngineHandle, EngineRequest } from '../engine/engine.ts';
import type { RequestOutcome } from './generation.ts';
import type { RequestTrace } from './request-trace.ts';

/** One call of `Engine.submit`: a prompt, a schema retry, a warm-up or a named cache's prefill. */
export interface EngineSubmission {
  readonly request: EngineRequest;
  /** On the clock of `performance.now()`. */
  readonly submittedMs: number;
}

/**
 * The lifecycle events of the requests that reach a `ServedModel`. A response-cache hit emits none. Every method runs
 * synchronously on the HTTP thread, and must be cheap and must not throw.
 */
export interface RequestObserver {
  /** Once per request, when `generate` has accepted it and its first prompt has been scheduled. */
  onRequestStart?(trace: RequestTrace): void;
  /** Once per request, and only after `onRequestStart`. */
  onRequestEnd?(trace: RequestTrace, outcome: RequestOutcome): void;

  onPromptScheduled?(queueMs: number): void;
  /** Once per prompt. `elapsedMs` counts from the request's arrival. */
  onFirstToken?(elapsedMs: number, promptTokens: number, cachedTokens: number): void;
  /** For each token of a choice after its first. */
  onNextToken?(interTokenMs: number): void;
  /** A choice failed schema validation and is being generated again. */
  onSchemaRetry?(): void;
  /** `elapsedMs` counts from the request's arrival. */
  onPromptEnd?(outcome: RequestOutcome, elapsedMs: number): void;

  /** Each raw event of a submission, before it is processed. */
  onEngineEvent?(submission: EngineSubmission, event: EngineEvent): void;
  /** Without `choiceIndex`, every choice is cancelled. A choice may be cancelled again, or after it has finished. */
  onEngineCancel?(submission: EngineSubmission, choiceIndex?: number): void;
  /** A choice ended in a tool call. It follows that choice's last event or its cancellation. */
  onEngineToolCall?(submission: EngineSubmission, choiceIndex: number): void;
}

/** Forwards each event to the observers that have been added, in order. */
export class CompositeRequestObserver implements Required<RequestObserver> {
  private readonly observers: RequestObserver[] = [];

  add(observer: RequestObserver): void {
    this.observers.push(observer);
  }

  onRequestStart(trace: RequestTrace): void {
    for (const observer of this.observers) observer.onRequestStart?.(trace);
  }

  onRequestEnd(trace: RequestTrace, outcome: RequestOutcome): void {
    for (const observer of this.observers) observer.onRequestEnd?.(trace, outcome);
  }

  onPromptScheduled(queueMs: number): void {
    for (const observer of this.observers) observer.onPromptScheduled?.(queueMs);
  }

  onFirstToken(elapsedMs: number, promptTokens: number, cachedTokens: number): void {
    for (const observer of this.observers) observer.onFirstToken?.(elapsedMs, promptTokens, cachedTokens);
  }

  onNextToken(interTokenMs: number): void {
    for (const observer of this.observers) observer.onNextToken?.(interTokenMs);
  }

  onSchemaRetry(): void {
    for (const observer of this.observers) observer.onSchemaRetry?.();
  }

  onPromptEnd(outcome: RequestOutcome, elapsedMs: number): void {
    for (const observer of this.observers) observer.onPromptEnd?.(outcome, elapsedMs);
  }

  onEngineEvent(submission: EngineSubmission, event: EngineEvent): void {
    for (const observer of this.observers) observer.onEngineEvent?.(submission, event);
  }

  onEngineCancel(submission: EngineSubmission, choiceIndex?: number): void {
    for (const observer of this.observers) observer.onEngineCancel?.(submission, choiceIndex);
  }

  onEngineToolCall(submission: EngineSubmission, choiceIndex: number): void {
    for (const observer of this.observers) observer.onEngineToolCall?.(submission, choiceIndex);
  }
}

export type SubmitToEngine = (request: EngineRequest, listener: (event: EngineEvent) => void) => EngineHandle;

/** Wraps `engine.submit` so that each submission's events and cancellations are reported to `observer`. */
export function createObservedSubmit(engine: Engine, observer: Required<RequestObserver>): SubmitToEngine {
  return (request, listener) => {
    const submission = { request, submittedMs: performance.now() };
    const handle = engine.submit(request, (event) => {
      observer.onEngineEvent(submission, event);
      listener(event);
    });
    return {
      cancel(choiceIndex) {
        observer.onEngineCancel(submission, choiceIndex);
        handle.cancel(choiceIndex);
      },
      reportToolCall(choiceIndex) {
        observer.onEngineToolCall(submission, choiceIndex);
        handle.reportToolCall(choiceIndex);
      },
    };
  };
}
