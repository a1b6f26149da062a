import Type, { type Static } from 'typebox';
import { Count, nullable } from '../protocol/response-schema.ts';
import { stringEnum } from '../protocol/schema.ts';
import { LeaseJson } from './cache-schemas.ts';

/** Counters run from start-up. */
const TierStatsJson = Type.Object({
  name: stringEnum(['host', 'disk', 'remote']),
  /** This and `capacityBytes` are absent for the remote tier, which other servers share. */
  usedBytes: Type.Optional(Count),
  capacityBytes: Type.Optional(Count),
  /** The JSON name of `TierStats.pendingDeleteCount`. */
  owedErasures: Count,
  hits: Count,
  loadedTokens: Count,
  savedBytes: Count,
  loadedBytes: Count,
  failures: Count,
  corruptEntries: Count,
  declinedLoads: Count,
});
export type TierStatsJson = Static<typeof TierStatsJson>;

const EngineLoadJson = Type.Object({
  running: Count,
  waiting: Count,
  /** This and `cachedTokens` count full pages, as shares of `poolTokens`. The rest of the pool is free. */
  activeTokens: Count,
  cachedTokens: Count,
  evictedTokens: Count,
  tiers: Type.Array(TierStatsJson),
  /** Only with cache groups, whose pages do not all hold tokens. Checkpoints' pages are active or cached. */
  pages: Type.Optional(Type.Object({ total: Count, active: Count, cached: Count, inCheckpoints: Count })),
  evictedCheckpoints: Type.Optional(Count),
});
export type EngineLoadJson = Static<typeof EngineLoadJson>;

/** `GET /cache/overview`. It needs no call to the engine thread. */
export const CacheOverview = Type.Object({
  model: Type.String(),
  /** Empty if authentication is off. Null for the operator. */
  tenant: nullable(Type.String()),
  /** The server's Unix time. */
  nowMs: Type.Number(),
  /** A random id, which changes when the server restarts. */
  instanceId: Type.String(),
  /** Increases when the caller's prompts are deleted. A client must then discard the text that it has read. */
  deletionCount: Count,
  /** Absent without `--max-retention`. */
  maxRetentionMs: Type.Optional(Type.Number()),
  poolTokens: Count,
  pageSize: Count,
  /** A description of the model's cache groups. Absent if every layer has full attention. */
  cacheGroups: Type.Optional(Type.String()),
  /** Absent for an authenticated tenant, because it reveals other tenants' activity. */
  load: Type.Optional(EngineLoadJson),
  /** Response cache hits by layer. */
  replays: Type.Object({ idempotency: Count, exact: Count, semantic: Count }),
});
export type CacheOverview = Static<typeof CacheOverview>;

/** The first tokens, decoded. Present only for the caller's own unsalted prompts. */
const PreviewText = Type.Optional(Type.String());

/** A path without branches. `reuseCount` and `leased` are those of its first token. */
const TreeViewSegment = Type.Object({
  /** Absent for a public prefix. */
  tenant: Type.Optional(Type.String()),
  start: Count,
  tokenCount: Count,
  reuseCount: Count,
  leased: Type.Boolean(),
  text: PreviewText,
});
export type TreeViewSegment = Static<typeof TreeViewSegment>;

const TreeViewNode = Type.Object({
  /** The same in every response. */
  id: Count,
  /** An index into `nodes`. */
  parent: Type.Optional(Count),
  ...TreeViewSegment.properties,
  childCount: Count,
  subtreeTokens: Count,
  /** The positions of the node's checkpoints. Absent if it has none. */
  checkpoints: Type.Optional(Type.Array(Count)),
});
export type TreeViewNode = Static<typeof TreeViewNode>;

const TreeViewLease = Type.Object({ ...LeaseJson.properties, text: PreviewText });
export type TreeViewLease = Static<typeof TreeViewLease>;

/** `GET /cache/tree`. The counts and totals include what the lists omit. */
export const TreeView = Type.Object({
  nodeCount: Count,
  /** The number of nodes without a parent. */
  topLevelCount: Count,
  segmentCount: Count,
  leaseCount: Count,
  cachedTokens: Count,
  leasedTokens: Count,
  /** Absent for a model without cache groups. */
  checkpointCount: Type.Optional(Count),
  /** How long the server caches this response, unless prompts are deleted. */
  refreshMs: Count,
  /** The largest, the most leased and the most reused subtrees, in descending order of `subtreeTokens`. */
  nodes: Type.Array(TreeViewNode),
  /** The longest segments, in descending order. */
  segments: Type.Array(TreeViewSegment),
  /** Pins and named caches, then breakpoints, each in descending order of `tokens`. */
  leases: Type.Array(TreeViewLease),
});
export type TreeView = Static<typeof TreeView>;
