import Type from 'typebox';
import {
  CACHE_REASONS,
  type CauseReport,
  type Explanation,
  type RecentRequests,
} from '../../observability/explain/explanation.ts';
import { bindSchema, Count } from '../protocol/response-schema.ts';
import { stringEnum } from '../protocol/schema.ts';

const DIVERGENCE_CAUSES = [
  'timestamp',
  'identifier',
  'whitespace',
  'reordered',
  'tools_changed',
  'history_edited',
  'dynamic_first',
  'template',
  'other',
] as const;

const SectionKind = stringEnum(['tools', 'system', 'history', 'lastTurn']);
const TokenCounts = Type.Object({ prompt: Count, reused: Count, written: Count, output: Count });
const Cost = Type.Object({ withCache: Type.Number(), withoutCache: Type.Number() }, { description: 'In US dollars' });

const Warning = Type.Object({
  kind: stringEnum([
    'retry_loop',
    'no_breakpoint',
    'under_minimum',
    'breakpoint_after_change',
    'writes_never_read',
    'cold_burst',
    'idle_named_cache',
  ]),
  fix: Type.String(),
});

const PromptLocation = Type.Union([
  Type.Object({ at: Type.Literal('tool'), tool: Count }),
  Type.Object({ at: Type.Literal('message'), message: Count, offset: Type.Optional(Count) }),
  Type.Object({ at: Type.Literal('end') }),
]);

const Divergence = Type.Object({
  cause: stringEnum(DIVERGENCE_CAUSES),
  token: Count,
  section: Type.Optional(SectionKind),
  place: Type.Optional(PromptLocation),
  excerpt: Type.Object({ shared: Type.String(), previous: Type.String(), current: Type.String() }),
});

export const ExplanationResponse = bindSchema<Explanation>()(
  Type.Object({
    id: Type.String(),
    sequence: Count,
    atMs: Type.Number(),
    tenant: Type.String(),
    feature: Type.String(),
    dialect: Type.String(),
    outcome: stringEnum(['completed', 'cancelled', 'failed']),
    reason: stringEnum([...CACHE_REASONS]),
    lostTokens: Count,
    comparedWith: Type.Optional(Type.String()),
    divergence: Type.Optional(Divergence),
    fix: Type.Optional(Type.String()),
    tokens: TokenCounts,
    missingCheckpointTokens: Type.Optional(Count),
    excerptExpiresAtMs: Type.Optional(Type.Number()),
    reusedByTier: Type.Record(Type.String(), Count),
    sections: Type.Array(Type.Object({ kind: SectionKind, tokens: Count, reused: Count })),
    time: Type.Object({
      tokenizeMs: Type.Number(),
      queueMs: Type.Number(),
      prefillMs: Type.Number(),
      decodeMs: Type.Number(),
      totalMs: Type.Number(),
      savedMs: Type.Number(),
    }),
    cost: Cost,
    warnings: Type.Array(Warning),
  }),
);

export const RecentRequestsResponse = bindSchema<RecentRequests>()(
  Type.Object({ requests: Type.Array(ExplanationResponse), latest: Count }),
);

export const CauseReportResponse = bindSchema<CauseReport>()(
  Type.Object({
    causes: Type.Array(
      Type.Object({
        cause: stringEnum([...DIVERGENCE_CAUSES, 'evicted', 'expired', 'missing_checkpoint', 'missing_logprobs']),
        requests: Count,
        lostTokens: Count,
        fix: Type.String(),
        example: Type.String(),
      }),
    ),
    warnings: Type.Array(Type.Object({ ...Warning.properties, requests: Count })),
    totals: Type.Object({
      requests: Count,
      byReason: Type.Object({
        hit: Count,
        first_seen: Count,
        diverged: Count,
        evicted: Count,
        expired: Count,
        missing_checkpoint: Count,
        missing_logprobs: Count,
      }),
      tokens: TokenCounts,
      lostTokens: Count,
      hitRate: Type.Number(),
      savedMs: Type.Number(),
    }),
    cost: Type.Object({ ...Cost.properties, withoutLosses: Type.Number() }),
  }),
);
