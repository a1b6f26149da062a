import Anthropic from '@anthropic-ai/sdk';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import {
  MODEL_NAME,
  ROUTER_ADMIN_KEY,
  ROUTER_FLAGS,
  ROUTERS,
  startRouter,
  startWorker,
} from '../../../bench/support/fleet.ts';
import { killProcesses } from '../../../bench/support/subprocess.ts';
import {
  buildFleetRequest,
  createFirstTurn,
  getCachedTokenCount,
  mapBelowOverloadThreshold,
} from '../../support/fleet/chats.ts';
import { createTestClient } from '../../support/test-server.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const KEYS = { REPRISE_API_KEYS: 'alice:key-alice,bob:key-bob', REPRISE_ADMIN_KEY: 'key-admin' };
/** An upper bound on the chat template's header, which any two chats share. */
const TEMPLATE_TOKENS = 12;
let workers;

beforeAll(async () => {
  const model = writeTinyCheckpoint('llama');
  const flags = ['--kv-tokens', 32_768, '--partition-by-cache-key'];
  workers = await Promise.all([0, 1].map(() => startWorker(model, flags, KEYS)));
});
afterAll(killProcesses);

async function getPromptTokensByWorker() {
  const metrics = await Promise.all(workers.map(({ url }) => createTestClient(url, 'key-admin').readMetrics()));
  return metrics.map((samples) => samples.reprise_prompt_tokens_total);
}

describe.each(Object.keys(ROUTERS))('behind %s', (name) => {
  const isSmg = name === 'smg';
  let [router, alice, bob] = [];
  beforeAll(async () => {
    router = await startRouter(name, workers, ['--policy', 'cache_aware', ...ROUTER_FLAGS[name]]);
    [alice, bob] = ['key-alice', 'key-bob'].map((key) => createTestClient(router.url, key));
  });
  afterAll(() => router.kill());

  /** Sends a chat to every worker, so that routing cannot cause a later miss. */
  const cacheOnAllWorkers = (body, path = '/v1/chat/completions') =>
    Promise.all(workers.map(({ url }) => createTestClient(url, 'key-alice').postJson(path, body)));

  test('chats are distributed over the workers, and each turn hits the previous turn', async () => {
    const before = await getPromptTokensByWorker();
    const chats = Array.from({ length: 16 }, (_, index) => createFirstTurn(`${name} spread ${index}`));
    const streamChat = (messages) =>
      alice.client.chat.completions
        .stream(buildFleetRequest(messages, { stream_options: { include_usage: true } }))
        .finalChatCompletion();
    const firstResponses = await mapBelowOverloadThreshold(chats, streamChat);
    const after = await getPromptTokensByWorker();
    for (const [index, count] of after.entries()) expect(count).toBeGreaterThan(before[index]);
    for (const [index, messages] of chats.entries()) {
      const { choices, usage } = firstResponses[index];
      const turn = [
        { role: 'assistant', content: choices[0].message.content },
        { role: 'user', content: 'Go on' },
      ];
      const second = await streamChat([...messages, ...turn]);
      expect(second.usage.prompt_tokens_details.cached_tokens).toBeGreaterThanOrEqual(usage.prompt_tokens);
    }
  });

  test("a tenant reuses its own prefix and never another's", async () => {
    const body = buildFleetRequest(createFirstTurn(`${name} secret`));
    const [{ usage }] = await cacheOnAllWorkers(body);
    expect(await getCachedTokenCount(bob, body)).toBeLessThan(TEMPLATE_TOKENS);
    expect(await getCachedTokenCount(alice, body)).toBe(usage.prompt_tokens - 1);
  });

  test('invalid keys are rejected, and do not lock out valid keys', async () => {
    const body = buildFleetRequest(createFirstTurn(`${name} keys`));
    const unauthorizedClient = createTestClient(router.url, 'key-nobody');
    for (let count = 0; count < 30; count++)
      expect((await unauthorizedClient.post('/v1/chat/completions', body)).status).toBe(401);
    await alice.postJson('/v1/chat/completions', body);
  });

  test('a tenant cannot add a worker or flush the caches', async () => {
    expect((await bob.post('/workers', { url: workers[0].url })).status).toBe(401);
    expect((await bob.post('/flush_cache', {})).status).toBe(401);
  });

  test(`prompt_cache_key partitions a tenant's cache, and cache_salt ${isSmg ? 'does too' : 'is dropped'}`, async () => {
    const body = buildFleetRequest(createFirstTurn(`${name} salt`));
    const [{ usage }] = await cacheOnAllWorkers(body);
    expect(await getCachedTokenCount(alice, { ...body, prompt_cache_key: name })).toBe(0);
    expect(await getCachedTokenCount(alice, { ...body, cache_salt: name })).toBe(isSmg ? 0 : usage.prompt_tokens - 1);
  });

  test(`on Responses, prompt_cache_key ${isSmg ? 'partitions the cache' : 'is dropped'}`, async () => {
    const body = { model: MODEL_NAME, input: createFirstTurn(`${name} responses`), max_output_tokens: 16 };
    const [{ usage }] = await cacheOnAllWorkers(body, '/v1/responses');
    const keyed = await alice.postJson('/v1/responses', { ...body, prompt_cache_key: `${name} responses` });
    expect(keyed.usage.input_tokens_details.cached_tokens).toBe(isSmg ? 0 : usage.input_tokens - 1);
  });

  test.runIf(isSmg)('the Anthropic SDK is authenticated, and x-api-key alone is rejected', async () => {
    const body = { model: MODEL_NAME, messages: createFirstTurn('anthropic'), max_tokens: 1 };
    const { messages } = new Anthropic({ baseURL: router.url, apiKey: 'key-alice', authToken: null, maxRetries: 0 });
    expect((await messages.create(body)).usage.output_tokens).toBe(1);
    const headers = { authorization: null, 'x-api-key': 'key-alice' };
    await expect(messages.create(body, { headers })).rejects.toMatchObject({ status: 401 });
  });

  test("a tenant cannot read or continue another tenant's stored response", async () => {
    const body = { model: MODEL_NAME, input: 'Remember this', max_output_tokens: 16 };
    const { id } = await alice.postJson('/v1/responses', body);
    expect((await bob.request('GET', `/v1/responses/${id}`)).status).toBe(404);
    expect((await alice.request('GET', `/v1/responses/${id}`)).status).toBe(isSmg ? 404 : 200);
    const rejection = await bob.post('/v1/responses', { ...body, previous_response_id: id });
    expect((await rejection.json()).error.message).toMatch(/previous response was not found/);
  });

  test('the router forwards only the documented routes', async () => {
    const body = buildFleetRequest(createFirstTurn(`${name} routes`));
    const getStatus = async (path, fields) => (await alice.post(path, { ...body, ...fields })).status;
    const createTextPrompt = (prompt) => ({ prompt, messages: undefined });
    expect(await getStatus('/v1/completions', createTextPrompt('Hello'))).toBe(200);
    expect(await getStatus('/v1/completions', createTextPrompt([1, 2]))).toBe(isSmg ? 400 : 422);
    expect(await getStatus('/v1/messages', { ignore_eos: undefined })).toBe(isSmg ? 200 : 404);
    for (const path of ['/v1beta/cachedContents', `/v1beta/models/${MODEL_NAME}:generateContent`, '/cache/pin']) {
      expect(await getStatus(path)).toBe(404);
    }
  });

  test("the router reports the workers' model and load", async () => {
    // Not through the SDK, which finds no models in a list that sglang-router labels as plain text.
    expect((await (await alice.request('GET', '/v1/models')).json()).data).toMatchObject([{ id: MODEL_NAME }]);
    const getLoads = async () =>
      (await createTestClient(router.url, ROUTER_ADMIN_KEY).request('GET', '/get_loads')).json();
    const idle = isSmg ? { max_total_num_tokens: 32_768, token_usage: 0 } : { load: 0 };
    await expect.poll(getLoads, { timeout: 30_000 }).toMatchObject({ [isSmg ? 'loads' : 'workers']: [idle, idle] });
  });

  test.runIf(isSmg)('a routing key keeps a chain of stored responses on its worker', async () => {
    const headers = { 'x-smg-routing-key': 'one conversation' };
    let id;
    for (let turn = 0; turn < 8; turn++) {
      const input = createFirstTurn(`turn ${turn}`)[0].content.slice(0, 60);
      const body = { model: MODEL_NAME, input, max_output_tokens: 16, previous_response_id: id };
      ({ id } = await alice.client.responses.create(body, { headers }));
    }
    const lookups = workers.map(({ url }) => createTestClient(url, 'key-alice').request('GET', `/v1/responses/${id}`));
    expect((await Promise.all(lookups)).map(({ status }) => status).sort()).toEqual([200, 404]);
  });
});
