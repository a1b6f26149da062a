import { beforeAll, expect, it } from 'vitest';
import {
  API_KEYS,
  buildShortChatRequest,
  CHAT_PATH,
  postJson,
  sendRequest,
  stepUntil,
} from '../../../support/server/route-requests.ts';
import { collectChunks, startTestServer } from '../../../support/test-server.ts';

const buildGreedyRequest = (content, fields) => buildShortChatRequest(content, { temperature: 0, ...fields });
let server;
beforeAll(async () => {
  server = await startTestServer({ responseCache: true });
});

it('is off by default', async () => {
  const defaultServer = await startTestServer();
  for (const _attempt of [1, 2])
    expect((await sendRequest(defaultServer, CHAT_PATH, buildGreedyRequest('Hi'))).layer).toBeNull();
});

it('replays a response with a new id, and does not count it as a prefix-cache hit', async () => {
  const body = buildGreedyRequest('Count me', { n: 2, logprobs: true });
  const first = await server.postJson(CHAT_PATH, body);
  const before = await server.readMetrics();
  const { layer, text } = await sendRequest(server, CHAT_PATH, body);
  const replay = JSON.parse(text);
  expect([layer, replay.choices]).toEqual(['exact', first.choices]);
  expect(replay.id).not.toBe(first.id);
  expect(replay.usage.prompt_tokens_details.cached_tokens).toBe(first.usage.prompt_tokens);
  const after = await server.readMetrics();
  const hitSeries = 'reprise_response_cache_lookups_total{tenant="",layer="exact",result="hit"}';
  expect(after[hitSeries]).toBe(before[hitSeries] + 1);
  for (const name of ['reprise_reused_tokens_total', 'reprise_prompt_tokens_total']) {
    expect(after[name]).toBe(before[name]);
  }
});

it('streams a response that was cached from a non-streaming request', async () => {
  const original = await server.postJson(CHAT_PATH, buildGreedyRequest('Either way'));
  const { data, response } = await server.client.chat.completions
    .create(buildGreedyRequest('Either way', { stream: true }))
    .withResponse();
  expect(response.headers.get('x-reprise-response-cache')).toBe('exact');
  const deltas = (await collectChunks(data)).map(({ choices }) => choices[0].delta.content);
  expect(deltas.join('')).toBe(original.choices[0].message.content);
});

it.each([
  ['a seeded request', buildShortChatRequest('Hi', { seed: 3 }), {}, 'exact'],
  ['an unseeded request', buildShortChatRequest('Hi'), {}, null],
  ['no-cache', buildGreedyRequest('Hi'), { 'cache-control': 'no-cache' }, null],
  ['a request that renews a lease', buildGreedyRequest('Hi', { prompt_cache_retention: '24h' }), {}, null],
])('reports the expected layer for a repeat of %s', async (_name, body, headers, layer) => {
  await sendRequest(server, CHAT_PATH, body, headers);
  expect((await sendRequest(server, CHAT_PATH, body, headers)).layer).toBe(layer);
});

it('misses if any setting, the salt or the tenant differs', async () => {
  const multiTenantServer = await startTestServer({ responseCache: true, apiKeys: API_KEYS });
  const changes = [{}, { max_tokens: 7 }, { stop: 'x' }, { logit_bias: { 5: 1 } }, { logit_bias: { 5: 2 } }];
  for (const change of [...changes, { cache_salt: 'x' }]) {
    expect((await sendRequest(multiTenantServer, CHAT_PATH, buildGreedyRequest('Hi', change))).layer).toBe('miss');
  }
  expect((await sendRequest(multiTenantServer, CHAT_PATH, buildGreedyRequest('Hi'), { tenant: 'bob' })).layer).toBe(
    'miss',
  );
  expect((await sendRequest(multiTenantServer, CHAT_PATH, buildGreedyRequest('Hi'))).layer).toBe('exact');
});

it('coalesces identical requests, and cancels the generation when the last client disconnects', async () => {
  const manualServer = await startTestServer({ responseCache: true, manual: true });
  const openStream = () =>
    postJson(manualServer, CHAT_PATH, buildGreedyRequest('Hi', { stream: true, max_tokens: 400 }));
  const [first, second] = [await openStream(), await openStream()];
  expect(manualServer.submitted).toHaveLength(1);

  await first.body.cancel();
  await stepUntil(manualServer, (stats) => stats.generatedTokens > 20);
  await second.body.cancel();
  await stepUntil(manualServer, (stats) => stats.runningSequences === 0);
  expect(manualServer.engine.getStats().generatedTokens).toBeLessThan(400);
  expect((await openStream()).headers.get('x-reprise-response-cache')).toBe('miss');
});
