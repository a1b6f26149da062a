import { createHash } from 'node:crypto';
import type { GenerationRequest } from '../../generation/generation.ts';
import { ApiError, createFieldError } from '../http/api-error.ts';
import type { AppState } from '../http/app-state.ts';
import type { WarmedPrompt } from './cache-schemas.ts';

export const PIN_ID_PREFIX = 'pin-';
/** Identifies the pins of `--warm`. They are recreated from the file at each start, never restored from records. */
export const FILE_PIN_ID_PREFIX = `${PIN_ID_PREFIX}file-`;

/** Returns the tenant `name`, or all tenants if `name` is undefined. */
export function resolveTenants(name: string | undefined, { tenants }: Pick<AppState, 'tenants'>): readonly string[] {
  if (name === undefined) return tenants;
  if (!tenants.includes(name)) throw createFieldError('tenant', 'must name a tenant that has an API key');
  return [name];
}

/** Prefills each tenant's prompts one at a time, so that the queue never fills. Pins them if `pinIdPrefix` is set. */
export async function warmPrompts(
  { model, engine }: Pick<AppState, 'model' | 'engine'>,
  { prompts, cacheScope = '', namedCacheId }: GenerationRequest,
  { tenants, pinIdPrefix, signal }: { tenants: readonly string[]; pinIdPrefix?: string; signal?: AbortSignal },
): Promise<WarmedPrompt[]> {
  if (namedCacheId) throw new ApiError('invalid_request', 'A request that uses a named cache cannot be warmed.');
  const warmed: WarmedPrompt[] = [];
  for (const tenant of tenants) {
    for (const prompt of prompts) {
      const { promptTokenIds, checkpointPositions, leasedPositions } = await model.encodePreloadedPrompt(prompt, {
        tenant,
        cacheScope,
      });
      if (promptTokenIds.length === 0) throw createFieldError('prompt', 'must not be empty');
      const name = pinIdPrefix && pinIdPrefix + computePinName(cacheScope, promptTokenIds);
      const leases = name
        ? [{ name, tokenCount: promptTokenIds.length, ttlMs: Infinity, checkpointPositions: leasedPositions }]
        : [];
      // Commands run in order, so the prefill need not wait for the result.
      const wasPinnedPromise = name && engine.hasLease(tenant, name).catch(() => true);
      const cachedTokens = await model
        .prefill({ promptTokenIds, tenant, cacheScope, leases, checkpointPositions }, signal)
        .catch(async (error) => {
          // Release a partial pin. A complete one may belong to an earlier request.
          const pin = (await engine.listLeases(tenant)).find(({ id }) => id === name);
          if (pin && pin.tokenCount < promptTokenIds.length) await engine.releaseLease(tenant, pin.id);
          throw error;
        });
      // The pins of `--warm` are not persisted.
      if (name && pinIdPrefix !== FILE_PIN_ID_PREFIX) {
        await engine.persistLease(tenant, name).catch(async (error) => {
          if (!(await wasPinnedPromise)) await engine.releaseLease(tenant, name).catch(() => {});
          throw error;
        });
      }
      warmed.push({ tenant, tokens: promptTokenIds.length, cached_tokens: cachedTokens, lease: name });
    }
  }
  return warmed;
}

/** Derived from the content, so that pinning a prompt is idempotent. */
function computePinName(cacheScope: string, tokens: Int32Array): string {
  return createHash('sha256').update(JSON.stringify(cacheScope)).update(tokens).digest('hex').slice(0, 24);
}
