import { once } from 'node:events';
import { request } from 'node:http';
import { afterAll, expect, onTestFinished, test } from 'vitest';
import { LIMITS } from '../../../../src/generation/limits.ts';
import {
  buildChatRequest,
  collectChunks,
  createTestClient,
  startTestServer,
  waitUntil,
} from '../../../support/test-server.ts';

const BUDGET_BYTES = 2 ** 20;
const originalLimits = { ...LIMITS };
Object.assign(LIMITS, { tenantMemoryBytes: BUDGET_BYTES });
afterAll(() => Object.assign(LIMITS, originalLimits));

const apiKeys = ['a', 'b'].map((tenant) => ({ tenant, key: tenant }));
const limits = { maxModelLength: 200_000, pageCount: 64, pageSize: 8192, maxBatchTokens: 8192 };
const server = await startTestServer({ apiKeys, limits, keepAliveMs: 1000, tenantLeaseShare: 0.5 });
const [tenantA, tenantB] = ['a', 'b'].map((key) => createTestClient(server.url, key));

/** Reserves `byteCount` of tenant a's budget, with a body that never arrives. */
async function reserveBudget(byteCount) {
  const headers = { authorization: 'Bearer a', 'content-type': 'application/json', expect: '100-continue' };
  const clientRequest = request(`${server.url}/v1/completions`, {
    method: 'POST',
    headers: { ...headers, 'content-length': byteCount },
  });
  onTestFinished(() => clientRequest.destroy());
  clientRequest.on('error', () => {});
  clientRequest.flushHeaders();
  await once(clientRequest, 'continue');
  return clientRequest;
}

const getStatus = async (pending) => {
  const response = await pending;
  await response.arrayBuffer();
  return response.status;
};
const ECHO = { prompt: 'p'.repeat(5000), echo: true, n: 64, max_tokens: 1 };
const LOGPROBS = { max_tokens: 100, ignore_eos: true, top_logprobs: 20 };

test.each([
  ['an echo', '/v1/completions', ECHO],
  ['chat logprobs', '/v1/chat/completions', buildChatRequest('Hi', { ...LOGPROBS, logprobs: true })],
  [
    'response logprobs',
    '/v1/responses',
    {
      input: 'Hi',
      ignore_eos: true,
      max_output_tokens: 100,
      top_logprobs: 20,
      include: ['message.output_text.logprobs'],
    },
  ],
])('a response with %s is rejected while it exceeds the remaining budget of its tenant', async (_, path, body) => {
  const blockingRequest = await reserveBudget(840_000);
  expect([await getStatus(tenantA.post(path, body)), await getStatus(tenantB.post(path, body))]).toEqual([429, 200]);
  await server.waitUntilIdle();
  blockingRequest.destroy();
  await waitUntil(async () => expect(await getStatus(tenantA.post(path, body))).toBe(200));
});

test('reading or continuing a stored response is charged for its size', async () => {
  const input = [
    { type: 'web_search_call', result: 'x'.repeat(300_000) },
    { role: 'user', content: 'Hi' },
  ];
  const metadata = { note: 'x'.repeat(220_000) };
  const { id } = await tenantA.postJson('/v1/responses', { input, metadata, max_output_tokens: 1 });
  const getStatuses = async () => [
    await getStatus(tenantA.request('GET', `/v1/responses/${id}`)),
    await getStatus(tenantA.request('GET', `/v1/responses/${id}/input_items`)),
    await getStatus(tenantA.post('/v1/responses', { previous_response_id: id, input: 'Hi', max_output_tokens: 1 })),
  ];
  const blockingRequest = await reserveBudget(840_000);
  expect(await getStatuses()).toEqual([429, 429, 429]);
  blockingRequest.destroy();
  await waitUntil(async () => expect(await getStatuses()).toEqual([200, 200, 200]));
});

test("a request that uses a named cache is charged for the cache's size", async () => {
  const contents = [{ role: 'user', parts: [{ text: 'x'.repeat(70_000) }] }];
  const { name } = await tenantA.postJson('/v1beta/cachedContents', { contents });
  const body = { contents: [{ role: 'user', parts: [{ text: 'Hi' }] }], generationConfig: { maxOutputTokens: 1 } };
  const generate = (fields) => getStatus(tenantA.post('/v1beta/models/any:generateContent', { ...body, ...fields }));
  await reserveBudget(840_000);
  expect([await generate({ cachedContent: name }), await generate({})]).toEqual([429, 200]);
});

test('a stream that accumulates more than the budget ends with an error, and stops generating', async () => {
  const settings = { ignore_eos: true, top_logprobs: 20, include: ['message.output_text.logprobs'] };
  const events = await collectChunks(await tenantB.client.responses.create({ input: 'Hi', stream: true, ...settings }));
  expect(events.at(-1)).toMatchObject({
    type: 'response.failed',
    response: { error: { message: expect.stringContaining(`${BUDGET_BYTES} bytes`) } },
  });
  await server.waitUntilIdle();
});

test('a stream that is read may be larger than the budget', async () => {
  const body = buildChatRequest('Hi', { ...LOGPROBS, max_tokens: 1000, logprobs: true, stream: true });
  const text = await (await tenantB.post('/v1/chat/completions', body)).text();
  expect([text.length > BUDGET_BYTES, text.endsWith('data: [DONE]\n\n')]).toEqual([true, true]);
});

test('a frame that is sent in several chunks arrives intact', async () => {
  const prompt = 'é😀"'.repeat(20_000);
  const stream = await tenantB.client.completions.create({ prompt, echo: true, max_tokens: 1, stream: true });
  expect((await collectChunks(stream))[0].choices[0].text === prompt).toBe(true);
});
