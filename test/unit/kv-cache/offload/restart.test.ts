import { once } from 'node:events';
import { mkdirSync, readdirSync, statSync, watch, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { formatStartupSummary } from '../../../../src/cli/startup-summary.ts';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import { startServer } from '../../../../src/server/start-server.ts';
import { runProgram, runServe } from '../../../support/serve-process.ts';
import { waitUntil } from '../../../support/test-server.ts';
import { createPrompt } from '../../../support/tiers/tiered-engine.ts';
import {
  createNamedCache,
  createResponse,
  FAKE_MODEL,
  generateWithNamedCache,
  getJson,
  listLeases,
  sendCompletion,
  setBreakpoint,
  startTieredServer,
} from '../../../support/tiers/tiered-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const model = writeTinyCheckpoint('llama');
const FLAGS = [model, '--port', '0', '--device', 'cpu', '--threads', '1', '--kv-tokens', '4096'];
const spawnServer = (directory) => runServe([...FLAGS, '--data-dir', directory]);

function listDataFiles(directory) {
  const paths = readdirSync(directory, { recursive: true }).map((name) => join(directory, name));
  return paths.filter(
    (path) => statSync(path, { throwIfNoEntry: false })?.isFile() && !path.endsWith('reprise-format'),
  );
}

test('prefixes, leases, named caches and responses survive SIGKILL during a save, and SIGTERM flushes saves', async () => {
  const dataDirectory = join(createTempDirectory(), 'data');
  const [earlyPrompt, interruptedPrompt, lastPrompt] = [
    createPrompt(1, 300),
    createPrompt(2, 2000),
    createPrompt(3, 2000),
  ];
  const killedProcess = spawnServer(dataDirectory);
  const first = await killedProcess.waitUntilReady();
  expect(killedProcess.output.stdout).toContain(`Tier     disk, 0.0 KiB of 16.0 GiB used, in ${dataDirectory}`);
  const cold = await sendCompletion(first, earlyPrompt);
  const response = await createResponse(first);
  await setBreakpoint(first);
  await first.postJson('/cache/pin', { prompt: createPrompt(4, 200) });
  const cache = await createNamedCache(first, '3600s');
  const leases = await listLeases(first);
  expect(leases.map(({ kind }) => kind).sort()).toEqual(['breakpoint', 'named_cache', 'pin']);
  await expect(startServer({ model, port: 0, dataDirectory })).rejects.toThrow(/is in use by another server/);

  const watcher = watch(join(dataDirectory, 'pages'));
  sendCompletion(first, interruptedPrompt).catch(() => {});
  await once(watcher, 'change');
  killedProcess.child.kill('SIGKILL');
  watcher.close();
  await killedProcess.exited;

  const stoppedProcess = spawnServer(dataDirectory);
  const second = await stoppedProcess.waitUntilReady();
  expect(await listLeases(second)).toEqual(leases);
  expect(await getJson(second, `/v1/responses/${response.id}`)).toEqual(response);
  expect(await getJson(second, `/v1beta/${cache.name}`)).toEqual(cache);
  const { usageMetadata } = await generateWithNamedCache(second, cache);
  expect(usageMetadata.cachedContentTokenCount).toBeGreaterThanOrEqual(cache.usageMetadata.totalTokenCount);
  const afterKill = await sendCompletion(second, interruptedPrompt);
  expect(await second.readMetrics()).toMatchObject({ 'reprise_tier_corrupt_entries_total{tier="disk"}': 0 });
  const beforeStop = await sendCompletion(second, lastPrompt);
  stoppedProcess.child.kill('SIGTERM');
  expect((await stoppedProcess.exited).status).toBe(0);

  const third = await startTieredServer(model, { dataDirectory });
  expect(await sendCompletion(third, earlyPrompt)).toEqual({ ...cold, cachedTokens: 299 });
  expect(await sendCompletion(third, lastPrompt)).toEqual({ ...beforeStop, cachedTokens: 1999 });
  await third.engine.flushTiers();
  for (const path of [
    dataDirectory,
    ...readdirSync(dataDirectory, { recursive: true }).map((name) => join(dataDirectory, name)),
  ]) {
    expect(statSync(path).mode & 0o077, path).toBe(0);
  }
  await third.postJson('/reset_prefix_cache', {});
  expect(await sendCompletion(third, interruptedPrompt)).toEqual({ ...afterKill, cachedTokens: 0 });
});

test('a file size limit below any page or record fails only the requests that store a record', async () => {
  const dataDirectory = createTempDirectory();
  const command = [
    process.execPath,
    resolvePackagePath('src/cli/main.ts'),
    'serve',
    ...FLAGS,
    '--data-dir',
    dataDirectory,
  ];
  const server = await runProgram('sh', ['-c', 'ulimit -f 1 && exec "$@"', 'sh', ...command]).waitUntilReady();
  const cold = await sendCompletion(server, createPrompt(1, 300));
  const response = await server.post('/v1/responses', { input: 'Hi', max_output_tokens: 16 });
  expect([response.status, (await response.json()).error.code]).toEqual([500, 'storage_failed']);
  await waitUntil(async () => {
    expect((await server.readMetrics())['reprise_tier_failures_total{tier="disk"}']).toBeGreaterThan(3);
    expect(listDataFiles(dataDirectory)).toEqual([]);
  });
  expect(await sendCompletion(server, createPrompt(1, 300))).toEqual({ ...cold, cachedTokens: 299 });
});

test('a restart pins what the --warm file lists now, and keeps the pins made through the API', async () => {
  const warmPath = join(createTempDirectory(), 'prompts.json');
  const options = { ...FAKE_MODEL, dataDirectory: createTempDirectory(), warmPath };
  writeFileSync(warmPath, JSON.stringify([{ prompt: createPrompt(1, 20) }, { prompt: createPrompt(2, 30) }]));
  const first = await startTieredServer(model, options);
  await first.postJson('/cache/pin', { prompt: createPrompt(3, 40) });
  await first.close();

  writeFileSync(warmPath, JSON.stringify([{ prompt: createPrompt(2, 30) }, { prompt: createPrompt(4, 50) }]));
  const second = await startTieredServer(model, options);
  expect((await listLeases(second)).map(({ tokens }) => tokens)).toEqual([30, 40, 50]);
  expect(second.dormantLeaseCount).toBe(0);
  await second.engine.flushTiers();
  expect(listDataFiles(join(options.dataDirectory, 'records'))).toHaveLength(3);
});

test('start-up reports the number of dormant pins', async () => {
  const options = { ...FAKE_MODEL, dataDirectory: createTempDirectory() };
  const first = await startTieredServer(model, options);
  await first.postJson('/cache/pin', [{ prompt: createPrompt(1, 20) }, { prompt: createPrompt(2, 30) }]);
  await first.close();

  const optionsWithKeys = { ...options, apiKeys: [{ tenant: 'ann', key: 'key-ann' }] };
  const lines = await formatStartupSummary(await startTieredServer(model, optionsWithKeys), optionsWithKeys);
  expect(lines).toContainEqual(expect.stringMatching(/^Note +Kept 2 of the data directory's pins and leases dormant/));
});

test('deleting a named cache and a response, or resetting, leaves no file', async () => {
  const dataDirectory = createTempDirectory();
  const server = await startTieredServer(model, { ...FAKE_MODEL, dataDirectory, hostCacheBytes: 2 ** 24 });
  const cache = await createNamedCache(server, '3600s');
  await generateWithNamedCache(server, cache);
  const { load } = await getJson(server, '/cache/overview');
  expect(load.tiers).toMatchObject([
    { name: 'host', capacityBytes: 2 ** 24, usedBytes: 0 },
    { name: 'disk', failures: 0, owedErasures: 0 },
  ]);
  await fetch(`${server.url}/v1beta/${cache.name}`, { method: 'DELETE' });
  expect(listDataFiles(dataDirectory)).toEqual([]);
  expect(await server.readMetrics()).toMatchObject({
    'reprise_tier_used_bytes{tier="host"}': 0,
    'reprise_kv_pages{state="cached"}': 0,
  });

  await createNamedCache(server, '3600s');
  await setBreakpoint(server);
  await server.client.responses.delete((await createResponse(server)).id);
  await server.postJson('/reset_prefix_cache', {});
  expect(listDataFiles(dataDirectory)).toEqual([]);
});

test('a retention limit expires state from this process and an earlier one, in the pool and every tier', async () => {
  const options = { ...FAKE_MODEL, dataDirectory: createTempDirectory(), hostCacheBytes: 2 ** 24 };
  async function createAllState(server) {
    await server.postJson('/cache/pin', { prompt: createPrompt(4, 200) });
    return [await createNamedCache(server, '3600s'), await createResponse(server)];
  }
  const unlimitedServer = await startTieredServer(model, options);
  await createAllState(unlimitedServer);
  await unlimitedServer.close();

  const server = await startTieredServer(model, { ...options, maxRetentionMs: 1500 });
  const [cache, response] = await createAllState(server);
  expect(Date.parse(cache.expireTime) - Date.parse(cache.createTime)).toBeLessThanOrEqual(1500);
  await waitUntil(async () => {
    expect(listDataFiles(options.dataDirectory)).toEqual([]);
    expect(server.engine.getStats()).toMatchObject({
      cachedPages: 0,
      liveLeases: 0,
      tiers: [{ usedBytes: 0 }, { usedBytes: 0 }],
    });
  });
  expect((await server.request('GET', `/v1/responses/${response.id}`)).status).toBe(404);
});

test.each([
  [
    'in a later format',
    (directory) => writeFileSync(join(directory, 'reprise-format'), '3\n'),
    /has format version "3"; this release reads 1 and 2/,
  ],
  [
    "with another program's files",
    (directory) => mkdirSync(join(directory, 'pages')),
    /contains "pages", which Reprise did not create/,
  ],
])('a data directory %s is rejected and left unchanged', async (_, prepare, message) => {
  const dataDirectory = createTempDirectory();
  prepare(dataDirectory);
  await expect(startServer({ model, port: 0, dataDirectory })).rejects.toThrow(message);
  expect(readdirSync(dataDirectory)).toHaveLength(1);
});
