import Type, { type Static } from 'typebox';
import { Count, DateTime, nullable } from '../protocol/response-schema.ts';
import { stringEnum } from '../protocol/schema.ts';

export const LeaseJson = Type.Object({
  id: Type.String(),
  tenant: Type.String(),
  kind: stringEnum(['pin', 'named_cache', 'breakpoint']),
  tokens: Count,
  created_at: DateTime,
  /** Null for a pin. */
  expires_at: nullable(DateTime),
});
export type LeaseJson = Static<typeof LeaseJson>;

/** `GET /cache`. It contains no prompt text and no salt. */
export const CacheListing = Type.Object({
  tenants: Type.Array(
    Type.Object({
      tenant: Type.String(),
      cached_tokens: Count,
      leased_tokens: Count,
      /** Absent for a model without cache groups. */
      checkpoints: Type.Optional(Count),
    }),
  ),
  leases: Type.Array(LeaseJson),
  /** Leases in the data directory that this process could not restore. Absent if there are none. */
  dormant_leases: Type.Optional(Type.Array(LeaseJson)),
});
export type CacheListing = Static<typeof CacheListing>;

const WarmedPrompt = Type.Object({
  tenant: Type.String(),
  tokens: Count,
  /** The tokens that were cached before this request. */
  cached_tokens: Count,
  /** The id of the pin, if the prompt was pinned. */
  lease: Type.Optional(Type.String()),
});
export type WarmedPrompt = Static<typeof WarmedPrompt>;

export const WarmResponse = Type.Object({ prompts: Type.Array(WarmedPrompt) });
