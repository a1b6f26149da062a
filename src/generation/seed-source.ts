import { createHash, randomInt } from 'node:crypto';

const SEED_LIMIT = 2 ** 47;

/** Returns the seed for a request of `tenant` that has none. */
export type SeedSource = (tenant?: string) => number;

/** With `serverSeed`, a tenant's nth seed is the same at every start, whatever other tenants send. */
export function createSeedSource(serverSeed?: number): SeedSource {
  if (serverSeed === undefined) return () => randomInt(SEED_LIMIT);
  const seedCounts = new Map<string, number>();
  return (tenant = '') => {
    const seedIndex = seedCounts.get(tenant) ?? 0;
    seedCounts.set(tenant, seedIndex + 1);
    return createHash('sha256').update(`${serverSeed}:${seedIndex}`).digest().readUIntBE(0, 6) % SEED_LIMIT;
  };
}
