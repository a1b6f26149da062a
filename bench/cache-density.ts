// How much of a full pool holds distinct tokens, when every branch is short: node bench/cache-density.ts [learned|lru]
import type { EvictionPolicyName } from '../src/kv-cache/eviction/create-eviction-policy.ts';
import { DENSITY_WORKLOADS, measureDensity } from './support/density-workloads.ts';
import { roundTo } from './support/tables.ts';

const POOL = { pageSize: 128, pageCount: 512 };
/** The requests' own tokens, as a multiple of the pool. */
const CHURN_FACTOR = 8;

const eviction = process.argv[2] as EvictionPolicyName | undefined;
const rows = Object.entries(DENSITY_WORKLOADS).map(([name, workload]) => {
  const [unpacked, packed] = [false, true].map((canCopySlots) =>
    measureDensity({ ...POOL, canCopySlots }, workload, CHURN_FACTOR, eviction),
  );
  const row = {
    'unpacked, %': roundTo(100 * unpacked!.minDensity, 0),
    'packed, %': roundTo(100 * packed!.minDensity, 0),
    'copies per request': roundTo(packed!.copiesPerRequest, 1),
    'slots per request, unpacked': roundTo(unpacked!.slotsPerRequest, 0),
    'slots, packed': roundTo(packed!.slotsPerRequest, 0),
  };
  return [name, row];
});
console.table(Object.fromEntries(rows));
