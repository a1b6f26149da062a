import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { beforeEach, describe, expect, it } from 'vitest';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import { createUserTurn, SDK_ADAPTERS } from '../../../support/sdk-adapters.ts';
import { formatToolCall } from '../../../support/test-server.ts';
import { createUniqueText, startVendorServer } from '../../../support/vendor-server.ts';

const server = await startVendorServer({ scripted: true, limits: { maxModelLength: 2 ** 16, pageCount: 1024 } });
const createBreakpointBlock = (text, ttl) => ({ type: 'text', text, cache_control: { type: 'ephemeral', ttl } });

async function sendMessage(system, content, fields, { anthropic } = server) {
  const body = { model: 'claude-sonnet-4-5', max_tokens: 1, system, messages: [{ role: 'user', content }], ...fields };
  const { usage } = await anthropic.messages.create(body);
  return { read: usage.cache_read_input_tokens, written: usage.cache_creation_input_tokens };
}

beforeEach(async () => {
  server.advanceMinutes(120);
  await server.model.resetPrefixCache();
  server.setScriptedOutput('Rope.');
});

describe('examples', () => {
  /** The numbers on each line that the example prints. */
  async function runExample(name) {
    const env = { ...process.env, REPRISE_URL: server.url };
    const { stdout } = await promisify(execFile)(process.execPath, [resolvePackagePath(`examples/${name}.ts`)], {
      env,
    });
    return stdout
      .trim()
      .split('\n')
      .map((line) => line.match(/\d+/g).map(Number));
  }

  it('anthropic-warm-up writes once, then only reads', async () => {
    const [[coldRead, written], ...rest] = await runExample('anthropic-warm-up');
    const [hitPercent, billPercent] = rest.pop();
    expect([coldRead, written > 2000]).toEqual([0, true]);
    expect(rest.map(([read, writtenAgain]) => [read >= written, writtenAgain])).toEqual(Array(3).fill([true, 0]));
    expect([hitPercent > 70, billPercent < 45]).toEqual([true, true]);
  });

  it('anthropic-conversation reads each earlier turn with its output', async () => {
    const [first, second, third] = await runExample('anthropic-conversation');
    expect([first[0], second[0], third[0]]).toEqual([0, first[1] + 'Rope.'.length, second[1] + 'Rope.'.length]);
  });

  it('openai-prompt-order hits only when the per-user text is last', async () => {
    const hits = (await runExample('openai-prompt-order')).map(([read, promptTokens]) => read > 0.95 * promptTokens);
    expect(hits).toEqual([false, false, false, false, true, true]);
  });

  it('gemini-named-cache reads its cache, and recreates it after it is deleted', async () => {
    const [[created], first, second, rebuilt, third] = await runExample('gemini-named-cache');
    expect(rebuilt).toEqual([created]);
    for (const [read] of [first, second, third]) expect(read).toBeGreaterThanOrEqual(created);
  });
});

describe('prompt layouts', async () => {
  const largeServer = await startVendorServer({
    limits: { maxModelLength: 2 ** 16, pageCount: 2 ** 14, maxBatchTokens: 8192 },
  });

  it('caches a 50,000-token system prompt', async () => {
    const system = [{ type: 'text', text: 'Answer from the manual.' }, createBreakpointBlock(createUniqueText(50_000))];
    const { written } = await sendMessage(system, 'First?', {}, largeServer);
    expect(written).toBeGreaterThan(50_000);
    expect((await sendMessage(system, 'Second?', {}, largeServer)).read).toBeGreaterThanOrEqual(written);
  });

  it('keeps a named cache of over 32,768 tokens', async () => {
    const { gemini3 } = largeServer;
    const model = 'gemini-1.5-pro';
    const { name } = await gemini3.caches.create({
      model,
      config: { contents: createUniqueText(33_000), ttl: '3600s' },
    });
    const config = { cachedContent: name, maxOutputTokens: 1 };
    const { usageMetadata } = await gemini3.models.generateContent({ model, contents: 'Well?', config });
    expect(usageMetadata.cachedContentTokenCount).toBeGreaterThan(33_000);
  });

  it('retains a prefix for two idle hours with a one-token request every four minutes', async () => {
    const system = [createBreakpointBlock(createUniqueText(1500))];
    const { written } = await sendMessage(system, 'ping');
    for (let round = 0; round < 30; round++) {
      server.advanceMinutes(4);
      expect((await sendMessage(system, 'ping')).written).toBe(0);
    }
    server.advanceMinutes(4);
    await server.evictUnleasedPages();
    expect((await sendMessage(system, 'A real question')).read).toBeGreaterThanOrEqual(written);
  });

  it('prefills once for concurrent cold requests with the same prefix', async () => {
    const system = [createBreakpointBlock(createUniqueText(2000))];
    const responses = await Promise.all(
      Array.from({ length: 8 }, (_, worker) => sendMessage(system, `Worker ${worker}`)),
    );
    expect(responses.filter(({ read }) => read < 2000)).toHaveLength(1);
    expect(responses.filter(({ written }) => written > 0)).toHaveLength(1);
  });

  it("shares a global layer between customers, and a customer's layers between its users", async () => {
    const system = [createBreakpointBlock(createUniqueText(500), '1h')];
    const createCustomerLayers = () => [
      createBreakpointBlock(createUniqueText(400)),
      createBreakpointBlock(createUniqueText(100)),
    ];
    const [firstCustomerLayers, secondCustomerLayers] = [createCustomerLayers(), createCustomerLayers()];
    const sendWithLayers = (layers, text) => sendMessage(system, [...layers, { type: 'text', text }]);
    const { written } = await sendWithLayers(firstCustomerLayers, 'Ann asks.');
    const other = await sendWithLayers(secondCustomerLayers, 'Bob asks.');
    expect([other.read > 500, other.read < 530, other.read + other.written]).toEqual([true, true, written]);
    await server.evictUnleasedPages();
    expect((await sendWithLayers(firstCustomerLayers, 'Cyd asks.')).read).toBeGreaterThanOrEqual(written);
  });

  it('retains 25 tools through a slow agent step with the one-hour TTL', async () => {
    const tools = Array.from({ length: 25 }, (_, index) => ({
      name: `tool_${index}`,
      description: createUniqueText(40),
      input_schema: { type: 'object' },
    }));
    tools.at(-1).cache_control = { type: 'ephemeral', ttl: '1h' };
    server.setScriptedOutput(formatToolCall('tool_3', '{}'));
    const { written } = await sendMessage(undefined, 'Start.', { tools, max_tokens: 100 });
    expect(written).toBeGreaterThan(25 * 40);
    server.advanceMinutes(20);
    await server.evictUnleasedPages();
    expect((await sendMessage(undefined, 'Go on.', { tools })).read).toBeGreaterThanOrEqual(written);
    expect((await sendMessage(undefined, 'Go on.', { tools: tools.slice(1) })).read).toBeLessThan(written / 4);
  });

  describe.each(Object.keys(SDK_ADAPTERS))('through %s', (name) => {
    const getCachedTokens = async (system, turns = [createUserTurn('Well?')]) =>
      (await SDK_ADAPTERS[name](server, { system, turns, maxTokens: 1 })).cachedTokens;
    /** A special token and "system\n". */
    const HEADER_TOKENS = 8;

    it('reuses a codebase up to the one character that changed', async () => {
      const code = createUniqueText(1500);
      await getCachedTokens(code);
      expect(await getCachedTokens(`${code.slice(0, 1000)}\t${code.slice(1001)}`)).toBe(HEADER_TOKENS + 1000);
    });

    it('keeps a cache for each document, and reuses retrieved ones only in a fixed order', async () => {
      const [first, second] = [createUniqueText(500), createUniqueText(500)];
      await getCachedTokens(first + second);
      expect(await getCachedTokens(second + first)).toBeLessThan(20);
      expect(await getCachedTokens([second, first].sort().join(''))).toBeGreaterThan(1000);
      for (const document of [first, second]) expect(await getCachedTokens(document)).toBe(HEADER_TOKENS + 500);
    });

    it('reuses few-shot examples and history, until they are rotated or edited', async () => {
      const fewShotExamples = [0, 1, 2].map(() => [
        createUserTurn(createUniqueText(200)),
        { role: 'assistant', text: createUniqueText(50) },
      ]);
      const getCachedTokensWithExamples = (examples, question) =>
        getCachedTokens('Classify.', [...examples.flat(), createUserTurn(question)]);
      await getCachedTokensWithExamples(fewShotExamples, 'First');
      expect(await getCachedTokensWithExamples(fewShotExamples, 'Second')).toBeGreaterThan(750);
      expect(
        await getCachedTokensWithExamples([...fewShotExamples.slice(1), fewShotExamples[0]], 'Second'),
      ).toBeLessThan(40);
    });
  });

  it('returns the same schema-constrained output on a retry, and prefills only one token', async () => {
    const chat = {
      system: createUniqueText(1200),
      turns: [createUserTurn('Score it.')],
      schema: { enum: ['good', 'bad'] },
    };
    const first = await SDK_ADAPTERS.anthropic(server, chat);
    expect(chat.schema.enum).toContain(JSON.parse(first.text));
    expect(await SDK_ADAPTERS.anthropic(server, chat)).toEqual({ ...first, cachedTokens: first.promptTokens - 1 });
  });
});
