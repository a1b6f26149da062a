import type { KvCacheManager } from '../kv-cache/kv-cache-manager.ts';
import { DeviceLostError, type Runner } from '../runner/runner.ts';
import { listStepAccesses } from '../runner/step-accesses.ts';
import { requestMasks, requestModelDraftMasks, waitForMasks } from './batch-masks.ts';
import type { OutputProcessor } from './output-processor.ts';
import type { EngineOutputBuffer } from './protocol.ts';
import { planSampling } from './sampling-plan.ts';
import type { Batch } from './scheduler/batch.ts';
import type { Scheduler } from './scheduler/scheduler.ts';
import { StepTimer } from './step-timer.ts';
import { MASK_POLL_MS, MASK_WAIT_MS } from './structured-output/grammar-mask.ts';

/** The intervals at which a wait checks `Runner.isBusy`, without and with a prediction of the step's end. */
const RUNNER_POLL_MS = 0.2;
const PREDICTED_RUNNER_POLL_MS = 1;
/** Each wake-up costs the host about 20 µs. This bounds the runner's idle time if a step ends before its prediction. */
const MAX_DEFERRAL_MS = 4;
/** The next step is scheduled `SCHEDULING_MARGIN_MS` before this fraction of the running step has passed. */
const SCHEDULING_FRACTION = 0.75;
const SCHEDULING_MARGIN_MS = 2;
/** A mask is late after this fraction of the running step, which leaves the rest for submitting the next. */
const MASK_DEADLINE_FRACTION = 0.9;

interface PipelineConfig {
  readonly runner: Runner;
  readonly kvCache: KvCacheManager;
  readonly scheduler: Scheduler;
  readonly outputProcessor: OutputProcessor;
  readonly outputs: EngineOutputBuffer;
  readonly getTimeMs: () => number;
}

interface Step {
  readonly batch: Batch;
  readonly submitTimeMs: number;
  /** The host's time for scheduling and submitting it. */
  readonly hostMs: number;
}

/** A runner call for `batch` threw `cause`. */
class StepError extends Error {
  readonly batch: Batch;

  constructor(batch: Batch, cause: unknown) {
    super(`The model failed: ${cause instanceof Error ? cause.message : cause}`, { cause });
    this.batch = batch;
  }
}

/**
 * Moves batches through the runner. On an asynchronous runner, each step is submitted before the previous one is
 * collected. Commands are thus handled while one step is submitted but not sampled, when all its input tokens are known.
 */
export class StepPipeline {
  private readonly config: PipelineConfig;
  private readonly timer = new StepTimer();
  private submitted: Step | undefined;

  constructor(config: PipelineConfig) {
    this.config = config;
  }

  get hasSubmittedStep(): boolean {
    return this.submitted !== undefined;
  }

  get submittedTokenCount(): number {
    return this.submitted?.batch.tokenCount ?? 0;
  }

  /**
   * Above 0 while the submitted step is far from its end. A request that arrives meanwhile joins the next batch, and
   * grammar workers finish their masks without waking this thread.
   */
  getDeferralMs(): number {
    const { submitted, config } = this;
    if (!submitted || !this.canDefer(submitted.batch)) return 0;
    const timeMs = this.timer.predictTimeMs(submitted.batch, submitted.submitTimeMs, SCHEDULING_FRACTION) ?? -Infinity;
    const remainingMs = timeMs - SCHEDULING_MARGIN_MS - config.getTimeMs();
    return remainingMs > 0 && config.runner.isBusy() ? Math.min(remainingMs, MAX_DEFERRAL_MS) : 0;
  }

  /** Completes at most one step. */
  advance(): void {
    try {
      if (!this.submitted) {
        this.submitted = this.submitNextStep(true);
        if (!this.submitted || this.getDeferralMs() > 0) return;
      }
      const step = this.submitted;
      this.sample(step);
      const isFinished = !this.config.runner.isBusy();
      const endMs = isFinished ? this.config.getTimeMs() : undefined;
      // A first token that is ready does not wait for the host to launch another step.
      const isOverlapped = this.canOverlap(step.batch) && !(isFinished && step.batch.hasFirstTokens);
      this.submitted = isOverlapped ? this.submitNextStep(false) : undefined;
      this.collect(step, isOverlapped ? endMs : undefined);
    } catch (error) {
      if (!(error instanceof StepError)) throw error;
      this.failSteps(error);
    }
  }

  private canOverlap(batch: Batch): boolean {
    return this.config.runner.limits.isAsynchronous && batch.allowsOverlap;
  }

  private canDefer(batch: Batch): boolean {
    // The masks of MTP drafts cannot be requested until `sample`.
    return (
      this.canOverlap(batch) || (this.config.runner.limits.isAsynchronous && batch.hasMasks && !batch.hasModelDrafts)
    );
  }

  /** Returns undefined if nothing can be scheduled. */
  private submitNextStep(isRunnerIdle: boolean): Step | undefined {
    const { runner, kvCache, scheduler, outputProcessor, outputs, getTimeMs } = this.config;
    if (outputProcessor.requests.size === 0) return undefined;
    const startMs = getTimeMs();
    const batch = scheduler.schedule();
    outputProcessor.finishRejected(batch.rejections);
    if (batch.entries.length === 0) {
      if (isRunnerIdle) this.handleEmptyBatch(batch);
      return undefined;
    }
    outputs.totals.steps++;
    const input = { pageCopies: kvCache.takePageCopies(), sequences: batch.toScheduledSequences() };
    kvCache.pages.prepareWrites(() => listStepAccesses(input, kvCache.pageSize, []).writes.flat());
    batch.markInFlight();
    const { isAsynchronous } = runner.limits;
    if (!isAsynchronous) requestMasks(batch);
    const submitTimeMs = getTimeMs();
    callRunner(batch, () => runner.submit(input));
    const hostMs = getTimeMs() - startMs;
    // Waking the grammar workers takes time, for which an idle device need not wait.
    if (isAsynchronous && isRunnerIdle) requestMasks(batch);
    return { batch, submitTimeMs, hostMs };
  }

  private sample(step: Step): void {
    const { runner } = this.config;
    const { batch } = step;
    const { hasModelDrafts } = batch;
    if (hasModelDrafts) {
      batch.setModelDrafts(callRunner(batch, () => runner.readDraftTokens!()));
      requestModelDraftMasks(batch);
    }
    waitForMasks(batch, this.createMaskTimeout(step, hasModelDrafts));
    const requests = planSampling(batch);
    callRunner(batch, () => runner.sample(requests));
  }

  /**
   * Grammar masks are computed during the forward pass, and waiting beyond it delays other requests. A synchronous
   * runner gives its MTP drafts only afterwards, so their masks get a short wait.
   */
  private createMaskTimeout({ batch, submitTimeMs }: Step, hasModelDrafts: boolean): () => number {
    const { runner, outputProcessor, getTimeMs } = this.config;
    const sharedWaitMs = hasModelDrafts && !runner.limits.isAsynchronous ? MASK_POLL_MS : 0;
    const minDeadlineMs = performance.now() + (outputProcessor.requests.size === 1 ? MASK_WAIT_MS : sharedWaitMs);
    const maxTimeMs = this.timer.predictTimeMs(batch, submitTimeMs, MASK_DEADLINE_FRACTION) ?? Infinity;
    return () => {
      const remainingMs = minDeadlineMs - performance.now();
      if (remainingMs > 0) return remainingMs;
      const timeoutMs =
        maxTimeMs === Infinity ? RUNNER_POLL_MS : Math.min(maxTimeMs - getTimeMs(), PREDICTED_RUNNER_POLL_MS);
      return timeoutMs > 0 && runner.isBusy() ? timeoutMs : 0;
    };
  }

  /** `endMs` is set if the step was seen to have ended before the host submitted the next. */
  private collect({ batch, submitTimeMs, hostMs }: Step, endMs: number | undefined): void {
    const { runner, scheduler, outputProcessor, getTimeMs } = this.config;
    const output = callRunner(batch, () => runner.collect());
    const collectTimeMs = getTimeMs();
    outputProcessor.processOutputs(batch, output);
    if (this.submitted) requestMasks(this.submitted.batch);
    const elapsedMs = this.timer.recordEnd(batch, submitTimeMs, endMs ?? collectTimeMs);
    scheduler.recordStepTime(batch, elapsedMs, hostMs + getTimeMs() - collectTimeMs);
  }

  /** Fails the requests of the step that threw. The runner has discarded every other uncollected step too. */
  private failSteps({ batch, message }: StepError): void {
    const { scheduler, outputProcessor } = this.config;
    this.submitted = undefined;
    for (const { sequence } of batch.entries) {
      if (sequence.status === 'running') outputProcessor.failRequest(sequence.request, message);
    }
    // The other running sequences may depend on a discarded step, or on one of its page copies.
    scheduler.preemptAll();
  }

  /** On an idle runner, a batch may only be empty because of a late grammar mask, a rejection, a KV load or a hold. */
  private handleEmptyBatch({ rejections }: Batch): void {
    const { kvCache, scheduler, outputProcessor } = this.config;
    const { running, waiting, isAwaitingEvent } = scheduler;
    const lateMask = outputProcessor.findLateMask();
    if (lateMask) {
      lateMask.waitForAllRows(MASK_POLL_MS);
    } else if (rejections.length === 0 && !isAwaitingEvent) {
      const { activePages, leasedPages } = kvCache.getStats();
      throw new Error(
        `Scheduler produced an empty batch: runningCount=${running.length}, waitingCount=${waiting.size}, ` +
          `activePages=${activePages}, leasedPages=${leasedPages}, pageCount=${kvCache.pageCount}`,
      );
    }
  }
}

function callRunner<Result>(batch: Batch, call: () => Result): Result {
  try {
    return call();
  } catch (error) {
    throw error instanceof DeviceLostError ? error : new StepError(batch, error);
  }
}
