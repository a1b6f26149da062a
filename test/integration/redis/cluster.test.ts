import { afterAll, beforeAll, beforeEach, describe, expect, onTestFinished, test } from 'vitest';
import { listPageKeys, sendCommand } from '../../../bench/support/redis-server.ts';
import { RedisTier } from '../../../src/kv-cache/offload/redis-tier.ts';
import { startRedisCluster } from '../../support/redis-cluster.ts';
import { waitUntil } from '../../support/test-server.ts';
import { createBlocks, testTierContract } from '../../support/tiers/tier-contract.ts';
import { createPrompt } from '../../support/tiers/tiered-engine.ts';
import { FAKE_MODEL, sendCompletion, startTieredServer } from '../../support/tiers/tiered-server.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const model = writeTinyCheckpoint('llama');
const prompt = createPrompt(1, 400);
let cluster;

beforeAll(async () => {
  cluster = await startRedisCluster({ primaryCount: 3, emptyCount: 2, password: 'hunter2' });
});
beforeEach(() => Promise.all(cluster.nodes.map((node) => sendCommand(node, 'FLUSHALL'))));
afterAll(() => cluster.stop());

const startReplica = ({ url }) => startTieredServer(model, { ...FAKE_MODEL, remoteCacheUrl: url });

async function openTier({ url }, retentionMs) {
  const tier = new RedisTier(url, retentionMs);
  onTestFinished(() => tier.close());
  expect(await tier.getConnectionError()).toBeUndefined();
  return tier;
}

async function writeKeys(tier) {
  const keys = Array.from({ length: 30 }, (_, index) => `m-${index}`);
  for (const key of keys) await tier.write(key, createBlocks(1, 1));
  return keys;
}

describe('the remote tier on a cluster', () => {
  testTierContract(({ retentionMs }) => openTier(cluster.nodes[0], retentionMs));
});

test('a missing password is reported', async () => {
  const tier = new RedisTier(`redis://127.0.0.1:${cluster.nodes[0].port}`);
  onTestFinished(() => tier.close());
  expect(await tier.getConnectionError()).toBe('it requires a password, and the URL has none');
});

test('replicas configured with different nodes share pages and deletions', async () => {
  const { nodes } = cluster;
  const [first, second] = await Promise.all(nodes.slice(0, 2).map(startReplica));
  const cold = await sendCompletion(first, prompt);
  await first.engine.flushTiers();
  for (const node of nodes.slice(0, 3)) expect((await listPageKeys(node)).length).toBeGreaterThan(0);
  expect(await sendCompletion(second, prompt)).toEqual({ ...cold, cachedTokens: 399 });

  await first.postJson('/reset_prefix_cache', {});
  expect((await Promise.all(nodes.map(listPageKeys))).flat()).toEqual([]);
  expect((await sendCompletion(second, prompt)).cachedTokens).toBe(0);
  expect(first.engine.getStats().tiers[0]).toMatchObject({ failures: 0, pendingDeleteCount: 0 });
});

test('reads follow ASK and MOVED, and a scan finds a primary that is new to the client', async () => {
  const [source, target, , newPrimary] = cluster.nodes;
  const [reader, scanner] = [await openTier(source), await openTier(source)];
  const keys = await writeKeys(reader);
  const [firstKey, secondKey] = await listPageKeys(source);
  const expectRead = async () =>
    expect(await reader.read(firstKey.slice('reprise:'.length), createBlocks(1, 0))).toBe(4096);
  await cluster.moveSlot(firstKey, source, target, expectRead);
  await expectRead();
  expect(await sendCommand(source, 'INFO', 'errorstats')).toMatch(/errorstat_ASK.*errorstat_MOVED/s);

  await cluster.moveSlot(secondKey, source, newPrimary);
  expect((await scanner.listKeys('m-')).sort()).toEqual(keys.sort());
});

test('the tier works again after the node in its URL fails over', async () => {
  const { 0: primary, 4: standby } = cluster.nodes;
  await sendCommand(standby, 'CLUSTER', 'REPLICATE', primary.id);
  const tier = await openTier(primary);
  const keys = await writeKeys(tier);
  const expectedKeys = (await listPageKeys(primary)).sort();
  await waitUntil(async () => expect((await listPageKeys(standby)).sort()).toEqual(expectedKeys));
  await primary.stop();
  await waitUntil(async () => expect(await tier.touch(keys)).toEqual(keys.map(() => true)));
  expect(await tier.listKeys('m-')).toHaveLength(keys.length);
});
