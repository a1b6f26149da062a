import { expect, test, vi } from 'vitest';
import { LIMITS } from '../../../src/generation/limits.ts';
import { buildChatRequest, createTestClient, startTestServer, waitUntil } from '../../support/test-server.ts';

const CHAT = '/v1/chat/completions';
const apiKeys = ['heavy', 'light'].map((tenant) => ({ tenant, key: tenant }));

test("a tenant's prompt does not wait for another's backlog at the tokenizer", async () => {
  const { model } = await startTestServer({ apiKeys });
  const encodeText = vi.spyOn(model.options.tokenizer, 'encodeText');
  const tokenize = (tenant) => model.tokenize({ kind: 'text', text: tenant, addSpecialTokens: false }, { tenant });
  await Promise.all([...Array(50).fill('heavy'), 'light'].map(tokenize));
  expect(encodeText.mock.calls.findIndex(([text]) => text === 'light')).toBe(LIMITS.tenantConcurrentEncodings);
});

test('a tenant is served while another occupies the queue, every slot and every schema thread', async () => {
  const server = await startTestServer({ apiKeys, manual: true, maxQueue: 8, limits: { maxBatchSequences: 4 } });
  const [heavy, light] = apiKeys.map(({ key }) => createTestClient(server.url, key));
  const controller = new AbortController();
  const createSchemaFormat = (schema) => ({ response_format: { type: 'json_schema', json_schema: { schema } } });
  const sendHeavyRequest = (fields) =>
    heavy.post(CHAT, buildChatRequest('More', { stream: true, ignore_eos: true, ...fields }), controller.signal);
  const openStreams = await Promise.all([1, 2, 3, 4].map(() => sendHeavyRequest()));
  // Three of them wait a step for the prefix that the first computes.
  server.engine.step();
  server.engine.step();
  openStreams.push(
    ...(await Promise.all([1, 2, 3, 4, 5, 6].map((value) => sendHeavyRequest(createSchemaFormat({ const: value }))))),
  );
  openStreams.push(await sendHeavyRequest(), await sendHeavyRequest());
  expect(openStreams.map(({ status }) => status)).toEqual(Array(12).fill(200));
  expect((await sendHeavyRequest()).status).toBe(429);

  let response;
  void light.postJson(CHAT, buildChatRequest('Well?', createSchemaFormat({ const: 7 }))).then((body) => {
    response = body;
  });
  await waitUntil(() => expect(server.submitted.at(-1).tenant).toBe('light'));
  await waitUntil(() => {
    server.engine.step();
    expect(response.choices[0].message.content.trim()).toBe('7');
  });
  expect(server.engine.getStats().waitingSequences).toBeGreaterThan(0);
  controller.abort();
  await waitUntil(() => {
    server.engine.step();
    expect(server.engine.getStats()).toMatchObject({ runningSequences: 0, waitingSequences: 0, activePages: 0 });
  });
});
