// TTFT from the disk and Redis tiers, and the throughput cost of writing to them. Requires redis-server.
// node bench/tiers.ts [--rounds 3] [--prefix 4096] [--prompt 512] [--only ttft|saving]
import { mkdirSync, mkdtempSync, rmSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { resolvePackagePath } from '../src/common/package-path.ts';
import type { TierConfig } from '../src/kv-cache/offload/tier.ts';
import { startServer } from '../src/server/start-server.ts';
import { StreamingClient } from '../src/tools/bench/index.ts';
import { createArray } from './support/arrays.ts';
import { createSegment, measureTtftMs } from './support/prompts.ts';
import { startRedis } from './support/redis-server.ts';
import { ensureSyntheticModel } from './support/synthetic-model.ts';
import { computeMedian } from './support/timing.ts';

const { values: flags } = parseArgs({
  options: {
    rounds: { type: 'string', default: '3' },
    prefix: { type: 'string', default: '4096' },
    prompt: { type: 'string', default: '512' },
    only: { type: 'string' },
  },
});
const ROUND_COUNT = Number(flags.rounds);
const PREFIX_TOKENS = Number(flags.prefix);
const NEW_TOKENS = 32;
/** The prompts share no prefix, so every computed token is written to the tier. */
const WRITE_LOAD = { streamCount: 4, promptTokens: Number(flags.prompt), outputTokens: 32 };
const model = ensureSyntheticModel('SmolLM2-135M');

async function startTieredServer(tiers: TierConfig) {
  const server = await startServer({ model, port: 0, runner: { device: 'cpu', kvTokens: 8192 }, ...tiers });
  const client = new StreamingClient({ url: server.url, model: 'any' });
  await client.complete({ prompt: createSegment(999, 8) }, 2);
  return { engine: server.engine, client, close: () => client.close().then(() => server.close()) };
}

/** Starts a new server, so that cache hits can only come from `tiers`. */
async function measureMedianTtftMs(tiers: TierConfig, suffixId: number, expectedCachedTokens: number): Promise<number> {
  const server = await startTieredServer(tiers);
  const ttftsMs: number[] = [];
  for (let round = 0; round < ROUND_COUNT; round++) {
    const prompt = [...createSegment(1000 + round, PREFIX_TOKENS), ...createSegment(2000 + suffixId, NEW_TOKENS)];
    ttftsMs.push(await measureTtftMs(server.client, prompt, expectedCachedTokens));
    await server.engine.flushTiers();
  }
  await server.close();
  return computeMedian(ttftsMs);
}

/** Returns each server's time per round, including the final flush. Servers alternate, because machine speed drifts. */
async function measureWriteLoadMs(tierConfigs: readonly TierConfig[]): Promise<number[][]> {
  const { streamCount, promptTokens, outputTokens } = WRITE_LOAD;
  const servers = [];
  for (const tiers of tierConfigs) servers.push({ ...(await startTieredServer(tiers)), timesMs: [] as number[] });
  for (let round = 0; round < 2 * ROUND_COUNT + 1; round++) {
    const prompts = createArray(streamCount, (index) =>
      createSegment(3000 + round * streamCount + index, promptTokens),
    );
    for (const { client, engine, timesMs } of servers) {
      const startMs = performance.now();
      await Promise.all(prompts.map((prompt) => client.complete({ prompt }, outputTokens)));
      await engine.flushTiers();
      timesMs.push(performance.now() - startMs);
    }
  }
  for (const server of servers) await server.close();
  return servers.map(({ timesMs }) => timesMs);
}

// Not in the system's temporary directory, which may be a tmpfs.
mkdirSync(resolvePackagePath('build'), { recursive: true });
const diskTier = { dataDirectory: mkdtempSync(resolvePackagePath('build/tiers-')) };
const redis = await startRedis();
const remoteTier = { remoteCacheUrl: redis.url };

async function reportTtft(): Promise<void> {
  const coldMs = await measureMedianTtftMs({}, 0, 0);
  await measureMedianTtftMs({ ...diskTier, ...remoteTier }, 0, 0);
  console.log(`TTFT, ${PREFIX_TOKENS} + ${NEW_TOKENS} tokens: cold, with no tier, ${coldMs.toFixed(0)} ms`);
  for (const [name, tiers, target] of [
    ['from disk after a restart', diskTier, 10],
    ['from Redis on a second replica', remoteTier, 5],
  ] as const) {
    const ms = await measureMedianTtftMs(tiers, 1, PREFIX_TOKENS);
    console.log(`  ${name}: ${ms.toFixed(0)} ms, ${(coldMs / ms).toFixed(1)} times lower (target: ${target})`);
  }
}

async function reportWriteOverhead(): Promise<void> {
  const { streamCount, promptTokens, outputTokens } = WRITE_LOAD;
  const [baselineMs, ...tieredMs] = await measureWriteLoadMs([{}, diskTier, remoteTier]);
  console.log(`Throughput loss, ${streamCount} streams of ${promptTokens} input and ${outputTokens} output tokens:`);
  for (const [index, name] of ['disk', 'Redis on the same cores'].entries()) {
    const losses = tieredMs[index]!.map((ms, round) => 100 * (1 - baselineMs![round]! / ms));
    const range = `${Math.min(...losses).toFixed(1)} to ${Math.max(...losses).toFixed(1)} over ${losses.length} rounds`;
    console.log(`  writing to ${name}: ${computeMedian(losses).toFixed(1)}% (${range}; target: under 5%)`);
  }
}

try {
  console.log(`SmolLM2-135M's shape, bf16, medians of ${ROUND_COUNT} rounds`);
  if (flags.only !== 'saving') await reportTtft();
  if (flags.only !== 'ttft') await reportWriteOverhead();
} finally {
  await redis.stop();
  rmSync(diskTier.dataDirectory, { recursive: true });
}
