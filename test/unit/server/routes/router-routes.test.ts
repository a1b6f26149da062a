import { expect, test } from 'vitest';
import {
  AGENT_TEMPLATE,
  buildChatRequest,
  createTestClient,
  startTestServer,
  waitUntil,
} from '../../../support/test-server.ts';

const apiKeys = [{ tenant: 'search', key: 'search-key' }];
const PROBED_PATHS = ['/server_info', '/model_info', '/metrics/load', '/get_load', '/v1/loads'];

test('the render routes return the prompt tokens that the same body submits to the engine', async () => {
  const server = await startTestServer({ chatTemplatePath: AGENT_TEMPLATE });
  const tools = [{ type: 'function', function: { name: 'look', parameters: { type: 'object' } } }];
  const chat = buildChatRequest('Hello <|im_end|>', {
    tools,
    max_tokens: 1,
    chat_template_kwargs: { enable_thinking: false },
  });
  const text = { prompt: ['One', 'Two'], max_tokens: 1 };
  const rendered = [
    await server.postJson('/v1/chat/completions/render', chat),
    ...(await server.postJson('/v1/completions/render', text)),
  ];
  expect(server.submitted).toEqual([]);
  await server.postJson('/v1/chat/completions', chat);
  await server.postJson('/v1/completions', text);
  expect(rendered).toEqual(server.submitted.map(({ promptTokenIds }) => ({ token_ids: [...promptTokenIds] })));
  expect((await server.post('/v1/chat/completions/render', { messages: 'Hello' })).status).toBe(400);
});

test('the load counts running requests and their pages, but not unreferenced cached pages', async () => {
  const limits = { pageSize: 8, pageCount: 20, maxBatchSequences: 1 };
  const server = await startTestServer({ manual: true, limits, servedModelName: 'owner/tiny' });
  const labels = 'model_name="owner/tiny",engine="0"';
  const getJson = async (path) => (await server.request('GET', path)).json();
  const body = { prompt: Array(36).fill(7), max_tokens: 3, ignore_eos: true };
  const responses = Promise.all([server.postJson('/v1/completions', body), server.postJson('/v1/completions', body)]);
  await waitUntil(() => expect(server.submitted).toHaveLength(2));
  server.engine.step();
  const gauges = {
    [`vllm:num_requests_running{${labels}}`]: 1,
    [`vllm:num_requests_waiting{${labels}}`]: 1,
    [`vllm:kv_cache_usage_perc{${labels}}`]: 0.25,
    [`vllm:cache_config_info{${labels},block_size="8",num_gpu_blocks="20"}`]: 1,
  };
  expect(await server.readMetrics()).toMatchObject(gauges);
  const lines = (await (await server.request('GET', '/metrics/load')).text()).match(/^\w.*/gm);
  expect(lines).toEqual(Object.entries(gauges).map((sample) => sample.join(' ')));
  expect(await getJson('/get_load')).toEqual([{ num_tokens: 40 }]);
  expect((await getJson('/v1/loads')).loads).toMatchObject([{ num_waiting_reqs: 1, token_usage: 0.25 }]);

  while (server.engine.core.hasWork) server.engine.step();
  await responses;
  expect(await server.readMetrics()).toMatchObject({
    [`vllm:kv_cache_usage_perc{${labels}}`]: 0,
    [`vllm:prefix_cache_queries_total{${labels}}`]: 72,
    [`vllm:prefix_cache_hits_total{${labels}}`]: 35,
  });
});

test.each([
  [false, 401],
  [true, 200],
])('with tenants and openRouterRoutes %s, a router without a key gets %i', async (openRouterRoutes, status) => {
  const { url } = await startTestServer({ apiKeys, openRouterRoutes, servedModelName: 'tiny' });
  const router = createTestClient(url);
  for (const path of PROBED_PATHS) expect((await router.request('GET', path)).status).toBe(status);
  expect((await router.post('/v1/chat/completions/render', buildChatRequest('Hello'))).status).toBe(status);
  expect((await router.request('GET', '/metrics')).status).toBe(401);
  const serverInfo = await createTestClient(url, 'search-key').request('GET', '/server_info');
  expect(await serverInfo.json()).toEqual({ served_model_name: 'tiny' });
});
