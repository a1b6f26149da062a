import { afterAll, beforeAll, beforeEach, describe, expect, it } from 'vitest';
import { getCommonPrefixLength } from '../../../src/common/radix.ts';
import { startServer } from '../../../src/server/start-server.ts';
import { sampleSweep } from '../../support/sweep.ts';
import { AGENT_TEMPLATE, createTestClient, toByteTokens } from '../../support/test-server.ts';
import { startTieredServer } from '../../support/tiers/tiered-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';
import { createUniqueText, WEATHER_SCHEMA } from '../../support/vendor-server.ts';

const SCHEMA = { ...WEATHER_SCHEMA, additionalProperties: false };
const TOOLS = [{ type: 'function', function: { name: 'weather', parameters: SCHEMA, strict: true } }];
/** Restricts the output to letters, which encode to the same tokens when they are sent back. */
const SAMPLING = {
  max_tokens: 12,
  temperature: 0.9,
  seed: 3,
  logit_bias: Object.fromEntries(toByteTokens('abcdefgh').map((token) => [token, 100])),
};
const MAX_INTERVAL_TOKENS = 512;

const createSystemMessage = (content) => ({ role: 'system', content });
const createUserMessage = (content) => ({ role: 'user', content });

// The pools are small, so that a few prompts evict everything.
describe.each(
  sampleSweep(
    [
      ['qwen3_5', 38 * 128],
      ['gemma4', 20 * 128],
    ],
    2,
  ),
)('%s on the CPU runner', (name, kvTokens) => {
  const model = writeTinyCheckpoint(name);
  let [server, coldServer] = [];
  beforeAll(async () => {
    async function start(options) {
      const common = {
        model,
        port: 0,
        runner: { device: 'cpu', threads: 1, kvTokens },
        chatTemplatePath: AGENT_TEMPLATE,
      };
      const running = await startServer({ ...common, eviction: 'lru', ...options });
      return { ...running, ...createTestClient(running.url) };
    }
    [server, coldServer] = await Promise.all([start({}), start({ prefixCache: false, speculation: false })]);
  });
  afterAll(() => Promise.all([server.close(), coldServer.close()]));
  beforeEach(() => server.postJson('/reset_prefix_cache', {}));

  /** Sends a chat or a token prompt. Requires the choices, with their logprobs, of a server that caches nothing. */
  async function generate(fields) {
    const [path, logprobs] = fields.prompt
      ? ['/v1/completions', { logprobs: 3 }]
      : ['/v1/chat/completions', { logprobs: true, top_logprobs: 3 }];
    const body = { ...SAMPLING, ...logprobs, ...fields };
    const [response, coldResponse] = await Promise.all([server, coldServer].map((to) => to.postJson(path, body)));
    const omitCallIds = ({ choices }) => JSON.stringify(choices).replaceAll(/"call_\w+"/g, '');
    expect(omitCallIds(response)).toBe(omitCallIds(coldResponse));
    if (!fields.tool_choice) expect(omitCallIds(response)).toMatch(/logprobs?":\[?-\d/);
    const { usage, choices } = response;
    return { ...usage, cachedTokens: usage.prompt_tokens_details.cached_tokens, message: choices[0].message };
  }

  async function getSharedLength(...bodies) {
    const rendered = await Promise.all(bodies.map((body) => server.postJson('/v1/chat/completions/render', body)));
    return getCommonPrefixLength(...rendered.map(({ token_ids }) => token_ids));
  }

  /** Sends both chats, and requires the second to reuse exactly the tokens that they share. */
  async function expectSharedPrefixReused(first, second) {
    await generate(first);
    const { cachedTokens } = await generate(second);
    expect(cachedTokens).toBe(await getSharedLength(first, second));
    expect(cachedTokens).toBeGreaterThan(200);
  }

  /** Sends single-use prompts until the prefix of `canary`, which is newer than any other, has been evicted. */
  async function evictUnleasedPrefixes() {
    const canary = { messages: [createSystemMessage(createUniqueText(200)), createUserMessage('Hi')], max_tokens: 1 };
    await server.postJson('/v1/chat/completions', canary);
    const { pageCount, pageSize } = server.engine.limits;
    for (let tokenCount = 0; tokenCount < pageCount * pageSize; tokenCount += 500) {
      await server.postJson('/v1/completions', { prompt: createUniqueText(500), max_tokens: 1 });
    }
    const { usage } = await server.postJson('/v1/chat/completions', canary);
    expect(usage.prompt_tokens_details.cached_tokens).toBeLessThan(200);
  }

  it.each([
    ['one choice', {}],
    ['three choices', { n: 3 }],
    [
      'a JSON schema',
      {
        max_tokens: 60,
        logit_bias: {},
        response_format: { type: 'json_schema', json_schema: { name: 'city', schema: SCHEMA } },
      },
    ],
  ])('reuses everything before another question, with %s', async (_label, fields) => {
    const system = createSystemMessage(createUniqueText(301));
    const [first, second] = ['Is it raining?', 'When is noon?'].map((question) => ({
      messages: [system, createUserMessage(question)],
      tools: TOOLS,
      chat_template_kwargs: { enable_thinking: false },
      ...fields,
    }));
    await expectSharedPrefixReused(first, second);
  });

  it('reuses a chat through its response, also after drafting', async () => {
    const messages = [createUserMessage(createUniqueText(301))];
    const { acceptedDraftTokens } = server.engine.getStats();
    // The second request drafts the first one's response.
    await generate({ messages });
    const { message, total_tokens } = await generate({ messages });
    expect(server.engine.getStats().acceptedDraftTokens).toBeGreaterThan(acceptedDraftTokens);
    const { cachedTokens } = await generate({ messages: [...messages, message, createUserMessage('Why?')] });
    // The last sampled token was never computed.
    expect(cachedTokens).toBe(total_tokens - 1);
  });

  it('reuses a chat up to a generation prompt that the next turn omits', async () => {
    const first = {
      messages: [createUserMessage(createUniqueText(301))],
      chat_template_kwargs: { enable_thinking: false },
    };
    const nextTurn = [{ role: 'assistant', content: 'abc' }, createUserMessage('Why?')];
    await expectSharedPrefixReused(first, { ...first, messages: [...first.messages, ...nextTurn] });
  });

  it('reuses a tool loop up to the reasoning that a new question drops', async () => {
    const call = { id: 'call_1', type: 'function', function: { name: 'weather', arguments: '{"city": "Oslo"}' } };
    const step = [
      { role: 'assistant', reasoning_content: 'Look it up.', tool_calls: [call] },
      { role: 'tool', tool_call_id: call.id, content: createUniqueText(80) },
    ];
    const first = { messages: [createUserMessage(createUniqueText(301)), ...step, ...step], tools: TOOLS };
    const nextTurn = [{ role: 'assistant', content: 'Rain.' }, createUserMessage('Why?')];
    await expectSharedPrefixReused(first, { ...first, messages: [...first.messages, ...nextTurn] });
  });

  it('reuses a tool loop through a generated call', async () => {
    const messages = [createUserMessage(createUniqueText(301))];
    // The bias chooses `<tool_call>` over `<think>`, and the whitespace that the template renders.
    const fields = {
      tools: TOOLS,
      tool_choice: { type: 'function', function: { name: 'weather' } },
      max_tokens: 100,
      logit_bias: { ...Object.fromEntries(toByteTokens('<o').map((token) => [token, 100])), 32: 50 },
    };
    const { message, total_tokens } = await generate({ messages, ...fields });
    const result = { role: 'tool', tool_call_id: message.tool_calls[0].id, content: 'Rain' };
    const { cachedTokens } = await generate({ messages: [...messages, message, result], ...fields });
    expect(cachedTokens).toBe(total_tokens - 1);
  });

  it.each([
    ['a document in one message', (text) => ({ messages: [createUserMessage(text)] })],
    ['token ids', (text) => ({ prompt: toByteTokens(text) })],
  ])('reuses most of %s on the second request, and all of it on the third', async (_label, createBody) => {
    const document = createUniqueText(1400);
    const results = [];
    for (const letter of 'xyz') results.push(await generate(createBody(document + letter.repeat(300))));
    const header = results[0].prompt_tokens === 1700 ? 0 : '|user\n'.length;
    expect(results[1].cachedTokens).toBeGreaterThanOrEqual(header + document.length - MAX_INTERVAL_TOKENS);
    expect(results[2].cachedTokens).toBe(header + document.length);
  });

  it('prefills the prefix of a cold burst once', async () => {
    const system = createSystemMessage(createUniqueText(900));
    const bodies = [...'uvwxyz'].map((letter) => ({ messages: [system, createUserMessage(letter.repeat(20))] }));
    const results = await Promise.all(bodies.map(generate));
    const sharedLength = await getSharedLength(bodies[0], bodies[1]);
    expect(results.map(({ cachedTokens }) => cachedTokens).sort()).toEqual([0, ...Array(5).fill(sharedLength)]);
  });

  it('keeps a marker, a pin and a named cache while everything else is evicted', async () => {
    const marked = { type: 'text', text: createUniqueText(150), cache_control: { type: 'ephemeral' } };
    const askMarked = (text) =>
      generate({
        messages: [createUserMessage([marked, { type: 'text', text }])],
        prompt_cache_options: { mode: 'explicit' },
      });
    await askMarked('Is it raining?');

    const system = createSystemMessage(createUniqueText(150));
    const [pinned, other] = ['Hi', 'When?'].map((question) => ({ messages: [system, createUserMessage(question)] }));
    await server.postJson('/cache/pin', pinned);

    const createContents = (text) => [{ role: 'user', parts: [{ text }] }];
    const contents = createContents(createUniqueText(150));
    const cache = await server.postJson('/v1beta/cachedContents', { model: 'models/any', contents });

    await evictUnleasedPrefixes();
    expect((await askMarked('When?')).cachedTokens).toBe('|user\n'.length + marked.text.length);
    expect((await generate(other)).cachedTokens).toBe(await getSharedLength(pinned, other));
    const repeat = await generate(pinned);
    expect(repeat.cachedTokens).toBe(repeat.prompt_tokens - 1);
    const generationConfig = { maxOutputTokens: 12, temperature: 0 };
    const path = '/v1beta/models/any:generateContent';
    const hit = await server.postJson(path, {
      cachedContent: cache.name,
      contents: createContents('Why?'),
      generationConfig,
    });
    const cold = await coldServer.postJson(path, {
      contents: [...contents, ...createContents('Why?')],
      generationConfig,
    });
    expect(hit.usageMetadata.cachedContentTokenCount).toBe(cache.usageMetadata.totalTokenCount);
    expect(hit.candidates).toEqual(cold.candidates);
  });
});

it("restores a pin's checkpoint at its question after a restart", async () => {
  const options = { dataDirectory: createTempDirectory(), diskCacheBytes: 2 ** 24 };
  const model = writeTinyCheckpoint('qwen3_5');
  const system = createSystemMessage(createUniqueText(300));
  const first = await startTieredServer(model, options);
  await first.postJson('/cache/pin', { messages: [system, createUserMessage('Hi')] });
  const { leasedPages } = first.engine.getStats();
  await first.close();

  const second = await startTieredServer(model, options);
  expect(second.engine.getStats().leasedPages).toBe(leasedPages);
  const body = { messages: [system, createUserMessage('When?')], max_tokens: 1 };
  const { usage } = await second.postJson('/v1/chat/completions', body);
  expect(usage.prompt_tokens_details.cached_tokens).toBe('|system\n|\n|user\n'.length + system.content.length);
});
