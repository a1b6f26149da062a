import { describe, expect, it } from 'vitest';
import { createUserTurn, SDK_ADAPTERS } from '../../../support/sdk-adapters.ts';
import { buildChatRequest, createTestClient, waitUntil } from '../../../support/test-server.ts';
import { createUniqueText, startVendorServer } from '../../../support/vendor-server.ts';

const SDK_NAMES = Object.keys(SDK_ADAPTERS);
const model = 'gemini-2.5-flash';
const createBreakpointContent = (text) => [{ type: 'text', text, cache_control: { type: 'ephemeral' } }];
const POOL = { pageCount: 64, pageSize: 16, maxModelLength: 4096 };

describe.each(SDK_NAMES)('through %s', async (name) => {
  const server = await startVendorServer({ limits: POOL });
  const sendChat = (text, stream) =>
    SDK_ADAPTERS[name](server, { turns: [createUserTurn(text)], maxTokens: 2, stream });

  it.each([false, true])('usage matches the engine counters, cold and warm, with stream: %s', async (stream) => {
    await server.postJson('/reset_prefix_cache');
    const text = createUniqueText(200);
    const { input_tokens: count } = await server.postJson('/v1/messages/count_tokens', buildChatRequest(text));
    for (const cachedTokens of [0, count - 1]) {
      const before = server.engine.getStats().computedTokens;
      expect(await sendChat(text, stream)).toMatchObject({ promptTokens: count, cachedTokens });
      await server.waitUntilIdle();
      expect(server.engine.getStats().computedTokens - before).toBe(count - cachedTokens);
    }
  });

  it('a prompt that exceeds the unleased pages gets 400 with the reason, until the lease expires', async () => {
    const leased = createUniqueText(450);
    await server.postJson('/v1/messages', buildChatRequest(createBreakpointContent(leased), { max_tokens: 0 }));
    const text = createUniqueText(700);
    for (const stream of [false, true]) {
      await expect(sendChat(text, stream)).rejects.toMatchObject({
        status: 400,
        message: expect.stringContaining('because leases hold'),
      });
    }
    expect((await sendChat(leased + createUniqueText(400), true)).cachedTokens).toBeGreaterThan(450);
    server.advanceMinutes(5);
    expect((await sendChat(text, true)).promptTokens).toBeGreaterThan(700);
  });
});

describe('a named cache', async () => {
  const server = await startVendorServer();
  const { caches } = server.gemini3;
  const createCache = () => caches.create({ model, config: { contents: createUniqueText(100) } });

  it.each([
    ['POST', () => '/reset_prefix_cache'],
    ['DELETE', () => '/cache'],
    ['DELETE', (name) => name.replace('cachedContents', '/cache/leases')],
  ])('is deleted with its lease on %s, case %#', async (method, getPath) => {
    const { name } = await createCache();
    expect((await (await server.request('GET', '/cache')).json()).leases).toMatchObject([{ kind: 'named_cache' }]);
    expect((await server.request(method, getPath(name))).status).toBe(200);
    await expect(caches.get({ name })).rejects.toMatchObject({ status: 403 });
    expect(await server.engine.listLeases()).toEqual([]);
  });

  it('leaves no lease if its client disconnects during prefill', async () => {
    const manualServer = await startVendorServer({ manual: true, maxBatchTokens: 64 });
    const controller = new AbortController();
    const body = { contents: [{ parts: [{ text: createUniqueText(500) }] }] };
    const response = manualServer.post('/v1/cachedContents', body, controller.signal);
    await waitUntil(() => expect(manualServer.submitted).toHaveLength(1));
    manualServer.engine.step();
    expect(manualServer.engine.getStats().liveLeases).toBe(1);
    controller.abort();
    await expect(response).rejects.toThrow('This operation was aborted');
    await waitUntil(() => expect(manualServer.engine.kvCache.getStats().liveLeases).toBe(0));
    expect(manualServer.model.namedCaches.list('')).toEqual([]);
  });

  /** Creates a cache whose prefill takes two minutes. */
  async function createCacheWithSlowPrefill(expiry) {
    const manualServer = await startVendorServer({ manual: true, maxBatchTokens: 64 });
    const response = manualServer.post('/v1/cachedContents', {
      contents: [{ parts: [{ text: createUniqueText(500) }] }],
      ...expiry,
    });
    await waitUntil(() => expect(manualServer.submitted).toHaveLength(1));
    manualServer.engine.step();
    manualServer.advanceMinutes(2);
    const stepTimer = setInterval(() => manualServer.engine.step());
    try {
      return { body: await (await response).json(), leases: await manualServer.engine.listLeases() };
    } finally {
      clearInterval(stepTimer);
    }
  }

  it('has its full TTL after a prefill that took longer than the TTL', async () => {
    const { body, leases } = await createCacheWithSlowPrefill({ ttl: '60s' });
    expect(body).toMatchObject({ createTime: '2030-01-01T00:02:00.000Z', expireTime: '2030-01-01T00:03:00.000Z' });
    expect(leases).toMatchObject([{ expiresAtMs: Date.parse(body.expireTime) }]);
  });

  it('is rejected, and leaves no lease, if its expireTime passes during the prefill', async () => {
    const { body, leases } = await createCacheWithSlowPrefill({ expireTime: '2030-01-01T00:01:00Z' });
    expect(body.error.message).toContain('before it had been computed');
    expect(leases).toEqual([]);
  });

  it('is rejected with the reason when the prefix cache is off', async () => {
    const { gemini3 } = await startVendorServer({ prefixCache: false });
    await expect(gemini3.caches.create({ model, config: { contents: 'Text' } })).rejects.toThrow('prefix cache is off');
  });
});

it("does not reduce one tenant's lease quota when another exhausts its own", async () => {
  const apiKeys = ['ann', 'bob'].map((tenant) => ({ tenant, key: tenant }));
  const { url } = await startVendorServer({ apiKeys, limits: POOL, tenantLeaseShare: 0.2 });
  const hasWritten = [];
  for (const key of ['ann', 'ann', 'bob']) {
    const { usage } = await createTestClient(url, key).postJson(
      '/v1/messages',
      buildChatRequest(createBreakpointContent(createUniqueText(150)), { max_tokens: 0 }),
    );
    hasWritten.push(usage.cache_creation_input_tokens > 0);
  }
  expect(hasWritten).toEqual([true, false, true]);
});

describe('--usage vendor', () => {
  const buildRequest = () => buildChatRequest(createBreakpointContent(createUniqueText(1100)), { max_tokens: 1 });

  it('counts a write for each of several concurrent cold requests, and still prefills once', async () => {
    const server = await startVendorServer({ usage: 'vendor', manual: true });
    const request = buildRequest();
    const responses = Promise.all([1, 2, 3].map(() => server.postJson('/v1/messages', request)));
    await waitUntil(() => expect(server.submitted).toHaveLength(3));
    while (server.engine.core.hasWork) server.engine.step();
    expect((await responses).map(({ usage }) => usage.cache_creation_input_tokens)).toEqual([1106, 1106, 1106]);
    expect(server.engine.getStats().computedTokens).toBeLessThan(1200);
  });

  it('isolates tenants and salts, and clears entries on a reset', async () => {
    const apiKeys = ['ann', 'bob'].map((tenant) => ({ tenant, key: tenant }));
    const { url } = await startVendorServer({ usage: 'vendor', apiKeys });
    const [ann, bob] = [createTestClient(url, 'ann'), createTestClient(url, 'bob')];
    const request = buildRequest();
    const getReadTokens = async ({ postJson }, fields) =>
      (await postJson('/v1/messages', { ...request, ...fields })).usage.cache_read_input_tokens;
    expect([await getReadTokens(ann), await getReadTokens(bob), await getReadTokens(ann, { cache_salt: 's' })]).toEqual(
      [0, 0, 0],
    );
    await bob.request('DELETE', '/cache');
    expect([await getReadTokens(ann), await getReadTokens(bob)]).toEqual([1106, 0]);
  });
});
