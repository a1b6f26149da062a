import { expect } from 'vitest';
import { buildChatRequest, waitUntil } from '../test-server.ts';

export const API_KEYS = ['ann', 'bob'].map((tenant) => ({ tenant, key: `${tenant}-key` }));
export const CHAT_PATH = '/v1/chat/completions';
export const buildShortChatRequest = (content, fields) =>
  buildChatRequest(content, { max_tokens: 8, ignore_eos: true, ...fields });

const toGeminiContents = (text) => [{ role: 'user', parts: [{ text }] }];

/** Every generation route, streaming and non-streaming, with a greedy request for it. */
export const ROUTES = [false, true].flatMap((stream) => {
  const createRoute = (name, path, buildBody) => ({ name: `${name}${stream ? ', streamed' : ''}`, path, buildBody });
  const common = { model: 'any', temperature: 0, stream };
  const generationConfig = { maxOutputTokens: 16, temperature: 0 };
  const method = stream ? 'streamGenerateContent?alt=sse' : 'generateContent';
  return [
    createRoute('chat', CHAT_PATH, (text) => buildChatRequest(text, { ...common, max_tokens: 16 })),
    createRoute('completions', '/v1/completions', (prompt) => ({ ...common, prompt, max_tokens: 16 })),
    createRoute('responses', '/v1/responses', (input) => ({ ...common, input, max_output_tokens: 16 })),
    createRoute('messages', '/v1/messages', (text) => buildChatRequest(text, { ...common, max_tokens: 16 })),
    createRoute('ollama', '/api/chat', (text) =>
      buildChatRequest(text, { stream, options: { temperature: 0, num_predict: 16 } }),
    ),
    createRoute('gemini', `/v1beta/models/any:${method}`, (text) => ({
      contents: toGeminiContents(text),
      generationConfig,
    })),
  ];
});

export function postJson(server, path, body, { signal, tenant = 'ann', ...headers } = {}) {
  const allHeaders = { 'content-type': 'application/json', authorization: `Bearer ${tenant}-key`, ...headers };
  return fetch(server.url + path, { method: 'POST', headers: allHeaders, body: JSON.stringify(body), signal });
}

/** Returns the status, headers and text of the response, and the response cache layer that served it. */
export async function sendRequest(...request) {
  const response = await postJson(...request);
  const { status, headers } = response;
  return { status, headers, layer: headers.get('x-reprise-response-cache'), text: await response.text() };
}

export function stepUntil({ engine }, isDone) {
  return waitUntil(async () => {
    await engine.step();
    expect(engine.getStats()).toSatisfy(isDone);
  });
}

/** Embeds letter counts, so anagrams have equal vectors. Each word is one token, and `?` is an unknown word. */
export async function loadLetterEmbedder() {
  async function embed(text, maxTokens) {
    const tokenCount = text.split(' ').length;
    if (tokenCount > maxTokens) return undefined;
    const counts = new Float32Array(384);
    for (const letter of text.match(/[a-z]/g) ?? []) counts[letter.charCodeAt(0)]++;
    const length = Math.hypot(...counts);
    return { vector: counts.map((count) => count / length), tokenCount, hasUnknownTokens: text.includes('?') };
  }
  return { embed, close: async () => {} };
}
