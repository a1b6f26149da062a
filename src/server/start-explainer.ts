import type { ServedModel } from '../generation/served-model.ts';
import { Explainer } from '../observability/explain/explainer.ts';
import type { PriceTable } from '../observability/explain/prices.ts';
import { formatLogLine } from '../observability/explain/request-log.ts';
import type { Metrics } from '../observability/metrics/metrics.ts';
import type { ServerOptions } from './config/server-options.ts';

/** Creates the explainer as an observer of `model`, and subscribes `metrics` and the request log to it. */
export function startExplainer(
  { model, metrics }: { readonly model: ServedModel; readonly metrics: Metrics },
  { prefixCache = true, usage, maxRetentionMs, writeLog }: ServerOptions,
  { prices, tenantCount }: { readonly prices: PriceTable; readonly tenantCount: number },
): Explainer {
  const emulatesVendorUsage = usage === 'vendor';
  const explainer = new Explainer(model, { prices, tenantCount, prefixCache, emulatesVendorUsage, maxRetentionMs });
  model.addObserver(explainer);
  metrics.registerCacheSavingsMetrics(explainer, model);
  if (writeLog) explainer.addListener(({ explanation }) => writeLog(formatLogLine(explanation, model.name)));
  return explainer;
}
