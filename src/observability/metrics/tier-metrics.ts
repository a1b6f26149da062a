import { Counter, Gauge, type Registry } from '@prometheus-io/client';
import type { Engine } from '../../engine/engine.ts';
import type { TierStats } from '../../kv-cache/offload/tier.ts';

const TIER_METRICS: readonly (readonly [name: string, stat: Exclude<keyof TierStats, 'name'>, help: string])[] = [
  ['used_bytes', 'usedBytes', 'Bytes stored in a tier.'],
  ['capacity_bytes', 'capacityBytes', 'The capacity of a tier.'],
  ['owed_erasures', 'pendingDeleteCount', 'Deletions pending for a tier.'],
  ['hits_total', 'hits', 'Prompts that loaded tokens from a tier.'],
  ['loaded_tokens_total', 'loadedTokens', 'Tokens read from a tier.'],
  ['loaded_bytes_total', 'loadedBytes', 'Bytes read from a tier.'],
  ['saved_bytes_total', 'savedBytes', 'Bytes written to a tier.'],
  ['declined_loads_total', 'declinedLoads', 'Lookups and loads skipped because recomputing was faster.'],
  ['failures_total', 'failures', 'Calls to a tier that failed or timed out.'],
  ['corrupt_entries_total', 'corruptEntries', 'Corrupt entries that were detected and removed.'],
];

/** `getRecordFailureCount` covers the records that the HTTP thread stores in the data directory. */
export function registerTierMetrics(registry: Registry, engine: Engine, getRecordFailureCount: () => number): void {
  if (engine.getStats().tiers.length === 0) return;
  for (const [name, stat, help] of TIER_METRICS) {
    new (name.endsWith('_total') ? Counter : Gauge)({
      name: `reprise_tier_${name}`,
      help,
      labelNames: ['tier'],
      registers: [registry],
      collect(this: Counter<'tier'> | Gauge<'tier'>) {
        this.reset();
        for (const tier of engine.getStats().tiers) {
          const recordFailureCount = tier.name === 'disk' && stat === 'failures' ? getRecordFailureCount() : 0;
          if (tier[stat] !== undefined) this.inc({ tier: tier.name }, tier[stat] + recordFailureCount);
        }
      },
    });
  }
}
