import type { KvCacheManager } from '../kv-cache/kv-cache-manager.ts';
import { createScopeKey, PUBLIC_SCOPE } from '../kv-cache/scope.ts';
import type { Runner } from '../runner/runner.ts';
import { CacheRpcHandlers } from './cache-rpc-handlers.ts';
import type { EngineRequest, EngineStats } from './engine.ts';
import { type KvConnector, NO_OP_KV_CONNECTOR } from './kv-connector/kv-connector.ts';
import { OutputProcessor } from './output-processor.ts';
import { type EngineCommand, EngineOutputBuffer, type EngineOutputs } from './protocol.ts';
import { RequestState } from './request-state.ts';
import { type AdmissionPolicyName, DEFAULT_ADMISSION_POLICY } from './scheduler/admission-policy.ts';
import { Scheduler } from './scheduler/scheduler.ts';
import { DraftPlanner } from './spec-decode/draft-planner.ts';
import { StepPipeline } from './step-pipeline.ts';

export interface EngineCoreOptions {
  /** Enables speculative decoding. */
  readonly speculation: boolean;
  readonly admission?: AdmissionPolicyName;
  /** Lowers the runner's `maxBatchTokens`. */
  readonly maxBatchTokens?: number;
  /** Lowers the runner's `maxBatchSequences`. */
  readonly maxBatchSequences?: number;
}

/** The engine loop. It handles commands between calls of `step`, each of which completes at most one forward pass. */
export class EngineCore {
  readonly scheduler: Scheduler;
  private readonly kvCache: KvCacheManager;
  private readonly connector: KvConnector;
  private readonly getTimeMs: () => number;
  private readonly outputs = new EngineOutputBuffer();
  private readonly outputProcessor: OutputProcessor;
  private readonly pipeline: StepPipeline;
  private readonly rpcHandlers: CacheRpcHandlers;

  constructor(
    runner: Runner,
    kvCache: KvCacheManager,
    options: EngineCoreOptions,
    connector: KvConnector = NO_OP_KV_CONNECTOR,
    getTimeMs = () => performance.now(),
  ) {
    this.kvCache = kvCache;
    this.connector = connector;
    this.getTimeMs = getTimeMs;
    const { outputs } = this;
    const maxBatchTokens = Math.min(runner.limits.maxBatchTokens, options.maxBatchTokens ?? Infinity);
    const maxBatchSequences = Math.min(runner.limits.maxBatchSequences, options.maxBatchSequences ?? Infinity);
    const limits = { ...runner.limits, maxBatchTokens, maxBatchSequences };
    const draftPlanner = options.speculation
      ? new DraftPlanner(kvCache, { ...limits, costModel: runner.measureCostModel?.() ?? limits.costModel })
      : undefined;
    const { admission = DEFAULT_ADMISSION_POLICY } = options;
    this.scheduler = new Scheduler({ limits, kvCache, connector, draftPlanner, admission, outputs, getTimeMs });
    this.outputProcessor = new OutputProcessor(this.scheduler, kvCache, outputs);
    const { scheduler, outputProcessor } = this;
    this.pipeline = new StepPipeline({ runner, kvCache, scheduler, outputProcessor, outputs, getTimeMs });
    this.rpcHandlers = new CacheRpcHandlers(kvCache, connector, this.outputProcessor.requests);
  }

  /** Whether another `step` can make progress. */
  get hasWork(): boolean {
    const { scheduler, outputProcessor } = this;
    if (this.pipeline.hasSubmittedStep) return true;
    return outputProcessor.requests.size > 0 && (!scheduler.isStalled || outputProcessor.findLateMask() !== undefined);
  }

  /** How long the caller should delay `step`, so that the next batch includes the requests that arrive meanwhile. */
  getDeferralMs(): number {
    return this.pipeline.getDeferralMs();
  }

  /** Without `hasWork`, the delay until `step` is due because a hold or a cache entry expires. Undefined if none can. */
  getWakeDelayMs(): number | undefined {
    const { heldCount, holdExpiryMs } = this.scheduler.waiting;
    const cacheDelayMs = this.kvCache.getExpiryDelayMs();
    if (heldCount === 0) return cacheDelayMs;
    return Math.min(Math.max(1, Math.ceil(holdExpiryMs - this.getTimeMs())), cacheDelayMs ?? Infinity);
  }

  step(): void {
    const { outputProcessor, connector } = this;
    connector.onStepStart(outputProcessor.requests);
    if (this.kvCache.cacheGroups) outputProcessor.finishLoadedPrefills();
    this.kvCache.expire();
    this.pipeline.advance();
    connector.onStepEnd(this.pipeline.submittedTokenCount);
  }

  handleCommand(command: EngineCommand): void {
    if (command.type === 'flush') {
      this.connector.flush(command.check, (error) => this.outputs.addCompletedFlush({ id: command.id, error }));
      return;
    }
    this.kvCache.expire();
    this.scheduler.clearStall();
    if (command.type === 'submit') {
      this.addRequest(command.id, command.request, command.isPublic);
    } else if (command.type === 'cancel') {
      this.outputProcessor.abortRequest(command.id, command.choice);
    } else if (command.type === 'toolCall') {
      this.kvCache.recordToolCall(command.id);
      this.connector.onToolCall(command.id);
    } else {
      this.outputs.addRpcResult(Reflect.apply(this.rpcHandlers[command.method], this.rpcHandlers, command.args));
      if (!this.kvCache.leases.hasPublicPrefix) this.failPublicPrefills();
    }
  }

  getStats(): EngineStats {
    return {
      runningSequences: this.scheduler.running.length,
      waitingSequences: this.scheduler.waiting.size,
      heldSequences: this.scheduler.waiting.heldCount,
      ...this.kvCache.getStats(),
      tiers: this.connector.getTierStats(),
      ...this.outputs.totals,
    };
  }

  /** Unless `requiresStats` is true, outputs that have only tokens have no stats. */
  takeOutputs(requiresStats = true): EngineOutputs {
    return this.outputs.takeOutputs(
      this,
      requiresStats,
      this.kvCache.takePageEvents(),
      this.connector.takeRemoteResets(),
    );
  }

  /** Aborts all requests. The caller must keep stepping until `onClosed` is called, when their KV has been saved. */
  close(onClosed: () => void): void {
    this.kvCache.leases.persistAllLeases();
    for (const id of this.outputProcessor.requests.keys())
      this.handleCommand({ type: 'cancel', id, choice: undefined });
    this.connector.close(onClosed);
  }

  private addRequest(id: number, params: EngineRequest, isPublic = false): void {
    const tenant = isPublic ? undefined : (params.tenant ?? '');
    const request = new RequestState(id, params, tenant, this.selectScope(id, params, tenant), this.getTimeMs());
    const error = this.scheduler.admitter.checkAdmission(this.outputProcessor.addRequest(request));
    if (error) this.outputProcessor.failRequest(request, error);
    else this.connector.onRequestAdded(request);
  }

  private selectScope(id: number, params: EngineRequest, tenant: string | undefined): string | undefined {
    if (this.kvCache.isPrefixCachingEnabled) {
      return tenant === undefined ? PUBLIC_SCOPE : createScopeKey(tenant, params.cacheScope);
    }
    // Without prefix caching, choices still share one prefill, through a scope that is deleted with the request.
    return params.choiceCount > 1 ? createScopeKey(tenant ?? '', String(id)) : undefined;
  }

  /**
   * Fails the started prefills of public prefixes after a reset, which has released their pins: other scopes must never
   * read a public page that can be evicted.
   */
  private failPublicPrefills(): void {
    for (const request of this.outputProcessor.requests.values()) {
      if (request.tenant !== undefined || !request.hasStarted) continue;
      this.outputProcessor.failRequest(request, 'The cache was reset before the prefix was computed.');
    }
  }
}
