import { Counter, Histogram, type Registry } from '@prometheus-io/client';
import type { ServedModel } from '../../generation/served-model.ts';
import { CAUSE_FIXES, WARNING_FIXES } from '../explain/advice.ts';
import { getMissCause } from '../explain/cache-miss-stats.ts';
import type { Explainer, ExplanationListener } from '../explain/explainer.ts';
import { CACHE_REASONS } from '../explain/explanation.ts';
import { computeOutputCost, computeStorageCost, getVendor, type PriceTable } from '../explain/prices.ts';

/** Registers the metrics derived from explanations, and those of named-cache storage. */
export function registerCacheSavingsMetrics(
  registry: Registry,
  explainer: Explainer,
  model: Pick<ServedModel, 'name' | 'namedCaches'>,
  secondsBuckets: number[],
): void {
  explainer.addListener(registerFeatureMetrics(registry, explainer.config.prices));
  explainer.addListener(registerProviderMetrics(registry, model.name, secondsBuckets));
  const addStorageCounter = (name: string, help: string, getValue: (tokenHours: number) => number) =>
    new Counter({
      name: `reprise_named_cache_${name}_total`,
      help,
      labelNames: ['tenant'],
      registers: [registry],
      collect() {
        this.reset();
        for (const [tenant, tokenHours] of model.namedCaches.getTokenHoursByTenant())
          this.inc({ tenant }, getValue(tokenHours));
      },
    });
  addStorageCounter('token_hours', 'Storage used by named caches.', (tokenHours) => tokenHours);
  addStorageCounter('cost_dollars', "The cost of named-cache storage at the vendor's price.", (tokenHours) =>
    computeStorageCost(tokenHours, explainer.config.prices.gemini),
  );
}

function registerFeatureMetrics(registry: Registry, prices: PriceTable): ExplanationListener {
  const createCounter = (name: string, help: string, ...extraLabelNames: string[]) =>
    new Counter({
      name: `reprise_${name}_total`,
      help,
      labelNames: ['tenant', 'feature', ...extraLabelNames],
      registers: [registry],
    });
  const requests = createCounter('cache_requests', 'Requests, by the reason for their cache hit or miss.', 'reason');
  const tokenCounts = createCounter(
    'cache_tokens',
    'Prompt tokens, their reused and written parts, and output.',
    'kind',
  );
  const sectionTokens = createCounter(
    'cache_section_tokens',
    'Prompt and reused tokens of each section.',
    'section',
    'kind',
  );
  const lostTokens = createCounter(
    'cache_lost_tokens',
    'Tokens recomputed although an earlier request had computed them.',
    'cause',
  );
  const warningCounts = createCounter('cache_warnings', 'Requests with a cache warning.', 'kind');
  const savedSeconds = createCounter('prefill_saved_seconds', 'An estimate of the prefill time that reuse saved.');
  const dollars = createCounter('cost_dollars', "What requests would have cost at the vendor's prices.", 'cache');
  const outputDollars = createCounter('output_cost_dollars', 'The part of either cost that is for output.');
  const initializedLabels = new Set<string>();
  return ({ explanation }) => {
    const { tenant, feature, dialect, reason, tokens, sections, warnings, time, cost } = explanation;
    const labels = { tenant, feature };
    if (!initializedLabels.has(`${feature} ${tenant}`)) {
      initializedLabels.add(`${feature} ${tenant}`);
      // Initialize each series to zero, so that `rate()` sees its first increment.
      for (const knownReason of CACHE_REASONS) requests.inc({ ...labels, reason: knownReason }, 0);
      for (const cause of Object.keys(CAUSE_FIXES)) lostTokens.inc({ ...labels, cause }, 0);
      for (const kind of Object.keys(WARNING_FIXES)) warningCounts.inc({ ...labels, kind }, 0);
    }
    requests.inc({ ...labels, reason });
    for (const [kind, count] of Object.entries(tokens)) tokenCounts.inc({ ...labels, kind }, count);
    for (const { kind: section, tokens: count, reused } of sections) {
      sectionTokens.inc({ ...labels, section, kind: 'prompt' }, count);
      sectionTokens.inc({ ...labels, section, kind: 'reused' }, reused);
    }
    const cause = getMissCause(explanation);
    if (cause) lostTokens.inc({ ...labels, cause }, explanation.lostTokens);
    for (const { kind } of warnings) warningCounts.inc({ ...labels, kind });
    savedSeconds.inc(labels, time.savedMs / 1000);
    dollars.inc({ ...labels, cache: 'with' }, Math.max(0, cost.withCache));
    dollars.inc({ ...labels, cache: 'without' }, cost.withoutCache);
    outputDollars.inc(labels, computeOutputCost(tokens.output, prices[getVendor(dialect)]));
  };
}

/** The series that applications commonly export about a vendor's cache, so that their dashboards work unchanged. */
function registerProviderMetrics(registry: Registry, model: string, buckets: number[]): ExplanationListener {
  const [labelNames, registers] = [['provider', 'model'], [registry]];
  const createCounter = (name: string, help: string) =>
    new Counter({ name: `llm_cache_${name}_total`, help, labelNames, registers });
  const hits = createCounter('hits', "Requests that reused more than the chat template's preamble.");
  const misses = createCounter('misses', "Requests that reused at most the chat template's preamble.");
  const readTokens = createCounter('read_tokens', 'Tokens that hits reused.');
  const creationTokens = createCounter('creation_tokens', 'Tokens newly covered by a lease.');
  const duration = new Histogram({
    name: 'llm_request_duration_seconds',
    help: 'Time until a request ended.',
    ...{ labelNames: [...labelNames, 'cache_status'], registers, buckets },
  });
  return ({ explanation: { dialect, tokens, time }, isHit }) => {
    const labels = { provider: dialect, model };
    hits.inc(labels, isHit ? 1 : 0);
    misses.inc(labels, isHit ? 0 : 1);
    readTokens.inc(labels, isHit ? tokens.reused : 0);
    creationTokens.inc(labels, tokens.written);
    const status = isHit ? 'hit' : tokens.written > 0 ? 'creation' : 'miss';
    duration.observe({ ...labels, cache_status: status }, time.totalMs / 1000);
  };
}
