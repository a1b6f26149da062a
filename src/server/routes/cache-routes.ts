import type { FastifyRequest } from 'fastify';
import Type from 'typebox';
import { quoteValue } from '../../common/errors.ts';
import { mapInSlices } from '../../common/threads/time-slices.ts';
import type { LeaseInfo } from '../../engine/engine.ts';
import { compactRequest } from '../../generation/compact-request.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import { ApiError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { type RouteBodyReader, readBody } from '../http/read-body.ts';
import { createDisconnectSignal, sendJsonWithKeepAlive } from '../http/send-response.ts';
import { getReaderOptions, type ReaderOptions } from '../protocol/dialect.ts';
import { SuccessResponse } from '../protocol/response-schema.ts';
import { readSavedRequests } from '../protocol/saved-requests.ts';
import { AnyArray, AnyObject, typeUnion } from '../protocol/schema.ts';
import { CacheListing, type LeaseJson, type WarmedPrompt, WarmResponse } from './cache-schemas.ts';
import { PIN_ID_PREFIX, resolveTenants, warmPrompts } from './warming.ts';

const config = { audience: 'tenantsAndOperator' } as const;
const querystring = Type.Object({ tenant: Type.Optional(Type.String()) });

const WarmBody = typeUnion(AnyObject, AnyArray);

export const WARM_READER: RouteBodyReader<typeof WarmBody, GenerationRequest[], ReaderOptions> = {
  name: 'warm',
  schema: WarmBody,
  read: (body, options) => readSavedRequests(body, options).map(({ request }) => request),
  compact: (requests, vocabularySize) =>
    requests.map(({ prompts, tenant, cacheScope, namedCacheId }) =>
      compactRequest({ prompts, tenant, cacheScope, namedCacheId }, vocabularySize),
    ),
};

/** A tenant can read and modify only its own entries. The operator acts on the `tenant` given, or on all tenants. */
export function addCacheRoutes(app: App, appState: AppState): void {
  const { engine, model, keepAliveMs } = appState;
  function getAuthorizedTenants(
    { tenant, isOperator }: FastifyRequest,
    requestedTenant: string | undefined,
  ): readonly string[] {
    if (isOperator) return resolveTenants(requestedTenant, appState);
    if (requestedTenant !== undefined && requestedTenant !== tenant)
      throw new ApiError('forbidden', "Only the operator may set 'tenant' to another tenant.");
    return [tenant];
  }

  /** For the operator, also includes tenants that have records in the data directory but no API key in this process. */
  async function getStoredTenants(
    request: FastifyRequest,
    requestedTenant: string | undefined,
  ): Promise<readonly string[]> {
    if (!request.isOperator) return getAuthorizedTenants(request, requestedTenant);
    const dormantLeaseTenants = (await engine.listDormantLeases()).map(({ tenant }) => tenant);
    const tenants = new Set([...appState.tenants, ...dormantLeaseTenants, ...model.namedCaches.listTenants()]);
    return resolveTenants(requestedTenant, { tenants: [...tenants] });
  }

  const listSchema = { summary: 'List cached tokens and leases', querystring, response: { 200: CacheListing } };
  app.get('/cache', { config, schema: listSchema }, async (request) =>
    listCache(appState, await getStoredTenants(request, request.query.tenant)),
  );
  for (const [action, summary] of Object.entries({ warm: 'Prefill prompts', pin: 'Prefill and pin prompts' })) {
    const schema = { summary, querystring, body: WarmBody, response: { 200: WarmResponse } };
    app.post(`/cache/${action}`, { config, schema }, async (request, reply) => {
      const options = {
        pinIdPrefix: action === 'pin' ? PIN_ID_PREFIX : undefined,
        signal: createDisconnectSignal(reply),
      };
      const { value } = await readBody(request, appState, WARM_READER, getReaderOptions(appState));
      const jobs = await mapInSlices(value, (savedRequest) => ({
        savedRequest,
        tenants: getAuthorizedTenants(request, savedRequest.tenant ?? request.query.tenant),
      }));
      async function warmAll() {
        const prompts: WarmedPrompt[] = [];
        for (const { savedRequest, tenants } of jobs)
          prompts.push(...(await warmPrompts(appState, savedRequest, { ...options, tenants })));
        return { prompts };
      }
      await sendJsonWithKeepAlive(reply, warmAll(), keepAliveMs);
    });
  }
  const response = { 200: SuccessResponse };
  const schema = {
    summary: 'Delete a lease or a pin',
    querystring,
    params: Type.Object({ id: Type.String() }),
    response,
  };
  app.delete('/cache/leases/:id', { config, schema }, async (request) => {
    const { id } = request.params;
    const deleteLease = async (tenant: string) =>
      (await model.namedCaches.delete(tenant, id)) || engine.releaseLease(tenant, id);
    const results = await Promise.all((await getStoredTenants(request, request.query.tenant)).map(deleteLease));
    if (!results.includes(true)) throw new ApiError('not_found', `No lease has the id ${quoteValue(id)}.`);
    return { success: true } as const;
  });
  const resetSchema = { summary: 'Delete cached prefixes and leases', querystring, response };
  app.delete('/cache', { config, schema: resetSchema }, async (request) => {
    const requestedTenant = request.query.tenant;
    // A tenant that has no API key must be named explicitly: with authentication off, every caller is the operator.
    const tenants =
      requestedTenant === undefined
        ? getAuthorizedTenants(request, undefined)
        : await getStoredTenants(request, requestedTenant);
    for (const tenant of tenants) appState.responseCaches.reset(tenant);
    for (const tenant of tenants) await appState.explainer.reset(tenant);
    await Promise.all(tenants.map((tenant) => model.resetPrefixCache(tenant)));
    return { success: true } as const;
  });
}

async function listCache({ engine }: AppState, tenantNames: readonly string[]): Promise<CacheListing> {
  const tenantFilter = tenantNames.length === 1 ? tenantNames[0] : undefined;
  const [scopes, leases, dormantLeases] = await Promise.all([
    engine.listScopes(tenantFilter),
    engine.listLeases(tenantFilter),
    engine.listDormantLeases(tenantFilter),
  ]);
  const tenants = tenantNames.map((tenant) => {
    const tenantScopes = scopes.filter((scope) => scope.tenant === tenant);
    const sumField = (field: 'cachedTokens' | 'leasedTokens' | 'checkpointCount') =>
      tenantScopes.reduce((sum, scope) => sum + (scope[field] ?? 0), 0);
    const checkpoints = engine.limits.cacheGroups && sumField('checkpointCount');
    return { tenant, cached_tokens: sumField('cachedTokens'), leased_tokens: sumField('leasedTokens'), checkpoints };
  });
  return {
    tenants,
    leases: leases.map(formatLease),
    dormant_leases: dormantLeases.length > 0 ? dormantLeases.map(formatLease) : undefined,
  };
}

export function formatLease({ id, named, tenant, tokenCount, createdAtMs, expiresAtMs }: LeaseInfo): LeaseJson {
  return {
    id,
    tenant,
    kind: id.startsWith(PIN_ID_PREFIX) ? 'pin' : named ? 'named_cache' : 'breakpoint',
    tokens: tokenCount,
    created_at: new Date(createdAtMs).toISOString(),
    // `toJSON` returns null for the infinite expiry of a pin.
    expires_at: new Date(expiresAtMs).toJSON(),
  };
}
