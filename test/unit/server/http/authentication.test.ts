import { Readable } from 'node:stream';
import { request } from 'undici';
import { describe, expect, it } from 'vitest';
import { listen } from '../../../../src/server/listener.ts';
import { startServer } from '../../../../src/server/start-server.ts';
import { buildChatRequest, createTestClient, startTestServer, waitUntil } from '../../../support/test-server.ts';

const apiKeys = [
  { tenant: 'ann', key: 'key-ann' },
  { tenant: 'ann', key: 'key-ann-2' },
  { tenant: 'bob', key: 'key-bob' },
];
const server = await startTestServer({ scripted: true, apiKeys, adminKey: 'key-admin' });
const [ann, annSecondKey, bob, admin] = ['ann', 'ann-2', 'bob', 'admin'].map((name) =>
  createTestClient(server.url, `key-${name}`),
);
const getStatus = async (path, headers) => (await fetch(server.url + path, { headers })).status;

describe('an API key', () => {
  it.each([
    ['/cache', { authorization: 'bearer key-bob' }],
    ['/cache', { 'x-api-key': 'key-bob' }],
    ['/cache', { 'x-goog-api-key': 'key-bob' }],
    ['/cache', { 'api-key': 'key-bob' }],
    ['/cache?key=key-bob', {}],
    ['/cache', { authorization: 'Bearer placeholder', 'x-api-key': 'key-bob' }],
  ])('identifies its tenant on %s with %j', async (path, headers) => {
    expect((await (await fetch(server.url + path, { headers })).json()).tenants).toMatchObject([{ tenant: 'bob' }]);
  });

  it.each(['key-an', 'key-annn', 'KEY-ANN', 'ann:key-ann'])('is rejected, and not echoed, if it is %s', async (key) => {
    const error = await createTestClient(server.url, key)
      .client.models.list()
      .catch((rejection) => rejection);
    expect(error).toMatchObject({ status: 401, code: 'invalid_api_key', message: expect.not.stringContaining(key) });
  });

  it("is rejected together with another tenant's key", async () => {
    expect(await getStatus('/v1/models', { authorization: 'Bearer key-ann', 'x-api-key': 'key-bob' })).toBe(401);
  });

  it('is checked before the body has arrived', async () => {
    const body = new Readable({ read() {} });
    body.push('{"messages":');
    const headers = { 'content-type': 'application/json' };
    const response = await request(`${server.url}/v1/chat/completions`, { method: 'POST', headers, body });
    expect(response.statusCode).toBe(401);
    body.push(null);
    await response.body.dump();
  });

  it('is required on every route except those that only describe the server', async () => {
    const { paths } = await (await fetch(`${server.url}/openapi.json`)).json();
    const publicPaths = [];
    for (const [path, operations] of Object.entries({ ...paths, '/unknown': { get: {} } })) {
      for (const method of Object.keys(operations)) {
        const response = await fetch(server.url + path.replace(/\{.*?\}/g, 'x'), { method: method.toUpperCase() });
        if (!(await response.text()).includes('Send an API key')) publicPaths.push(path);
      }
    }
    expect(publicPaths.sort()).toEqual(['/api/hello', '/health', '/openapi.json']);
  });

  it.each([
    ['GET', '/metrics', [403, 200]],
    ['POST', '/reset_prefix_cache', [403, 200]],
    ['POST', '/flush_cache', [403, 200]],
    ['GET', '/cache?tenant=bob', [403, 200]],
    ['GET', '/v1/models', [200, 403]],
  ])('of a tenant and of the operator gets, for %s %s, %j', async (method, path, statuses) => {
    expect([(await ann.request(method, path)).status, (await admin.request(method, path)).status]).toEqual(statuses);
  });
});

describe('a tenant', () => {
  it.each([
    ['/v1/chat/completions', buildChatRequest('Secret')],
    ['/v1/responses', { input: 'Secret' }],
    ['/v1/completions', { prompt: 'Secret' }],
  ])("never reuses another's prefix on %s, even with its salt and name", async (path, fields) => {
    const body = { ...fields, cache_salt: path, tenant: 'ann', user: 'ann' };
    const hits = [];
    for (const caller of [ann, annSecondKey, bob]) {
      const { usage } = await caller.postJson(path, body);
      hits.push((usage.prompt_tokens_details ?? usage.input_tokens_details).cached_tokens > 0);
    }
    expect(hits).toEqual([false, true, false]);
  });

  it("computes its own prompt while another's same prompt is in flight", async () => {
    const manualServer = await startTestServer({ scripted: true, manual: true, apiKeys });
    const responses = ['key-ann', 'key-bob'].map((key) =>
      createTestClient(manualServer.url, key).postJson('/v1/completions', { prompt: 's'.repeat(300) }),
    );
    await waitUntil(() => expect(manualServer.submitted).toHaveLength(2));
    for (let step = 0; step < 50; step++) manualServer.engine.step();
    await Promise.all(responses);
    expect(manualServer.engine.getStats().computedTokens).toBe(600);
  });

  it("cannot distinguish another's stored response from a missing one", async () => {
    const { id, output } = await ann.client.responses.create({ input: 'Secret' });
    const sendAttempts = (responseId, itemId) =>
      Promise.all(
        [
          bob.request('GET', `/v1/responses/${responseId}`),
          bob.request('GET', `/v1/responses/${responseId}/input_items`),
          bob.request('DELETE', `/v1/responses/${responseId}`),
          bob.post('/v1/responses', { input: 'Hi', previous_response_id: responseId }),
          bob.post('/v1/responses', { input: [{ type: 'item_reference', id: itemId }] }),
        ].map(async (response) => (await response).json()),
      );
    expect(await sendAttempts(id, output[0].id)).toEqual(await sendAttempts('resp_none', 'msg_none'));
    expect((await annSecondKey.client.responses.retrieve(id)).id).toBe(id);
  });
});

describe('a server', () => {
  it('with tenants and no operator key has no operator', async () => {
    const { url } = await startTestServer({ apiKeys });
    expect((await createTestClient(url, 'key-ann').request('GET', '/metrics')).status).toBe(403);
    expect((await fetch(`${url}/metrics`)).status).toBe(401);
  });

  it("with only an operator key protects only the operator's routes", async () => {
    const adminOnlyServer = await startTestServer({ adminKey: 'key-admin' });
    expect([
      (await adminOnlyServer.request('GET', '/metrics')).status,
      (await adminOnlyServer.request('GET', '/v1/models')).status,
    ]).toEqual([401, 200]);
  });

  it.each([{}, { adminKey: 'key-admin' }, { apiKeys: [] }])('with %j rejects a non-loopback host', async (keys) => {
    await expect(startServer({ host: '0.0.0.0', port: 0, model: './none', ...keys })).rejects.toThrow(
      '--allow-unauthenticated',
    );
  });
});

describe('CORS', async () => {
  const origin = 'https://chat.example';
  const { url } = await startTestServer({ scripted: true, apiKeys, allowedOrigins: [origin] });
  const preflightHeaders = {
    origin,
    'access-control-request-method': 'DELETE',
    'access-control-request-headers': 'x-api-key',
  };
  async function sendRequest(target, method, headers, body) {
    const response = await request(target, { method, headers, body: JSON.stringify(body) });
    await response.body.dump();
    return {
      status: response.statusCode,
      allowedOrigin: response.headers['access-control-allow-origin'],
      ...response.headers,
    };
  }

  it('is off by default', async () => {
    const response = await sendRequest(`${server.url}/cache`, 'OPTIONS', {
      ...preflightHeaders,
      origin: 'http://localhost:3000',
    });
    expect(response.allowedOrigin).toBeUndefined();
  });

  it('responds to a preflight request without a key', async () => {
    expect(await sendRequest(`${url}/cache`, 'OPTIONS', preflightHeaders)).toMatchObject({
      status: 204,
      allowedOrigin: origin,
      'access-control-allow-methods': expect.stringContaining('DELETE'),
      'access-control-allow-headers': 'x-api-key',
    });
  });

  it.each([
    ['a body', {}, {}, 200, origin],
    ['a stream', {}, { stream: true }, 200, origin],
    ['an invalid request', {}, { temperature: 9 }, 400, origin],
    ['an invalid key', { 'x-api-key': 'other' }, {}, 401, origin],
    ['an unlisted origin', { origin: `${origin}:8443` }, {}, 403, undefined],
    ['an unlisted loopback origin', { origin: 'http://localhost:3000' }, {}, 200, undefined],
    ["a Host header with the origin's name", { host: 'chat.example' }, {}, 403, undefined],
  ])('handles %s', async (_, headers, fields, status, allowedOrigin) => {
    const allHeaders = { origin, 'content-type': 'application/json', 'x-api-key': 'key-ann', ...headers };
    const body = buildChatRequest('Hi', { max_tokens: 1, ...fields });
    expect(await sendRequest(`${url}/v1/chat/completions`, 'POST', allHeaders, body)).toMatchObject({
      status,
      allowedOrigin,
    });
  });

  it('lets a page read the 503 of a loading server', async () => {
    const listener = await listen('127.0.0.1', 0, undefined, [origin]);
    expect(await sendRequest(listener.url, 'OPTIONS', preflightHeaders)).toMatchObject({
      status: 204,
      allowedOrigin: origin,
    });
    expect(await sendRequest(listener.url, 'GET', { origin })).toMatchObject({ status: 503, allowedOrigin: origin });
    expect((await sendRequest(listener.url, 'GET', { origin: 'https://other.example' })).allowedOrigin).toBeUndefined();
    await listener.close(0);
  });
});
