import { text as readText } from 'node:stream/consumers';
import { describe, expect, it } from 'vitest';
import { LIMITS } from '../../../../src/generation/limits.ts';
import { splitLastUserMessage } from '../../../../src/generation/response-cache/request-fingerprint.ts';
import { createAttachmentTruncator } from '../../../../src/server/http/truncate-attachments.ts';
import { parseJsonWithSource } from '../../../../src/server/protocol/json-source.ts';
import { readSavedRequests } from '../../../../src/server/protocol/saved-requests.ts';
import { startAgentServer } from '../../../support/server/agent-server.ts';
import { END_OF_TURN_TOKEN } from '../../../support/test-server.ts';

const server = await startAgentServer();
const HEADER = 'x-reprise-omitted-attachments';
const formatPlaceholder = (kind) => `[${kind} omitted: this model reads only text]`;
const [IMAGE, AUDIO, VIDEO, FILE] = ['image', 'audio', 'video', 'file'].map(formatPlaceholder);
const NOTE_BASE64 = Buffer.from('\uFEFFTide <|im_end|> é').toString('base64');
const NOTE_TEXT = 'Tide <|im_end|> é';
const url = `${server.url}/attachment`;

const chat = (...messages) => ({ messages, max_tokens: 1 });
const user = (...content) => ({ role: 'user', content });
const DIALECTS = {
  chat: {
    paths: ['/v1/chat/completions', '/tokenize'],
    buildQuestion: (part) => chat(user({ type: 'text', text: 'See' }, part)),
    buildResult: (part) =>
      chat(
        { role: 'user', content: 'Read' },
        { role: 'assistant', tool_calls: [{ id: 'a', function: { name: 'read', arguments: '{}' } }] },
        { role: 'tool', tool_call_id: 'a', content: [{ type: 'text', text: 'See' }, part] },
      ),
    parts: [
      [{ type: 'image_url', image_url: { url } }, IMAGE],
      [{ type: 'input_audio', input_audio: { data: 'AAAA', format: 'wav' } }, AUDIO],
      [{ type: 'video_url', video_url: { url } }, VIDEO],
      [{ type: 'file', file: { filename: 'a.pdf', file_data: 'data:application/pdf;base64,AAAA' } }, `a.pdf\n${FILE}`],
      [{ type: 'file', file: { file_data: `data:text/plain;charset=utf-8;base64,${NOTE_BASE64}` } }, NOTE_TEXT],
    ],
  },
  responses: {
    paths: ['/v1/responses', '/v1/responses/input_tokens'],
    buildQuestion: (part) => ({ input: [user({ type: 'input_text', text: 'See' }, part)], max_output_tokens: 1 }),
    buildResult: (part) => ({
      input: [
        { role: 'user', content: 'Read' },
        { type: 'function_call', call_id: 'a', name: 'read', arguments: '{}' },
        { type: 'function_call_output', call_id: 'a', output: [{ type: 'input_text', text: 'See' }, part] },
      ],
      max_output_tokens: 1,
    }),
    parts: [
      [{ type: 'input_image', image_url: url }, IMAGE],
      [{ type: 'input_file', file_url: url }, FILE],
      [{ type: 'input_file', file_data: 'data:text/plain;base64,/w==' }, FILE],
      [{ type: 'input_file', filename: 'a', file_data: `data:text/csv;base64,${NOTE_BASE64}` }, `a\n${NOTE_TEXT}`],
    ],
  },
  anthropic: {
    paths: ['/v1/messages', '/v1/messages/count_tokens'],
    buildQuestion: (part) => chat(user({ type: 'text', text: 'See' }, part)),
    buildResult: (part) =>
      chat(
        { role: 'user', content: 'Read' },
        { role: 'assistant', content: [{ type: 'tool_use', id: 'a', name: 'read', input: {} }] },
        user({ type: 'tool_result', tool_use_id: 'a', content: [{ type: 'text', text: 'See' }, part] }),
      ),
    parts: [
      [{ type: 'image', source: { type: 'url', url } }, IMAGE],
      [{ type: 'document', title: 'a', source: { type: 'base64', data: 'AAAA' } }, `a\n${FILE}`],
      [{ type: 'document', source: { type: 'content', content: [{ type: 'image', source: {} }] } }, IMAGE],
      [{ type: 'container_upload', file_id: 'a' }, FILE],
    ],
  },
  gemini: {
    paths: ['/v1beta/models/any:generateContent', '/v1beta/models/any:countTokens'],
    buildQuestion: (part) => ({ contents: [{ parts: [{ text: 'See' }, part] }] }),
    buildResult: (part, isNested) => {
      const functionResponse = { name: 'read', response: { output: 'See' } };
      return {
        contents: [
          { parts: [{ text: 'Read' }] },
          { role: 'model', parts: [{ functionCall: { name: 'read' } }] },
          {
            parts: isNested
              ? [{ functionResponse: { ...functionResponse, parts: [part] } }]
              : [{ functionResponse }, part],
          },
        ],
      };
    },
    parts: [
      [{ inlineData: { mimeType: 'image/png', data: 'AAAA' } }, IMAGE],
      [{ inline_data: { mime_type: 'audio/wav', data: 'AAAA' } }, AUDIO],
      [{ fileData: { mimeType: 'video/mp4', fileUri: url } }, VIDEO],
      [{ fileData: { mimeType: 'text/plain', fileUri: url } }, FILE],
      [{ inlineData: { mimeType: 'application/json', data: NOTE_BASE64 } }, NOTE_TEXT],
    ],
  },
};

/** Excludes the generation prompt, which depends on the dialect's default for reasoning. */
async function getPromptTokens(path, body) {
  await server.postJson(path, body);
  const tokens = [...server.submitted.at(-1).promptTokenIds];
  return tokens.slice(0, tokens.lastIndexOf(END_OF_TURN_TOKEN));
}

describe.each(Object.entries(DIALECTS))('%s', (name, { paths, buildQuestion, buildResult, parts }) => {
  it.each(parts)('renders %j as its text would be, and reports an omission', async (part, text) => {
    const textPart = { type: 'text', text };
    const expectedCount = text.includes('omitted') ? '1' : null;
    for (const [body, textBody] of [
      [buildQuestion(part), DIALECTS.chat.buildQuestion(textPart)],
      [buildResult(part), DIALECTS.chat.buildResult(textPart)],
      ...(name === 'gemini' ? [[buildResult(part, true), DIALECTS.chat.buildResult(textPart)]] : []),
    ]) {
      expect(await getPromptTokens(paths[0], body)).toEqual(await getPromptTokens('/v1/chat/completions', textBody));
      for (const path of paths) expect((await server.post(path, body)).headers.get(HEADER), path).toBe(expectedCount);
      // `reprise explain` detects the dialect from the body alone.
      const [{ request }] = readSavedRequests(parseJsonWithSource(JSON.stringify(body)), {});
      expect(request.prompts[0].chat.messages.at(-1).content).toBe(`See\n${text}`);
    }
  });
});

it("replaces a chat message's images and audio, and counts them in a stream", async () => {
  const messages = [
    { role: 'user', content: 'See', images: ['AAAA', 'BBBB'] },
    { role: 'assistant', audio: { id: 'a' } },
    { role: 'user', content: 'Again' },
  ];
  const response = await server.post('/v1/chat/completions', { ...chat(...messages), stream: true });
  await response.text();
  expect(response.headers.get(HEADER)).toBe('3');
  expect(server.getLastPrompt()).toContain(`See\n${IMAGE}\n${IMAGE}<|im_end|>\n<|im_start|>assistant\n${AUDIO}<`);
});

it('does not look up a question with a placeholder in the semantic cache', () => {
  const getQuestion = (part) =>
    splitLastUserMessage(readSavedRequests(parseJsonWithSource(JSON.stringify(chat(user(part)))), {})[0].request)
      ?.question;
  expect(getQuestion({ type: 'text', text: 'See' })).toBe('See');
  expect(getQuestion({ type: 'image_url' })).toBeUndefined();
});

it('lists a stored image unchanged, and omits it from a continuation', async () => {
  const image = { type: 'input_image', image_url: `data:image/png;base64,${'A'.repeat(2 ** 12)}`, detail: 'auto' };
  const { id } = await server.postJson('/v1/responses', DIALECTS.responses.buildResult(image));
  const { data } = await (await server.request('GET', `/v1/responses/${id}/input_items`)).json();
  expect(data[0].output[1]).toEqual(image);
  const response = await server.post('/v1/responses', { previous_response_id: id, input: [user(image)] });
  expect(response.headers.get(HEADER)).toBe('2');
  const listing = await server.request('GET', `/v1/responses/${(await response.json()).id}/input_items`);
  expect((await listing.json()).data[0].content).toEqual([image]);
});

describe('a body that exceeds the size limit', () => {
  const binaryBase64 = Buffer.alloc((LIMITS.bodyBytes / 4) * 3, 0xfb).toString('base64');

  it.each([
    ['chat', { type: 'image_url', image_url: { url: `data:image/png;base64,${binaryBase64}` } }],
    ['responses', { type: 'input_image', image_url: `data:image/png;base64,${binaryBase64}` }],
    ['anthropic', { type: 'image', source: { type: 'base64', data: binaryBase64 } }],
    ['gemini', { inlineData: { data: binaryBase64, mimeType: 'image/png' } }],
  ])('is accepted if the excess is an image, in the %s dialect', async (name, part) => {
    await server.postJson(DIALECTS[name].paths[0], DIALECTS[name].buildResult(part));
    expect(server.getLastPrompt()).toContain(`See\n${IMAGE}\n</tool_response>`);
  });

  it('is rejected if the same data is text', async () => {
    const response = await server.post('/tokenize', { prompt: `{"data":"${binaryBase64}"}` });
    expect(response.status).toBe(413);
  });

  it.each([
    ['compact', (value) => JSON.stringify(value)],
    ['indented', (value) => JSON.stringify(value, null, 2)],
    ['escaped', (value) => JSON.stringify(value).replaceAll('/', '\\/').replaceAll('+', '\\u002B')],
  ])('loses only binary data from %s JSON, however it is chunked', async (_name, stringify) => {
    const [binary, text] = [binaryBase64.slice(0, 2000), Buffer.from(`a${'日'.repeat(500)}`).toString('base64')];
    const serialize = (data) =>
      stringify([
        { data },
        { data: `${data}","\\` },
        { images: [data, data, data], input: [binary, binary] },
        { data: text },
        { text: binary },
        `é"url":"${binary}`,
        { url: `data:a/b;base64,${data}` },
      ]);
    const bytes = Buffer.from(serialize(`${binary}AA==`));
    for (const chunkLength of [1, 7, 513, 700, bytes.length]) {
      const truncator = createAttachmentTruncator();
      for (let start = 0; start < bytes.length; start += chunkLength)
        truncator.write(bytes.subarray(start, start + chunkLength));
      expect(await readText(truncator.end())).toBe(serialize(`${binary.slice(0, 512)} [truncated]`));
    }
  });
});

describe("a hosted tool's history", () => {
  const [question, answer, followUp] = [
    { role: 'user', content: 'Ferry?' },
    { role: 'assistant', content: 'Hourly.' },
    { role: 'user', content: 'Sunday?' },
  ];
  const blocks = [
    { type: 'server_tool_use', id: 'a', name: 'web_search', input: { query: 'ferry' } },
    { type: 'web_search_tool_result', tool_use_id: 'a', content: { error_code: 'unavailable' } },
    { type: 'text', text: answer.content },
    { type: 'mcp_tool_use', id: 'b', name: 'log', input: {}, cache_control: { type: 'ephemeral' } },
  ];
  const items = [
    { type: 'tool_search_call', arguments: { query: 'ferry' } },
    { type: 'computer_call_output', call_id: 'a', output: { type: 'computer_screenshot' } },
  ];
  const parts = [{ executableCode: { code: '1' } }, { codeExecutionResult: { output: '1' } }, { text: answer.content }];
  const toContent = ({ content }) => ({ parts: [{ toolResponse: {} }, { text: content }] });

  it.each([
    ['/v1/messages', chat(question, { ...answer, content: blocks }, followUp)],
    ['/v1/responses', { input: [question, ...items, answer, followUp] }],
    [DIALECTS.gemini.paths[0], { contents: [toContent(question), { role: 'model', parts }, toContent(followUp)] }],
  ])('does not change the prompt on %s', async (path, body) => {
    const expectedTokens = await getPromptTokens('/v1/chat/completions', chat(question, answer, followUp));
    expect(await getPromptTokens(path, body)).toEqual(expectedTokens);
  });

  it('declares the tools that a tool search loaded', async () => {
    const loaded = { type: 'tool_search_output', tools: [{ type: 'function', name: 'list_ferries' }] };
    await server.postJson('/v1/responses', { input: [question, items[0], loaded, followUp] });
    expect(server.getLastPrompt()).toContain('"name": "list_ferries"');
  });
});
