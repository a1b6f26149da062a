import { Counter, exponentialBuckets, Gauge, Histogram, Registry } from '@prometheus-io/client';
import { convertPagesToTokens } from '../../common/cache-groups.ts';
import type { Engine, EngineEvent, EngineStats } from '../../engine/engine.ts';
import type { RequestOutcome } from '../../generation/generation.ts';
import type { EngineSubmission, RequestObserver } from '../../generation/request-observer.ts';
import type { ResponseCaches } from '../../generation/response-cache/response-caches.ts';
import type { ServedModel } from '../../generation/served-model.ts';
import type { Explainer } from '../explain/explainer.ts';
import { registerCacheSavingsMetrics } from './cache-savings-metrics.ts';
import type { RejectionLog } from './rejection-log.ts';
import { registerResponseCacheMetrics } from './response-cache-metrics.ts';
import { registerTierMetrics } from './tier-metrics.ts';
import { registerVllmMetrics } from './vllm-metrics.ts';

/** From 1 ms to about 9 minutes, since a warm and a cold prompt can be that far apart. */
const SECONDS_BUCKETS = exponentialBuckets(0.001, 2, 20);

const ENGINE_COUNTERS: readonly (readonly [name: string, stat: Exclude<keyof EngineStats, 'tiers'>, help: string])[] = [
  ['prompt_tokens', 'promptTokens', 'Prompt tokens of scheduled requests.'],
  ['reused_tokens', 'reusedTokens', 'Prompt tokens taken from the prefix cache.'],
  ['computed_tokens', 'computedTokens', 'Prompt tokens computed, and tokens recomputed after a preemption.'],
  ['generated_tokens', 'generatedTokens', 'Tokens generated.'],
  ['drafted_tokens', 'draftedTokens', 'Draft tokens proposed by speculative decoding.'],
  ['accepted_draft_tokens', 'acceptedDraftTokens', 'Draft tokens that the model accepted.'],
  ['evicted_tokens', 'evictedTokens', 'Cached tokens evicted to free pages.'],
  ['evicted_checkpoints', 'evictedCheckpoints', 'Checkpoints evicted to free pages.'],
  ['preemptions', 'preemptions', 'Running sequences preempted for lack of pages.'],
  ['held_requests', 'heldRequests', 'Requests that were held to prevent cache thrashing.'],
  ['steps', 'steps', 'Forward passes.'],
];

/** One server's Prometheus metrics. A scrape reads the engine's latest stats and never waits for a step. */
export class Metrics implements RequestObserver {
  readonly contentType = Registry.PROMETHEUS_CONTENT_TYPE;
  /** The few gauges that routers scrape many times a second. */
  readonly loadRegistry: Registry;
  private readonly registry = new Registry();
  private readonly queueSeconds = this.createHistogram('queue_seconds', 'Time from submission to the first step.');
  private readonly interTokenSeconds = this.createHistogram(
    'inter_token_seconds',
    'Time between two tokens of one choice.',
  );
  private readonly firstTokenSeconds = this.createHistogram(
    'time_to_first_token_seconds',
    'Time to the first token, including tokenization and queueing.',
    { cache_status: ['hit', 'partial', 'miss'] },
  );
  private readonly requestSeconds = this.createHistogram('request_seconds', 'Time until an accepted prompt ended.', {
    outcome: ['completed', 'cancelled', 'failed'],
  });
  private readonly retries = new Counter(
    this.createConfig('schema_retries_total', 'Choices regenerated because they failed schema validation.'),
  );
  private readonly missingCheckpointTokens = new Counter(
    this.createConfig(
      'missing_checkpoint_tokens_total',
      'Prompt tokens that matched a cached prefix, but were recomputed for lack of a checkpoint.',
    ),
  );

  constructor(engine: Engine, modelName: string) {
    this.loadRegistry = registerVllmMetrics(this.registry, engine, modelName);
    for (const [name, stat, help] of ENGINE_COUNTERS) {
      new Counter({
        ...this.createConfig(`${name}_total`, help),
        collect() {
          this.reset();
          this.inc(engine.getStats()[stat]);
        },
      });
    }
    this.addStateGauge('sequences', 'Sequences in the engine.', {
      running: () => engine.getStats().runningSequences,
      waiting: () => engine.getStats().waitingSequences,
    });
    this.addGauge(
      'held_sequences',
      'Waiting sequences that are held to prevent cache thrashing.',
      () => engine.getStats().heldSequences,
    );
    this.addStateGauge('kv_pages', 'Pages of the KV pool.', {
      active: () => engine.getStats().activePages,
      cached: () => engine.getStats().cachedPages,
      free: () => engine.getStats().freePages,
    });
    this.addGauge(
      'kv_leased_pages',
      'Pages pinned by leases and public prefixes.',
      () => engine.getStats().leasedPages,
    );
    this.addGauge('kv_packed_pages', 'Cached pages that short branches share.', () => engine.getStats().packedPages);
    this.addGauge('kv_packed_tokens', 'Tokens in the packed pages.', () => engine.getStats().packedTokens);
    this.addGauge('leases', 'Live leases.', () => engine.getStats().liveLeases);
    this.addGauge('checkpoints', 'Cached checkpoints.', () => engine.getStats().checkpointCount);
    this.addGauge(
      'kv_checkpoint_pages',
      'Pages of the windows and recurrent states in checkpoints.',
      () => engine.getStats().checkpointPages,
    );
    const capacityTokens = convertPagesToTokens(engine.limits, engine.limits.pageCount);
    this.addGauge('kv_capacity_tokens', 'Tokens that the KV pool can hold.', () => capacityTokens);
    this.addGauge('resident_memory_bytes', 'Resident memory of the process.', () => process.memoryUsage.rss());
  }

  registerTierMetrics(engine: Engine, getRecordFailureCount: () => number): void {
    registerTierMetrics(this.registry, engine, getRecordFailureCount);
  }

  registerRejectionMetrics({ counter }: RejectionLog): void {
    this.registry.registerMetric(counter);
  }

  registerResponseCacheMetrics(caches: ResponseCaches): void {
    registerResponseCacheMetrics(this.registry, caches);
  }

  registerCacheSavingsMetrics(explainer: Explainer, model: ServedModel): void {
    registerCacheSavingsMetrics(this.registry, explainer, model, SECONDS_BUCKETS);
  }

  render(): Promise<string> {
    return this.registry.metrics();
  }

  onPromptScheduled(queueMs: number): void {
    this.queueSeconds.observe(queueMs / 1000);
  }

  onFirstToken(elapsedMs: number, promptTokens: number, cachedTokens: number): void {
    this.firstTokenSeconds.observe({ cache_status: getCacheStatus(promptTokens, cachedTokens) }, elapsedMs / 1000);
  }

  onNextToken(interTokenMs: number): void {
    this.interTokenSeconds.observe(interTokenMs / 1000);
  }

  onEngineEvent(_submission: EngineSubmission, event: EngineEvent): void {
    if (event.type === 'started') this.missingCheckpointTokens.inc(event.missingCheckpointTokens ?? 0);
  }

  onSchemaRetry(): void {
    this.retries.inc();
  }

  onPromptEnd(outcome: RequestOutcome, elapsedMs: number): void {
    this.requestSeconds.observe({ outcome }, elapsedMs / 1000);
  }

  private createConfig(name: string, help: string) {
    return { name: `reprise_${name}`, help, registers: [this.registry] };
  }

  /** Initializes each label value to zero, so that `rate()` sees its first observation. */
  private createHistogram(
    name: string,
    help: string,
    labels: Record<string, readonly string[]> = {},
  ): Histogram<string> {
    const labelNames = Object.keys(labels);
    const histogram = new Histogram({ ...this.createConfig(name, help), labelNames, buckets: SECONDS_BUCKETS });
    for (const label of labelNames) for (const value of labels[label]!) histogram.zero({ [label]: value });
    return histogram;
  }

  private addGauge(name: string, help: string, getValue: () => number): void {
    new Gauge({
      ...this.createConfig(name, help),
      collect() {
        this.set(getValue());
      },
    });
  }

  private addStateGauge(name: string, help: string, gettersByState: Record<string, () => number>): void {
    new Gauge({
      ...this.createConfig(name, help),
      labelNames: ['state'],
      collect() {
        for (const [state, getValue] of Object.entries(gettersByState)) this.set({ state }, getValue());
      },
    });
  }
}

/** Nearly every chat reuses its template's first tokens, so a hit requires at least half of the prompt. */
function getCacheStatus(promptTokens: number, cachedTokens: number): string {
  if (cachedTokens === 0) return 'miss';
  return cachedTokens * 2 >= promptTokens ? 'hit' : 'partial';
}
