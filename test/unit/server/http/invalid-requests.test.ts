import { Readable } from 'node:stream';
import { gzipSync } from 'node:zlib';
import { request } from 'undici';
import { describe, expect, it } from 'vitest';
import { LIMITS } from '../../../../src/generation/limits.ts';
import { buildChatRequest, startTestServer } from '../../../support/test-server.ts';

const server = await startTestServer({ allowedHosts: ['llm.example'] });
const CHAT = '/v1/chat/completions';
const TEXT = '/v1/completions';
const RESPONSES = '/v1/responses';
const JSON_TYPE = { 'content-type': 'application/json' };

async function postRawBody(path, body, headers = JSON_TYPE) {
  const response = await request(server.url + path, { method: 'POST', headers, body });
  return { status: response.statusCode, ...(await response.body.json()) };
}

async function expectRejection(path, body, field) {
  const { status, error } = await postRawBody(path, JSON.stringify(body));
  expect([status, error]).toEqual([
    400,
    { type: 'invalid_request_error', code: 'invalid_request', param: field, message: expect.stringContaining(field) },
  ]);
}

const INVALID_SAMPLING_FIELDS = [
  ['n', 0],
  ['n', 1e9],
  ['temperature', -1],
  ['temperature', '0.5'],
  ['top_p', 1.5],
  ['top_k', -2],
  ['repetition_penalty', 0],
  ['max_tokens', -1],
  ['max_tokens', 1.5],
  ['min_tokens', 3],
  ['seed', 0.5],
  ['stream', 'yes'],
  ['stop', 5],
  ['stop', Array(500_000).fill('x')],
  ['stop', 'x'.repeat(LIMITS.stopStringCharacters + 1)],
  ['stop_token_ids', [1e6]],
  ['logit_bias', { 1000000: 1 }],
  ['logit_bias', { word: 1 }],
  ['cache_salt', 's'.repeat(LIMITS.cacheSaltCharacters + 1)],
  ['tool_choice', 'sometimes'],
  ['functions', [{ name: 'f' }]],
  ['guided_regex', 'a('],
  ['guided_choice', 'yes'],
  ['grammar', 'root ::= missing'],
  ['best_of', 3],
  ['truncate_prompt_tokens', 10],
];

describe('an invalid field', () => {
  it.each(INVALID_SAMPLING_FIELDS)('is named in the error: %s, case %#', async (field, value) => {
    await expectRejection(CHAT, buildChatRequest('Hi', { max_tokens: 2, stream: true, [field]: value }), field);
    await expectRejection(TEXT, { prompt: 'Hi', max_tokens: 2, [field]: value }, field);
  });

  it.each([
    [CHAT, {}, 'messages'],
    [CHAT, { messages: [] }, 'messages'],
    [CHAT, { messages: [{ role: 'robot', content: '' }] }, 'messages[0].role'],
    [CHAT, buildChatRequest(null), 'messages[0].content'],
    [CHAT, buildChatRequest([{ type: 'hologram' }]), 'messages[0].content[0].type'],
    [CHAT, buildChatRequest([{ type: 'text' }]), 'messages[0].content[0].text'],
    [CHAT, buildChatRequest('Hi', { logprobs: true, top_logprobs: 21 }), 'top_logprobs'],
    [CHAT, buildChatRequest('Hi', { top_logprobs: 2 }), 'top_logprobs'],
    [CHAT, buildChatRequest('Hi', { stream_options: { include_usage: 1 } }), 'stream_options.include_usage'],
    [CHAT, buildChatRequest([{ type: 'file', file: { file_data: 1 } }]), 'messages[0].content[0].file.file_data'],
    [CHAT, buildChatRequest('Hi', { modalities: ['text', 'audio'] }), 'modalities'],
    [CHAT, buildChatRequest('Hi', { tools: [{ type: 'function', function: {} }] }), 'tools[0].function.name'],
    [CHAT, buildChatRequest('Hi', { response_format: { type: 'json_schema' } }), 'response_format.json_schema.schema'],
    [CHAT, buildChatRequest('Hi', { prompt_cache_options: { ttl: '3d' } }), 'prompt_cache_options.ttl'],
    [RESPONSES, {}, 'input'],
    [RESPONSES, { input: [{ role: 'user', content: [{ type: 'input_hologram' }] }] }, 'input[0].content[0].type'],
    [RESPONSES, { input: [{ type: 'function_call', name: 'f', arguments: '{}' }] }, 'input[0].call_id'],
    [RESPONSES, { input: [{ type: 'compaction' }] }, 'input[0].type'],
    [RESPONSES, { input: 'Hi', tools: [{ type: 'function' }] }, 'tools[0].name'],
    [RESPONSES, { input: 'Hi', background: true }, 'background'],
    [RESPONSES, { input: 'Hi', conversation: 'conv_1' }, 'conversation'],
    [RESPONSES, { prompt: { id: 'pmpt_1' } }, 'prompt'],
    [TEXT, { prompt: 'a', tools: [{ type: 'function', function: { name: 'f' } }] }, 'tools'],
    [TEXT, { prompt: 'a', response_format: { type: 'json_schema' } }, 'response_format.json_schema.schema'],
    [TEXT, { prompt: ['a', 1] }, 'prompt[1]'],
    [TEXT, { prompt: ['a', 'b'], n: LIMITS.choices }, 'prompt'],
    [TEXT, { prompt: 'a', suffix: 'b' }, 'suffix'],
    [TEXT, { prompt: 'a'.repeat(400), echo: true, logprobs: 20, n: 128 }, 'logprobs'],
    ['/tokenize', {}, 'prompt'],
    ['/tokenize', { messages: [{}] }, 'messages[0].role'],
    ['/detokenize', { tokens: [-1] }, 'tokens'],
    ['/detokenize', { tokens: [0.5] }, 'tokens[0]'],
  ])('is named in the error on %s, case %#', expectRejection);

  it.each(
    ['', [], [[]], [-1], [1.5], [331], [2 ** 32 + 1], [1, '2'], [1, null], [[1], [{}]], 7].map((prompt) => [prompt]),
  )('is named in the error for the prompt %j', (prompt) => expectRejection(TEXT, { prompt }, 'prompt'));

  it('never reaches the engine', () => {
    expect(server.submitted).toEqual([]);
  });
});

describe.each([CHAT, TEXT, RESPONSES, '/tokenize', '/detokenize'])('an invalid body on %s', (path) => {
  it('gets 413 when it is too large, declared or chunked', async () => {
    const megabytes = Array(27).fill(Buffer.alloc(2 ** 20, ' '));
    for (const body of [Buffer.concat(megabytes), Readable.from(megabytes)]) {
      expect(await postRawBody(path, body)).toMatchObject({ status: 413, error: { code: 'request_too_large' } });
    }
  });

  it.each([
    ['{"prompt":', /not valid JSON/],
    ['', /JSON object/],
    ['[]', /JSON object/],
    [Buffer.from('\uFEFF{}', 'utf16le'), /UTF-8/],
    [gzipSync('{}'), /uncompressed/],
    ['{}', /Content-Type/, { 'content-type': 'application/x-www-form-urlencoded' }],
  ])('gets a 400 with the cause, case %#', async (body, cause, headers = JSON_TYPE) => {
    expect(await postRawBody(path, body, headers)).toMatchObject({
      status: 400,
      error: { message: expect.stringMatching(cause) },
    });
  });
});

describe('the HTTP layer', () => {
  it('lets the official client read a 413', async () => {
    await expect(server.client.chat.completions.create(buildChatRequest('x'.repeat(27e6)))).rejects.toMatchObject({
      status: 413,
    });
  });

  it('rejects a body with too many objects, but not the same JSON inside a string', async () => {
    const objects = Array(LIMITS.bodyNodes).fill({});
    expect((await postRawBody('/tokenize', JSON.stringify({ prompt: 'a\\', extra: objects }))).status).toBe(413);
    expect(
      (await postRawBody('/tokenize', JSON.stringify({ prompt: 'a', extra: `"${JSON.stringify(objects)}` }))).status,
    ).toBe(200);
  });

  it('rejects template arguments that are nested too deeply', async () => {
    const nested = `${'['.repeat(100_000)}${']'.repeat(100_000)}`;
    const body = `{"messages":[{"role":"user","content":"Hi"}],"chat_template_kwargs":{"a":${nested}}}`;
    expect((await postRawBody(CHAT, body)).status).toBe(400);
  });

  it('reads a body with a BOM and CRLF that arrives a byte at a time', async () => {
    const bytes = Buffer.from('\uFEFF{\r\n"prompt": "日本"\r\n}\r\n');
    const chunks = Readable.from([...bytes].map((byte) => Buffer.of(byte)));
    expect(await postRawBody('/tokenize', chunks)).toMatchObject({ status: 200, tokens: [...Buffer.from('日本')] });
  });

  it("reports an unknown route in OpenAI's error format", async () => {
    expect(await postRawBody('/v1/moderations', '{}')).toMatchObject({ status: 404, error: { code: 'not_found' } });
  });

  it.each([
    [{ host: 'rebound.example:8000' }, 403],
    [{ host: '127.0.0.1.example' }, 403],
    [{ origin: 'https://page.example' }, 403],
    [{ origin: 'null' }, 403],
    [{ host: 'localhost:8000', origin: 'http://[::1]:3000' }, 200],
    [{ host: 'LLM.example', origin: 'https://llm.example' }, 200],
  ])('responds to the headers %j with %i', async (headers, status) => {
    expect((await postRawBody('/reset_prefix_cache', '', { ...JSON_TYPE, ...headers })).status).toBe(status);
  });
});
