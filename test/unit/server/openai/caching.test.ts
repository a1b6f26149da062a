import { beforeEach, describe, expect, it } from 'vitest';
import { startAgentServer } from '../../../support/server/agent-server.ts';
import { buildChatRequest, MINUTE_MS } from '../../../support/test-server.ts';

const server = await startAgentServer({ limits: { pageCount: 64 }, eviction: 'lru' });
const { responses } = server.openAiClients[1][1];
/** `<|im_start|>user\n` */
const HEADER_TOKENS = 6;
const createTextPart = (text, fields) => ({ type: 'text', text, ...fields });
const createBreakpointPart = (text, ttl) =>
  createTextPart(text, { prompt_cache_breakpoint: { mode: 'explicit', ttl } });
const getCacheUsage = async ({ postJson }, body) =>
  (await postJson('/v1/chat/completions', body)).usage.prompt_tokens_details;
const fillCache = async () => {
  for (const letter of 'wxyz') await getCacheUsage(server, buildChatRequest(letter.repeat(400)));
};
async function listLeases() {
  const live = await server.engine.listLeases();
  return live.map(({ tokenCount, ttlMs }) => [tokenCount - HEADER_TOKENS, ttlMs / MINUTE_MS]).sort(([a], [b]) => a - b);
}
beforeEach(() => server.postJson('/reset_prefix_cache'));

describe('leases', () => {
  const fiveBreakpoints = [...'abcde'].map((text) => createBreakpointPart(text));
  it.each([
    ['none by default', 'abc', { prompt_cache_key: 'k', prompt_cache_retention: 'in_memory' }, []],
    ['the implicit one', 'abc', { prompt_cache_options: {} }, [[3, 30]]],
    ['the implicit one for a model that has it', 'abc', { model: 'gpt-5.6-mini' }, [[3, 30]]],
    ['24 hours for prompt_cache_retention', 'abc', { prompt_cache_retention: '24h' }, [[3, 1440]]],
    ['none if explicit with no breakpoint', 'abc', { prompt_cache_options: { mode: 'explicit' } }, []],
    [
      'one per breakpoint, each with its TTL',
      [createBreakpointPart('ab', '12h'), createTextPart('c')],
      {},
      [
        [2, 720],
        [4, 30],
      ],
    ],
    [
      'the last three and the implicit one',
      [...fiveBreakpoints, createTextPart('f')],
      {},
      [5, 7, 9, 11].map((end) => [end, 30]),
    ],
    [
      'the last four',
      fiveBreakpoints,
      { prompt_cache_options: { mode: 'explicit' } },
      [3, 5, 7, 9].map((end) => [end, 30]),
    ],
    [
      "created by Anthropic's cache_control",
      [createTextPart('ab', { cache_control: { type: 'ephemeral', ttl: '1h' } }), createTextPart('c')],
      {},
      [
        [2, 60],
        [4, 30],
      ],
    ],
  ])('are %s', async (_, content, fields, expected) => {
    const counts = await getCacheUsage(server, buildChatRequest(content, fields));
    expect(await listLeases()).toEqual(expected);
    expect(counts.cache_write_tokens).toBe(expected.length && HEADER_TOKENS + expected.at(-1)[0]);
  });

  it('protect a prefix from eviction until they expire, and are renewed by each hit', async () => {
    const document = 'd'.repeat(100);
    await getCacheUsage(server, buildChatRequest([createBreakpointPart(document)]));
    for (const [idleMinutes, isCached] of [
      [29, true],
      [29, true],
      [31, false],
    ]) {
      server.advanceClock(idleMinutes * MINUTE_MS);
      await fillCache();
      expect((await getCacheUsage(server, buildChatRequest(`${document}?`))).cached_tokens >= HEADER_TOKENS + 100).toBe(
        isCached,
      );
    }
  });

  it('are created by a prewarm, which generates nothing', async () => {
    const input = [{ role: 'user', content: [createBreakpointPart('ab', '12h'), createTextPart('cde')] }];
    expect(await responses.create({ input, prompt_cache_options: { prewarm: true } })).toMatchObject({
      status: 'completed',
      output: [],
      usage: {
        output_tokens: 0,
        input_tokens_details: {
          cache_write_tokens: 12,
          cache_write_tokens_details: { ttl_12h_tokens: 8, ttl_30m_tokens: 4 },
        },
      },
    });
  });

  it('are not reported as written beyond the quota', async () => {
    const lowQuotaServer = await startAgentServer({ limits: { pageCount: 64 }, leaseShare: 0.1 });
    expect(
      (await getCacheUsage(lowQuotaServer, buildChatRequest([createBreakpointPart('d'.repeat(200))])))
        .cache_write_tokens,
    ).toBe(0);
  });
});

it('partitions the cache by prompt_cache_key only with --partition-by-cache-key', async () => {
  const partitionedServer = await startAgentServer({ partitionByCacheKey: true });
  async function listHits(target) {
    const counts = [];
    for (const key of ['a', 'b', 'a'])
      counts.push(await getCacheUsage(target, buildChatRequest('Hi', { prompt_cache_key: key })));
    return counts.map(({ cached_tokens }) => cached_tokens > 0);
  }
  expect([await listHits(server), await listHits(partitionedServer)]).toEqual([
    [false, true, true],
    [false, false, true],
  ]);
});

it('reports why an earlier response was not reused', async () => {
  const { id } = await responses.create({ input: 'Question' });
  const getDiagnostics = async (body, comparison_response_id = id) =>
    (await responses.create({ input: 'Question', ...body, prompt_cache_options: { comparison_response_id } }))
      .prompt_cache_diagnostics;
  expect(await getDiagnostics({})).toEqual({ type: 'cache_hit' });
  expect(await getDiagnostics({ input: 'Xuestion' })).toMatchObject({
    type: 'cache_miss',
    reason: 'input_changed',
    cache_missed_tokens: 20,
  });
  expect(await getDiagnostics({ tools: [{ type: 'function', name: 'f' }] })).toMatchObject({ reason: 'tools_changed' });
  expect(await getDiagnostics({}, 'resp_none')).toEqual({ type: 'comparison_response_not_found' });
  await server.postJson('/reset_prefix_cache');
  expect(await getDiagnostics({})).toEqual({ type: 'unavailable' });
});

describe('vendor accounting', async () => {
  const vendorUsageServer = await startAgentServer({ usage: 'vendor' });
  const getCachedTokens = async (...request) =>
    (await getCacheUsage(vendorUsageServer, buildChatRequest(...request))).cached_tokens;

  it('applies a minimum length, 128-token increments and a TTL for older models', async () => {
    expect([await getCachedTokens('s'.repeat(900)), await getCachedTokens('s'.repeat(900))]).toEqual([0, 0]);
    expect([await getCachedTokens('l'.repeat(1200)), await getCachedTokens('l'.repeat(1200))]).toEqual([0, 1152]);
    expect(await getCachedTokens('l'.repeat(1200), { model: 'another' })).toBe(0);
    vendorUsageServer.advanceClock(6 * MINUTE_MS);
    expect(await getCachedTokens('l'.repeat(1200))).toBe(0);
  });

  it('is exact to the breakpoint for newer models', async () => {
    const buildRequest = (question) =>
      buildChatRequest([createBreakpointPart('n'.repeat(1100)), createTextPart(question)], {
        prompt_cache_options: { mode: 'explicit' },
      });
    expect(await getCacheUsage(vendorUsageServer, buildRequest('One'))).toEqual({
      cached_tokens: 0,
      cache_write_tokens: 1106,
    });
    expect(await getCacheUsage(vendorUsageServer, buildRequest('Other'))).toEqual({
      cached_tokens: 1106,
      cache_write_tokens: 0,
    });
  });

  it('finds a breakpoint that is no longer among the last four', async () => {
    const document = createBreakpointPart('o'.repeat(1100));
    const explicit = { prompt_cache_options: { mode: 'explicit' } };
    await getCachedTokens([document], explicit);
    expect(await getCachedTokens([document, ...[...'abcd'].map((text) => createBreakpointPart(text))], explicit)).toBe(
      1106,
    );
  });
});
