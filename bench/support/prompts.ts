import type { StreamingClient } from '../../src/tools/bench/client.ts';
import { createSeededTokens } from '../../src/tools/bench/seeded-random.ts';

/** Creates seeded token ids. Segments with a different `firstToken` share no prefix, so hit lengths are exact. */
export function createSegment(firstToken: number, tokenCount: number): number[] {
  return [firstToken, ...createSeededTokens(String(firstToken), tokenCount - 1)];
}

/** Returns the TTFT of `prompt`. Throws unless exactly `expectedCachedTokens` were served from the cache. */
export async function measureTtftMs(client: StreamingClient, prompt: readonly number[], expectedCachedTokens: number) {
  const { ttftMs, cachedTokens } = await client.complete({ prompt }, 1);
  if (cachedTokens !== expectedCachedTokens) {
    throw new Error(`Expected ${expectedCachedTokens} cached tokens, got ${cachedTokens}.`);
  }
  return ttftMs;
}
