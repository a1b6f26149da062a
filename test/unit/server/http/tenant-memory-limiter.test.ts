import { once } from 'node:events';
import { request } from 'node:http';
import { connect } from 'node:net';
import Fastify from 'fastify';
import { expect, onTestFinished, test } from 'vitest';
import { TenantMemoryLimiter } from '../../../../src/server/http/tenant-memory-limiter.ts';
import { waitUntil } from '../../../support/test-server.ts';

const BUDGET_BYTES = 2 ** 20;
/** Larger than the socket buffers. */
const LARGE_BYTES = 12 * 2 ** 20;

/** An app with the limiter. /wait responds once `resolvePending()` is called, and /large responds with `LARGE_BYTES`. */
async function startApp(stallTimeoutSeconds = 60, budgetBytes = BUDGET_BYTES) {
  const app = Fastify({ bodyLimit: 4 * budgetBytes, forceCloseConnections: true });
  onTestFinished(() => app.close());
  app.addHook('onRequest', async (incoming) => {
    incoming.tenant = incoming.headers.tenant ?? 'a';
  });
  new TenantMemoryLimiter({ tenantMemoryBytes: budgetBytes, stallTimeoutSeconds }).addHooks(app);
  app.setErrorHandler((error, _, reply) => reply.code(error.status ?? 500).send());
  const pendingResolvers = [];
  app.post('/wait', () => new Promise((resolve) => pendingResolvers.push(resolve)));
  app.post('/now', async () => 'ok');
  const largeText = 'x'.repeat(LARGE_BYTES);
  const method = ['GET', 'POST'];
  app.route({ method, url: '/large', handler: async () => Buffer.alloc(LARGE_BYTES) });
  app.route({ method, url: '/large-json', handler: async () => ({ largeText }) });
  app.get('/probe', { config: { audience: 'anyone' } }, async () => largeText);
  const url = await app.listen({ host: '127.0.0.1', port: 0 });
  function post(path, budgetFraction, headers) {
    const call = request(url + path, { method: 'POST', headers: { 'content-type': 'text/plain', ...headers } });
    return call.on('error', () => {}).end('x'.repeat(budgetFraction * budgetBytes));
  }
  const postAndGetStatus = async (...call) => (await once(post('/now', ...call), 'response'))[0].resume().statusCode;
  return {
    async openResponse(method, path, tenant = 'a') {
      const [response] = await once(request(url + path, { method, headers: { tenant } }).end(), 'response');
      return response.on('error', () => {});
    },
    port: app.server.address().port,
    post,
    postAndGetStatus,
    waitForPendingCount: (count) => waitUntil(() => expect(pendingResolvers).toHaveLength(count)),
    waitUntilReleased: () => waitUntil(async () => expect(await postAndGetStatus(0.85)).toBe(200)),
    resolvePending: () => pendingResolvers.map((resolve) => resolve('done')),
  };
}

test.each([{}, { 'transfer-encoding': 'chunked' }])(
  'only the tenant whose budget is exhausted is rejected, with %j',
  async (headers) => {
    const app = await startApp();
    app.post('/wait', 0.5, headers);
    await app.waitForPendingCount(1);
    expect(await app.postAndGetStatus(0.5, headers)).toBe(429);
    expect(await app.postAndGetStatus(0.5, { ...headers, tenant: 'b' })).toBe(200);
    app.resolvePending();
    await app.waitUntilReleased();
  },
);

test('a disconnect releases no memory until the handler has returned', async () => {
  const app = await startApp();
  const call = app.post('/wait', 0.5);
  await app.waitForPendingCount(1);
  await new Promise((resolve) => call.destroy().once('close', resolve));
  expect(await app.postAndGetStatus(0.5)).toBe(429);
  app.resolvePending();
  await app.waitUntilReleased();
});

test('a connection that closes with pipelined or partial requests releases all of their memory', async () => {
  const app = await startApp();
  const head = 'POST /wait HTTP/1.1\r\nhost: localhost\r\ncontent-type: text/plain\r\n';
  const socket = connect(app.port, '127.0.0.1');
  socket.write(`${`${head}content-length: 1\r\n\r\nx`.repeat(3)}${head}transfer-encoding: chunked\r\n\r\n9\r\nx`);
  await app.waitForPendingCount(3);
  socket.destroy();
  app.resolvePending();
  await app.waitUntilReleased();
});

test('the stall timeout drops an unread response, but not a request whose handler is still running', async () => {
  const app = await startApp(0.1, 1.25 * LARGE_BYTES);
  const pendingResponse = once(app.post('/wait', 0, { tenant: 'b' }), 'response');
  await app.waitForPendingCount(1);
  const [unreadResponse] = await once(app.post('/large', 0), 'response');
  await waitUntil(async () => expect(await app.postAndGetStatus(0.25)).toBe(200));
  await expect(unreadResponse.toArray()).rejects.toThrow('aborted');
  app.resolvePending();
  expect((await pendingResponse)[0].statusCode).toBe(200);
});

test.each([
  ['GET', '/large'],
  ['POST', '/large'],
  ['GET', '/large-json'],
  ['POST', '/large-json'],
])('an unread response to %s %s counts against its tenant until it is read or closed', async (method, path) => {
  const app = await startApp(60, 1.5 * LARGE_BYTES);
  const getStatus = async (...call) => (await app.openResponse(...call)).destroy().statusCode;
  let unreadResponse = await app.openResponse(method, path);
  const statuses = [unreadResponse.statusCode, await getStatus(method, path)];
  statuses.push(await getStatus(method, path, 'b'), await getStatus('GET', '/probe'));
  expect(statuses).toEqual([200, 429, 200, 200]);
  expect(Buffer.concat(await unreadResponse.toArray())).toHaveLength(Number(unreadResponse.headers['content-length']));
  await waitUntil(async () => {
    unreadResponse = await app.openResponse(method, path);
    expect(unreadResponse.statusCode).toBe(200);
  });
  unreadResponse.destroy();
  await waitUntil(async () => expect(await getStatus(method, path)).toBe(200));
});

test('a response that can never fit gets 400, which clients do not retry', async () => {
  const app = await startApp();
  expect((await app.openResponse('GET', '/large-json')).statusCode).toBe(400);
  await app.waitUntilReleased();
});
