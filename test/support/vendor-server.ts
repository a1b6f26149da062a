import Anthropic from '@anthropic-ai/sdk';
import { GoogleGenAI as GenAi3 } from '@google/genai';
import { GoogleGenAI as GenAi2 } from 'genai-2';
import OpenAI from 'openai';
import { buildChatRequest, MINUTE_MS, startTestServer } from './test-server.ts';

export const GEMINI_CLIENT_NAMES = ['gemini2', 'gemini3'];

export const WEATHER_SCHEMA = { type: 'object', properties: { city: { enum: ['Oslo', 'Lima'] } }, required: ['city'] };

let textCount = 0;
/** Returns `tokenCount` tokens of text for the tiny models. Any two results differ within their first five tokens. */
export const createUniqueText = (tokenCount) =>
  `${[...String(10_000 + textCount++)].reverse().join('')}`.padEnd(tokenCount, ' lorem ipsum').replace(/ $/, '.');

/** Every official SDK, pointed at one server. */
export function createSdkClients(url, apiKey = 'unused') {
  const gemini = { apiKey, vertexai: false, httpOptions: { baseUrl: url } };
  return {
    openai: new OpenAI({ baseURL: `${url}/v1`, apiKey, maxRetries: 0 }),
    anthropic: new Anthropic({ baseURL: url, apiKey, authToken: null, maxRetries: 0 }),
    gemini2: new GenAi2(gemini),
    gemini3: new GenAi3(gemini),
  };
}

/**
 * A test server with `createSdkClients`, and a clock that only `advanceMinutes` moves. `evictUnleasedPages` sends twice
 * the pool's size in unique prompts, which under LRU evicts every page that is not leased.
 */
export async function startVendorServer(options) {
  let timeMs = Date.parse('2030-01-01T00:00:00Z');
  const server = await startTestServer({ now: () => timeMs, eviction: 'lru', ...options });
  const { pageCount, pageSize } = server.runner.limits;
  return {
    ...server,
    ...createSdkClients(server.url),
    advanceMinutes(minutes) {
      timeMs += minutes * MINUTE_MS;
    },
    async evictUnleasedPages() {
      for (let sentTokens = 0; sentTokens < 2 * pageCount * pageSize; sentTokens += 1000) {
        await server.client.chat.completions.create(buildChatRequest(createUniqueText(1000), { max_tokens: 1 }));
      }
    },
    /** The last prompt that reached the engine, with `|` for each special token. */
    getLastPrompt: () =>
      Buffer.from(server.submitted.at(-1).promptTokenIds.map((id) => (id < 256 ? id : 124))).toString(),
    postText: (path, body) =>
      fetch(server.url + path, { method: 'POST', headers: { 'content-type': 'application/json' }, body }),
  };
}
