import { formatBytes, formatCount, pluralize } from '../../common/format.ts';
import type { CacheOverview, EngineLoadJson, TierStatsJson, TreeView } from '../routes/dashboard-schemas.ts';
import {
  type BarSegment,
  createDiv,
  createElement,
  createLegendItem,
  createSpan,
  createStackedBar,
  createStatRow,
  getElement,
  updateChildren,
} from './dom.ts';

const TIER_LABELS = { host: 'Host memory', disk: 'Disk', remote: 'Remote' };

type PoolSegment = BarSegment & { readonly label: string };

/** Renders the usage of the KV pool, the tiers and the response caches. */
export function renderStorage(overview: CacheOverview, tree: TreeView): void {
  const { poolTokens, cacheGroups, load, replays } = overview;
  const usedCaches = Object.entries(replays).filter(([, count]) => count > 0);
  const hitCountsText = usedCaches.map(([layer, count]) => `${formatCount(count)} ${layer}`).join(', ');
  updateChildren(
    getElement('load'),
    load && `${formatCount(load.running)} running, ${formatCount(load.waiting)} waiting`,
  );
  updateChildren(
    getElement('storage'),
    load
      ? createPoolUsage(
          'KV pool',
          getPoolSegments(load),
          load.pages?.total ?? poolTokens,
          load.pages ? 'page' : 'token',
        )
      : createPoolUsage('Your part of the pool', getTenantSegments(tree), poolTokens, 'token'),
    load && tree.cachedTokens > 0 && createElement('p', 'note', explainPoolUsage(overview, tree)),
    cacheGroups !== undefined && createCheckpointUsage(cacheGroups, tree, load),
    ...(load?.tiers ?? []).map(createTierUsage),
    createDiv(
      'storage-group',
      createStatRow('Under a lease', pluralize(tree.leasedTokens, 'token')),
      load && createStatRow('Evicted', pluralize(load.evictedTokens, 'token')),
      load?.tiers.length === 0 && createStatRow('Tiers', 'none'),
      createStatRow('Response cache hits', hitCountsText || 'none'),
    ),
  );
}

/** Why the pool's figures differ from the tree's. */
function explainPoolUsage({ pageSize, cacheGroups }: CacheOverview, { cachedTokens }: TreeView): string {
  const reason =
    cacheGroups === undefined
      ? `The pool counts whole pages of ${pluralize(pageSize, 'token')}, and each branch has its own partly filled pages.`
      : 'The pool counts whole pages, which also hold sliding windows or recurrent states.';
  return `The tree has ${pluralize(cachedTokens, 'distinct token')}. ${reason}`;
}

function getPoolSegments({ activeTokens, cachedTokens, pages }: EngineLoadJson): PoolSegment[] {
  return [
    { colorClass: 'reused', label: pages ? 'cached' : 'in cached pages', value: pages?.cached ?? cachedTokens },
    { colorClass: 'cold', label: 'in use', value: pages?.active ?? activeTokens },
  ];
}

const getTenantSegments = ({ cachedTokens }: TreeView): PoolSegment[] => [
  { colorClass: 'reused', label: 'cached', value: cachedTokens },
];

function createPoolUsage(name: string, segments: readonly PoolSegment[], total: number, unit: string): HTMLElement {
  const legendItems = segments.map(({ colorClass, label, value }) =>
    createLegendItem(colorClass, `${formatCount(value)} ${label}`),
  );
  return createDiv(
    'storage-group',
    createStatRow(name, pluralize(total, unit)),
    createStackedBar(segments, total),
    createDiv('legend', ...legendItems),
  );
}

function createCheckpointUsage(
  cacheGroups: string,
  { checkpointCount = 0 }: TreeView,
  load?: EngineLoadJson,
): HTMLElement {
  const poolText = load?.pages
    ? ` in ${pluralize(load.pages.inCheckpoints, 'page')}, ${formatCount(load.evictedCheckpoints!)} evicted`
    : '';
  return createDiv(
    'storage-group',
    createStatRow('Checkpoints', formatCount(checkpointCount) + poolText),
    createDiv('muted', `Cache groups: ${cacheGroups}`),
  );
}

function createTierUsage(tier: TierStatsJson): HTMLElement {
  const { name, usedBytes = 0, capacityBytes, hits, loadedTokens, declinedLoads } = tier;
  const hasCapacity = capacityBytes !== undefined;
  return createDiv(
    `storage-group tier-${name}`,
    createStatRow(
      TIER_LABELS[name],
      hasCapacity ? `${formatBytes(usedBytes)} of ${formatBytes(capacityBytes)}` : 'shared',
    ),
    hasCapacity && createStackedBar([{ colorClass: 'decode', value: usedBytes }], capacityBytes),
    createDiv(
      'legend',
      createSpan('', `${pluralize(loadedTokens, 'token')} loaded in ${pluralize(hits, 'hit')}`),
      declinedLoads > 0 && createLegendItem('warning', `${pluralize(declinedLoads, 'load')} skipped as too slow`),
      tier.failures > 0 && createLegendItem('lost', pluralize(tier.failures, 'failed call')),
      tier.corruptEntries > 0 &&
        createLegendItem('lost', pluralize(tier.corruptEntries, 'corrupt entry', 'corrupt entries')),
      tier.owedErasures > 0 && createLegendItem('lost', pluralize(tier.owedErasures, 'pending deletion')),
    ),
  );
}
