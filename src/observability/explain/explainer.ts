import { setImmediate } from 'node:timers/promises';
import type { RequestOutcome } from '../../generation/generation.ts';
import type { RequestObserver } from '../../generation/request-observer.ts';
import type { RequestTrace } from '../../generation/request-trace.ts';
import type { ServedModel } from '../../generation/served-model.ts';
import { createWarning } from './advice.ts';
import { type AnalyzedRequest, countSectionTokens } from './analyzed-request.ts';
import type { MissAnalysis, PromptComparison } from './cache-miss-analyzer.ts';
import type { CauseReport, Explanation, RecentRequests } from './explanation.ts';
import { ExplanationStore, redactExcerpt } from './explanation-store.ts';
import { FeatureLabels } from './feature-labels.ts';
import { PrefillTimeEstimator } from './prefill-time-estimator.ts';
import { computeCost, getVendor, type PriceTable } from './prices.ts';
import { detectRetryLoop, isNamedCacheIdle } from './warning-detectors.ts';

/** The prompt history budget, which is divided evenly among tenants, and the minimum per tenant. */
const HISTORY_TOKENS = { total: 2 ** 23, minPerTenant: 2 ** 18 };
/** Above this backlog, prompts are analyzed without their chat layout, which is the slow part. */
const MAX_QUEUED_TOKENS = 2 ** 22;

export interface ExplainerConfig {
  readonly prices: PriceTable;
  readonly tenantCount: number;
  readonly prefixCache: boolean;
  readonly emulatesVendorUsage: boolean;
  readonly maxRetentionMs?: number;
}

export interface ExplanationEvent {
  readonly explanation: Explanation;
  /** Whether it reused more than the template's preamble, regardless of any later miss. */
  readonly isHit: boolean;
}

export type ExplanationListener = (event: ExplanationEvent) => void;

interface RequestAnalysis extends MissAnalysis {
  readonly analyzedRequest: AnalyzedRequest;
  readonly store: ExplanationStore;
}

/** Explains each request's cache reuse, in the background. Only a request that needs a comparison waits for it. */
export class Explainer implements RequestObserver {
  private readonly model: ServedModel;
  readonly config: ExplainerConfig;
  private readonly listeners: ExplanationListener[] = [];
  private readonly stores = new Map<string, ExplanationStore>();
  /** Sequence numbers survive a reset, so that a polling client's `after` stays valid. */
  private readonly sequences = new Map<string, number>();
  private readonly analyses = new WeakMap<RequestTrace, Promise<RequestAnalysis | undefined>>();
  private readonly features = new FeatureLabels();
  private readonly prefillEstimator = new PrefillTimeEstimator();
  /** One queue per tenant, so that a slow chat layout does not delay other tenants' explanations. */
  private readonly queues = new Map<string, Promise<unknown>>();
  private queuedTokens = 0;

  constructor(model: ServedModel, config: ExplainerConfig) {
    this.model = model;
    this.config = config;
  }

  addListener(listener: ExplanationListener): void {
    this.listeners.push(listener);
  }

  onRequestStart(trace: RequestTrace): void {
    const { labels, firstPrompt, timeline, firstPromptReusedTokens: reusedTokens } = trace;
    if (!labels) return;
    const missingCheckpointTokens = trace.firstPromptMissingCheckpointTokens;
    const missingLogprobsTokens = trace.firstPromptMissingLogprobsTokens;
    const { responseId: id, feature } = labels;
    const atMs = Math.round(this.model.now() - (performance.now() - timeline.arrivalMs));
    const { tenant = '' } = firstPrompt.request;
    this.queuedTokens += firstPrompt.promptTokenIds.length;
    const pendingAnalysis = this.enqueueJob(tenant, () =>
      this.analyzeRequest(trace, { id, feature, atMs, reusedTokens, missingCheckpointTokens, missingLogprobsTokens }),
    );
    this.analyses.set(trace, pendingAnalysis);
  }

  onRequestEnd(trace: RequestTrace, outcome: RequestOutcome): void {
    const pendingAnalysis = this.analyses.get(trace);
    if (!pendingAnalysis) return;
    const { tenant = '' } = trace.firstPrompt.request;
    void this.enqueueJob(tenant, async () => this.finalizeExplanation(trace, outcome, await pendingAnalysis));
  }

  /** The request must have started. Resolves to `undefined` if `previousId` is unknown or has another tenant or salt. */
  async compareWithRequest(trace: RequestTrace, previousId: string): Promise<PromptComparison | undefined> {
    const analysis = await this.analyses.get(trace);
    const previousRecord = analysis?.store.getRecord(previousId);
    return (
      previousRecord &&
      analysis!.store.analyzer.comparePrompts(analysis!.analyzedRequest, analysis!, previousRecord.promptRecord)
    );
  }

  async getExplanation(tenant: string, id: string): Promise<Explanation | undefined> {
    await this.queues.get(tenant);
    return this.getStore(tenant).getRecord(id)?.explanation;
  }

  async listRecentRequests(tenant: string, after: number, limit: number): Promise<RecentRequests> {
    await this.queues.get(tenant);
    return {
      requests: this.getStore(tenant).listExplanationsAfter(after).slice(0, limit),
      latest: this.sequences.get(tenant) ?? 0,
    };
  }

  async getCauseReport(tenant: string): Promise<CauseReport> {
    await this.queues.get(tenant);
    const { stats, namedCacheReads } = this.getStore(tenant);
    const report = stats.getReport();
    const idleCaches = this.model.namedCaches
      .list(tenant)
      .map((cache) => ({ cache, reads: namedCacheReads.get(cache.id) ?? 0 }))
      .filter(({ cache, reads }) => isNamedCacheIdle(cache, reads, this.model.now(), this.config.prices.gemini));
    if (idleCaches.length === 0) return report;
    const requests = idleCaches.reduce((sum, { reads }) => sum + reads, 0);
    return { ...report, warnings: [...report.warnings, { ...createWarning('idle_named_cache'), requests }] };
  }

  /** Resolves once every request that has ended is explained. */
  async flush(): Promise<void> {
    await Promise.all(this.queues.values());
  }

  /** Clears the state of `tenant`, or of all tenants. Requests in flight are counted and logged, but not stored. */
  async reset(tenant?: string): Promise<void> {
    await (tenant === undefined ? this.flush() : this.queues.get(tenant));
    if (tenant === undefined) this.stores.clear();
    else this.stores.delete(tenant);
  }

  /** Deletes state older than `maxRetentionMs`, and the read counts of deleted named caches. */
  sweep(): void {
    for (const [tenant, { namedCacheReads }] of this.stores) {
      this.getStore(tenant);
      for (const id of namedCacheReads.keys()) if (!this.model.namedCaches.get(tenant, id)) namedCacheReads.delete(id);
    }
  }

  close(): Promise<void> {
    return this.flush();
  }

  /** Runs a tenant's jobs in order, yielding to the event loop before each. A failure loses only that explanation. */
  private enqueueJob<Result>(tenant: string, job: () => Promise<Result>): Promise<Result | undefined> {
    const result = (this.queues.get(tenant) ?? Promise.resolve())
      .then(() => setImmediate())
      .then(job)
      .catch((error: Error) => void console.error(`Failed to explain a request: ${error.stack}`));
    this.queues.set(
      tenant,
      result.then(() => {}),
    );
    return result;
  }

  /** Also expires the store's state that is older than `maxRetentionMs`. */
  private getStore(tenant: string): ExplanationStore {
    const { tenantCount, maxRetentionMs } = this.config;
    const maxHistoryTokens = Math.max(HISTORY_TOKENS.minPerTenant, Math.floor(HISTORY_TOKENS.total / tenantCount));
    const store = this.stores.getOrInsertComputed(
      tenant,
      () => new ExplanationStore((tokens) => this.model.decodeRawText(tokens), maxHistoryTokens),
    );
    if (maxRetentionMs !== undefined) store.expire(this.model.now() - maxRetentionMs);
    return store;
  }

  private async analyzeRequest(
    { firstPrompt, timeline }: RequestTrace,
    traceFields: Pick<
      AnalyzedRequest,
      'id' | 'atMs' | 'reusedTokens' | 'missingCheckpointTokens' | 'missingLogprobsTokens'
    > & {
      readonly feature: string | undefined;
    },
  ): Promise<RequestAnalysis> {
    const { request, prompt, promptTokenIds: tokens, leases } = firstPrompt;
    const { tenant = '', namedCacheId } = request;
    this.queuedTokens -= tokens.length;
    const chat = prompt.kind === 'chat' && this.queuedTokens <= MAX_QUEUED_TOKENS ? prompt.chat : undefined;
    const analyzedRequest: AnalyzedRequest = {
      ...{ ...traceFields, request, tokens, chat, leases, timeline },
      feature: this.features.getLabel(tenant, traceFields.feature),
      layout: chat && (await this.model.getChatLayout(chat, request)),
      canReuse: this.config.prefixCache,
      emulatesVendorUsage: this.config.emulatesVendorUsage,
    };
    const store = this.getStore(tenant);
    const missAnalysis = store.analyzer.analyzeRequest(analyzedRequest);
    store.addRecord({ promptRecord: missAnalysis.promptRecord });
    if (namedCacheId) store.namedCacheReads.set(namedCacheId, (store.namedCacheReads.get(namedCacheId) ?? 0) + 1);
    return { ...missAnalysis, analyzedRequest, store };
  }

  private finalizeExplanation(
    trace: RequestTrace,
    outcome: RequestOutcome,
    analysis: RequestAnalysis | undefined,
  ): void {
    if (!analysis) return;
    const { analyzedRequest, store, promptRecord, diagnosis, isHit } = analysis;
    const { id, atMs, feature, request, missingCheckpointTokens } = analyzedRequest;
    const { usage, reusedByTier, timeline } = trace;
    const { tenant = '' } = request;
    const sequence = (this.sequences.get(tenant) ?? 0) + 1;
    this.sequences.set(tenant, sequence);
    const { dialect } = trace.labels!;
    const prices = this.config.prices[getVendor(dialect)];
    const reused = Object.values(reusedByTier).reduce((sum, count) => sum + count);
    const isRetrying = detectRetryLoop(promptRecord, analysis.previousAttempt, request, trace.isTruncated);
    const excerptExpiresAtMs = (analysis.comparedAtMs ?? Infinity) + (this.config.maxRetentionMs ?? Infinity);
    const unredacted: Explanation = {
      ...{ id, sequence, atMs, tenant, feature, dialect, outcome, ...diagnosis, reusedByTier },
      ...(missingCheckpointTokens > 0 && { missingCheckpointTokens }),
      ...(excerptExpiresAtMs < Infinity && diagnosis.divergence && { excerptExpiresAtMs }),
      tokens: { prompt: usage.promptTokens, reused, written: usage.cacheWriteTokens, output: usage.outputTokens },
      sections: countSectionTokens(analyzedRequest),
      time: this.prefillEstimator.recordTimeline(
        timeline,
        analyzedRequest.tokens.length - analyzedRequest.reusedTokens,
        reused,
      ),
      cost: computeCost(usage, prices),
      warnings: [...analysis.warnings, ...(isRetrying ? (['retry_loop'] as const) : [])].map(createWarning),
    };
    // A salt isolates clients that share a key, but any of them can read the tenant's explanations.
    const explanation = request.cacheScope ? redactExcerpt(unredacted) : unredacted;
    store.addRecord({ promptRecord, explanation, excerptSourceAtMs: analysis.comparedAtMs });
    store.stats.addRequest(explanation, prices, explanation.time.savedMs);
    for (const listener of this.listeners) listener({ explanation, isHit });
  }
}
