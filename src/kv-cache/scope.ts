/** The scope whose pages every other scope may read. `createScopeKey` never returns this key. */
export const PUBLIC_SCOPE = 'public';

export function createScopeKey(tenant: string, cacheScope: string): string {
  return JSON.stringify([tenant, cacheScope]);
}

/** `tenant` is undefined for `PUBLIC_SCOPE`. */
export function parseScope(key: string): { tenant: string | undefined; cacheScope: string } {
  const [tenant, cacheScope] = key === PUBLIC_SCOPE ? [undefined, ''] : (JSON.parse(key) as [string, string]);
  return { tenant, cacheScope };
}

/** Whether the scope belongs to `tenant` or, if that is undefined, to any tenant. False for `PUBLIC_SCOPE`. */
export function isTenantScope(key: string, tenant: string | undefined): boolean {
  // Faster than `parseScope`, for callers that filter every scope.
  return key !== PUBLIC_SCOPE && (tenant === undefined || key.startsWith(`[${JSON.stringify(tenant)},`));
}
