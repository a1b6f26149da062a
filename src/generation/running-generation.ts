import { Readable } from 'node:stream';
import { RequestError } from '../common/errors.ts';
import type { PackedLogprobs } from '../common/packed-logprobs.ts';
import { runInSlices, runToCompletion, yieldToEventLoop } from '../common/threads/time-slices.ts';
import type { EngineEvent, EngineHandle, EngineRequest } from '../engine/engine.ts';
import type { ChoiceEvent, Generation, RequestOutcome } from './generation.ts';
import type { ChoiceConfig } from './output/choice-output-processor.ts';
import { type DecodedText, decodeScoredPrompt, decodeText } from './output/detokenizer.ts';
import { addCacheUsage, type CacheUsageCounter, EMPTY_CACHE_USAGE } from './prompt-cache/cache-usage.ts';
import type { RequestObserver, SubmitToEngine } from './request-observer.ts';
import { type RequestLabels, type RequestTrace, RequestTracer, type SubmittedPrompt } from './request-trace.ts';
import { type ChoiceContext, RunningChoice } from './running-choice.ts';

const MAX_INLINE_ECHO_TOKENS = 1024;
const MAX_INLINE_LOGPROB_VALUES = 256;

/** One prompt of the request, which is one engine request. */
interface RunningPrompt {
  readonly config: ChoiceConfig;
  readonly choices: readonly RunningChoice[];
  readonly handle: EngineHandle;
  readonly countCacheUsage: CacheUsageCounter;
  /** The time of each choice's latest token. */
  readonly lastTokenTimesMs: number[];
  /** Set while a long echo is being decoded. These events are handled after it. */
  deferredEvents?: EngineEvent[];
  cachedTokens: number;
  unfinishedChoiceCount: number;
}

export interface RunningGenerationOptions {
  readonly submitToEngine: SubmitToEngine;
  readonly observer: Required<RequestObserver>;
  readonly arrivalMs: number;
  readonly labels: RequestLabels | undefined;
  readonly signal: AbortSignal | undefined;
}

/** Merges the engine events of a request's prompts into one stream of `GenerationEvent`s, and accumulates usage. */
export class RunningGeneration implements Generation {
  readonly events: Readable;
  choiceCount = 0;
  private readonly options: RunningGenerationOptions;
  private tracer?: RequestTracer;
  private readonly runningPrompts = new Set<RunningPrompt>();
  private readonly usage = { promptTokens: 0, ...EMPTY_CACHE_USAGE, outputTokens: 0, reasoningTokens: 0 };
  private unscheduledCount = 0;

  constructor(options: RunningGenerationOptions) {
    this.options = options;
    this.events = new Readable({
      objectMode: true,
      signal: options.signal,
      read() {},
      destroy: (error, done) => {
        for (const runningPrompt of this.runningPrompts) this.closePrompt(runningPrompt, 'cancelled');
        done(error);
      },
    });
    // Prevents an unhandled `error` event. The consumer still gets the error from its iterator.
    this.events.on('error', () => {});
  }

  get trace(): RequestTrace | undefined {
    return this.tracer?.trace;
  }

  /** Call once every prompt has been submitted and none has been rejected. */
  markAccepted(): void {
    this.tracer?.markAccepted();
  }

  submit(request: EngineRequest, config: ChoiceConfig & SubmittedPrompt, countCacheUsage: CacheUsageCounter): void {
    const { submitToEngine, observer, labels, arrivalMs } = this.options;
    this.tracer ??= new RequestTracer(observer, { labels, firstPrompt: config, usage: this.usage }, arrivalMs);
    const context: ChoiceContext = {
      submitToEngine,
      request,
      config,
      emit: (event) => this.emit(event),
      countReasoningToken: () => void this.usage.reasoningTokens++,
      cancelChoice: (index) => handle.cancel(index),
      reportToolCall: (index) => handle.reportToolCall(index),
      onRetryEvent: (event) => this.handleEngineEvent(runningPrompt, event),
      onRetry: () => observer.onSchemaRetry(),
      onComplete: () => this.completeChoice(runningPrompt),
      onError: (error) => this.failPrompt(runningPrompt, error),
    };
    const choices = Array.from(
      { length: request.choiceCount },
      (_, index) => new RunningChoice(context, index, this.choiceCount++),
    );
    const handle = submitToEngine(request, (event) => this.handleEngineEvent(runningPrompt, event));
    const runningPrompt: RunningPrompt = {
      config,
      choices,
      handle,
      countCacheUsage,
      lastTokenTimesMs: [],
      cachedTokens: 0,
      unfinishedChoiceCount: request.choiceCount,
    };
    this.runningPrompts.add(runningPrompt);
    this.unscheduledCount++;
    this.usage.promptTokens += request.promptTokenIds.length;
  }

  private handleEngineEvent(runningPrompt: RunningPrompt, event: EngineEvent): void {
    if (runningPrompt.deferredEvents) return void runningPrompt.deferredEvents.push(event);
    this.tracer!.recordEvent(event, runningPrompt.config.promptTokenIds === this.trace!.firstPrompt.promptTokenIds);
    switch (event.type) {
      case 'started':
        this.handleStarted(runningPrompt, event);
        break;
      case 'promptLogprobs':
        this.echoPromptLogprobs(runningPrompt, event.logprobs);
        break;
      case 'token':
        this.recordToken(runningPrompt, event.choice);
        runningPrompt.choices[event.choice]!.handleEvent(event);
        break;
      case 'finished':
        runningPrompt.choices[event.choice]!.handleEvent(event);
        break;
      case 'failed':
        this.failPrompt(runningPrompt, new RequestError(event.code ?? 'engine_failed', event.message));
    }
  }

  private handleStarted(runningPrompt: RunningPrompt, started: Extract<EngineEvent, { type: 'started' }>): void {
    runningPrompt.cachedTokens = started.cachedTokens;
    Object.assign(this.usage, addCacheUsage(this.usage, runningPrompt.countCacheUsage(started)));
    this.options.observer.onPromptScheduled(started.queueMs);
    if (--this.unscheduledCount === 0) this.emit({ type: 'started' });
    const { echo, topLogprobs } = runningPrompt.config.request;
    if (echo && topLogprobs === undefined) this.echoPrompt(runningPrompt);
  }

  private echoPrompt(runningPrompt: RunningPrompt): void {
    const { tokenizer, prompt, promptTokenIds } = runningPrompt.config;
    const emitEcho = (text: string) => this.emitEcho(runningPrompt, { text, logprobs: [] });
    if (prompt.kind === 'text') emitEcho(prompt.text);
    else if (promptTokenIds.length <= MAX_INLINE_ECHO_TOKENS)
      emitEcho(runToCompletion(decodeText(tokenizer, promptTokenIds)));
    else
      this.deferEvents(runningPrompt, async () => emitEcho(await runInSlices(decodeText(tokenizer, promptTokenIds))));
  }

  /** Text offsets refer to the decoded tokens, which may start with a BOS token that the client's text lacks. */
  private echoPromptLogprobs(runningPrompt: RunningPrompt, logprobs: PackedLogprobs): void {
    const { tokenizer, promptTokenIds } = runningPrompt.config;
    const coroutine = decodeScoredPrompt(tokenizer, promptTokenIds, logprobs, this.emitEcho.bind(this, runningPrompt));
    if (logprobs.values.length <= MAX_INLINE_LOGPROB_VALUES) runToCompletion(coroutine);
    else this.deferEvents(runningPrompt, () => runInSlices(coroutine));
  }

  private emitEcho(runningPrompt: RunningPrompt, decoded: DecodedText, endOffset?: number): void {
    if (!this.runningPrompts.has(runningPrompt)) return;
    for (const choice of runningPrompt.choices) choice.emitEcho(decoded, endOffset);
  }

  /** Holds back the prompt's engine events until `task` has run. */
  private deferEvents(runningPrompt: RunningPrompt, task: () => Promise<void>): void {
    const deferredEvents: EngineEvent[] = [];
    runningPrompt.deferredEvents = deferredEvents;
    // Yield first, since all of a request's prompts can reach this in one engine step.
    yieldToEventLoop()
      .then(task)
      .then(() => {
        runningPrompt.deferredEvents = undefined;
        for (const event of deferredEvents)
          if (this.runningPrompts.has(runningPrompt)) this.handleEngineEvent(runningPrompt, event);
      })
      .catch((error) => this.failPrompt(runningPrompt, error));
  }

  private recordToken(runningPrompt: RunningPrompt, choiceIndex: number): void {
    this.usage.outputTokens++;
    const nowMs = performance.now();
    const previousMs = runningPrompt.lastTokenTimesMs[choiceIndex];
    if (previousMs !== undefined) {
      this.options.observer.onNextToken(nowMs - previousMs);
    } else if (runningPrompt.lastTokenTimesMs.length === 0) {
      const { observer, arrivalMs } = this.options;
      observer.onFirstToken(nowMs - arrivalMs, runningPrompt.config.promptTokenIds.length, runningPrompt.cachedTokens);
    }
    runningPrompt.lastTokenTimesMs[choiceIndex] = nowMs;
  }

  private completeChoice(runningPrompt: RunningPrompt): void {
    if (--runningPrompt.unfinishedChoiceCount === 0) this.closePrompt(runningPrompt, 'completed');
    if (this.runningPrompts.size === 0) this.events.push(null);
  }

  private failPrompt(runningPrompt: RunningPrompt, error: unknown): void {
    if (!this.runningPrompts.has(runningPrompt)) return;
    this.closePrompt(runningPrompt, 'failed');
    this.events.destroy(error as Error);
  }

  private closePrompt(runningPrompt: RunningPrompt, outcome: RequestOutcome): void {
    this.runningPrompts.delete(runningPrompt);
    runningPrompt.handle.cancel();
    for (const choice of runningPrompt.choices) choice.cancel();
    if (outcome !== 'completed' || this.runningPrompts.size === 0) this.tracer!.recordEnd(outcome);
    this.options.observer.onPromptEnd(outcome, performance.now() - this.options.arrivalMs);
  }

  private emit(event: ChoiceEvent | { type: 'started' }): void {
    this.events.push({ ...event, usage: { ...this.usage } });
  }
}
