import { describe, expect, it } from 'vitest';
import { buildChatRequest, collectChunks, startTestServer } from '../../support/test-server.ts';

const MAX_MODEL_LENGTH = 256;
const server = await startTestServer({ limits: { maxModelLength: MAX_MODEL_LENGTH } });
const createTokenIds = (count) => Array.from({ length: count }, (_, index) => index % 200);

async function getUsage(api, body) {
  const response = await api.create({ ...body, max_tokens: 2, stream_options: { include_usage: true } });
  return body.stream ? (await collectChunks(response)).at(-1).usage : response.usage;
}
const getCachedTokens = async (body) =>
  (await getUsage(server.client.completions, body)).prompt_tokens_details.cached_tokens;

describe('usage', () => {
  describe.each([false, true])('with stream %s', (stream) => {
    it.each([
      ['chat', server.client.chat.completions, buildChatRequest('A question that is asked twice')],
      ['text', server.client.completions, { prompt: 'A prompt that is sent twice' }],
    ])('counts a %s prompt identically cold and warm, matching the engine counters', async (_name, api, body) => {
      await server.postJson('/reset_prefix_cache');
      const { count } = await server.postJson('/tokenize', body);
      for (const cached of [0, count - 1]) {
        const before = server.engine.getStats().computedTokens;
        const usage = await getUsage(api, { ...body, stream });
        await server.waitUntilIdle();
        expect(usage).toMatchObject({ prompt_tokens: count, prompt_tokens_details: { cached_tokens: cached } });
        expect(server.engine.getStats().computedTokens - before).toBe(count - cached);
      }
    });
  });

  it('reuses up to the exact token where two prompts diverge', async () => {
    await getCachedTokens({ prompt: createTokenIds(100) });
    expect(await getCachedTokens({ prompt: [...createTokenIds(37), 250, 251] })).toBe(37);
  });

  it('shares nothing between salts', async () => {
    const counts = [];
    for (const cache_salt of ['a', 'b', null, 'a'])
      counts.push(await getCachedTokens({ prompt: 'salted', cache_salt }));
    expect(counts).toEqual([0, 0, 0, 5]);
  });

  it('reuses nothing with the prefix cache off', async () => {
    const uncachedServer = await startTestServer({ prefixCache: false });
    await getUsage(uncachedServer.client.completions, { prompt: createTokenIds(50) });
    const usage = await getUsage(uncachedServer.client.completions, { prompt: createTokenIds(50) });
    expect(usage.prompt_tokens_details.cached_tokens).toBe(0);
  });
});

describe('the context window', () => {
  it('clamps a huge max_tokens to the remaining context', async () => {
    const body = { prompt: createTokenIds(MAX_MODEL_LENGTH - 1), max_tokens: 1e12, ignore_eos: true };
    const { usage, choices } = await server.client.completions.create(body);
    expect([usage.completion_tokens, choices[0].finish_reason]).toEqual([1, 'length']);
  });

  it.each([MAX_MODEL_LENGTH, MAX_MODEL_LENGTH + 1, 5 * MAX_MODEL_LENGTH])(
    'rejects %i tokens with the length and the limit, before any SSE byte',
    async (count) => {
      const rejection = await server.client.completions
        .create({ prompt: createTokenIds(count), stream: true })
        .catch((error) => error);
      expect(rejection).toMatchObject({ status: 400, code: 'context_length_exceeded', param: 'prompt' });
      for (const number of [MAX_MODEL_LENGTH, count]) expect(rejection.message).toContain(String(number));
    },
  );

  it('names messages when a chat overflows', async () => {
    const response = server.client.chat.completions.create(
      buildChatRequest('word '.repeat(MAX_MODEL_LENGTH), { stream: true }),
    );
    await expect(response).rejects.toMatchObject({ status: 400, code: 'context_length_exceeded', param: 'messages' });
  });

  it('cancels every prompt when one prompt overflows', async () => {
    const before = server.engine.getStats().generatedTokens;
    const response = await server.post('/v1/completions', {
      prompt: [createTokenIds(5), createTokenIds(MAX_MODEL_LENGTH)],
      max_tokens: 200,
      ignore_eos: true,
    });
    expect(response.status).toBe(400);
    await server.waitUntilIdle();
    expect(server.engine.getStats().generatedTokens).toBe(before);
  });
});
