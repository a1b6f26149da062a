import { describe, expect, test } from 'vitest';
import { listPageKeys, sendCommand } from '../../../bench/support/redis-server.ts';
import { RedisTier } from '../../../src/kv-cache/offload/redis-tier.ts';
import { startRedisForTest } from '../../support/redis-server.ts';
import { runServe } from '../../support/serve-process.ts';
import { waitUntil } from '../../support/test-server.ts';
import { testTierContract } from '../../support/tiers/tier-contract.ts';
import { createPrompt, startTieredEngine } from '../../support/tiers/tiered-engine.ts';
import { createNamedCache, sendCompletion, startTieredServer } from '../../support/tiers/tiered-server.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const directory = writeTinyCheckpoint('llama');
const prompt = createPrompt(1, 400);
const startReplica = ({ url }, runner) => startTieredEngine({ directory, ...runner }, { remoteCacheUrl: url });

describe('the remote tier', () => {
  testTierContract(async ({ retentionMs }) => {
    const tier = new RedisTier((await startRedisForTest()).url, retentionMs);
    expect(await tier.getConnectionError()).toBeUndefined();
    return tier;
  });
});

test('one prefill gives a second replica a bit-identical hit, but not another tenant or dtype', async () => {
  const redis = await startRedisForTest();
  const [first, second, other] = await Promise.all([
    startReplica(redis),
    startReplica(redis),
    startReplica(redis, { dtype: 'f32' }),
  ]);
  await first.generate(prompt);
  expect((await second.generate(prompt, { tenant: 'other' })).cachedTokens).toBe(0);
  expect((await second.generate([...prompt.slice(0, 333), 300])).loadedTokens).toEqual({ remote: 333 });
  expect((await other.generate(prompt)).cachedTokens).toBe(0);

  for (const key of await listPageKeys(redis)) await sendCommand(redis, 'SETRANGE', key, '70', 'bad');
  expect((await second.generate(prompt)).cachedTokens).toBe(333);
  expect(second.getTierStats('remote').corruptEntries).toBeGreaterThan(0);
});

test.each(['qwen3_5', 'gemma4'])("a second replica of %s resumes from the first one's checkpoint", async (name) => {
  const redis = await startRedisForTest();
  const runner = { directory: writeTinyCheckpoint(name), kvTokens: 4096 };
  const [first, second] = await Promise.all([startReplica(redis, runner), startReplica(redis, runner)]);
  await first.generate(prompt, { leases: [{ name: 'doc', tokenCount: 333, ttlMs: Infinity }] });
  expect((await second.generate([...prompt.slice(0, 333), 300])).loadedTokens).toEqual({ remote: 333 });

  await first.engine.deleteLeaseAndPrefix('', 'doc');
  expect(await sendCommand(redis, 'KEYS', 'reprise:*-*')).toEqual([]);
  expect((await second.generate(prompt)).cachedTokens).toBe(0);
});

test('a server that hangs, crashes and restarts causes only cache misses', async () => {
  const redis = await startRedisForTest();
  const [first, second] = await Promise.all([startReplica(redis), startReplica(redis)]);
  await first.generate(prompt);
  redis.child.kill('SIGSTOP');
  expect((await second.generate(prompt)).cachedTokens).toBe(0);
  const interrupted = second.generate(createPrompt(2, 400));
  await redis.stop();
  await interrupted;
  await second.generate(createPrompt(3, 400));
  expect(second.getTierStats('remote').failures).toBeGreaterThan(1);

  await startRedisForTest({ port: redis.port });
  let seed = 4;
  await waitUntil(async () => {
    const tokens = createPrompt(seed++ % 256, 400);
    await first.generate(tokens);
    expect((await second.generate(tokens)).loadedTokens).toEqual({ remote: 399 });
  });
});

test('a full server causes only cache misses', async () => {
  const redis = await startRedisForTest({ flags: ['--maxmemory', '1'] });
  const [first, second] = await Promise.all([startReplica(redis), startReplica(redis)]);
  await first.generate(prompt);
  expect((await second.generate(prompt)).cachedTokens).toBe(0);
  expect(first.getTierStats('remote').failures).toBeGreaterThan(0);
});

test('keys expire within the retention limit, and a delete or reset preserves unrelated keys', async () => {
  const redis = await startRedisForTest();
  await sendCommand(redis, 'SET', 'unrelated', '1');
  const server = await startTieredServer(directory, { remoteCacheUrl: redis.url, maxRetentionMs: 600_000 });
  const cache = await createNamedCache(server, '3600s');
  const ttlsMs = await Promise.all((await listPageKeys(redis)).map((key) => sendCommand(redis, 'PTTL', key)));
  expect(ttlsMs.map((ms) => ms > 0 && ms <= 600_000)).toEqual([true, true]);
  const listKeys = async () => (await sendCommand(redis, 'KEYS', '*')).sort();
  const remainingKeys = ['reprise:sync:deletions', 'reprise:sync:replicas', 'unrelated'];
  await fetch(`${server.url}/v1beta/${cache.name}`, { method: 'DELETE' });
  expect(await listKeys()).toEqual(remainingKeys);
  await sendCompletion(server, prompt);
  await server.postJson('/reset_prefix_cache', {});
  expect(await listKeys()).toEqual(remainingKeys);
});

test.each([
  [':hunter2@', undefined],
  [':hunter3@', 'it rejected the user name or password in the URL'],
  ['', 'it requires a password, and the URL has none'],
])('the credentials "%s" are checked at start-up and never shown', async (credentials, expectedError) => {
  const isAccepted = expectedError === undefined;
  const { port } = await startRedisForTest({ flags: ['--requirepass', 'hunter2'] });
  const flags = [directory, '--port', '0', '--device', 'cpu', '--kv-tokens', '1024'];
  const serverProcess = runServe([...flags, '--remote-cache', `redis://${credentials}127.0.0.1:${port}`]);
  const server = await serverProcess.waitUntilReady();
  await sendCompletion(server, prompt);
  const metricName = `reprise_tier_${isAccepted ? 'saved_bytes' : 'failures'}_total{tier="remote"}`;
  await waitUntil(async () => expect((await server.readMetrics())[metricName]).toBeGreaterThan(0));
  const pages = await Promise.all(
    ['/metrics', '/cache/overview'].map(async (path) => (await server.request('GET', path)).text()),
  );
  serverProcess.child.kill('SIGTERM');
  const { status, stdout, stderr } = await serverProcess.exited;
  expect(status).toBe(0);
  expect(stdout).toContain(`Tier     remote, at 127.0.0.1:${port}`);
  expect(/The remote cache is unreachable \((.*?)\)/.exec(stdout)?.[1]).toBe(expectedError);
  expect([stdout, stderr, ...pages].join()).not.toContain('hunter');
});
