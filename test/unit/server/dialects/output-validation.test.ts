import { beforeAll, describe, expect, it } from 'vitest';
import { MAX_ATTEMPTS } from '../../../../src/generation/output/retry-request.ts';
import { createUserTurn, SDK_ADAPTERS } from '../../../support/sdk-adapters.ts';
import {
  AGENT_TEMPLATE,
  buildChatRequest,
  collectChunks,
  formatToolCall,
  toByteTokens,
} from '../../../support/test-server.ts';
import { startVendorServer } from '../../../support/vendor-server.ts';

/** A mask cannot enforce a back-reference. */
const code = { type: 'string', pattern: String.raw`^(\d)\1$` };
const schema = { type: 'object', properties: { code }, required: ['code'] };
const tools = [{ name: 'label', parameters: schema }];
const [VALID, INVALID] = ['{"code": "22"}', '{"code": "21"}'];
const VIOLATION = /keyword 'pattern' fails at #\/code/;
const createSchemaFormat = (schema) => ({
  response_format: { type: 'json_schema', json_schema: { name: 'output', schema } },
});

let server;
beforeAll(async () => {
  server = await startVendorServer({ scripted: true, chatTemplatePath: AGENT_TEMPLATE, responseCache: true });
});

let promptCount = 0;
const createPrompt = () => `Question ${promptCount++}`;
const createBody = (fields) =>
  buildChatRequest(createPrompt(), {
    temperature: 0,
    reasoning_effort: 'none',
    ...createSchemaFormat(schema),
    ...fields,
  });
const createCompletion = (body) => server.openai.chat.completions.create(body);

/** One output for each engine request; the last repeats. Returns a function that lists the requests since then. */
function scriptAttempts(...outputs) {
  const start = server.submitted.length;
  const listRequests = () => server.submitted.slice(start);
  server.setScriptedOutput(() => toByteTokens(outputs[Math.min(listRequests().length, outputs.length) - 1]));
  return listRequests;
}

describe.each(['openai', 'responses', 'anthropic', 'gemini3'])('%s', (dialect) => {
  const sendChat = (chat) => SDK_ADAPTERS[dialect](server, { turns: [createUserTurn(createPrompt())], ...chat });
  const buffersCalls = ['anthropic', 'gemini3'].includes(dialect);

  it('retries invalid JSON, and counts the tokens of both attempts', async () => {
    scriptAttempts(INVALID, VALID);
    expect(await sendChat({ schema })).toMatchObject({ text: VALID, outputTokens: 2 * (VALID.length + 1) });
  });

  it.each([false, ...(buffersCalls ? [true] : [])])('retries an invalid forced call, stream=%s', async (stream) => {
    scriptAttempts(formatToolCall('label', INVALID), formatToolCall('label', VALID));
    const { calls } = await sendChat({ tools, forcedTool: 'label', stream });
    expect(calls).toMatchObject([{ name: 'label', args: JSON.parse(VALID) }]);
  });

  it('names the keyword and the path once every attempt has failed', async () => {
    const listRequests = scriptAttempts(INVALID);
    await expect(sendChat({ schema })).rejects.toMatchObject({
      status: 400,
      message: expect.stringMatching(VIOLATION),
    });
    expect(listRequests()).toHaveLength(MAX_ATTEMPTS);
    await server.waitUntilIdle();
  });

  it('reports a truncated output with the length finish reason, without a retry', async () => {
    const listRequests = scriptAttempts(INVALID);
    expect((await sendChat({ schema, maxTokens: INVALID.length })).finish).toMatch(/length|max_.*tokens/i);
    expect(listRequests()).toHaveLength(1);
  });
});

it.each([
  ['/v1/chat/completions', (stream) => createBody({ stream }), /"code":"invalid_output"/],
  [
    '/v1/responses',
    (stream) => ({ input: 'Hi', stream, text: { format: { type: 'json_schema', name: 'output', schema } } }),
    /^event: response.failed/,
  ],
  [
    '/v1/messages',
    (stream) =>
      buildChatRequest('Hi', { stream, max_tokens: 99, output_config: { format: { type: 'json_schema', schema } } }),
    /^event: error/,
  ],
  [
    '/v1beta/models/any:streamGenerateContent?alt=sse',
    () => ({
      contents: [{ parts: [{ text: 'Hi' }] }],
      generationConfig: { responseMimeType: 'application/json', responseJsonSchema: schema },
    }),
    /^data: \{"error"/,
  ],
])('ends an invalid stream from %s with an error event', async (path, createStreamBody, expectedFrame) => {
  const listRequests = scriptAttempts(INVALID, VALID);
  const frames = (await (await server.post(path, createStreamBody(true))).text()).trim().split('\n\n');
  expect(frames.at(-1)).toMatch(expectedFrame);
  expect(frames.at(-1)).toMatch(VIOLATION);
  expect(frames.join()).not.toMatch(/"(finish_reason|stop_reason|finishReason)": ?"|response\.completed/);
  expect(listRequests()).toHaveLength(1);
});

it('validates every call under auto once a tool is strict', async () => {
  const strictAndNonStrictTools = [true, false].map((strict) => ({
    type: 'function',
    function: { name: `strict_${strict}`, parameters: schema, strict },
  }));
  const fields = { tools: strictAndNonStrictTools, response_format: undefined };
  scriptAttempts(`${formatToolCall('strict_true', VALID)}\n${formatToolCall('strict_true', INVALID)}`);
  await expect(createCompletion(createBody(fields))).rejects.toThrow(/'tools.strict_true': keyword 'pattern'/);
  scriptAttempts(formatToolCall('strict_false', INVALID));
  await expect(createCompletion(createBody(fields))).rejects.toThrow(/'tools.strict_false': keyword 'pattern'/);
});

it.each([
  [{ stop: ['2'] }, /not complete, well-formed JSON. A stop string ended it/],
  [{ stop_token_ids: toByteTokens('2') }, /not complete, well-formed JSON/],
  [{ stop: ['2'], response_format: { type: 'json_object' } }, /not complete, well-formed JSON/],
])('rejects JSON that is truncated by %j', async (fields, expected) => {
  scriptAttempts(VALID);
  await expect(createCompletion(createBody(fields))).rejects.toThrow(expected);
});

it.each([
  ['2', /A tool call does not match/],
  [':', /no complete tool call/],
])('rejects a forced call that is truncated by the stop token %j', async (stop, expected) => {
  scriptAttempts(formatToolCall('label', VALID));
  const forced = { tools: [{ type: 'function', function: tools[0] }], tool_choice: 'required' };
  await expect(createCompletion(createBody({ ...forced, stop_token_ids: toByteTokens(stop) }))).rejects.toThrow(
    expected,
  );
});

it.each([
  [{ schema }, '{"code": "2', '1"}', '2"}'],
  [
    { tools, forcedTool: 'label' },
    formatToolCall('label', INVALID).split('1"')[0],
    '1"}}\n</tool_call>',
    '2"}}\n</tool_call>',
  ],
])('validates a continued message together with its prefill: %#', async (fields, prefill, invalidRest, validRest) => {
  scriptAttempts(invalidRest, validRest);
  const turns = [createUserTurn(createPrompt()), { role: 'assistant', text: prefill }];
  expect((await SDK_ADAPTERS.anthropic(server, { turns, ...fields })).text).toBe(validRest);
});

it('retries each invalid choice separately, and keeps only the logprobs of the reported attempt', async () => {
  const before = await server.readMetrics();
  const listRequests = scriptAttempts(INVALID, VALID);
  const { choices, usage } = await createCompletion(createBody({ n: 3, logprobs: true }));
  expect(choices.map(({ message, logprobs }) => [message.content, logprobs.content.length])).toEqual(
    Array(3).fill([VALID, VALID.length]),
  );
  expect(listRequests().map(({ choiceCount }) => choiceCount)).toEqual([3, 1, 1, 1]);
  expect(usage.prompt_tokens).toBe(listRequests()[0].promptTokenIds.length);
  const after = await server.readMetrics();
  const getIncrease = (name) => after[name] - before[name];
  expect(getIncrease('reprise_schema_retries_total')).toBe(3);
  expect(getIncrease('reprise_generated_tokens_total')).toBe(usage.completion_tokens);
});

it('keeps an invalid output out of the response caches and the stored responses', async () => {
  const body = createBody({ stream: true });
  const streamChat = async () =>
    collectChunks(await server.openai.chat.completions.create(body, { headers: { 'idempotency-key': 'a' } }));
  scriptAttempts(INVALID);
  await expect(streamChat()).rejects.toThrow(VIOLATION);
  const request = { input: 'Hi', stream: true, text: { format: { type: 'json_schema', name: 'output', schema } } };
  const { response } = (await collectChunks(await server.openai.responses.create(request))).at(-1);
  await expect(server.openai.responses.retrieve(response.id)).rejects.toMatchObject({ status: 404 });
  scriptAttempts(VALID);
  expect((await streamChat()).map(({ choices }) => choices[0].delta.content ?? '').join('')).toBe(VALID);
});

it('samples on the retry of a greedy request, deterministically even without a seed', async () => {
  const samplingServer = await startVendorServer({ scripted: true });
  samplingServer.setScriptedOutput('"11"');
  const pair = { type: 'string', pattern: String.raw`^([1-4])(?!\1)[1-4]$` };
  // The bias makes "11" the greedy output by a small margin.
  const body = buildChatRequest('Hi', {
    temperature: 0,
    ...createSchemaFormat(pair),
    max_tokens: 99,
    logit_bias: { 50: 59.9, 51: 59.9, 52: 59.9 },
  });
  const responses = [
    await samplingServer.postJson('/v1/chat/completions', body),
    await samplingServer.postJson('/v1/chat/completions', body),
  ];
  expect(samplingServer.submitted.length).toBeGreaterThan(2);
  expect(new Set(JSON.parse(responses[0].choices[0].message.content)).size).toBe(2);
  expect(responses[1].choices).toEqual(responses[0].choices);
});

describe('a text format', () => {
  const createTextBody = (fields) => createBody({ response_format: undefined, ...fields });
  const getContent = async (body) => (await createCompletion(body)).choices[0].message.content;

  it('constrains each streamed choice', async () => {
    server.setScriptedOutput('(a)(b)');
    const body = createTextBody({ grammar: 'root ::= "(" root ")" | "a"', n: 2, stream: true });
    const texts = ['', ''];
    for (const { choices } of await collectChunks(await createCompletion(body)))
      for (const { index, delta } of choices) texts[index] += delta.content ?? '';
    expect(texts).toEqual(['(a)', '(a)']);
  });

  it("is part of the response cache's key", async () => {
    const body = createTextBody({ guided_choice: ['yes'] });
    expect([await getContent(body), await getContent({ ...body, guided_choice: ['no'] })]).toEqual(['yes', 'no']);
  });

  it('includes the text of a continued message', async () => {
    const messages = [
      { role: 'user', content: 'Go' },
      { role: 'assistant', content: 'ab' },
    ];
    expect(await getContent(createTextBody({ messages, guided_regex: 'abcd' }))).toBe('cd');
    await expect(getContent(createTextBody({ messages, guided_regex: 'cd' }))).rejects.toThrow(
      'does not allow the text',
    );
  });

  it("constrains a custom tool's input", async () => {
    server.setScriptedOutput(formatToolCall('patch', '{"input": "+a"}'));
    const format = { type: 'grammar', syntax: 'regex', definition: '[+-]ab' };
    const tools = [{ type: 'custom', name: 'patch', format }];
    const { output } = await server.openai.responses.create({
      model: 'any',
      input: 'Go',
      tools,
      temperature: 0,
      parallel_tool_calls: false,
    });
    expect(output).toMatchObject([{ type: 'custom_tool_call', input: '+ab' }]);
  });
});

it('generates JSON without whitespace under disable_any_whitespace', async () => {
  server.setScriptedOutput('{ "a": 1}');
  const structured_outputs = { json: { const: { a: 1 } }, disable_any_whitespace: true };
  const { choices } = await createCompletion(createBody({ response_format: undefined, structured_outputs }));
  expect(choices[0].message.content).toBe('{"a":1}');
});
