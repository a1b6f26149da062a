import { Ollama } from 'ollama';
import { describe, expect, it } from 'vitest';
import { parseRequests } from '../../../../src/server/preload.ts';
import { startAgentServer, WEATHER } from '../../../support/server/agent-server.ts';
import { writeInfillCheckpoint } from '../../../support/server/infill-model.ts';
import { loadLetterEmbedder } from '../../../support/server/route-requests.ts';
import { buildChatRequest, collectChunks, formatToolCall, startTestServer } from '../../../support/test-server.ts';

const server = await startAgentServer({
  model: writeInfillCheckpoint(),
  servedModelName: 'tiny',
  embeddings: true,
  loadEmbedder: loadLetterEmbedder,
});
const strictServer = await startTestServer({
  scripted: true,
  servedModelName: 'tiny',
  strictModelName: true,
  apiKeys: [{ tenant: 'ann', key: 'ann-key' }],
  keepAliveMs: 2,
});
const ollama = new Ollama({ host: server.url });
const strictOllama = new Ollama({ host: strictServer.url, headers: { authorization: 'Bearer ann-key' } });
const TOOLS = [{ type: 'function', function: WEATHER }];
const sendChat = (fields) => ollama.chat(buildChatRequest('Hi', fields));
const generate = (fields) => ollama.generate({ model: 'tiny', prompt: 'Hi', ...fields });

/** Returns the prompt of a Chat Completions request. */
async function getOpenAiPrompt(fields) {
  await server.postJson('/v1/chat/completions', { max_tokens: 1, ...fields });
  return server.getLastPrompt();
}

describe('/api/chat', () => {
  it('returns the message, the counts with cached tokens, and positive durations', async () => {
    server.setScriptedOutput('<think>\nHm\n</think>\n\nYes');
    await sendChat();
    const response = await sendChat({ think: true });
    const promptTokens = server.submitted.at(-1).promptTokenIds.length;
    expect(response).toMatchObject({
      model: 'tiny:latest',
      message: { role: 'assistant', content: 'Yes', thinking: 'Hm' },
      done: true,
      done_reason: 'stop',
      prompt_eval_count: promptTokens,
      prompt_eval_cached_count: promptTokens - 1,
      eval_count: server.runner.script.length + 1,
    });
    for (const name of ['total_duration', 'prompt_eval_duration', 'eval_duration'])
      expect(response[name]).toBeGreaterThan(0);
  });

  it('streams thinking, content and complete tool calls before the last chunk', async () => {
    server.setScriptedOutput(`<think>\nHm\n</think>\n\nSo\n${formatToolCall('weather', '{"city": "Oslo"}')}`);
    const chunks = await collectChunks(await sendChat({ tools: TOOLS, stream: true }));
    const joinField = (name) => chunks.map(({ message }) => message[name] ?? '').join('');
    expect([joinField('thinking'), joinField('content')]).toEqual(['Hm', 'So']);
    expect(chunks.at(-2).message.tool_calls).toEqual([
      { id: expect.stringMatching(/^call_/), function: { index: 0, name: 'weather', arguments: { city: 'Oslo' } } },
    ]);
    expect(chunks.filter(({ done }) => done)).toEqual([chunks.at(-1)]);
  });

  it('keeps the digits of a large argument, and returns a truncated call as content', async () => {
    server.setScriptedOutput(formatToolCall('weather', '{"id": 12345678901234567890}'));
    const response = await server.post('/api/chat', buildChatRequest('Hi', { tools: TOOLS }));
    expect(await response.text()).toContain('"arguments":{"id":12345678901234567890}');
    const { message, done_reason } = await sendChat({ tools: TOOLS, options: { num_predict: 55 } });
    expect([message.tool_calls, done_reason]).toEqual([undefined, 'length']);
    expect(message.content).toMatch(/^{"name": "weather", "arguments": {"id": 123/);
  });

  it('renders a tool loop with an image as Chat Completions does', async () => {
    const image = { type: 'image_url', image_url: { url: 'data:image/png;base64,AAAA' } };
    const call = { id: 'a', function: { name: 'weather', arguments: '{"city":"Oslo"}' } };
    const expected = await getOpenAiPrompt({
      tools: TOOLS,
      reasoning_effort: 'none',
      messages: [
        { role: 'user', content: [{ type: 'text', text: 'Look' }, image] },
        { role: 'assistant', reasoning_content: 'Hm', tool_calls: [call] },
        { role: 'tool', tool_call_id: 'a', content: 'Rain' },
      ],
    });
    const messages = [
      { role: 'User', content: 'Look', images: ['AAAA'] },
      {
        role: 'assistant',
        thinking: 'Hm',
        tool_calls: [{ function: { ...call.function, arguments: { city: 'Oslo' } } }],
      },
      { role: 'tool', tool_name: 'weather', content: 'Rain' },
    ];
    await sendChat({ messages, tools: TOOLS, think: false });
    expect(server.getLastPrompt()).toBe(expected);
  });

  it('passes options to the engine, and ignores those that allocate resources', async () => {
    server.setScriptedOutput('one two');
    const options = { temperature: 0.5, top_k: 7, repeat_penalty: 1.2, seed: 3, stop: [' t'], num_ctx: 8, num_gpu: 9 };
    expect((await sendChat({ options: { ...options, num_predict: -2 } })).message.content).toBe('one');
    expect(server.submitted.at(-1).sampling).toMatchObject({
      temperature: 0.5,
      topK: 7,
      repetitionPenalty: 1.2,
      seed: 3,
    });
    await sendChat({ options: { ...options, seed: -1, repeat_last_n: 0 } });
    expect(server.submitted.at(-1).sampling).toMatchObject({
      repetitionPenalty: 1,
      seed: expect.toSatisfy((seed) => seed >= 0),
    });
  });

  it('constrains the output to `format`, and returns logprobs', async () => {
    const format = { type: 'object', properties: { a: { const: 1 } }, required: ['a'], additionalProperties: false };
    const { message, logprobs } = await sendChat({ format, think: false, logprobs: true, top_logprobs: 2 });
    expect(JSON.parse(message.content)).toEqual({ a: 1 });
    expect(logprobs.map(({ token }) => token).join('')).toBe(message.content);
    expect(logprobs[0].top_logprobs).toHaveLength(2);
  });
});

describe('/api/generate', () => {
  it.each(['', 'é', '😀😀'])('continues the conversation in `context`, with the reply "Yes%s"', async (ending) => {
    server.setScriptedOutput(`Yes${ending}`);
    const { context } = (await collectChunks(await generate({ system: 'Be brief', stream: true }))).at(-1);
    expect((await generate({ prompt: 'More', context })).response).toBe(`Yes${ending}`);
    const prompt = server.getLastPrompt();
    const turns = [
      ['system', 'Be brief'],
      ['user', 'Hi'],
      ['assistant', `Yes${ending}`],
      ['user', 'More'],
    ];
    expect(prompt).toBe(await getOpenAiPrompt({ messages: turns.map(([role, content]) => ({ role, content })) }));
  });

  it.each([
    [{ raw: true }, 'Hi'],
    [{ suffix: '!' }, '<|fim_prefix|>Hi<|fim_suffix|>!<|fim_middle|>'],
  ])('applies no chat template with %j', async (fields, expected) => {
    expect((await generate(fields)).context).toBeUndefined();
    expect(server.getLastPrompt()).toBe(expected);
  });
});

describe('a request', () => {
  it('that is empty generates nothing', async () => {
    const submittedCount = server.submitted.length;
    expect(await generate({ prompt: '' })).toMatchObject({ model: 'tiny', done: true, done_reason: 'load' });
    const chunks = await collectChunks(await sendChat({ messages: [], keep_alive: '0m', stream: true }));
    expect(chunks).toMatchObject([{ message: { content: '' }, done_reason: 'unload' }]);
    expect(server.submitted).toHaveLength(submittedCount);
  });

  it.each([
    [{ options: { mirostat: 2 } }, 'options.mirostat'],
    [{ options: { repeat_penalty: 1.1, repeat_last_n: 64 } }, 'repeat_last_n'],
    [{ options: { temperature: 'hot' } }, 'options.temperature'],
    [{ format: 'yaml' }, 'format'],
    [{ template: '{{ .Prompt }}' }, 'template'],
    [{ context: [1, 2, 3] }, 'context'],
    [{ context: [-1] }, 'context'],
    [{ raw: true, system: 'Be brief' }, 'system'],
    [{ raw: true, suffix: '!' }, 'suffix'],
  ])('with %j is rejected by name before the stream starts', async (fields, field) => {
    await expect(generate({ ...fields, stream: true })).rejects.toMatchObject({
      status_code: 400,
      error: expect.stringContaining(`'${field}' `),
    });
  });

  it('needs no JSON content type, unless a browser sent it', async () => {
    const body = JSON.stringify({ prompt: 'Hi' });
    const send = (path, headers) => fetch(server.url + path, { method: 'POST', body: Buffer.from(body), headers });
    const form = { 'content-type': 'application/x-www-form-urlencoded' };
    for (const headers of [form, {}]) {
      const response = await send('/api/generate', headers);
      expect(response.headers.get('content-type')).toMatch(/^application\/x-ndjson/);
      expect(await response.text()).toContain('"done":true');
    }
    expect((await send('/api/generate', { ...form, origin: 'http://localhost:3000' })).status).toBe(400);
    expect((await send('/v1/completions', form)).status).toBe(400);
  });

  it('is explained under its request id, with its dialect', async () => {
    const response = await server.post('/api/chat', buildChatRequest('Hi', { stream: false }));
    const explanation = await server.request('GET', `/cache/requests/${response.headers.get('x-request-id')}`);
    expect(await explanation.json()).toMatchObject({ dialect: 'ollama' });
  });

  it.each([
    [{ messages: [{ role: 'user', content: 'Hi' }], options: { num_predict: 5 } }, 'chat'],
    [{ prompt: 'Hi', system: 'Be brief' }, 'chat'],
    [{ dialect: 'ollama', body: { prompt: 'Hi' } }, 'chat'],
    [{ prompt: 'Hi' }, 'text'],
    [{ input_prefix: 'a', input_suffix: 'b', prompt: 'c' }, 'infill'],
  ])('in a file, %j, has a %s prompt', (entry, kind) => {
    const [{ request }] = parseRequests({ text: JSON.stringify(entry), location: 'file' }, {});
    expect([request.prompts[0].kind, request.maxTokens === 5]).toEqual([kind, 'options' in entry]);
  });
});

describe('the model routes', () => {
  it('list and describe the model', async () => {
    const details = { family: 'llama', context_length: 4096 };
    expect((await ollama.list()).models).toMatchObject([{ model: 'tiny:latest', details }]);
    expect((await ollama.ps()).models).toMatchObject([{ model: 'tiny:latest', size_vram: 0 }]);
    expect((await ollama.version()).version).toMatch(/^\d+\.\d+\.\d+$/);
    expect(await ollama.show({ model: 'tiny' })).toMatchObject({
      capabilities: ['completion', 'tools', 'insert', 'thinking'],
      template: expect.stringContaining('.Suffix'),
      model_info: { 'general.architecture': 'llama', 'llama.context_length': 4096 },
    });
    const { capabilities, template } = await strictOllama.show({ model: 'tiny:latest' });
    expect([capabilities, template.includes('.Suffix')]).toEqual([['completion', 'tools'], false]);
  });

  it('pull only the served model, and manage none', async () => {
    expect(await collectChunks(await ollama.pull({ model: 'tiny', stream: true }))).toEqual([{ status: 'success' }]);
    for (const method of ['pull', 'create', 'delete', 'push', 'copy'])
      await expect(ollama[method]({ model: 'other' })).rejects.toThrow('does not manage models');
  });

  it('embed with the embedding model', async () => {
    const { embeddings, prompt_eval_count } = await ollama.embed({ model: 'any', input: ['a b', 'c'] });
    expect([embeddings.length, embeddings[1]['c'.charCodeAt(0)], prompt_eval_count]).toEqual([2, 1, 3]);
    expect((await ollama.embeddings({ model: 'any', prompt: 'c' })).embedding).toEqual(embeddings[1]);
  });
});

describe('a server with keys and --strict-model-name', () => {
  const request = { ...buildChatRequest('Hi'), model: 'tiny:latest' };

  it("responds in Ollama's error format", async () => {
    await expect(new Ollama({ host: strictServer.url }).list()).rejects.toMatchObject({ status_code: 401 });
    await expect(strictOllama.chat({ ...request, model: 'other' })).rejects.toMatchObject({ status_code: 404 });
    await expect(strictOllama.show({ name: 'other' })).rejects.toMatchObject({ status_code: 404 });
    await expect(strictOllama.chat({ ...request, think: true })).rejects.toThrow('does not support thinking');
  });

  it('keeps a slow stream alive with empty chunks, and ends it with an error line', async () => {
    strictServer.setScriptedOutput('Never sent in full');
    Object.assign(strictServer.runner, { delayMs: 5, failAtStep: strictServer.runner.steps + 6 });
    const headers = { authorization: 'Bearer ann-key' };
    const response = await fetch(`${strictServer.url}/api/chat`, {
      method: 'POST',
      headers,
      body: JSON.stringify(request),
    });
    const lines = (await response.text()).match(/.*\n/g).map((line) => JSON.parse(line));
    expect(strictServer.submitted.at(-1).tenant).toBe('ann');
    expect(lines).toContainEqual(expect.objectContaining({ message: { role: 'assistant', content: '' }, done: false }));
    expect(lines.at(-1)).toEqual({ error: expect.any(String) });
  });
});
