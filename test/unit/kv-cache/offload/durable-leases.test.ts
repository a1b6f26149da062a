import { cpSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import { FileRecordStore } from '../../../../src/common/storage/record-store.ts';
import { MAX_INLINE_ELEMENTS } from '../../../../src/server/http/read-body.ts';
import { waitUntil } from '../../../support/test-server.ts';
import { createPrompt } from '../../../support/tiers/tiered-engine.ts';
import {
  countCachedTokens,
  createNamedCache,
  DOCUMENT,
  FAKE_MODEL,
  generateWithNamedCache,
  getJson,
  listLeases,
  setBreakpoint,
  startTieredServer,
} from '../../../support/tiers/tiered-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const model = writeTinyCheckpoint('llama');
const apiKeys = [{ tenant: 'ann', key: 'key-ann' }];
const startWithDataDirectory = (dataDirectory, options) =>
  startTieredServer(model, { ...FAKE_MODEL, dataDirectory, ...options });
const listFiles = (dataDirectory, path) => readdirSync(join(dataDirectory, path));
const getStatus = async (server, method, path) => (await server.request(method, path)).status;

function setTtl({ url }, { name }, ttl) {
  const headers = { 'content-type': 'application/json' };
  return fetch(`${url}/v1beta/${name}`, { method: 'PATCH', headers, body: JSON.stringify({ ttl }) });
}

async function expectHit(server, cache) {
  const { usageMetadata } = await generateWithNamedCache(server, cache);
  expect(usageMetadata.cachedContentTokenCount).toBeGreaterThanOrEqual(cache.usageMetadata.totalTokenCount);
}

/** Makes every change to one kind of record fail, until the returned function is called. */
function breakRecords(dataDirectory, kind) {
  const path = join(dataDirectory, 'records', kind);
  renameSync(path, `${path}-saved`);
  writeFileSync(path, '');
  return () => {
    rmSync(path);
    renameSync(`${path}-saved`, path);
  };
}

function writeTemplate(header) {
  const path = join(createTempDirectory(), 'template.jinja');
  writeFileSync(
    path,
    `${header}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}`,
  );
  return path;
}

describe('dormant leases', () => {
  test('are restored after starts without their API key, with a smaller pool and with another vocabulary', async () => {
    const dataDirectory = createTempDirectory();
    const first = await startWithDataDirectory(dataDirectory, { apiKeys });
    await first.postJson('/cache/pin', { prompt: createPrompt(1, 200) });
    await setBreakpoint(first);
    const cache = await createNamedCache(first, '3600s');
    const leases = await listLeases(first);
    await first.close();

    const { runner } = FAKE_MODEL;
    for (const options of [
      {},
      { apiKeys, runner: { ...runner, pageCount: 4 }, diskCacheBytes: 4096 },
      { apiKeys, runner: { vocabularySize: runner.vocabularySize + 1 } },
    ]) {
      const other = await startWithDataDirectory(dataDirectory, options);
      const listing = await getJson(other, '/cache');
      expect([listing.leases, listing.dormant_leases.sort((a, b) => a.tokens - b.tokens)]).toEqual([[], leases]);
      await other.close();
    }
    const last = await startWithDataDirectory(dataDirectory, { apiKeys });
    expect([await listLeases(last), last.dormantLeaseCount]).toEqual([leases, 0]);
    await expectHit(last, cache);
  });

  test('can be renewed, expire on time, and are deleted with their KV', async () => {
    const dataDirectory = createTempDirectory();
    const first = await startWithDataDirectory(dataDirectory);
    const caches = [
      await createNamedCache(first, '3600s'),
      await createNamedCache(first, '3600s', 'Other words. '.repeat(9)),
    ];
    await first.postJson('/cache/pin', { prompt: createPrompt(1, 8) });
    await first.close();

    const server = await startWithDataDirectory(dataDirectory, { leaseShare: 0 });
    expect(server.dormantLeaseCount).toBe(3);
    await generateWithNamedCache(server, caches[0]);
    const pin = (await getJson(server, '/cache')).dormant_leases.find(({ kind }) => kind === 'pin');
    expect(await getStatus(server, 'DELETE', `/cache/leases/${pin.id}`)).toBe(200);
    expect(await getStatus(server, 'DELETE', `/v1beta/${caches[0].name}`)).toBe(200);
    expect((await setTtl(server, caches[1], '0.3s')).status).toBe(200);
    await waitUntil(() => expect(listFiles(dataDirectory, 'records/leases')).toEqual([]));
    expect(await getStatus(server, 'DELETE', `/v1beta/${caches[1].name}`)).toBe(403);
    expect([listFiles(dataDirectory, 'pages'), listFiles(dataDirectory, 'records/named-caches')]).toEqual([[], []]);
    expect(server.engine.getStats().cachedPages).toBe(0);
  });

  test("survive resets on a server without API keys, which delete only the default tenant's leases", async () => {
    const dataDirectory = createTempDirectory();
    const first = await startWithDataDirectory(dataDirectory, { apiKeys });
    await first.postJson('/cache/pin', { prompt: createPrompt(1, 20) });
    const cache = await createNamedCache(first, '3600s');
    const leases = await listLeases(first);
    await first.close();

    const keylessServer = await startWithDataDirectory(dataDirectory);
    await createNamedCache(keylessServer, '3600s');
    await keylessServer.postJson('/flush_cache', {});
    expect(listFiles(dataDirectory, 'records/named-caches')).toHaveLength(1);
    expect(await getStatus(keylessServer, 'DELETE', '/cache')).toBe(200);
    await keylessServer.close();
    const last = await startWithDataDirectory(dataDirectory, { apiKeys });
    expect(await listLeases(last)).toEqual(leases);
    await expectHit(last, cache);
  });

  test('keep the stored pages that they share with a deleted named cache', async () => {
    const dataDirectory = createTempDirectory();
    const first = await startWithDataDirectory(dataDirectory);
    const createCache = () => createNamedCache(first, '3600s', DOCUMENT.repeat(4));
    const [deleted, retained] = [await createCache(), await createCache()];
    await first.close();

    const server = await startWithDataDirectory(dataDirectory, { leaseShare: 0 });
    expect(await getStatus(server, 'DELETE', `/v1beta/${deleted.name}`)).toBe(200);
    expect(await countCachedTokens(server, DOCUMENT.repeat(4))).toBeGreaterThan(DOCUMENT.length * 3);
    expect(await getStatus(server, 'DELETE', `/v1beta/${retained.name}`)).toBe(200);
    expect(listFiles(dataDirectory, 'pages')).toEqual([]);
  });

  test('of a tenant without an API key are hidden from other tenants, and the operator can delete them', async () => {
    const dataDirectory = createTempDirectory();
    const first = await startWithDataDirectory(dataDirectory, { apiKeys });
    await createNamedCache(first, '3600s');
    await first.close();

    const server = await startWithDataDirectory(dataDirectory, {
      apiKeys: [{ tenant: 'bob', key: 'key-bob' }],
      adminKey: 'admin',
    });
    expect(await getStatus(server, 'DELETE', '/cache')).toBe(200);
    expect(await getStatus(server, 'DELETE', '/cache?tenant=ann')).toBe(403);
    expect(await getJson(server, '/cache')).not.toHaveProperty('dormant_leases');
    expect(listFiles(dataDirectory, 'records/leases')).toHaveLength(1);
    await fetch(`${server.url}/cache?tenant=ann`, { method: 'DELETE', headers: { authorization: 'Bearer admin' } });
    const paths = ['pages', 'records/leases', 'records/named-caches'];
    expect(paths.flatMap((path) => listFiles(dataDirectory, path))).toEqual([]);
  });
});

describe('a named cache', () => {
  test('hits after the template date changes, and is deleted under every template that it was used with', async () => {
    const dataDirectory = createTempDirectory();
    const chatTemplatePath = writeTemplate("{{ strftime_now('%d %b %Y %H:%M:%S') }}");
    const first = await startWithDataDirectory(dataDirectory, { chatTemplatePath });
    const cache = await createNamedCache(first, '3600s');
    await first.close();

    const nextDay = await startWithDataDirectory(dataDirectory, { chatTemplatePath, templateDate: '2031-05-06' });
    await expectHit(nextDay, cache);
    await nextDay.close();
    const otherTemplate = await startWithDataDirectory(dataDirectory, { chatTemplatePath: writeTemplate('Be brief.') });
    await generateWithNamedCache(otherTemplate, cache);
    await otherTemplate.close();

    const last = await startWithDataDirectory(dataDirectory, { chatTemplatePath });
    expect(await getStatus(last, 'DELETE', `/v1beta/${cache.name}`)).toBe(200);
    expect(listFiles(dataDirectory, 'pages')).toEqual([]);
  });

  test.each([0, MAX_INLINE_ELEMENTS])('keeps its tool schemas across a restart, with %i more values', async (count) => {
    const dataDirectory = createTempDirectory();
    const first = await startWithDataDirectory(dataDirectory);
    const schema = '{"properties":{"10":{"maximum":12345678901234567890},"2":{"default":1.0}}}';
    const tools = `[{"functionDeclarations":[{"name":"t","parametersJsonSchema":${schema}}]}]`;
    const body = `{"tools":${tools},"unknown":[${Array(count).fill(1)}]}`;
    const options = { method: 'POST', headers: { 'content-type': 'application/json' }, body };
    const cache = await (await fetch(`${first.url}/v1beta/cachedContents`, options)).json();
    await expectHit(first, cache);
    await first.close();
    await expectHit(await startWithDataDirectory(dataDirectory), cache);
  });

  test('in format 1, which stored each tool schema as {}, recovers the schemas from its lease', async () => {
    const dataDirectory = createTempDirectory();
    const first = await startWithDataDirectory(dataDirectory);
    const functionDeclarations = [
      { name: 'a.b', description: '"parameters": {', parametersJsonSchema: { properties: { '}': { const: '"}' } } } },
      { name: 'none' },
      { name: 'a', parameters: { type: 'OBJECT', properties: { city: { type: 'STRING' } } } },
    ];
    const cache = await first.postJson('/v1beta/cachedContents', { tools: [{ functionDeclarations }] });
    await first.close();
    const store = new FileRecordStore(join(dataDirectory, 'records', 'named-caches'));
    const [[id, { renderings, templateTime, ...record }]] = store.load();
    const tools = record.chat.tools.map(({ parametersJson, ...tool }) => ({
      ...tool,
      parameters: parametersJson && {},
    }));
    await store.put(id, { ...record, chat: { ...record.chat, tools } });

    await expectHit(await startWithDataDirectory(dataDirectory), cache);
    expect(store.load().get(id).chat).toEqual(record.chat);
  });

  test('still hits after the time that its template renders has changed, without a restart', async () => {
    const server = await startWithDataDirectory(undefined, {
      chatTemplatePath: writeTemplate("{{ strftime_now('%j %H:%M:%S') }}"),
    });
    vi.useFakeTimers({ toFake: ['Date'], now: Date.now() - 86_400_000 });
    onTestFinished(() => vi.useRealTimers());
    const cache = await createNamedCache(server, '604800s');
    vi.useRealTimers();
    await expectHit(server, cache);
    const renderPlainChat = () =>
      server.model.tokenize({ kind: 'chat', chat: { messages: [], generationPromptMode: 'none' } });
    const before = await renderPlainChat();
    await waitUntil(async () => expect(await renderPlainChat()).not.toEqual(before));
    await expectHit(server, cache);
  });

  test('in format 1 without a lease has its pages deleted by tokenizing its text', async () => {
    const fixture = resolvePackagePath('test/fixtures/tiers/format-1');
    const { cache } = JSON.parse(readFileSync(join(fixture, 'expected.json')));
    const dataDirectory = createTempDirectory();
    cpSync(join(fixture, 'data'), dataDirectory, { recursive: true });
    rmSync(join(dataDirectory, 'records', 'leases'), { recursive: true });
    const server = await startWithDataDirectory(dataDirectory);
    expect(await getStatus(server, 'DELETE', `/v1beta/${cache.name}`)).toBe(200);
    const { prompts } = await server.postJson('/cache/warm', { messages: [{ role: 'user', content: DOCUMENT }] });
    expect(prompts[0].cached_tokens).toBe(0);
  });
});

test.each(['leases', 'named-caches'])('no change is acknowledged while records/%s cannot be written', async (kind) => {
  const dataDirectory = createTempDirectory();
  const server = await startWithDataDirectory(dataDirectory);
  const pinBody = { prompt: createPrompt(1, 20) };
  const [{ lease: pinId }] = (await server.postJson('/cache/pin', pinBody)).prompts;
  const cache = await createNamedCache(server, '3600s');
  const listLeaseIds = async () => (await listLeases(server)).map(({ id }) => id);
  const leaseIds = await listLeaseIds();
  const restoreRecords = breakRecords(dataDirectory, kind);
  vi.spyOn(console, 'error').mockImplementation(() => {});
  onTestFinished(() => vi.restoreAllMocks());

  expect((await server.post('/v1beta/cachedContents', { contents: [{ parts: [{ text: 'New' }] }] })).status).toBe(500);
  expect((await setTtl(server, cache, '60s')).status).toBe(500);
  if (kind === 'leases') {
    for (const body of [pinBody, { prompt: createPrompt(2, 30) }])
      expect((await server.post('/cache/pin', body)).status).toBe(500);
  }
  expect(await listLeaseIds()).toEqual(leaseIds);
  expect((await getJson(server, '/v1beta/cachedContents')).cachedContents).toEqual([cache]);
  const paths = [`/v1beta/${cache.name}`, `/cache/leases/${pinId}`].slice(0, kind === 'leases' ? 2 : 1);
  for (const path of [...paths, ...paths, '/cache']) expect(await getStatus(server, 'DELETE', path), path).toBe(500);

  restoreRecords();
  expect(await getStatus(server, 'DELETE', '/cache')).toBe(200);
  expect(['leases', 'named-caches'].flatMap((name) => listFiles(dataDirectory, `records/${name}`))).toEqual([]);
});
