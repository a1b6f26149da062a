import { expect, onTestFinished } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { startServer } from '../../../src/server/start-server.ts';
import { createTestClient } from '../test-server.ts';
import { TINY_MODELS } from '../tiny-models.ts';

/** Options for `startTieredServer`: a fake model with small pages that do not depend on the CPU. */
export const FAKE_MODEL = {
  runnerModule: resolvePackagePath('test/support/fake-runner.ts'),
  runner: { vocabularySize: TINY_MODELS.llama.vocab_size },
};

/** Starts a server with real worker threads, until the test ends. */
export async function startTieredServer(model, options) {
  const runner = { device: 'cpu', threads: 1, kvTokens: 4096 };
  const server = await startServer({ model, port: 0, runner, loadMarginMs: Infinity, ...options });
  onTestFinished(() => server.close());
  return { ...server, ...createTestClient(server.url, options?.apiKeys?.[0].key) };
}

/** Returns a completion's choices, with logprobs, and its cached token count. */
export async function sendCompletion(server, prompt, fields) {
  const body = { model: 'any', prompt, max_tokens: 6, logprobs: 3, seed: 1, ignore_eos: true, ...fields };
  const { choices, usage } = await server.postJson('/v1/completions', body);
  expect(choices[0].logprobs.token_logprobs).toHaveLength(6);
  return { choices, cachedTokens: usage.prompt_tokens_details.cached_tokens };
}

export const DOCUMENT = 'The harbour freezes in January, and the ferry waits for April. ';

export const createNamedCache = (server, ttl, text = DOCUMENT) =>
  server.postJson('/v1beta/cachedContents', {
    model: 'models/any',
    ttl,
    contents: [{ role: 'user', parts: [{ text }] }],
  });

export const generateWithNamedCache = (server, { name }) =>
  server.postJson('/v1beta/models/any:generateContent', {
    cachedContent: name,
    contents: [{ role: 'user', parts: [{ text: 'When?' }] }],
    generationConfig: { maxOutputTokens: 4, temperature: 0 },
  });

/** Returns the cached token count of a plain chat that has the same prefix as a named cache of `text`. */
export async function countCachedTokens(server, text) {
  const body = { model: 'any', messages: [{ role: 'user', content: text }], max_tokens: 1 };
  return (await server.postJson('/v1/chat/completions', body)).usage.prompt_tokens_details.cached_tokens;
}

export const createResponse = (server) =>
  server.postJson('/v1/responses', {
    model: 'any',
    input: 'Remember the word "tern".',
    max_output_tokens: 16,
    temperature: 0,
  });

export const setBreakpoint = (server) =>
  server.postJson('/v1/messages', {
    model: 'any',
    max_tokens: 1,
    system: [{ type: 'text', text: 'Answer as a pilot would.', cache_control: { type: 'ephemeral', ttl: '1h' } }],
    messages: [{ role: 'user', content: 'Hello' }],
  });

export const getJson = async (server, path) => (await server.request('GET', path)).json();

export const listLeases = async (server) =>
  (await getJson(server, '/cache')).leases.sort((a, b) => a.tokens - b.tokens);
