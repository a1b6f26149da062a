import { Counter, Gauge, Registry } from '@prometheus-io/client';
import { convertPagesToTokens } from '../../common/cache-groups.ts';
import type { Engine } from '../../engine/engine.ts';

/** The load that routers balance by. Cached pages do not count as used, or a warm replica would appear full. */
export function getEngineLoad(engine: Engine) {
  const { runningSequences, waitingSequences, activePages } = engine.getStats();
  const { pageCount } = engine.limits;
  return {
    running: runningSequences,
    waiting: waitingSequences,
    usedTokens: convertPagesToTokens(engine.limits, activePages),
    capacityTokens: convertPagesToTokens(engine.limits, pageCount),
    usage: activePages / pageCount,
  };
}

const LOAD_GAUGES = [
  ['num_requests_running', 'running', 'Sequences that are running.'],
  ['num_requests_waiting', 'waiting', 'Sequences that are waiting.'],
  ['kv_cache_usage_perc', 'usage', 'Fraction of the KV pool used by running sequences, from 0 to 1.'],
] as const;

const PREFIX_CACHE_COUNTERS = [
  ['prefix_cache_queries_total', 'promptTokens', 'Prompt tokens of scheduled requests.'],
  ['prefix_cache_hits_total', 'reusedTokens', 'Prompt tokens taken from the prefix cache.'],
] as const;

/**
 * Registers the metrics that routers and load generators read under vLLM's names. Returns a registry of only the load
 * gauges.
 */
export function registerVllmMetrics(registry: Registry, engine: Engine, modelName: string): Registry {
  // `engine` is vLLM's data-parallel rank.
  const labels = { model_name: modelName, engine: '0' };
  const labelNames = Object.keys(labels);
  const loadRegistry = new Registry();
  for (const [name, field, help] of LOAD_GAUGES) {
    new Gauge({
      name: `vllm:${name}`,
      help,
      labelNames,
      registers: [registry, loadRegistry],
      collect() {
        this.set(labels, getEngineLoad(engine)[field]);
      },
    });
  }
  new Gauge({
    name: 'vllm:cache_config_info',
    help: 'The size of a page in tokens, and of the KV pool in pages.',
    labelNames: [...labelNames, 'block_size', 'num_gpu_blocks'],
    registers: [registry, loadRegistry],
  }).set({ ...labels, block_size: engine.limits.pageSize, num_gpu_blocks: engine.limits.pageCount }, 1);
  for (const [name, stat, help] of PREFIX_CACHE_COUNTERS) {
    new Counter({
      name: `vllm:${name}`,
      help,
      labelNames,
      registers: [registry],
      collect() {
        this.reset();
        this.inc(labels, engine.getStats()[stat]);
      },
    });
  }
  return loadRegistry;
}
