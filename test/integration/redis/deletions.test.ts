import { cpSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { listPageKeys, sendCommand } from '../../../bench/support/redis-server.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { MAX_PREFIX_DELETIONS } from '../../../src/kv-cache/offload/deletion-log.ts';
import { startRedisForTest } from '../../support/redis-server.ts';
import { waitUntil } from '../../support/test-server.ts';
import { createPrompt, listPageFiles } from '../../support/tiers/tiered-engine.ts';
import {
  countCachedTokens,
  createNamedCache,
  DOCUMENT,
  FAKE_MODEL,
  getJson,
  listLeases,
  sendCompletion,
  setBreakpoint,
  startTieredServer,
} from '../../support/tiers/tiered-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const DELETIONS_KEY = 'reprise:sync:deletions';
const model = writeTinyCheckpoint('llama');
const DOCUMENT_TEXT = DOCUMENT.repeat(5);
const prompt = createPrompt(1, 100);

const startReplica = ({ url }, options) => startTieredServer(model, { ...FAKE_MODEL, remoteCacheUrl: url, ...options });
const deleteCache = async (server, { name }) => (await server.request('DELETE', `/v1beta/${name}`)).status;
const getRemoteStats = ({ engine }) => engine.getStats().tiers.at(-1);

test('once a deletion is acknowledged, replicas of any fingerprint have dropped that prefix and no other', async () => {
  const redis = await startRedisForTest();
  const runner = { device: 'cpu', threads: 1, kvTokens: 4096 };
  const peers = await Promise.all([
    startReplica(redis, { dataDirectory: createTempDirectory(), hostCacheBytes: 2 ** 24 }),
    startTieredServer(model, { remoteCacheUrl: redis.url, dataDirectory: createTempDirectory(), runner }),
  ]);
  const origin = await startReplica(redis);
  const cache = await createNamedCache(origin, '3600s', DOCUMENT_TEXT);
  for (const peer of peers) await Promise.all([countCachedTokens(peer, DOCUMENT_TEXT), sendCompletion(peer, prompt)]);

  expect(await deleteCache(origin, cache)).toBe(200);
  expect(await sendCommand(redis, 'HVALS', DELETIONS_KEY)).toContainEqual(expect.stringContaining('"digest"'));
  for (const peer of peers) {
    expect(await countCachedTokens(peer, DOCUMENT_TEXT)).toBe(0);
    expect((await sendCompletion(peer, prompt)).cachedTokens).toBe(99);
  }
  expect((await sendCompletion(origin, prompt)).cachedTokens).toBe(99);
});

test("a tenant's reset deletes its pins and named caches on every replica, and preserves other tenants'", async () => {
  const redis = await startRedisForTest();
  const apiKeys = ['ann', 'bob'].map((tenant) => ({ tenant, key: `key-${tenant}` }));
  const [origin, peer, other] = await Promise.all([
    startReplica(redis, { apiKeys }),
    startReplica(redis, { apiKeys }),
    startReplica(redis, { apiKeys: apiKeys.toReversed() }),
  ]);
  for (const server of [peer, other]) await server.postJson('/cache/pin', { prompt });
  const cache = await createNamedCache(peer, '3600s');

  expect((await origin.request('DELETE', '/cache')).status).toBe(200);
  expect(await listLeases(peer)).toEqual([]);
  expect((await peer.request('GET', `/v1beta/${cache.name}`)).status).toBe(403);
  expect((await sendCompletion(peer, prompt)).cachedTokens).toBe(0);
  expect(await listLeases(other)).toHaveLength(1);
  expect((await sendCompletion(other, prompt)).cachedTokens).toBe(99);
});

test("a reset of every tenant revokes other replicas' breakpoints, and preserves their pins and named caches", async () => {
  const redis = await startRedisForTest();
  const [origin, peer] = await Promise.all([startReplica(redis), startReplica(redis)]);
  await peer.postJson('/cache/pin', { prompt: createPrompt(2, 40) });
  const cache = await createNamedCache(peer, '3600s');
  const leases = await listLeases(peer);
  await Promise.all([setBreakpoint(peer), sendCompletion(peer, prompt)]);

  await origin.postJson('/reset_prefix_cache', {});
  expect(await listLeases(peer)).toEqual(leases);
  expect((await peer.request('GET', `/v1beta/${cache.name}`)).status).toBe(200);
  expect((await sendCompletion(peer, createPrompt(2, 40))).cachedTokens).toBe(39);
  expect((await sendCompletion(peer, prompt)).cachedTokens).toBe(0);
});

test('a replica that was down applies a reset once, even if Redis lost its data meanwhile', async () => {
  const redis = await startRedisForTest();
  const options = { dataDirectory: createTempDirectory() };
  const [origin, peer] = await Promise.all([startReplica(redis), startReplica(redis, options)]);
  await peer.postJson('/cache/pin', { prompt });
  await createNamedCache(peer, '3600s');
  await peer.close();
  await origin.request('DELETE', '/cache');
  await sendCommand(redis, 'FLUSHALL');
  await waitUntil(async () => expect(await sendCommand(redis, 'HLEN', DELETIONS_KEY)).toBe(2));

  const restarted = await startReplica(redis, options);
  await restarted.engine.flushTiers();
  expect(await getJson(restarted, '/cache')).toMatchObject({ tenants: [{ cached_tokens: 0 }], leases: [] });
  expect((await getJson(restarted, '/v1beta/cachedContents')).cachedContents).toEqual([]);
  expect(listPageFiles(options.dataDirectory)).toEqual([]);
  await restarted.postJson('/cache/pin', { prompt });
  await restarted.close();
  expect(await listLeases(await startReplica(redis, options))).toHaveLength(1);
});

test('a deletion during an outage is acknowledged only if it is on disk, and then survives a restart', async () => {
  const flags = ['--dir', createTempDirectory()];
  const redis = await startRedisForTest({ flags });
  const options = { dataDirectory: createTempDirectory() };
  const [durable, volatile] = await Promise.all([startReplica(redis, options), startReplica(redis)]);
  const otherDocument = `Another text. ${DOCUMENT_TEXT}`;
  const caches = [
    await createNamedCache(durable, '3600s', DOCUMENT_TEXT),
    await createNamedCache(volatile, '3600s', otherDocument),
  ];
  await sendCommand(redis, 'SAVE');
  await redis.stop();
  expect([await deleteCache(durable, caches[0]), await deleteCache(volatile, caches[1])]).toEqual([200, 500]);
  expect(getRemoteStats(durable).pendingDeleteCount).toBe(1);
  await durable.close();

  await startRedisForTest({ port: redis.port, flags });
  await waitUntil(() => expect(getRemoteStats(volatile).pendingDeleteCount).toBe(0));
  expect(await deleteCache(volatile, caches[1])).toBe(200);
  await startReplica(redis, options);
  expect(await listPageKeys(redis)).toEqual([]);
});

test('a disconnected replica writes nothing back, and keeps the pins created after the reset', async () => {
  const redis = await startRedisForTest();
  await sendCommand(redis, 'ACL', 'SETUSER', 'peer', 'on', '>secret', '~*', '+@all');
  const peerUrl = redis.url.replace('//', '//peer:secret@');
  const [origin, peer] = await Promise.all([startReplica(redis), startReplica({ url: peerUrl })]);
  await peer.postJson('/cache/pin', { prompt });
  await sendCommand(redis, 'ACL', 'SETUSER', 'peer', 'off');
  await sendCommand(redis, 'CLIENT', 'KILL', 'USER', 'peer');
  await origin.request('DELETE', '/cache');
  await peer.postJson('/cache/pin', { prompt: createPrompt(2, 40) });
  expect((await sendCompletion(peer, prompt)).cachedTokens).toBe(99);

  await sendCommand(redis, 'ACL', 'SETUSER', 'peer', 'on');
  await waitUntil(async () => expect((await listLeases(peer)).map(({ tokens }) => tokens)).toEqual([40]));
  await waitUntil(async () => expect((await listPageKeys(redis)).length).toBeGreaterThan(0));
  await peer.engine.flushTiers();
  expect((await sendCompletion(origin, prompt)).cachedTokens).toBe(0);
  expect((await sendCompletion(origin, createPrompt(2, 40))).cachedTokens).toBe(39);
});

test('deleted pages are removed again after Redis is restored from a snapshot', async () => {
  const flags = ['--dir', createTempDirectory()];
  const redis = await startRedisForTest({ flags });
  const server = await startReplica(redis);
  const cache = await createNamedCache(server, '3600s', DOCUMENT_TEXT);
  await sendCommand(redis, 'SAVE');
  expect(await deleteCache(server, cache)).toBe(200);
  await redis.stop();
  await startRedisForTest({ port: redis.port, flags });
  await waitUntil(async () => expect(await listPageKeys(redis)).toEqual([]));
});

test('a replica that missed more deletions than the log keeps drops its pages and keeps its pins', async () => {
  const redis = await startRedisForTest();
  const server = await startReplica(redis, { hostCacheBytes: 2 ** 24 });
  await server.postJson('/cache/pin', { prompt: createPrompt(2, 40) });
  await sendCompletion(server, prompt);
  const prefix = { scope: '["other",""]', tokenCount: 1, digest: '', ranges: [] };
  const fields = Array.from({ length: MAX_PREFIX_DELETIONS + 10 }, (_, index) => [
    `id${index}`,
    JSON.stringify({ id: `id${index}`, createdAtMs: index + 1, tenant: 'other', prefix }),
  ]);
  await sendCommand(redis, 'HSET', DELETIONS_KEY, ...fields.flat(), 'damaged', '{', 'version', 'new');
  await waitUntil(async () => expect((await getJson(server, '/cache')).tenants[0].cached_tokens).toBe(40));
  await server.request('DELETE', `/v1beta/${(await createNamedCache(server, '60s')).name}`);
  await waitUntil(async () => expect(await sendCommand(redis, 'HLEN', DELETIONS_KEY)).toBe(MAX_PREFIX_DELETIONS + 2));
  expect(await listLeases(server)).toHaveLength(1);
});

test('pages and records in format 1 hit, keep their leases on joining a fleet, and can be deleted', async () => {
  const fixture = resolvePackagePath('test/fixtures/tiers/format-1');
  const { cache, leases } = JSON.parse(readFileSync(join(fixture, 'expected.json')));
  const [redis, dataDirectory] = [await startRedisForTest(), createTempDirectory()];
  const peer = await startReplica(redis);
  await peer.request('DELETE', '/cache');
  cpSync(join(fixture, 'data'), dataDirectory, { recursive: true });
  for (const key of readdirSync(join(dataDirectory, 'pages'))) {
    await sendCommand(redis, 'SET', `reprise:${key}`, readFileSync(join(dataDirectory, 'pages', key)));
  }
  expect((await sendCompletion(peer, createPrompt(1, 40))).cachedTokens).toBe(39);
  expect(await countCachedTokens(peer, DOCUMENT)).toBeGreaterThan(64);

  const upgraded = await startReplica(redis, { dataDirectory });
  expect(await listLeases(upgraded)).toEqual(leases);
  expect(await deleteCache(upgraded, cache)).toBe(200);
  expect(await countCachedTokens(peer, DOCUMENT)).toBeLessThan(16);
});
