import { randomUUID } from 'node:crypto';
import { convertPagesToTokens, describeCacheGroups } from '../../common/cache-groups.ts';
import { mapInSlices } from '../../common/threads/time-slices.ts';
import type { ResponseCacheLayer } from '../../generation/response-cache/settings.ts';
import type { TierStats } from '../../kv-cache/offload/tier.ts';
import type { TextPreview, TreeSegment } from '../../kv-cache/tree-snapshot.ts';
import type { App, AppState } from '../http/app-state.ts';
import { formatLease } from './cache-routes.ts';
import {
  CacheOverview,
  type EngineLoadJson,
  type TierStatsJson,
  TreeView,
  type TreeViewSegment,
} from './dashboard-schemas.ts';

const MAX_TREE_NODES = 400;
const MIN_REFRESH_MS = 1500;
/** Over 100 times the snapshot cost of one node, so polling uses under 1% of the engine thread. */
const REFRESH_MS_PER_NODE = 0.1;

const config = { audience: 'tenantsAndOperator' } as const;

/** The routes that the dashboard polls. `tenant` is empty for the operator, and when authentication is off. */
export function addDashboardDataRoutes(app: App, appState: AppState): void {
  const overviewSchema = {
    summary: 'Report the pool, the tiers and the response caches',
    response: { 200: CacheOverview },
  };
  const instanceId = randomUUID();
  app.get('/cache/overview', { config, schema: overviewSchema }, async ({ tenant }) =>
    getOverview(tenant, instanceId, appState),
  );

  // All dashboards of a tenant share one tree traversal per `refreshMs`.
  const entriesByTenant = new Map<string, { view: Promise<TreeView>; deletionCount: number }>();
  const treeSchema = { summary: 'List the largest tree nodes, prefixes and leases', response: { 200: TreeView } };
  app.get('/cache/tree', { config, schema: treeSchema }, ({ tenant }) => {
    const deletionCount = appState.engine.getDeletionCount(tenant || undefined);
    if (entriesByTenant.get(tenant)?.deletionCount !== deletionCount) {
      const view = getTreeView(tenant, appState);
      const invalidate = () => entriesByTenant.get(tenant)?.view === view && entriesByTenant.delete(tenant);
      entriesByTenant.set(tenant, { view, deletionCount });
      view.then(({ refreshMs }) => setTimeout(invalidate, refreshMs).unref(), invalidate);
    }
    return entriesByTenant.get(tenant)!.view;
  });
}

function getOverview(tenant: string, instanceId: string, appState: AppState): CacheOverview {
  const { model, engine, explainer, tenants, responseCaches } = appState;
  const lookups = (tenant ? [tenant] : tenants).map((name) => responseCaches.lookupsByTenant.get(name));
  const sumHits = (layer: ResponseCacheLayer) => lookups.reduce((sum, counts) => sum + (counts?.[layer].hit ?? 0), 0);
  return {
    model: model.name,
    tenant: tenants.includes(tenant) ? tenant : null,
    nowMs: model.now(),
    instanceId,
    deletionCount: engine.getDeletionCount(tenant || undefined),
    maxRetentionMs: explainer.config.maxRetentionMs,
    poolTokens: convertPagesToTokens(engine.limits, engine.limits.pageCount),
    pageSize: engine.limits.pageSize,
    cacheGroups: engine.limits.cacheGroups && describeCacheGroups(engine.limits.cacheGroups),
    load: tenant ? undefined : getLoad(engine),
    replays: { idempotency: sumHits('idempotency'), exact: sumHits('exact'), semantic: sumHits('semantic') },
  };
}

function getLoad(engine: AppState['engine']): EngineLoadJson {
  const { limits } = engine;
  const stats = engine.getStats();
  const { activePages: active, cachedPages: cached, checkpointPages: inCheckpoints, evictedCheckpoints } = stats;
  return {
    running: stats.runningSequences,
    waiting: stats.waitingSequences,
    activeTokens: convertPagesToTokens(limits, active),
    cachedTokens: convertPagesToTokens(limits, cached),
    evictedTokens: stats.evictedTokens,
    tiers: stats.tiers.map(formatTierStats),
    ...(limits.cacheGroups && {
      pages: { total: limits.pageCount, active, cached, inCheckpoints },
      evictedCheckpoints,
    }),
  };
}

function formatTierStats(stats: TierStats): TierStatsJson {
  return {
    name: stats.name,
    usedBytes: stats.usedBytes,
    capacityBytes: stats.capacityBytes,
    owedErasures: stats.pendingDeleteCount,
    hits: stats.hits,
    loadedTokens: stats.loadedTokens,
    savedBytes: stats.savedBytes,
    loadedBytes: stats.loadedBytes,
    failures: stats.failures,
    corruptEntries: stats.corruptEntries,
    declinedLoads: stats.declinedLoads,
  };
}

async function getTreeView(tenant: string, { engine, model }: AppState): Promise<TreeView> {
  const { nodes, segments, leases, ...totals } = await engine.snapshotTree(MAX_TREE_NODES, tenant || undefined);
  const decodePreview = ({ firstTokens, tenant: owner }: TextPreview) =>
    firstTokens && owner === tenant ? model.decodeRawText(Int32Array.from(firstTokens)) : undefined;
  const formatSegment = (segment: TreeSegment): TreeViewSegment => ({
    tenant: segment.tenant,
    start: segment.start,
    tokenCount: segment.tokenCount,
    reuseCount: segment.reuseCount,
    leased: segment.leased,
    text: decodePreview(segment),
  });
  return {
    ...totals,
    refreshMs: Math.max(MIN_REFRESH_MS, Math.round((totals.nodeCount + totals.leaseCount) * REFRESH_MS_PER_NODE)),
    nodes: await mapInSlices(nodes, (node) => ({
      id: node.id,
      parent: node.parent,
      ...formatSegment(node),
      childCount: node.childCount,
      subtreeTokens: node.subtreeTokens,
      checkpoints: node.checkpoints?.slice(),
    })),
    segments: await mapInSlices(segments, formatSegment),
    leases: await mapInSlices(leases, (lease) => ({ ...formatLease(lease), text: decodePreview(lease) })),
  };
}
