import { describe, expect, it } from 'vitest';
import {
  AGENT_TEMPLATE,
  buildChatRequest,
  collectChunks,
  formatToolCall,
  waitUntil,
} from '../../../support/test-server.ts';
import { createUniqueText, startVendorServer } from '../../../support/vendor-server.ts';

const server = await startVendorServer({ scripted: true, chatTemplatePath: AGENT_TEMPLATE });
const { messages, models } = server.anthropic;
const buildBody = (fields, content = createUniqueText(20)) => buildChatRequest(content, { max_tokens: 400, ...fields });
const tools = [{ name: 'note', input_schema: { type: 'object', properties: {}, additionalProperties: false } }];
const createTextBlock = (text) => ({ type: 'text', text });
const getBlockTypes = ({ content }) => content.map(({ type }) => type);

describe('responses', () => {
  it('streams thinking, text and a call as blocks, and does not parse a call inside thinking', async () => {
    server.setScriptedOutput(
      `<think>\nMaybe ${formatToolCall('note', '{}')}\n</think>\n\nSure.\n${formatToolCall('note', '{"a": 1}')}`,
    );
    const request = buildBody({ tools, thinking: { type: 'enabled', budget_tokens: 1024 } });
    const stream = messages.stream(request);
    const events = (await collectChunks(stream))
      .map(({ type }) => type)
      .filter((type, index, all) => type !== all[index - 1]);
    const block = ['content_block_start', 'content_block_delta', 'content_block_stop'];
    expect(events).toEqual(['message_start', ...block, ...block, ...block, 'message_delta', 'message_stop']);
    for (const message of [await stream.finalMessage(), await messages.create(request)]) {
      expect(message.content).toMatchObject([
        {
          type: 'thinking',
          thinking: expect.stringMatching(/^Maybe <tool_call>/),
          signature: expect.stringMatching(/./),
        },
        createTextBlock('Sure.'),
        { type: 'tool_use', id: expect.stringMatching(/^toolu_/), name: 'note', input: { a: 1 } },
      ]);
      expect(message.usage.output_tokens_details.thinking_tokens).toBeGreaterThan(50);
    }
  });

  it('reuses thinking that is replayed with a tool result', async () => {
    server.setScriptedOutput(`<think>\nFirst a note.\n</think>\n\n${formatToolCall('note', '{}')}`);
    const request = buildBody({ tools, thinking: { type: 'adaptive' } });
    const { content, usage } = await messages.create(request);
    const result = { type: 'tool_result', tool_use_id: content.at(-1).id };
    request.messages.push({ role: 'assistant', content }, { role: 'user', content: [result] });
    const computedTokens = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens - 1;
    expect((await messages.create(request)).usage.cache_read_input_tokens).toBe(computedTokens);
  });

  it('returns a text block first unless thinking is enabled, even for an empty output', async () => {
    server.setScriptedOutput('');
    expect(await messages.create(buildBody())).toMatchObject({
      content: [createTextBlock('')],
      stop_reason: 'end_turn',
    });
    expect(server.getLastPrompt()).toMatch(/<think>\n\n<\/think>\n\n$/);
  });

  it('reports the stop sequence, and forwards the sampling parameters', async () => {
    server.setScriptedOutput('one, two');
    const message = await messages.create(buildBody({ stop_sequences: [','], temperature: 0.5, top_p: 0.9, top_k: 3 }));
    expect(message).toMatchObject({
      content: [createTextBlock('one')],
      stop_reason: 'stop_sequence',
      stop_sequence: ',',
    });
    expect(server.submitted.at(-1).sampling).toMatchObject({ temperature: 0.5, topP: 0.9, topK: 3 });
  });

  it('enforces tool_choice', async () => {
    const getTypesWithChoice = async (tool_choice) =>
      getBlockTypes(await messages.create(buildBody({ tools, tool_choice })));
    server.setScriptedOutput(`${formatToolCall('note', '{}')}\n${formatToolCall('note', '{}')}`);
    expect(await getTypesWithChoice({ type: 'auto' })).toEqual(['tool_use', 'tool_use']);
    expect(await getTypesWithChoice({ type: 'auto', disable_parallel_tool_use: true })).toEqual(['tool_use']);
    expect(await getTypesWithChoice({ type: 'none' })).toEqual(['text']);
    server.setScriptedOutput('No.');
    expect(await getTypesWithChoice({ type: 'any', disable_parallel_tool_use: true })).toEqual(['tool_use']);
  });

  it('preserves key order and number literals in schemas, replayed calls and generated calls', async () => {
    const json = '{"10": 1.0, "2": 12345678901234567890, "é": "<"}';
    server.setScriptedOutput(formatToolCall('note', json));
    const response = await server.postText(
      '/v1/messages',
      `{"max_tokens": 200, "tools": [{"name": "note", "input_schema": {"default": ${json}}}], "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "note", "input": ${json}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}]}`,
    );
    expect(await response.text()).toContain(`"input": ${json}`);
    expect(server.getLastPrompt()).toContain(`{"default": ${json}}`);
    expect(server.getLastPrompt()).toContain(`"arguments": ${json}`);
  });

  it('renders plain-text documents and search results', async () => {
    const document = {
      type: 'document',
      title: 'Log',
      source: { type: 'text', media_type: 'text/plain', data: 'Calm.' },
    };
    const searchResult = {
      type: 'search_result',
      title: 'Tides',
      source: 'almanac',
      content: [createTextBlock('High at noon.')],
    };
    await messages.create(buildBody({}, [document, searchResult, createTextBlock('Sail?')]));
    expect(server.getLastPrompt()).toContain('Log\nCalm.\nTides\nalmanac\nHigh at noon.\nSail?');
  });

  it('sends pings while a request is queued, and aborts it when the client disconnects', async () => {
    const manualServer = await startVendorServer({ manual: true, keepAliveMs: 5 });
    const reader = (await manualServer.post('/v1/messages', buildBody({ stream: true }))).body.getReader();
    expect(Buffer.from((await reader.read()).value).toString()).toMatch(/^event: ping\ndata: {"type":"ping"}\n\n/);
    await reader.cancel();
    await waitUntil(() => {
      manualServer.engine.step();
      expect(manualServer.engine.getStats()).toMatchObject({ runningSequences: 0, waitingSequences: 0 });
    });
  });
});

describe('Claude Code compatibility', () => {
  const formatBillingLine = (hash) => `x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch=${hash};`;
  const getPromptTokens = ({ usage }) =>
    usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens;

  it.each([
    [
      'blocks',
      (line, rules) => [createTextBlock(line), { ...createTextBlock(rules), cache_control: { type: 'ephemeral' } }],
    ],
    ['a string', (line, rules) => `${line}\n${rules}`],
  ])('drops the billing line from a system prompt given as %s', async (_form, buildSystem) => {
    const rules = createUniqueText(2000);
    const request = (hash) =>
      buildBody({ system: buildSystem(formatBillingLine(hash), rules), max_tokens: 1 }, formatBillingLine('kept'));
    const promptTokens = getPromptTokens(await messages.create(request('aaaaa')));
    expect((await messages.create(request('bbbbb'))).usage.cache_read_input_tokens).toBe(promptTokens - 1);
    expect(server.getLastPrompt()).toContain(`|system\n${rules}|\n|user\n${formatBillingLine('kept')}`);
    expect(await messages.countTokens(request('ccccc'))).toEqual({ input_tokens: promptTokens });
  });

  it('renders a system message in place, and hits the cache on each of ten tool turns', async () => {
    const defaultTemplateServer = await startVendorServer({ scripted: true });
    defaultTemplateServer.setScriptedOutput(formatToolCall('note', '{}'));
    const request = buildBody({
      system: createUniqueText(200),
      tools,
      cache_control: { type: 'ephemeral', ttl: '1h' },
    });
    let promptTokens = 0;
    for (let turn = 0; turn < 10; turn++) {
      const message = await defaultTemplateServer.anthropic.messages.create(request);
      expect(message.usage.cache_read_input_tokens).toBeGreaterThanOrEqual(promptTokens);
      promptTokens = getPromptTokens(message);
      request.messages.push(
        { role: 'assistant', content: message.content },
        {
          role: 'user',
          content: [{ type: 'tool_result', tool_use_id: message.content[0].id, content: `result ${turn}` }],
        },
        { role: 'system', content: [createTextBlock(`reminder ${turn}`)] },
      );
    }
    expect(defaultTemplateServer.getLastPrompt()).toMatch(/result 7.*reminder 7.*result 8.*reminder 8/s);
  });

  it('accepts unknown fields, betas, hosted tools and a model alias without a cache miss', async () => {
    server.setScriptedOutput('Fine.');
    const request = buildBody({ tools, thinking: { type: 'adaptive' } });
    const promptTokens = getPromptTokens(await messages.create(request));
    const extendedRequest = {
      ...request,
      model: 'claude-haiku-4-5',
      max_tokens: 32_000,
      tools: [
        { ...tools[0], strict: true, defer_loading: true },
        { type: 'web_search_20250305', name: 'web_search' },
      ],
      betas: ['not-yet-invented-2031-01-01'],
      context_management: { edits: [] },
      output_config: { effort: 'high' },
      metadata: { user_id: 'someone' },
    };
    const message = await server.anthropic.beta.messages
      .stream(extendedRequest, { query: { beta: true } })
      .finalMessage();
    expect(message).toMatchObject({
      content: [createTextBlock('Fine.')],
      usage: { cache_read_input_tokens: promptTokens - 1 },
    });
  });

  it('serves the connection check and the model routes', async () => {
    expect((await fetch(`${server.url}/api/hello`, { method: 'HEAD' })).status).toBe(200);
    const { data } = await models.list({ limit: 1000 });
    expect(data.map(({ id }) => id)).toEqual([server.model.name, expect.stringContaining('claude')]);
    expect(await models.retrieve('claude-opus-5')).toMatchObject({ type: 'model', max_input_tokens: 4096 });
  });
});

describe('errors', () => {
  it.each([
    [buildBody({}, [createTextBlock('See'), { type: 'hologram' }]), /'messages\[0].content\[1].type' .* got .hologram/],
    [buildBody({}, [{ type: 'tool_result', tool_use_id: 'a', content: {} }]), /'messages\[0].content\[0].content'/],
    [buildBody({}, [{ type: 'document' }]), /'messages\[0].content\[0].source' is required/],
    [buildBody({}, [{ type: 'text' }]), /'messages\[0].content\[0].text' is required/],
    [buildBody({}, [{ type: 'tool_use', id: 'a', name: 'note', input: {} }]), /requires the role assistant/],
    [buildBody({ max_tokens: undefined }), /'max_tokens' is required/],
    [buildBody({ messages: [] }), /'messages'/],
    [buildBody({ tools: [{ name: 'note' }] }), /'tools\[0].input_schema' is required/],
    [buildBody({ tools, tool_choice: { type: 'tool' } }), /'tool_choice.name' is required/],
    [buildBody({ tools, tool_choice: { type: 'tool', name: 'other' } }), /other|tool_choice/],
  ])('names the invalid field (%#)', async (request, message) => {
    const response = await server.post('/v1/messages', { ...request, stream: true });
    expect(response.status).toBe(400);
    expect(await response.json()).toEqual({
      type: 'error',
      error: { type: 'invalid_request_error', message: expect.stringMatching(message) },
      request_id: response.headers.get('request-id'),
    });
  });

  it("uses Anthropic's error format for unknown routes and large bodies", async () => {
    await expect(messages.batches.list()).rejects.toMatchObject({ status: 404, type: 'not_found_error' });
    const oversizedBody = buildBody({}, 'x'.repeat(9 * 2 ** 20));
    await expect(messages.countTokens(oversizedBody)).rejects.toMatchObject({ status: 413, type: 'request_too_large' });
  });
});
