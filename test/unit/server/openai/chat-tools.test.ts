import { describe, expect, it } from 'vitest';
import { startAgentServer, WEATHER } from '../../../support/server/agent-server.ts';
import { buildChatRequest, formatToolCall, toByteTokens } from '../../../support/test-server.ts';

const server = await startAgentServer();
const tools = [WEATHER, { name: 'clock' }].map((definition) => ({ type: 'function', function: definition }));
const getCalls = ({ tool_calls }) => tool_calls.map(({ function: call }) => [call.name, call.arguments]);

describe.each(server.openAiClients)('chat through openai %i', (_, client) => {
  /** Returns the choice without streaming, and as the SDK assembles it from a stream. */
  async function generateBothModes(body) {
    const responses = [
      await client.chat.completions.create(body),
      await client.chat.completions.stream(body).finalChatCompletion(),
    ];
    return responses.map(({ choices }) => choices[0]);
  }

  it.each(['{}', '{"days": 12}', '{"z": {"a": [1]}, "a": null}', '{"city": "\\"日本\\" </tool_call>"}'])(
    'returns two calls, the first with %s',
    async (json) => {
      server.setScriptedOutput(`${formatToolCall('weather', json)}\n${formatToolCall('clock', '{}')}`);
      for (const { message, finish_reason } of await generateBothModes(
        buildChatRequest('Hi', { tools, stop: 'never' }),
      )) {
        expect([message.content, finish_reason]).toEqual([null, 'tool_calls']);
        expect(getCalls(message)).toEqual([
          ['weather', json],
          ['clock', '{}'],
        ]);
        expect(new Set(message.tool_calls.map(({ id }) => id)).size).toBe(2);
      }
    },
  );

  it('reports the length limit for a truncated call', async () => {
    server.setScriptedOutput(formatToolCall('weather', '{"city": "Llanfairpwllgwyngyll"}'));
    const choices = await generateBothModes(buildChatRequest('Hi', { tools, max_tokens: 60 }));
    expect(choices.map((choice) => choice.finish_reason)).toEqual(['length', 'length']);
  });

  it('separates reasoning, including call syntax inside it, from the content', async () => {
    const reasoning = `Maybe ${formatToolCall('clock', '{}')} or not.`;
    server.setScriptedOutput(`<think>\n${reasoning}\n</think>\n\nLooking.\n${formatToolCall('weather', '{}')}`);
    const { choices, usage } = await client.chat.completions.create(buildChatRequest('Hi', { tools }));
    expect(choices[0].message).toMatchObject({ content: 'Looking.', reasoning_content: reasoning });
    expect(getCalls(choices[0].message)).toEqual([['weather', '{}']]);
    expect(usage.completion_tokens_details.reasoning_tokens).toBeGreaterThanOrEqual(reasoning.length);
    let streamed = '';
    for await (const chunk of await client.chat.completions.create(buildChatRequest('Hi', { tools, stream: true }))) {
      streamed += chunk.choices[0].delta.reasoning_content ?? '';
    }
    expect(streamed).toBe(reasoning);
  });

  it('rejects a context overflow before the stream begins', async () => {
    await expect(
      client.chat.completions.create(buildChatRequest('x'.repeat(5000), { stream: true })),
    ).rejects.toMatchObject({
      status: 400,
      code: 'context_length_exceeded',
    });
  });
});

describe('a chat', () => {
  const createChat = (body) => server.client.chat.completions.create(body);

  it('reuses a generated call when it is replayed, with a developer message after each result', async () => {
    server.setScriptedOutput(formatToolCall('weather', '{"z": 1.0, "a": 2}'));
    const messages = [{ role: 'user', content: 'Loop' }];
    let computedTokenCount = 0;
    for (let turn = 0; turn < 4; turn++) {
      const { choices, usage } = await createChat({ model: 'any', messages, tools });
      expect(usage.prompt_tokens_details.cached_tokens).toBeGreaterThanOrEqual(computedTokenCount);
      computedTokenCount = usage.total_tokens - 1;
      const { message } = choices[0];
      messages.push(message, { role: 'tool', tool_call_id: message.tool_calls[0].id, content: 'Rain' });
      messages.push({ role: 'developer', content: `Reminder ${turn}` });
    }
    expect(server.getLastPrompt()).toMatch(/Rain.*Reminder 0.*Rain.*Reminder 1.*Rain.*Reminder 2/s);
  });

  it.each(['none', 'high'])(
    'reuses the full common prefix under a template that rewrites earlier turns, at effort %s',
    async (effort) => {
      await server.model.resetPrefixCache();
      const output = effort === 'none' ? 'Yes.' : '<think>\nHm.\n</think>\n\nYes.';
      server.setScriptedOutput(output);
      const messages = [];
      let computedTokens = [];
      for (let turn = 0; turn < 5; turn++) {
        messages.push({ role: 'user', content: `Question ${turn}` });
        const { choices, usage } = await createChat({ messages, reasoning_effort: effort });
        const prompt = [...server.submitted.at(-1).promptTokenIds];
        expect(usage.prompt_tokens_details.cached_tokens).toBe(
          prompt.findIndex((token, index) => token !== computedTokens[index]),
        );
        const reused = await server.model.detokenize(prompt.slice(0, usage.prompt_tokens_details.cached_tokens));
        expect(reused.match(/Question \d/g) ?? []).toHaveLength(turn);
        computedTokens = [...prompt, ...toByteTokens(output)];
        messages.push(choices[0].message);
      }
    },
  );

  it('preserves key order and number literals in a tool schema', async () => {
    const schema = '{"properties": {"10": {"minimum": 1.0}, "2": {"const": 9007199254740993}}}';
    const body = `{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1,
      "tools": [{"type": "function", "function": {"name": "f", "parameters": ${schema}}}]}`;
    const headers = { 'content-type': 'application/json' };
    await (await fetch(`${server.url}/v1/chat/completions`, { method: 'POST', headers, body })).json();
    expect(server.getLastPrompt()).toContain(schema);
  });

  it('makes the call that tool_choice names, and only one without parallel calls', async () => {
    const fields = { tools, temperature: 0, max_tokens: 200, reasoning_effort: 'none' };
    server.setScriptedOutput(`${formatToolCall('clock', '{}')}\n${formatToolCall('clock', '{}')}`);
    const single = await createChat(buildChatRequest('Hi', { ...fields, parallel_tool_calls: false }));
    expect(getCalls(single.choices[0].message)).toEqual([['clock', '{}']]);
    const forced = await createChat(
      buildChatRequest('Hi', { ...fields, tool_choice: { type: 'function', function: { name: 'weather' } } }),
    );
    expect(forced.choices[0].message.tool_calls[0].function.name).toBe('weather');
    const none = await createChat(buildChatRequest('Hi', { ...fields, tool_choice: 'none' }));
    expect(none.choices[0].message.tool_calls).toBeUndefined();
  });

  it('allows text, but no other tool, with allowed_tools in auto mode', async () => {
    const tool_choice = { type: 'allowed_tools', allowed_tools: { mode: 'auto', tools: [tools[1]] } };
    const body = buildChatRequest('Hi', {
      tools,
      tool_choice,
      temperature: 0,
      max_tokens: 200,
      reasoning_effort: 'none',
    });
    server.setScriptedOutput('No need.');
    expect((await createChat(body)).choices[0].message.content).toBe('No need.');
    server.setScriptedOutput(formatToolCall('weather', '{}'));
    expect(new Set(getCalls((await createChat(body)).choices[0].message).map(([name]) => name))).toEqual(
      new Set(['clock']),
    );
  });

  it('enforces a schema that the unconstrained output violates, and names an invalid keyword', async () => {
    server.setScriptedOutput('{"answer": "maybe"}');
    const buildSchemaRequest = (schema) =>
      buildChatRequest('Hi', {
        temperature: 0,
        response_format: { type: 'json_schema', json_schema: { name: 'a', schema } },
      });
    const answer = { enum: ['yes'] };
    const { choices } = await createChat(
      buildSchemaRequest({ type: 'object', properties: { answer }, required: ['answer'], additionalProperties: false }),
    );
    expect(JSON.parse(choices[0].message.content)).toEqual({ answer: 'yes' });
    await expect(createChat(buildSchemaRequest({ type: 'array', minItems: -1 }))).rejects.toThrow(/400.*minItems/);
  });

  it('disables reasoning with reasoning_effort none', async () => {
    await createChat(buildChatRequest('Hi', { reasoning_effort: 'none', max_tokens: 1 }));
    expect(server.getLastPrompt()).toMatch(/<\/think>\n\n$/);
    await createChat(buildChatRequest('Hi', { reasoning_effort: 'high', max_tokens: 1 }));
    expect(server.getLastPrompt()).toMatch(/assistant\n$/);
  });

  it("continues the assistant's last message, unless add_generation_prompt is set", async () => {
    server.setScriptedOutput(' blue.');
    const messages = [...buildChatRequest('Sky?').messages, { role: 'assistant', content: 'It is' }];
    expect((await createChat({ messages })).choices[0].message.content).toBe(' blue.');
    expect(server.getLastPrompt()).toMatch(/It is$/);
    await createChat({ messages, add_generation_prompt: true });
    expect(server.getLastPrompt()).toMatch(/assistant\n$/);
  });
});
