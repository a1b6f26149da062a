import { beforeAll, describe, expect, test, vi } from 'vitest';
import { MAX_INLINE_BYTES, MAX_INLINE_ELEMENTS } from '../../../../src/server/http/read-body.ts';
import { FULL_BODIES } from '../../../support/server/full-bodies.ts';
import { AGENT_TEMPLATE, buildChatRequest, startTestServer, toByteTokens } from '../../../support/test-server.ts';

const READ_TASK = new URL('../../../../src/server/http/read-body-task.ts', import.meta.url).href;
const RENDER_TASK = new URL('../../../../src/generation/input/render-conversation-task.ts', import.meta.url).href;
const PADDING = ' '.repeat(MAX_INLINE_BYTES);
const CHAT_PATH = '/v1/chat/completions';
const [{ body: fullChat }] = FULL_BODIES;

let server;
let taskPaths = [];

beforeAll(async () => {
  const embedder = {
    embed: async (text) => ({ vector: Float32Array.of(text.length, 0.5), tokenCount: 3 }),
    close() {},
  };
  server = await startTestServer({
    scripted: true,
    chatTemplatePath: AGENT_TEMPLATE,
    limits: { maxModelLength: 8192, pageCount: 2048 },
    now: () => Date.UTC(2030, 0),
    embeddings: true,
    responseCache: true,
    loadEmbedder: async () => embedder,
  });
  server.setScriptedOutput('{"a":"x"}');
  const { taskPool } = server.model;
  const getTaskRunner = taskPool.getTaskRunner.bind(taskPool);
  vi.spyOn(taskPool, 'getTaskRunner').mockImplementation((tenant) => (modulePath, input) => {
    taskPaths.push(modulePath);
    return getTaskRunner(tenant)(modulePath, input);
  });
});

/** Ids and times are replaced, since they differ between any two responses. */
async function sendAndRecord(path, text, { method = 'POST', headers } = {}) {
  await server.model.resetPrefixCache();
  taskPaths = [];
  const options = { method, headers: { 'content-type': 'application/json', ...headers }, body: text };
  const response = await fetch(server.url + path, options);
  const responseText = (await response.text()).replace(/[\da-f-]{20,}|\d{4}-\d\d-\d\dT[\d:.]+Z|\b\d{10}\b/g, '*');
  const submitted = server.submitted.splice(0).map(({ promptTokenIds, leases, maxTokens, cacheScope }) => ({
    promptTokenIds: [...promptTokenIds],
    leases: leases.map(({ tokenCount, ttlMs }) => [tokenCount, ttlMs]),
    maxTokens,
    cacheScope,
  }));
  const cacheResult = response.headers.get('x-reprise-response-cache');
  return { status: response.status, responseText, submitted, cacheResult, tasks: [...taskPaths] };
}

describe('a body that is read on a task thread', () => {
  const orderedTool = '{"name":"t","parameters":{"10":1.0,"2":12345678901234567890,"__proto__":[-0.0,1e999,1e21]}}';
  const long = 'a'.repeat(2000);
  const largeResponsesBody = {
    input: [
      { role: 'user', content: [{ type: 'text', text: 'a', cache_control: { ttl: '1h', long }, b: [long], c: 1 }] },
    ],
    metadata: { long },
    reasoning: { effort: 'low', long },
    tools: [{ type: 'function', name: 't', parameters: { description: long } }],
    logit_bias: Object.fromEntries(Array.from({ length: 200 }, (_, token) => [token, 1])),
    stream: true,
  };
  const cases = [
    ...FULL_BODIES.map(({ path, body }) => [path, 200, body]),
    ['/tokenize', 200, { ...fullChat, return_token_strs: true }],
    ['/tokenize', 200, `{"messages":[{"role":"user","content":"a"}],"tools":[{"function":${orderedTool}}]}`],
    ['/v1/responses', 200, largeResponsesBody],
    ['/detokenize', 200, { tokens: [104, 105] }],
    ['/v1/messages/count_tokens', 200, FULL_BODIES[3].body],
    ['/v1/responses/input_tokens', 200, FULL_BODIES[2].body],
    ['/v1/completions/render', 200, FULL_BODIES[1].body],
    [`${CHAT_PATH}/render`, 200, fullChat],
    ['/v1/embeddings', 200, { input: ['a', 'bc'] }],
    ['/cache/pin', 200, [{ dialect: 'openai', body: fullChat }, FULL_BODIES[5].body, { prompt: [1, 2] }]],
    ['/v1/cachedContents/unknown', 403, { ttl: '5s' }, 'PATCH'],
    [CHAT_PATH, 400, '{"messages":'],
    [CHAT_PATH, 400, '[]'],
    [CHAT_PATH, 400, buildChatRequest('a', { temperature: 'high' })],
    [CHAT_PATH, 400, buildChatRequest('a', { chat_template_kwargs: { messages: [] } })],
    ['/v1/completions', 400, { prompt: [1, 2.5, [3]] }],
    ['/detokenize', 400, { tokens: [1, 2 ** 32 + 1] }],
  ];

  test.each(cases)('has the same result as on the event loop: %s, status %i', async (path, status, body, method) => {
    const text = typeof body === 'string' ? body : JSON.stringify(body);
    const expected = await sendAndRecord(path, text, { method });
    expect(expected).toMatchObject({ status, tasks: [] });
    const actual = await sendAndRecord(path, text + PADDING, { method });
    expect(actual.tasks[0]).toBe(READ_TASK);
    expect({ ...actual, tasks: [] }).toEqual(expected);
  });

  test('matches the Idempotency-Key of the same body read on the event loop, and of no other body', async () => {
    const options = { headers: { 'idempotency-key': 'padded' } };
    const text = JSON.stringify(buildChatRequest('a'));
    await sendAndRecord(CHAT_PATH, text, options);
    expect(await sendAndRecord(CHAT_PATH, text + PADDING, options)).toMatchObject({
      status: 200,
      cacheResult: 'idempotency',
    });
    expect(await sendAndRecord(CHAT_PATH, JSON.stringify(buildChatRequest('b')) + PADDING, options)).toMatchObject({
      status: 400,
    });
  });

  test('hits the exact response cache only if its tools are the same', async () => {
    const results = [];
    for (const limit of ['1', '1', '1.0']) {
      const tools = [{ function: { name: 't', parameters: { maximum: 'LIMIT' } } }];
      const text = JSON.stringify(buildChatRequest('a', { temperature: 0, tools })).replace('"LIMIT"', limit);
      results.push((await sendAndRecord(CHAT_PATH, text + PADDING)).cacheResult);
    }
    expect(results).toEqual(['miss', 'exact', 'miss']);
  });
});

test('a stored item with very many parts and keys is listed and continued as it was sent', async () => {
  const keys = Object.fromEntries(Array.from({ length: MAX_INLINE_ELEMENTS }, (_, index) => [`k${index}`, index]));
  const content = Array(50_000).fill({ type: 'input_text', text: 'Hm' });
  const item = { type: 'web_search_call', id: 'ws_1', status: 'completed', content, ...keys };
  const { id } = await server.postJson('/v1/responses', { input: [item, { role: 'user', content: 'Hello' }] });
  const listing = await server.request('GET', `/v1/responses/${id}/input_items?order=asc&limit=1`);
  expect(JSON.stringify((await listing.json()).data)).toBe(JSON.stringify([item]));
  const { submitted, tasks } = await sendAndRecord(
    '/v1/responses',
    JSON.stringify({ previous_response_id: id, input: 'Bye' }),
  );
  expect(tasks.map((path) => path.split('/').at(-1))).toEqual(['parse-item-task.ts', 'read-request-task.ts']);
  expect(Buffer.from(submitted.at(-1).promptTokenIds).toString()).toMatch(/Hello.*Bye/s);
});

describe('JSON that would be very long when indented', () => {
  const json = `{"a":${'['.repeat(120)}${'1,'.repeat(35_000)}1${']'.repeat(120)}}`;

  test.each([
    ['a tool', buildChatRequest('a', { tools: [{ function: { name: 't', parameters: JSON.parse(json) } }] })],
    [
      'a call',
      { messages: [{ role: 'assistant', tool_calls: [{ id: 'a', function: { name: 't', arguments: json } }] }] },
    ],
    ['template arguments', buildChatRequest('a', { chat_template_kwargs: JSON.parse(json) })],
  ])('is rejected in %s', async (_name, body) => {
    const responseText = expect.stringMatching(/nesting depths .* add up to \d+, and the limit is 4194304/);
    expect(await sendAndRecord(CHAT_PATH, JSON.stringify(body))).toMatchObject({ status: 400, responseText });
  });
});

test('long echoes come before the generated text', async () => {
  const text = '€'.repeat(1024);
  const { choices } = await server.postJson('/v1/completions', {
    prompt: [toByteTokens(text), toByteTokens(text)],
    echo: true,
    n: 2,
  });
  expect(choices.map((choice) => choice.text)).toEqual(Array(4).fill(`${text}{"a":"x"}`));
});

test('/detokenize joins characters that span two time slices', async () => {
  const text = '€'.repeat(20_000);
  expect(await server.postJson('/detokenize', { tokens: toByteTokens(text) })).toEqual({ prompt: text });
});

describe('a short body', () => {
  const numbers = Array(MAX_INLINE_ELEMENTS).fill(1);
  const toolCall = { id: 'a', function: { name: 't', arguments: JSON.stringify({ numbers }) } };
  const nested = Array.from({ length: 100 }).reduce((items) => ({ items }), {});

  test.each([
    ['many values', buildChatRequest('a', { unknown: numbers }), [READ_TASK]],
    ['many values inside a string', { messages: [{ role: 'assistant', tool_calls: [toolCall] }] }, [RENDER_TASK]],
    ['many messages', { messages: Array(2000).fill({ role: 'user', content: 'a' }) }, [RENDER_TASK]],
    [
      'a deep schema',
      buildChatRequest('a', { tools: [{ function: { name: 't', parameters: nested } }] }),
      [RENDER_TASK],
    ],
  ])('with %s is processed on a task thread', async (_name, body, tasks) => {
    expect(await sendAndRecord('/tokenize', JSON.stringify(body))).toMatchObject({ status: 200, tasks });
  });

  test('with many token ids stays on the event loop', async () => {
    const result = await sendAndRecord('/v1/completions/render', JSON.stringify({ prompt: numbers }));
    expect(result).toMatchObject({ status: 200, tasks: [], responseText: JSON.stringify([{ token_ids: numbers }]) });
  });
});
