import { describe, expect, it } from 'vitest';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import { findViolations, readSdkSchemas } from '../../../support/server/sdk-schemas.ts';
import { AGENT_TEMPLATE, buildChatRequest, formatToolCall, startTestServer } from '../../../support/test-server.ts';
import { createSdkClients } from '../../../support/vendor-server.ts';

const { $defs } = readSdkSchemas(resolvePackagePath('test/support/server/sdk-response-types.d.ts'));
const server = await startTestServer({
  scripted: true,
  chatTemplatePath: AGENT_TEMPLATE,
  limits: { maxModelLength: 2048, pageCount: 512 },
});
const SCRIPT = `<think>\nHm\n</think>\n\nSure.\n${formatToolCall('look', '{"input": "up"}')}`;
const parameters = { type: 'object', properties: { input: { type: 'string' } } };

/** Where the declarations differ from what the vendors themselves send. */
const DECLARATION_ERRORS = [
  // The SDK computes it.
  /\.output_text is missing$/,
  // `Completion` is also the type of a chunk, which has no finish reason before the last.
  /^Completion chunk\.choices\[\]\.finish_reason cannot be null$/,
  // Codex matches this code.
  /\.error\.code cannot be "context_length_exceeded"$/,
];

function expectType(typeNames, value, suffix = '') {
  const violations = typeNames.flatMap((name) =>
    [value].flat().flatMap((item) => findViolations(item, $defs[name], $defs, name + suffix)),
  );
  expect
    .soft([...new Set(violations)].filter((text) => !DECLARATION_ERRORS.some((known) => known.test(text))))
    .toEqual([]);
}

async function readEvents(path, body) {
  const response = await server.post(path, body);
  expect(response.status).toBe(200);
  const events = [...(await response.text()).matchAll(/^data: (\{.*)$/gm)].map(([, json]) => JSON.parse(json));
  expect(events.length).toBeGreaterThan(0);
  return events;
}

async function getJson(path, headers) {
  return (await fetch(server.url + path, { headers })).json();
}

describe.each([
  ['finishes', 200],
  ['is truncated', 9],
])('a response with reasoning, text and a call that %s', (_name, maxTokens) => {
  server.setScriptedOutput(SCRIPT);

  it('has the types of Chat Completions', async () => {
    const tools = [{ type: 'function', function: { name: 'look', parameters } }];
    const body = buildChatRequest('Hi', { tools, max_tokens: maxTokens, logprobs: true, top_logprobs: 1 });
    expectType(['Chat'], await server.postJson('/v1/chat/completions', body));
    const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
    expectType(['ChatChunk'], await readEvents('/v1/chat/completions', streamed));
  });

  it('has the types of Completions', async () => {
    const body = { prompt: 'Hi', max_tokens: maxTokens, logprobs: 1 };
    expectType(['Completion'], await server.postJson('/v1/completions', body));
    expectType(['Completion'], await readEvents('/v1/completions', { ...body, stream: true }), ' chunk');
  });

  it.each(['function', 'custom'])('has the types of Responses, with a %s tool', async (type) => {
    const tools = [{ type, name: 'look' }];
    const include = ['message.output_text.logprobs', 'reasoning.encrypted_content'];
    const body = { input: 'Hi', tools, include, top_logprobs: 1, max_output_tokens: maxTokens };
    const first = await server.postJson('/v1/responses', body);
    expectType(['Response'], [first, await getJson(`/v1/responses/${first.id}`)]);
    const input = [
      { role: 'assistant', content: 'Well' },
      { role: 'assistant', content: [{ type: 'output_text', text: 'Well' }] },
      { type: 'reasoning', content: [{ type: 'reasoning_text', text: 'Hm' }] },
      { type: 'function_call', call_id: 'a', name: 'look', arguments: '{}' },
      { type: 'function_call_output', call_id: 'a', output: 'Rain' },
      { type: 'custom_tool_call', call_id: 'b', name: 'look', input: 'up' },
      { type: 'custom_tool_call_output', call_id: 'b', output: 'Rain' },
      { role: 'user', content: [{ type: 'input_text', text: 'Why?' }] },
    ];
    const prompt_cache_options = { comparison_response_id: first.id };
    const next = { ...body, input, previous_response_id: first.id, prompt_cache_options, stream: true };
    const events = await readEvents('/v1/responses', next);
    expectType(['ResponseEvent'], events);
    expectType(['ResponseItems'], await getJson(`/v1/responses/${events[0].response.id}/input_items`));
  });

  it('has the types of Messages, beta or not', async () => {
    const tools = [{ name: 'look', input_schema: parameters }];
    const diagnostics = { previous_message_id: 'msg_0' };
    const body = buildChatRequest('Hi', { tools, diagnostics, max_tokens: maxTokens, thinking: { type: 'adaptive' } });
    expectType(['Message', 'BetaMessage'], await server.postJson('/v1/messages', body));
    expectType(['MessageEvent', 'BetaMessageEvent'], await readEvents('/v1/messages', { ...body, stream: true }));
  });

  it('has the types of Gemini', async () => {
    const body = {
      contents: [{ parts: [{ text: 'Hi' }] }],
      tools: [{ functionDeclarations: [{ name: 'look' }] }],
      generationConfig: { maxOutputTokens: maxTokens, thinkingConfig: { includeThoughts: true } },
    };
    expectType(['Content'], await server.postJson('/v1beta/models/any:generateContent', body));
    expectType(['Content'], await readEvents('/v1beta/models/any:streamGenerateContent?alt=sse', body));
  });
});

it('counts, models, caches and errors have their types', async () => {
  const contents = [{ parts: [{ text: 'Hi' }] }];
  expectType(['InputTokens'], await server.postJson('/v1/responses/input_tokens', { input: 'Hi' }));
  const { anthropic } = createSdkClients(server.url);
  expectType(['MessageTokens'], await anthropic.messages.countTokens(buildChatRequest('Hi')));
  expectType(['BetaMessageTokens'], await anthropic.beta.messages.countTokens(buildChatRequest('Hi')));
  expectType(['ContentTokens'], await server.postJson('/v1beta/models/any:countTokens', { contents }));
  expectType(['CachedContent'], await server.postJson('/v1beta/cachedContents', { contents }));
  expectType(['Model'], await getJson('/v1/models/any'));
  expectType(['AnthropicModel', 'BetaModel'], await getJson('/v1/models/any', { 'anthropic-version': '2023-06-01' }));
  expectType(['OpenAiError'], (await getJson('/v1/nothing')).error);
  expectType(['AnthropicError'], await getJson('/v1/messages/nothing'));
});

it('a response that fails in a stream has its type', async () => {
  const response = await fetch(`${server.url}/v1/responses`, {
    method: 'POST',
    headers: { 'content-type': 'application/json', originator: 'codex' },
    body: JSON.stringify({ input: 'x'.repeat(3000), stream: true }),
  });
  const event = JSON.parse([...(await response.text()).matchAll(/^data: (.*)$/gm)].at(-1)[1]);
  expect(event.type).toBe('response.failed');
  expectType(['ResponseEvent'], event);
});

it('the comparison finds a missing field and a wrong value', () => {
  expect(findViolations({ id: 1, object: 'model', created: 0 }, $defs.Model, $defs).sort()).toEqual([
    '.id cannot be 1',
    '.owned_by is missing',
  ]);
});
