import type { EngineEvent, LeaseRequest } from '../engine/engine.ts';
import type { GenerationRequest, Prompt, RequestOutcome, Usage } from './generation.ts';
import type { RequestObserver } from './request-observer.ts';

/** Timestamps from `performance.now()`. `startedMs` and `prefilledMs` are those of the first prompt. */
export interface RequestTimeline {
  readonly arrivalMs: number;
  readonly submittedMs: number;
  startedMs?: number;
  prefilledMs?: number;
  endedMs?: number;
}

export interface SubmittedPrompt {
  readonly request: GenerationRequest;
  /** Includes the contents of the request's named cache. */
  readonly prompt: Prompt;
  readonly promptTokenIds: Int32Array;
  readonly leases: readonly LeaseRequest[];
}

/** Identifies an HTTP request to observers. */
export interface RequestLabels {
  readonly responseId: string;
  /** The API that the request used. */
  readonly dialect: string;
  /** The `x-feature` header, not yet validated. */
  readonly feature: string | undefined;
}

/** The timings and token counts of one request. They are updated in place until the request ends. */
export interface RequestTrace {
  /** Absent for a library call. */
  readonly labels: RequestLabels | undefined;
  readonly firstPrompt: SubmittedPrompt;
  readonly usage: Usage;
  readonly timeline: RequestTimeline;
  /** Actual reuse over all prompts, even with `--usage vendor`. */
  readonly reusedByTier: Record<string, number>;
  firstPromptReusedTokens: number;
  /** The tokens after those that matched a cached prefix, but were recomputed for lack of a checkpoint. */
  firstPromptMissingCheckpointTokens: number;
  /** The tokens after those that had cached KV, but were recomputed for their logprobs. */
  firstPromptMissingLogprobsTokens: number;
  /** True once a choice has finished by `length`. */
  isTruncated: boolean;
}

/** Updates one `RequestTrace` from engine events, and emits `onRequestStart` and `onRequestEnd` for it. */
export class RequestTracer {
  readonly trace: RequestTrace;
  private readonly observer: Required<RequestObserver>;
  private isAccepted = false;
  private outcome: RequestOutcome | undefined;

  constructor(
    observer: Required<RequestObserver>,
    fields: Pick<RequestTrace, 'labels' | 'firstPrompt' | 'usage'>,
    arrivalMs: number,
  ) {
    this.observer = observer;
    const timeline = { arrivalMs, submittedMs: performance.now() };
    this.trace = {
      ...fields,
      timeline,
      reusedByTier: { memory: 0 },
      firstPromptReusedTokens: 0,
      firstPromptMissingCheckpointTokens: 0,
      firstPromptMissingLogprobsTokens: 0,
      isTruncated: false,
    };
  }

  /** The request may start, and even end, while `generate` is still waiting for the engine to admit all its prompts. */
  markAccepted(): void {
    this.isAccepted = true;
    this.emitStart();
  }

  recordEvent(event: EngineEvent, isFirstPrompt: boolean): void {
    if (event.type === 'finished' && event.reason === 'length') this.trace.isTruncated = true;
    if (event.type === 'started') {
      this.recordStart(event, isFirstPrompt);
    } else if (isFirstPrompt && event.type !== 'failed') {
      this.trace.timeline.prefilledMs ??= performance.now();
    }
  }

  /** Only the first outcome counts. */
  recordEnd(outcome: RequestOutcome): void {
    if (this.outcome) return;
    this.outcome = outcome;
    this.trace.timeline.endedMs = performance.now();
    this.emitEnd();
  }

  private get hasStarted(): boolean {
    return this.isAccepted && this.trace.timeline.startedMs !== undefined;
  }

  private recordStart(event: Extract<EngineEvent, { type: 'started' }>, isFirstPrompt: boolean): void {
    const { cachedTokens, missingCheckpointTokens = 0, loadedTokens = {}, queueMs } = event;
    const { reusedByTier, timeline } = this.trace;
    reusedByTier.memory! += cachedTokens;
    for (const [tier, tokenCount] of Object.entries(loadedTokens)) {
      reusedByTier[tier] = (reusedByTier[tier] ?? 0) + tokenCount;
      reusedByTier.memory! -= tokenCount;
    }
    if (!isFirstPrompt) return;
    const isFirstStart = timeline.startedMs === undefined;
    // The event may arrive with the first step's results, well after the prompt was scheduled.
    timeline.startedMs = Math.min(timeline.submittedMs + queueMs, performance.now());
    if (!isFirstStart) return;
    this.trace.firstPromptReusedTokens = cachedTokens;
    this.trace.firstPromptMissingCheckpointTokens = missingCheckpointTokens;
    this.trace.firstPromptMissingLogprobsTokens = event.missingLogprobsTokens ?? 0;
    this.emitStart();
  }

  private emitStart(): void {
    if (!this.hasStarted) return;
    this.observer.onRequestStart(this.trace);
    this.emitEnd();
  }

  private emitEnd(): void {
    if (this.hasStarted && this.outcome) this.observer.onRequestEnd(this.trace, this.outcome);
  }
}
