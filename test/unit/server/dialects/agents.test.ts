import { describe, expect, it } from 'vitest';
import { createUserTurn, SDK_ADAPTERS } from '../../../support/sdk-adapters.ts';
import { AGENT_TEMPLATE, formatToolCall } from '../../../support/test-server.ts';
import { createUniqueText, startVendorServer, WEATHER_SCHEMA } from '../../../support/vendor-server.ts';

const GEMINI = {
  tools: 'STOP',
  length: 'MAX_TOKENS',
  window: 'MAX_TOKENS',
  overflow: /token count \(\d+\) exceeds .* \(\d+\)/,
};
const OPENAI_OVERFLOW = /maximum context length is \d+ tokens\. However, your messages resulted in \d+ tokens/;
const EXPECTED_BY_DIALECT = {
  openai: { tools: 'tool_calls', length: 'length', window: 'length', overflow: OPENAI_OVERFLOW },
  responses: {
    tools: 'completed',
    length: 'max_output_tokens',
    window: 'max_output_tokens',
    overflow: OPENAI_OVERFLOW,
  },
  anthropic: {
    tools: 'tool_use',
    length: 'max_tokens',
    window: 'model_context_window_exceeded',
    overflow: /(?<=^400 )prompt is too long: \d+ tokens > \d+ maximum/,
  },
  gemini2: GEMINI,
  gemini3: GEMINI,
};
const CASES = Object.keys(EXPECTED_BY_DIALECT).flatMap((name) => [false, true].map((stream) => ({ name, stream })));
const MAX_MODEL_LENGTH = 2048;
const tools = [
  { name: 'note', description: 'Keeps a note', parameters: { type: 'object' } },
  { name: 'weather', description: 'Reads the sky', parameters: { ...WEATHER_SCHEMA, additionalProperties: false } },
];

const server = await startVendorServer({
  scripted: true,
  chatTemplatePath: AGENT_TEMPLATE,
  keepAliveMs: 5,
  limits: { maxModelLength: MAX_MODEL_LENGTH },
});

describe.each(CASES)('$name, stream: $stream', ({ name, stream }) => {
  const expected = EXPECTED_BY_DIALECT[name];
  const sendChat = (chat) =>
    SDK_ADAPTERS[name](server, { turns: [createUserTurn(createUniqueText(20))], stream, ...chat });

  it.each([undefined, ['}}}}!']])(
    'assembles parallel calls that arrive a byte at a time, with stop %j',
    async (stop) => {
      const argumentTexts = ['{}', '{"n": 12}', '{"a": {"b": ["say \\"hi\\" </tool_call>", "日本"]}}'];
      server.setScriptedOutput(`On it.\n${argumentTexts.map((json) => formatToolCall('note', json)).join('\n')}`);
      const response = await sendChat({ tools, stop, maxTokens: 400 });
      expect(response).toMatchObject({ text: 'On it.', finish: expected.tools });
      expect(response.calls).toEqual(
        argumentTexts.map((json) => ({ id: expect.any(String), name: 'note', args: JSON.parse(json) })),
      );
      expect(new Set(response.calls.map(({ id }) => id)).size).toBe(3);
    },
  );

  it('reports the length limit for a truncated call', async () => {
    server.setScriptedOutput(formatToolCall('note', '{"text": "a long note that will never be finished"}'));
    expect((await sendChat({ tools, maxTokens: 60 })).finish).toBe(expected.length);
  });

  it('reuses a generated call with unsorted keys when it is replayed with its result', async () => {
    const turns = [createUserTurn(createUniqueText(20))];
    const defaultTemplateServer = await startVendorServer({ scripted: true });
    defaultTemplateServer.setScriptedOutput(formatToolCall('note', '{"z": 1, "a": 2}'));
    const first = await SDK_ADAPTERS[name](defaultTemplateServer, { tools, turns, stream });
    turns.push({ role: 'assistant', calls: first.calls }, { role: 'tool', call: first.calls[0], text: 'Kept.' });
    const second = await SDK_ADAPTERS[name](defaultTemplateServer, { tools, turns, stream, maxTokens: 1 });
    expect(second.cachedTokens).toBe(first.promptTokens + first.outputTokens - 1);
  });

  it('forces the named tool although the model would generate text', async () => {
    server.setScriptedOutput('No.');
    const { calls, finish } = await sendChat({ tools, forcedTool: 'weather' });
    expect(calls[0]).toMatchObject({ name: 'weather', args: { city: expect.stringMatching(/^(Oslo|Lima)$/) } });
    expect(finish).toBe(expected.tools);
  });

  // Anthropic has no field for it.
  it.skipIf(name === 'anthropic')('restricts calls to the allowed tools without a cache miss', async () => {
    server.setScriptedOutput(formatToolCall('note', '{}'));
    const chat = {
      turns: [createUserTurn(createUniqueText(20))],
      tools: [...tools, { name: 'clock', parameters: { properties: {} } }],
    };
    const unrestricted = await sendChat(chat);
    const restricted = await sendChat({ ...chat, allowedTools: ['weather', 'clock'] });
    expect([unrestricted.calls[0].name, restricted.calls[0].name]).toEqual([
      'note',
      expect.stringMatching(/^(weather|clock)$/),
    ]);
    expect(restricted.cachedTokens).toBe(unrestricted.promptTokens - 1);
    await expect(sendChat({ ...chat, allowedTools: ['clock', 'oven'] })).rejects.toMatchObject({ status: 400 });
  });

  it('constrains the output to a schema, and rejects a malformed keyword', async () => {
    server.setScriptedOutput('No.');
    const { text } = await sendChat({ schema: tools[1].parameters });
    expect(JSON.parse(text)).toEqual({ city: expect.stringMatching(/^(Oslo|Lima)$/) });
    await expect(sendChat({ schema: { type: 'integer', multipleOf: 0 } })).rejects.toMatchObject({
      status: 400,
      message: expect.stringContaining('multipleOf'),
    });
  });

  it('continues a final assistant turn without repeating it', async () => {
    server.setScriptedOutput(' blue.');
    const { text } = await sendChat({ turns: [createUserTurn('Which colour?'), { role: 'assistant', text: 'It is' }] });
    expect(server.getLastPrompt()).toMatch(/It is$/);
    expect(text).toBe(' blue.');
  });

  it('never splits characters that span several tokens', async () => {
    server.setScriptedOutput('日本 👩‍👩‍👧 ok');
    expect((await sendChat({ stop: ['👩‍👩‍👦'] })).text).toBe('日本 👩‍👩‍👧 ok');
  });

  it('reports the same prompt size cold and warm, and computes only the uncached tokens', async () => {
    server.setScriptedOutput('Yes.');
    await server.model.resetPrefixCache();
    const chat = { turns: [createUserTurn(createUniqueText(400))] };
    const cold = await sendChat(chat);
    expect(cold).toMatchObject({ cachedTokens: 0, promptTokens: server.getLastPrompt().length, outputTokens: 5 });
    expect(await sendChat(chat)).toEqual({ ...cold, cachedTokens: cold.promptTokens - 1 });
  });

  it('accepts an output limit beyond the context window, and stops when the window is full', async () => {
    server.setScriptedOutput('x'.repeat(400));
    const response = await sendChat({ turns: [createUserTurn(createUniqueText(1900))], maxTokens: 20_000 });
    expect(response).toMatchObject({ finish: expected.window, outputTokens: MAX_MODEL_LENGTH - response.promptTokens });
  });

  it("rejects a prompt that exceeds the context window with a 400 in the vendor's wording", async () => {
    const templateTokens = (await sendChat({ turns: [createUserTurn('x')], maxTokens: 1 })).promptTokens - 1;
    const sendPromptOfLength = (tokens) => sendChat({ turns: [createUserTurn('x'.repeat(tokens - templateTokens))] });
    expect((await sendPromptOfLength(MAX_MODEL_LENGTH - 1)).outputTokens).toBe(1);
    for (const tokens of [MAX_MODEL_LENGTH, MAX_MODEL_LENGTH + 1, 5 * MAX_MODEL_LENGTH]) {
      const { status, message } = await sendPromptOfLength(tokens).catch((error) => error);
      expect(status).toBe(400);
      const numbers = message.match(expected.overflow)[0].match(/\d+/g).map(Number);
      // OpenAI's message begins with the context length. The others end with the maximum prompt length.
      const isOpenAi = expected.overflow === OPENAI_OVERFLOW;
      expect(numbers).toEqual(isOpenAi ? [MAX_MODEL_LENGTH, tokens] : [tokens, Math.min(MAX_MODEL_LENGTH, tokens - 1)]);
    }
  });

  it('parses the response after the keep-alives of a slow prefill', async () => {
    server.setScriptedOutput('Late.');
    server.runner.delayMs = 10;
    const response = await sendChat({ turns: [createUserTurn(createUniqueText(1500))] }).finally(() => {
      server.runner.delayMs = 0;
    });
    expect(response.text).toBe('Late.');
  });

  it('raises an error when the model fails during generation', async () => {
    const failingServer = await startVendorServer({ scripted: true, limits: { failAtStep: 4 } });
    failingServer.setScriptedOutput('Never finished.');
    await expect(SDK_ADAPTERS[name](failingServer, { turns: [createUserTurn('Hello')], stream })).rejects.toThrow(
      /api_error|INTERNAL|server_error|scripted failure/,
    );
  });
});
