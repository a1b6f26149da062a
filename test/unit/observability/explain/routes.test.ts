import { describe, expect, it } from 'vitest';
import {
  createAssistantMessage,
  createContentGenerator,
  createSystemMessage,
  createUserMessage,
} from '../../../../bench/support/chat-content.ts';
import { ANTHROPIC, createExplainClient, startExplainServer } from '../../../support/explain/explain-server.ts';
import { AGENT_TEMPLATE, collectChunks } from '../../../support/test-server.ts';
import { FAKE_MODEL, startTieredServer } from '../../../support/tiers/tiered-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const { generateProse, generateTool } = createContentGenerator(5);
const instructions = generateProse(500);
const createTimestampedChat = (minute, fields) => ({
  messages: [createSystemMessage(`It is 09:${minute}. ${instructions}`), createUserMessage('Hi')],
  ...fields,
});
const server = await startExplainServer({ chatTemplatePath: AGENT_TEMPLATE });
const sum = (values) => values.reduce((total, value) => total + value);

it('splits the reused tokens by tier and section, and the time by stage', async () => {
  const messages = [
    createSystemMessage(generateProse(200)),
    createUserMessage('One'),
    createAssistantMessage('Two'),
    createUserMessage('Three'),
  ];
  const tools = [generateTool('read')];
  await server.explain({ messages: messages.slice(0, 2), tools });
  const { tokens, sections, reusedByTier, time, ...rest } = await server.explain({ messages, tools, max_tokens: 3 });
  expect(rest).toMatchObject({ reason: 'hit', lostTokens: 0, dialect: 'openai', outcome: 'completed', warnings: [] });
  expect(reusedByTier).toEqual({ memory: tokens.reused });
  const describeReuse = ({ tokens: count, reused }) => (reused === count ? 'all' : reused > 0 ? 'some' : 'none');
  expect(sections.map((section) => `${section.kind} ${describeReuse(section)}`)).toEqual([
    'tools all',
    'system all',
    'history some',
    'lastTurn none',
  ]);
  expect([sum(sections.map((part) => part.tokens)), sum(sections.map((part) => part.reused))]).toEqual([
    tokens.prompt,
    tokens.reused,
  ]);
  expect(Math.min(...Object.values(time))).toBeGreaterThanOrEqual(0);
  expect(time.tokenizeMs + time.queueMs + time.prefillMs + time.decodeMs).toBeCloseTo(time.totalMs);
});

it('attributes tokens loaded after a restart to the disk tier', async () => {
  const [model, dataDirectory] = [writeTinyCheckpoint('llama'), createTempDirectory()];
  async function explainOnce() {
    const { url, close } = await startTieredServer(model, { ...FAKE_MODEL, dataDirectory });
    return createExplainClient(url).explain(createTimestampedChat(10)).finally(close);
  }
  await explainOnce();
  const { reason, tokens, reusedByTier } = await explainOnce();
  expect({ reason, ...reusedByTier }).toEqual({ reason: 'hit', memory: 0, disk: tokens.prompt - 1 });
});

it('finds a request by its response id, in each dialect and in a stream', async () => {
  const gemini = { contents: [{ parts: [{ text: 'Hi' }] }], generationConfig: { maxOutputTokens: 1 } };
  const explanations = [
    await server.explain({ input: 'Hi', max_output_tokens: 1 }, { path: '/v1/responses' }),
    await server.explain({ messages: [createUserMessage('Hi')] }, ANTHROPIC),
    await server.explain(gemini, { path: '/v1beta/models/any:generateContent' }),
  ];
  const [{ id }] = await collectChunks(
    await server.openai.chat.completions.create({ messages: [createUserMessage('Hi')], max_tokens: 2, stream: true }),
  );
  explanations.push(await server.get(`/cache/requests/${id}`));
  expect(explanations.map(({ dialect }) => dialect)).toEqual(['openai', 'anthropic', 'gemini', 'openai']);
});

it('lists new requests, ranks the causes, and clears both on a reset', async () => {
  await server.reset();
  const { latest: initialSequenceNumber } = await server.get('/cache/requests');
  const createSpacedChat = (separator) => ({
    messages: [
      createSystemMessage(`Rules:${separator}${instructions.slice(0, 200).toUpperCase()}`),
      createUserMessage('Hi'),
    ],
  });
  const explanations = [];
  for (const body of [
    createSpacedChat(' '),
    createSpacedChat('  '),
    createTimestampedChat(10),
    createTimestampedChat(11),
    createTimestampedChat(12),
  ])
    explanations.push(await server.explain(body));
  expect(await server.get(`/cache/requests?after=${initialSequenceNumber + 2}&limit=2`)).toEqual({
    requests: [explanations[4], explanations[3]],
    latest: initialSequenceNumber + 5,
  });
  const { causes, totals, cost } = await server.get('/cache/causes');
  expect(causes).toMatchObject([
    {
      cause: 'timestamp',
      requests: 2,
      lostTokens: explanations[3].lostTokens + explanations[4].lostTokens,
      example: explanations[4].id,
    },
    { cause: 'whitespace', requests: 1 },
  ]);
  expect(totals).toMatchObject({ requests: 5, byReason: { first_seen: 2, diverged: 3 } });
  expect(cost.withCache - cost.withoutLosses).toBeCloseTo((totals.lostTokens * 1.25) / 1e6, 9);
  await server.reset();
  expect(await server.get('/cache/requests')).toEqual({ requests: [], latest: initialSequenceNumber + 5 });
  expect((await server.request('GET', `/cache/requests/${explanations[4].id}`)).status).toBe(404);
  expect((await server.explain(createTimestampedChat(12))).reason).toBe('first_seen');
  expect((await server.request('GET', '/cache/requests?after=soon')).status).toBe(400);
});

it('explains why scoring a cached prompt misses once', async () => {
  const prompt = instructions.slice(0, 100);
  const scoreEnding = (ending) =>
    server.explain({ prompt: prompt + ending, echo: true, logprobs: 0 }, { path: '/v1/completions' });
  await server.explain({ prompt }, { path: '/v1/completions' });
  const [first, second] = [await scoreEnding('#yes'), await scoreEnding('%no')];
  expect(first).toMatchObject({ reason: 'missing_logprobs', tokens: { reused: 0 }, lostTokens: 100 });
  expect(second).toMatchObject({ reason: 'hit', tokens: { reused: 99 } });
});

it("fills Anthropic's diagnostics", async () => {
  const tools = ['read', 'write'].map((name) => ({
    name,
    description: generateProse(100),
    input_schema: { type: 'object' },
  }));
  const history = [createUserMessage(generateProse(100)), createAssistantMessage(generateProse(100))];
  const base = {
    model: 'any',
    max_tokens: 1,
    system: instructions,
    tools,
    messages: [...history, createUserMessage('Why?')],
  };
  const first = await server.anthropic.messages.create({ ...base, diagnostics: { previous_message_id: null } });
  const createMessage = (change, previous_message_id = first.id) =>
    server.anthropic.messages.create({ ...base, ...change, diagnostics: { previous_message_id } });
  const getMissReason = async (...request) => (await createMessage(...request)).diagnostics?.cache_miss_reason.type;
  expect(first.diagnostics).toBeNull();
  expect(
    await getMissReason({ messages: [...base.messages, createAssistantMessage('So.'), createUserMessage('And?')] }),
  ).toBeUndefined();
  expect(await getMissReason({ messages: [...history, createUserMessage('How?')] })).toBeUndefined();
  expect(await getMissReason({ tools: tools.slice(1) })).toBe('tools_changed');
  expect(await getMissReason({ messages: base.messages.with(0, createUserMessage('Edited')) })).toBe(
    'messages_changed',
  );
  expect(await getMissReason({}, 'msg_none')).toBe('previous_message_not_found');
  expect(await getMissReason({ cache_salt: 'other' })).toBe('previous_message_not_found');
  const [{ message }] = await collectChunks(await createMessage({ system: `Hello. ${instructions}`, stream: true }));
  const missedTokens =
    first.usage.input_tokens + first.usage.cache_read_input_tokens - message.usage.cache_read_input_tokens;
  expect(message.diagnostics).toEqual({
    cache_miss_reason: { type: 'system_changed', cache_missed_input_tokens: missedTokens },
  });
});

describe('tenants and salts', async () => {
  const apiKeys = ['a', 'b'].map((tenant) => ({ tenant, key: `key-${tenant}` }));
  const tenantServer = await startExplainServer({ apiKeys, adminKey: 'key-admin' });
  const getAuthHeaders = (name) => ({ authorization: `Bearer key-${name}` });
  const getStatus = async (path, name) =>
    (await fetch(tenantServer.url + path, { headers: getAuthHeaders(name) })).status;

  it('are never compared, and see only their own requests', async () => {
    const { id } = await tenantServer.explain(createTimestampedChat(10), { headers: getAuthHeaders('a') });
    expect((await tenantServer.explain(createTimestampedChat(11), { headers: getAuthHeaders('b') })).reason).toBe(
      'first_seen',
    );
    expect(
      (await tenantServer.explain(createTimestampedChat(12, { cache_salt: 's' }), { headers: getAuthHeaders('a') }))
        .reason,
    ).toBe('first_seen');
    expect(
      await Promise.all(['a', 'b', 'admin', 'none'].map((name) => getStatus(`/cache/requests/${id}`, name))),
    ).toEqual([200, 404, 403, 401]);
    expect((await tenantServer.get('/cache/requests', getAuthHeaders('b'))).requests).toMatchObject([{ tenant: 'b' }]);
    const body = { max_tokens: 1, messages: [createUserMessage('Hi')], diagnostics: { previous_message_id: id } };
    const { diagnostics } = await tenantServer.sendJson('POST', '/v1/messages', body, getAuthHeaders('b'));
    expect(diagnostics.cache_miss_reason.type).toBe('previous_message_not_found');
  });

  it("get no excerpt of a salted prompt, since the tenant's other callers could read it", async () => {
    const { divergence } = await tenantServer.explain(createTimestampedChat(13, { cache_salt: 's' }), {
      headers: getAuthHeaders('a'),
    });
    expect(divergence).toMatchObject({ cause: 'timestamp', excerpt: { shared: '', previous: '', current: '' } });
  });

  it('are cleared independently', async () => {
    await tenantServer.sendJson('DELETE', '/cache', {}, getAuthHeaders('a'));
    const countRequests = async (name) =>
      (await tenantServer.get('/cache/causes', getAuthHeaders(name))).totals.requests;
    expect([await countRequests('a'), await countRequests('b')]).toEqual([0, 2]);
  });
});

it('keeps no text for longer than --max-retention', async () => {
  const retentionServer = await startExplainServer({ maxRetentionMs: 10 * 60_000 });
  await retentionServer.explain(createTimestampedChat(10));
  retentionServer.advanceMinutes(6);
  const { id, divergence } = await retentionServer.explain(createTimestampedChat(11));
  expect(divergence.excerpt.previous).toMatch(/^0\. /);
  retentionServer.advanceMinutes(6);
  expect((await retentionServer.get('/cache/requests')).requests).toMatchObject([
    { id, divergence: { excerpt: { previous: '' } } },
  ]);
  retentionServer.advanceMinutes(6);
  expect((await retentionServer.get('/cache/requests')).requests).toEqual([]);
  expect((await retentionServer.explain(createTimestampedChat(12))).reason).toBe('first_seen');
});
