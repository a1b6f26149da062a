import { connect as connectSocket } from 'node:net';
import { text } from 'node:stream/consumers';
import { expect, it } from 'vitest';
import { LIMITS } from '../../../../src/generation/limits.ts';
import { BURST_LINES, RejectionLog } from '../../../../src/observability/metrics/rejection-log.ts';
import { listen } from '../../../../src/server/listener.ts';
import { buildChatRequest, createTestClient, startTestServer, waitUntil } from '../../../support/test-server.ts';

const lines = [];
const keys = { apiKeys: [{ tenant: 'ann', key: 'SECRET-ann' }], adminKey: 'SECRET-root' };
const server = await startTestServer({ ...keys, manual: true, maxQueue: 1, writeLog: (line) => lines.push(line) });
const ann = createTestClient(server.url, 'SECRET-ann');
const unauthenticated = createTestClient(server.url, 'SECRET-wrong');
const CHAT = '/v1/chat/completions';
const GEMINI = '/v1beta/models/SECRET:generateContent';

const postRaw = (path, body, headers) =>
  fetch(server.url + path, {
    method: 'POST',
    headers: { 'content-type': 'application/json', authorization: 'Bearer SECRET-ann', ...headers },
    body,
  });

async function sendBytes(request) {
  const socket = connectSocket(new URL(server.url).port, '127.0.0.1');
  socket.write(`${request}\r\nConnection: close\r\n\r\n`);
  return { status: Number((await text(socket)).split(' ')[1]) };
}

async function getRejectionCounts() {
  const samples = await createTestClient(server.url, 'SECRET-root').readMetrics();
  return Object.entries(samples).filter(([name]) => name.startsWith('reprise_refused_requests_total'));
}

async function expectOneRejection(send, expected, wireStatus = expected.status) {
  const before = Object.fromEntries(await getRejectionCounts());
  lines.length = 0;
  expect((await send()).status).toBe(wireStatus);
  await waitUntil(() => expect(lines).toHaveLength(1));
  const line = JSON.parse(lines[0]);
  expect(line).toMatchObject({ outcome: 'refused', address: '127.0.0.1', ...expected });
  const counts = await getRejectionCounts();
  const increases = counts.map(([name, count]) => [name, count - (before[name] ?? 0)]).filter(([, count]) => count);
  const labels = ['tenant', 'dialect', 'status', 'code'].map((label) => `${label}="${line[label]}"`);
  expect(increases).toEqual([[`reprise_refused_requests_total{${labels}}`, 1]]);
  expect(lines.join() + counts).not.toContain('SECRET');
}

it.each([
  [
    { status: 401, code: 'invalid_api_key', dialect: 'openai', tenant: '', route: CHAT },
    () => unauthenticated.post(CHAT, {}),
  ],
  [{ status: 401, dialect: 'anthropic' }, () => unauthenticated.post('/v1/messages', {})],
  [{ status: 400, code: 'invalid_api_key', dialect: 'gemini' }, () => unauthenticated.post(`${GEMINI}?key=SECRET`, {})],
  [{ status: 403, tenant: 'ann', route: '/metrics' }, () => ann.request('GET', '/metrics')],
  [{ status: 403, code: 'forbidden' }, () => postRaw(CHAT, '{}', { origin: 'http://SECRET.example' })],
  [{ status: 404, method: 'GET' }, () => ann.request('GET', '/SECRET?SECRET')],
  [{ status: 404, route: '/v1/responses/:id' }, () => ann.request('GET', '/v1/responses/SECRET')],
  [{ status: 400, code: 'invalid_request' }, () => ann.request('GET', '/v1/responses/%E0SECRET')],
  [{ status: 400, param: 'grammar' }, () => ann.post(CHAT, buildChatRequest('SECRET', { grammar: 'SECRET' }))],
  [{ status: 400, param: 'logit_bias' }, () => ann.post(CHAT, buildChatRequest('Hi', { logit_bias: { SECRET: 1 } }))],
  [{ status: 400, dialect: 'gemini', param: 'contents' }, () => ann.post(GEMINI, { contents: [] })],
  [{ status: 400, code: 'context_length_exceeded' }, () => ann.post(CHAT, buildChatRequest('SECRET'.repeat(2000)))],
  [{ status: 400, code: 'invalid_request' }, () => postRaw(CHAT, 'SECRET')],
  [{ status: 400, code: 'invalid_request' }, () => postRaw(CHAT, '{}', { 'content-type': 'text/SECRET' })],
  [{ status: 413, code: 'request_too_large' }, () => postRaw(CHAT, ' '.repeat(LIMITS.bodyBytes + 1))],
  [{ status: 400, code: 'invalid_http', dialect: 'none' }, () => sendBytes('SECRET')],
  [{ status: 431, code: 'invalid_http' }, () => sendBytes(`GET / HTTP/1.1\r\nX: ${'SECRET'.repeat(3000)}`)],
  [{ status: 400, code: 'invalid_request' }, () => sendBytes('GET /SECRET HTTP/1.1')],
  [{ status: 417 }, () => sendBytes('GET / HTTP/1.1\r\nHost: localhost\r\nExpect: SECRET')],
])('logs and counts %j once, without text or keys', (expected, send) => expectOneRejection(send, expected));

it('logs the context overflow that Codex receives inside a stream', () => {
  const body = JSON.stringify({ input: 'SECRET'.repeat(2000), stream: true });
  const send = () => postRaw('/v1/responses', body, { originator: 'codex' });
  return expectOneRejection(send, { status: 400, code: 'context_length_exceeded' }, 200);
});

it('logs a full queue, but not a queued client that disconnects', async () => {
  server.submitted.length = 0;
  const controller = new AbortController();
  const queuedRequest = ann.post(CHAT, buildChatRequest('Hi'), controller.signal).catch(() => {});
  await waitUntil(() => expect(server.submitted).toHaveLength(1));
  await expectOneRejection(() => ann.post(CHAT, buildChatRequest('Hi')), {
    status: 429,
    code: 'queue_full',
    tenant: 'ann',
  });
  const before = await getRejectionCounts();
  controller.abort();
  await queuedRequest;
  await server.waitUntilIdle();
  expect(await getRejectionCounts()).toEqual(before);
});

it('logs a request that arrives while the model loads, but not a readiness probe', async () => {
  const logged = [];
  const listener = await listen(
    '127.0.0.1',
    0,
    new RejectionLog({ writeLog: (line) => logged.push(JSON.parse(line)) }),
  );
  await fetch(`${listener.url}/health`);
  const { headers } = await fetch(`${listener.url}/v1/messages`);
  await listener.close(0);
  expect(logged).toMatchObject([{ id: headers.get('x-request-id'), status: 503, dialect: 'anthropic' }]);
});

it('rate-limits the lines of one error code, counts every rejection, and still logs other codes', async () => {
  const logged = [];
  let nowMs = 0;
  const log = new RejectionLog({ writeLog: (line) => logged.push(JSON.parse(line)), now: () => nowMs });
  const wrongKey = { dialect: 'openai', status: 401, code: 'invalid_api_key' };
  for (let index = 0; index < 5 * BURST_LINES; index++) log.record(wrongKey);
  expect(logged.splice(0)).toHaveLength(BURST_LINES);
  log.record({ ...wrongKey, status: 429, code: 'queue_full' });
  nowMs = 1000;
  log.record(wrongKey);
  log.record(wrongKey);
  expect(logged).toMatchObject([{ status: 429 }, { status: 401, suppressed: 4 * BURST_LINES }]);
  expect((await log.counter.get()).values[0].value).toBe(5 * BURST_LINES + 2);
});
