import { Counter, Gauge, type Registry } from '@prometheus-io/client';
import type { ResponseCaches } from '../../generation/response-cache/response-caches.ts';
import { RESPONSE_CACHE_LAYERS } from '../../generation/response-cache/settings.ts';

export function registerResponseCacheMetrics(registry: Registry, caches: ResponseCaches): void {
  new Counter({
    name: 'reprise_response_cache_lookups_total',
    help: 'Response-cache lookups. Their hits do not count as prefix-cache hits.',
    labelNames: ['tenant', 'layer', 'result'],
    registers: [registry],
    collect() {
      this.reset();
      for (const [tenant, counts] of caches.lookupsByTenant) {
        for (const layer of RESPONSE_CACHE_LAYERS) {
          for (const [result, count] of Object.entries(counts[layer])) this.inc({ tenant, layer, result }, count);
        }
      }
    },
  });
  new Gauge({
    name: 'reprise_response_cache_bytes',
    help: 'Memory used by cached responses.',
    labelNames: ['tenant'],
    registers: [registry],
    collect() {
      for (const tenant of caches.lookupsByTenant.keys()) this.set({ tenant }, caches.getByteCount(tenant));
    },
  });
}
