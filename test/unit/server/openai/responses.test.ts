import { describe, expect, it } from 'vitest';
import { startAgentServer, WEATHER } from '../../../support/server/agent-server.ts';
import { collectChunks, formatToolCall, waitUntil } from '../../../support/test-server.ts';

const server = await startAgentServer();
const tools = [{ type: 'function', ...WEATHER }];
const omitIds = (output) =>
  JSON.parse(JSON.stringify(output, (key, value) => (/^(id|call_id|parsed.*)$/.test(key) ? undefined : value)));

describe.each(server.openAiClients)('Responses through openai %i', (_, client) => {
  it('streams text in the documented order', async () => {
    server.setScriptedOutput('日本');
    const events = await collectChunks(await client.responses.create({ input: 'Hi', stream: true }));
    expect(events.map(({ type }) => type.replace('response.', ''))).toEqual([
      'created',
      'in_progress',
      'output_item.added',
      'content_part.added',
      'output_text.delta',
      'output_text.delta',
      'output_text.done',
      'content_part.done',
      'output_item.done',
      'completed',
    ]);
    expect(events.map((event) => event.sequence_number)).toEqual([...events.keys()]);
    expect(events.flatMap(({ delta }) => delta ?? [])).toEqual(['日', '本']);
  });

  it('returns the same reasoning, text and calls with and without streaming', async () => {
    server.setScriptedOutput(
      `<think>\nHm.\n</think>\n\nLooking.\n${formatToolCall('weather', '{"city": "Oslo"}')}\n${formatToolCall('weather', '{}')}`,
    );
    const nonStreamed = await client.responses.create({ input: 'Hi', tools });
    expect(nonStreamed).toMatchObject({ status: 'completed', output_text: 'Looking.' });
    expect(nonStreamed.output).toMatchObject([
      { type: 'reasoning', content: [{ type: 'reasoning_text', text: 'Hm.' }] },
      { type: 'message', status: 'completed' },
      { type: 'function_call', name: 'weather', arguments: '{"city": "Oslo"}' },
      { type: 'function_call', name: 'weather', arguments: '{}' },
    ]);
    const streamed = await client.responses.stream({ input: 'Hi', tools }).finalResponse();
    expect(omitIds(streamed.output)).toEqual(omitIds(nonStreamed.output));
  });

  it('is incomplete at max_output_tokens', async () => {
    server.setScriptedOutput('Hello');
    expect(await client.responses.stream({ input: 'Hi', max_output_tokens: 2 }).finalResponse()).toMatchObject({
      status: 'incomplete',
      incomplete_details: { reason: 'max_output_tokens' },
      output: [{ status: 'incomplete', content: [{ text: 'He' }] }],
    });
  });

  it.each([false, true])(
    'reports the tokens that were reused with stream %s, and counts tokens without a prefill',
    async (stream) => {
      const body = { input: 'Count me', cache_salt: crypto.randomUUID() };
      const { input_tokens } = await client.responses.inputTokens.count(body);
      for (const cached_tokens of [0, input_tokens - 1]) {
        const before = server.engine.getStats().computedTokens;
        const { usage } = await (stream
          ? client.responses.stream(body).finalResponse()
          : client.responses.create(body));
        await server.waitUntilIdle();
        expect(usage).toMatchObject({ input_tokens, input_tokens_details: { cached_tokens, cache_write_tokens: 0 } });
        expect(server.engine.getStats().computedTokens - before).toBe(input_tokens - cached_tokens);
      }
    },
  );

  it('rejects a context overflow before the stream begins', async () => {
    await expect(client.responses.create({ input: 'x'.repeat(5000), stream: true })).rejects.toMatchObject({
      status: 400,
      code: 'context_length_exceeded',
      param: 'input',
    });
  });
});

describe('a response', () => {
  const { responses, chat } = server.client;

  it('renders the same prompt as the equivalent chat', async () => {
    const call = { name: 'weather', arguments: '{}' };
    const messages = [
      { role: 'system', content: 'Be brief' },
      { role: 'user', content: 'a\nb' },
      { role: 'assistant', content: 'Looking.', reasoning_content: 'Hm.', tool_calls: [{ id: 'c', function: call }] },
      { role: 'tool', tool_call_id: 'c', content: 'Rain' },
    ];
    await chat.completions.create({ messages, tools: [{ type: 'function', function: WEATHER }], max_tokens: 1 });
    const chatPrompt = server.getLastPrompt();
    const input = [
      { role: 'user', content: ['a', 'b'].map((text) => ({ type: 'input_text', text })) },
      { type: 'reasoning', summary: [], content: [{ type: 'reasoning_text', text: 'Hm.' }] },
      { type: 'message', role: 'assistant', content: [{ type: 'output_text', text: 'Looking.' }] },
      { type: 'function_call', call_id: 'c', ...call },
      { type: 'function_call_output', call_id: 'c', output: 'Rain' },
    ];
    await responses.create({ instructions: 'Be brief', input, tools, max_output_tokens: 1 });
    expect(server.getLastPrompt()).toBe(chatPrompt);
  });

  it('enforces text.format', async () => {
    server.setScriptedOutput('No JSON here');
    const format = { type: 'json_schema', name: 'n', schema: { const: 7 } };
    expect(JSON.parse((await responses.create({ input: 'Hi', text: { format }, temperature: 0 })).output_text)).toBe(7);
  });

  it('returns logprobs on request', async () => {
    server.setScriptedOutput('ab');
    const { output } = await responses.create({
      input: 'Hi',
      include: ['message.output_text.logprobs'],
      top_logprobs: 2,
    });
    expect(output[0].content[0].logprobs.map((entry) => [entry.token, entry.top_logprobs.length])).toEqual([
      ['a', 2],
      ['b', 2],
    ]);
  });

  it('sends in_progress events with the accumulated text while idle, and response.failed on an error', async () => {
    const manualServer = await startAgentServer({ manual: true, keepAliveMs: 5 });
    manualServer.setScriptedOutput('Hello');
    const stream = manualServer.openAiClients[1][1].responses.stream({ input: 'Hi' });
    const events = [];
    stream.on('event', (event) => events.push(event));
    await waitUntil(() => expect(events.length).toBeGreaterThan(3));
    while (manualServer.engine.getStats().generatedTokens < 3) manualServer.engine.step();
    await waitUntil(() => expect(events.at(-1).response?.output[0].content[0].text).toBe('Hel'));
    manualServer.runner.failAtStep = manualServer.runner.steps + 1;
    manualServer.engine.step();
    await stream.done();
    expect(events.at(-1)).toMatchObject({ type: 'response.failed', response: { error: { code: 'server_error' } } });
    expect(events.map((event) => event.sequence_number)).toEqual([...events.keys()]);
  });
});

describe('Codex compatibility', () => {
  const codexFields = {
    store: false,
    stream: true,
    reasoning: null,
    include: ['reasoning.encrypted_content'],
    client_metadata: { any: 'thing' },
    tools: [
      { type: 'web_search' },
      { type: 'custom', name: 'apply_patch', format: { type: 'grammar', syntax: 'lark', definition: 'start: /.+/s' } },
      { type: 'namespace', name: 'mcp__sky', tools },
    ],
  };
  async function streamItems(body) {
    const events = await collectChunks(await server.client.responses.create({ ...codexFields, ...body }));
    const items = events.filter(({ type }) => type === 'response.output_item.done').map(({ item }) => item);
    return { items, usage: events.at(-1).response.usage };
  }

  it.each([
    ['{"input": "+a\\n+b', '+a\n+b'],
    ['{"input": "+a\\u00', '+a'],
    ['{"inp', ''],
  ])('returns the text so far of a custom tool call that is truncated at %j', async (json, input) => {
    const output = formatToolCall('apply_patch', `${json}@`).split('@')[0];
    server.setScriptedOutput(output);
    const { items } = await streamItems({ input: 'Go', max_output_tokens: output.length });
    expect(items).toMatchObject([{ type: 'custom_tool_call', status: 'incomplete', input }]);
  });

  it('hits the cache when the history is replayed under another session key', async () => {
    server.setScriptedOutput(
      `<think>\nHm.\n</think>\n\n${formatToolCall('mcp__sky__weather', '{}')}\n${formatToolCall('apply_patch', '{"input": "+a\\n"}')}`,
    );
    const input = [
      { role: 'developer', content: 'Rules' },
      { role: 'user', content: 'Go' },
    ];
    const { items, usage } = await streamItems({ input, prompt_cache_key: 'one' });
    expect(items).toMatchObject([
      { type: 'reasoning' },
      { type: 'function_call', namespace: 'mcp__sky', name: 'weather' },
      { type: 'custom_tool_call', name: 'apply_patch', input: '+a\n' },
    ]);
    expect(server.getLastPrompt()).not.toContain('web_search');
    const [{ encrypted_content }, ...calls] = items;
    const results = calls.map(({ type, call_id }) => ({ type: `${type}_output`, call_id, output: 'Done' }));
    const replayed = [
      ...input,
      { type: 'reasoning', summary: [], content: null, encrypted_content },
      ...calls,
      ...results,
    ];
    const next = await streamItems({ input: replayed, prompt_cache_key: 'two' });
    expect(next.usage.input_tokens_details.cached_tokens).toBe(usage.total_tokens - 1);
  });

  it('reports a context overflow inside the stream', async () => {
    const headers = { originator: 'codex_cli_rs' };
    const stream = await server.client.responses.create({ ...codexFields, input: 'x'.repeat(5000) }, { headers });
    expect((await collectChunks(stream)).at(-1).response.error.code).toBe('context_length_exceeded');
  });
});
