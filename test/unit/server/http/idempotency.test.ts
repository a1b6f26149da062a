import { beforeAll, expect, it, vi } from 'vitest';
import {
  API_KEYS,
  buildShortChatRequest,
  CHAT_PATH,
  postJson,
  ROUTES,
  sendRequest,
  stepUntil,
} from '../../../support/server/route-requests.ts';
import { startTestServer, waitUntil } from '../../../support/test-server.ts';

const clock = { ms: 1_800_000_000_000 };
const withKey = (key, options) => ({ 'idempotency-key': key, ...options });
let server;
beforeAll(async () => {
  server = await startTestServer({ apiKeys: API_KEYS, adminKey: 'admin-key', now: () => clock.ms });
});

it.each(ROUTES)('replays $name byte for byte', async ({ name, path, buildBody }) => {
  const request = [server, path, buildBody('Hi'), withKey(name)];
  const first = await sendRequest(...request);
  const submittedCount = server.submitted.length;
  const replay = await sendRequest(...request);
  expect(first).toMatchObject({ status: 200, layer: 'miss' });
  expect(replay).toMatchObject({ status: 200, layer: 'idempotency', text: first.text });
  expect(replay.headers.get('content-type')).toBe(first.headers.get('content-type'));
  expect(server.submitted).toHaveLength(submittedCount);

  const other = await sendRequest(server, path, buildBody('Bye'), withKey(name));
  expect(other).toMatchObject({ status: 400, text: expect.stringContaining('Idempotency-Key was used') });
});

it('rejects a key that is reused with another body, and keeps the first response', async () => {
  await sendRequest(server, CHAT_PATH, buildShortChatRequest('One'), withKey('reused'));
  for (const other of [buildShortChatRequest('Two'), buildShortChatRequest('One', { stream: true })]) {
    const { status, text } = await sendRequest(server, CHAT_PATH, other, withKey('reused'));
    expect([status, JSON.parse(text).error.param]).toEqual([400, 'Idempotency-Key']);
  }
  expect((await sendRequest(server, CHAT_PATH, buildShortChatRequest('One'), withKey('reused'))).layer).toBe(
    'idempotency',
  );
});

it.each(['', 'k'.repeat(256)])('rejects a key of invalid length, case %#', async (key) => {
  expect(await sendRequest(server, CHAT_PATH, buildShortChatRequest('Hi'), withKey(key))).toMatchObject({
    status: 400,
    layer: null,
  });
});

it('isolates tenants and salts', async () => {
  await sendRequest(server, CHAT_PATH, buildShortChatRequest('Hi'), withKey('own'));
  expect(
    (await sendRequest(server, CHAT_PATH, buildShortChatRequest('Hi'), withKey('own', { tenant: 'bob' }))).layer,
  ).toBe('miss');
  expect(
    (await sendRequest(server, CHAT_PATH, buildShortChatRequest('Hi', { cache_salt: 'x' }), withKey('own'))).layer,
  ).toBe('miss');
});

it('expires a response one hour after it completed, however often it is read', async () => {
  const layers = [];
  for (const minutes of [0, 59, 2]) {
    clock.ms += minutes * 60_000;
    layers.push((await sendRequest(server, CHAT_PATH, buildShortChatRequest('Hi'), withKey('expiring'))).layer);
  }
  expect(layers).toEqual(['miss', 'idempotency', 'miss']);
});

it("is cleared by a tenant's reset for that tenant, and by the operator's for all", async () => {
  const getLayers = () =>
    Promise.all(
      API_KEYS.map(
        async ({ tenant }) =>
          (await sendRequest(server, CHAT_PATH, buildShortChatRequest('Hi'), withKey('r', { tenant }))).layer,
      ),
    );
  await getLayers();
  await fetch(`${server.url}/cache`, { method: 'DELETE', headers: { authorization: 'Bearer ann-key' } });
  expect(await getLayers()).toEqual(['miss', 'idempotency']);
  await sendRequest(server, '/reset_prefix_cache', {}, { tenant: 'admin' });
  expect(await getLayers()).toEqual(['miss', 'miss']);
});

it.each([false, true])(
  'subscribes to an in-flight response whose first client disconnected (stream: %s)',
  async (stream) => {
    const manualServer = await startTestServer({ manual: true });
    const body = buildShortChatRequest('Hi', { stream, temperature: 0 });
    const controller = new AbortController();
    const first = sendRequest(manualServer, CHAT_PATH, body, withKey('k', { signal: controller.signal }));
    await stepUntil(manualServer, (stats) => stats.generatedTokens >= 3);
    controller.abort();
    await expect(first).rejects.toThrow('This operation was aborted');

    const retry = sendRequest(manualServer, CHAT_PATH, body, withKey('k'));
    const hitSeries = 'reprise_response_cache_lookups_total{tenant="",layer="idempotency",result="hit"}';
    await waitUntil(async () => expect((await manualServer.readMetrics())[hitSeries]).toBe(1));
    await stepUntil(manualServer, (stats) => stats.generatedTokens === 8);
    const { text, layer } = await retry;
    expect([layer, manualServer.submitted.length]).toEqual(['idempotency', 1]);
    expect(text).toMatch(stream ? /^data: .*"role":"assistant".*"length".*\[DONE\]\n\n$/s : /"completion_tokens":8/);
  },
);

it.each([false, true])('does not store a failed response (stream: %s)', async (stream) => {
  const errorSpy = vi.spyOn(console, 'error').mockImplementation(() => {});
  vi.spyOn(server.runner, 'submit').mockImplementationOnce(() => {
    throw new Error('injected failure');
  });
  const request = [server, CHAT_PATH, buildShortChatRequest('Hi', { stream }), withKey(`failing ${stream}`)];
  expect((await sendRequest(...request)).text).toContain('injected failure');
  errorSpy.mockRestore();
  expect(await sendRequest(...request)).toMatchObject({ layer: 'miss', text: expect.stringContaining('"length"') });
});

it('does not reserve the key of a rejected request', async () => {
  expect(
    (await sendRequest(server, CHAT_PATH, buildShortChatRequest('x'.repeat(100_000)), withKey('rejected'))).status,
  ).toBe(400);
  expect(await sendRequest(server, CHAT_PATH, buildShortChatRequest('Hi'), withKey('rejected'))).toMatchObject({
    status: 200,
    layer: 'miss',
  });
});

it('stays within its byte budget, and sends an oversized response without storing it', async () => {
  const smallServer = await startTestServer({ responseCacheBytes: 4096 });
  const getLayer = async (key) =>
    (await sendRequest(smallServer, CHAT_PATH, buildShortChatRequest('Hi'), withKey(key))).layer;
  for (const key of 'abcde') await getLayer(key);
  expect([await getLayer('e'), await getLayer('a')]).toEqual(['idempotency', 'miss']);
  for (const _attempt of [1, 2]) {
    const oversizedResponse = await sendRequest(
      smallServer,
      CHAT_PATH,
      buildShortChatRequest('Hi', { stream: true, max_tokens: 100 }),
      withKey('long'),
    );
    expect(oversizedResponse).toMatchObject({ layer: 'miss', text: expect.stringContaining('[DONE]') });
  }
  const bytes = (await smallServer.readMetrics())['reprise_response_cache_bytes{tenant=""}'];
  expect(bytes).toBeGreaterThan(0);
  expect(bytes).toBeLessThanOrEqual(4096);
});

it('cancels a response that has no client and exceeds the byte budget', async () => {
  const manualServer = await startTestServer({ manual: true, responseCacheBytes: 4096 });
  const response = await postJson(
    manualServer,
    CHAT_PATH,
    buildShortChatRequest('Hi', { stream: true, max_tokens: 400 }),
    withKey('k'),
  );
  await response.body.cancel();
  await stepUntil(manualServer, (stats) => stats.generatedTokens > 0 && stats.runningSequences === 0);
  expect(manualServer.engine.getStats().generatedTokens).toBeLessThan(100);
});
