import { createHash, timingSafeEqual } from 'node:crypto';
import type { FastifyRequest } from 'fastify';
import { ApiError } from './api-error.ts';

export interface TenantKey {
  readonly tenant: string;
  readonly key: string;
}

export interface AuthenticationKeys {
  /** Authentication is on if this is not empty. */
  readonly apiKeys?: readonly TenantKey[];
  readonly adminKey?: string;
}

/** Which callers may use a route. The default is `tenants`, so a route that omits it still requires a key. */
export type Audience = 'anyone' | 'tenants' | 'operator' | 'tenantsAndOperator';

declare module 'fastify' {
  interface FastifyContextConfig {
    audience?: Audience;
  }
  interface FastifyRequest {
    /** Determined only by the API key. Empty if authentication is off. */
    tenant: string;
    isOperator: boolean;
  }
}

export const KEY_HEADERS = ['x-api-key', 'x-goog-api-key', 'api-key'] as const;

/** Sets `tenant` and `isOperator`, or rejects the request before its body is read. */
export function createAuthenticationHook({ apiKeys = [], adminKey }: AuthenticationKeys) {
  const tenants = apiKeys.map(({ tenant, key }) => ({ tenant, digest: hashKey(key) }));
  const adminDigest = adminKey === undefined ? undefined : hashKey(adminKey);
  const hasTenants = tenants.length > 0;
  return async (request: FastifyRequest): Promise<void> => {
    const { audience = 'tenants' } = request.routeOptions.config;
    if (!hasTenants && !adminDigest) request.isOperator = true;
    if (audience === 'anyone' || request.isOperator) return;
    const credentialDigests = getCredentials(request).map(hashKey);
    // Digests have equal length and every key is compared, so timing reveals nothing about any key.
    const isPresented = (digest: Buffer) =>
      credentialDigests.filter((candidate) => timingSafeEqual(candidate, digest)).length > 0;
    const matchedTenants = new Set(tenants.filter(({ digest }) => isPresented(digest)).map(({ tenant }) => tenant));
    if (matchedTenants.size > 1)
      throw new ApiError('invalid_api_key', 'The request contains API keys of more than one tenant.');
    [request.tenant = ''] = matchedTenants;
    request.isOperator = adminDigest !== undefined && isPresented(adminDigest);
    if (audience !== 'operator' && (matchedTenants.size > 0 || !hasTenants)) return;
    if (audience !== 'tenants' && request.isOperator) return;
    if (matchedTenants.size > 0)
      throw new ApiError('forbidden', "This route requires the operator's key, REPRISE_ADMIN_KEY.");
    if (request.isOperator) throw new ApiError('forbidden', "This route requires a tenant's key, not the operator's.");
    const message =
      credentialDigests.length > 0 ? 'The API key is not valid.' : "Send an API key, as 'Authorization: Bearer KEY'.";
    throw new ApiError('invalid_api_key', message);
  };
}

/** Returns all of them, because some clients send a placeholder in one header and the key in another. */
function getCredentials({ headers, query }: FastifyRequest): string[] {
  const bearer = /^Bearer +(\S+)$/i.exec(headers.authorization ?? '')?.[1];
  const credentials = [bearer, ...KEY_HEADERS.map((name) => headers[name]), (query as { key?: unknown } | null)?.key];
  return credentials.filter((key) => typeof key === 'string');
}

function hashKey(key: string): Buffer {
  return createHash('sha256').update(key).digest();
}
