import { RequestError } from '../../common/errors.ts';
import type { StoredLease } from '../../kv-cache/offload/stored-leases.ts';
import type { EngineClient } from '../engine-client.ts';
import { runPrefill } from '../run-prefill.ts';

export type LeaseFilter = (lease: StoredLease) => boolean;

/**
 * Grants the stored `leases` again, with their original ids and expiry times. Their prefixes are loaded from the tiers
 * or recomputed. A lease stays dormant if it does not fit, has another `vocabularySize` or is excluded by `filter`.
 * Resolves to `leases`.
 */
export async function restoreLeases(
  engine: EngineClient,
  leases: readonly StoredLease[],
  filter: LeaseFilter,
): Promise<readonly StoredLease[]> {
  const restorable = leases.filter((lease) => filter(lease) && lease.vocabularySize === engine.limits.vocabularySize);
  // Longest first, because a longer prompt would hit a shorter lease and renew it.
  for (const lease of restorable.sort((first, second) => second.tokenCount - first.tokenCount)) {
    // The lease may have expired, or another replica may have deleted it.
    if (await engine.hasLease(lease.tenant, lease.id)) await restoreLease(engine, lease);
  }
  return leases;
}

async function restoreLease(engine: EngineClient, lease: StoredLease): Promise<void> {
  const { id, named, tenant, cacheScope, tokens, ttlMs, createdAtMs, expiresAtMs, checkpointPositions } = lease;
  const restored = { id, createdAtMs, expiresAtMs };
  const leases = [{ tokenCount: tokens.length, ttlMs, name: named ? id : undefined, restored, checkpointPositions }];
  try {
    await runPrefill(engine.submit.bind(engine), { promptTokenIds: tokens, tenant, cacheScope, leases });
  } catch (error) {
    if (!(error instanceof RequestError) || error.code === 'engine_failed') throw error;
  }
}
