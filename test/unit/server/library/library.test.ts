import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, expect, onTestFinished, test } from 'vitest';
import { loadModel, startServer } from '../../../../src/server/library/index.ts';
import { buildChatRequest, createTestClient } from '../../../support/test-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const options = { model: writeTinyCheckpoint('llama'), device: 'cpu', threads: 1, kvTokens: 1024 };
const model = await loadModel(options);
afterAll(() => model.close());
const request = buildChatRequest('Once upon a time', { max_tokens: 20, seed: 3 });
const longRequest = { prompt: 'On', ignore_eos: true, max_tokens: 200 };

test("in-process output equals the server's, and equals its concatenated deltas", async () => {
  const deltas = [];
  const result = await model.generate(request, { onText: (delta) => deltas.push(delta) });
  expect(deltas.join('')).toBe(result.text);
  const apiKeys = [{ tenant: 'a', key: 'secret' }];
  const server = await startServer({ ...options, port: 0, apiKeys, flags: ['--served-model-name', 'mine'] });
  const response = await createTestClient(server.url, 'secret').postJson('/v1/chat/completions', request);
  expect(response).toMatchObject({ model: 'mine', choices: [{ message: { content: result.text } }] });
  expect(response.usage.completion_tokens).toBe(result.usage.outputTokens);
  expect((await createTestClient(server.url).post('/v1/chat/completions', request)).status).toBe(401);
  const logprobsRequest = { ...request, logprobs: true, top_logprobs: 2 };
  const { choices } = await createTestClient(server.url, 'secret').postJson('/v1/chat/completions', logprobsRequest);
  expect(choices[0].logprobs.content[0].top_logprobs).toHaveLength(2);
  expect((await model.generate(logprobsRequest)).logprobs).toEqual(choices[0].logprobs.content);
  expect(result).not.toHaveProperty('logprobs');
  await server.close();
});

test.each([
  [{ temperature: -1 }, 'invalid_request'],
  [{ n: 2 }, 'invalid_request'],
  [{ typical_p: 0.5 }, 'invalid_request'],
  [{ system: 'Not an OpenAI field' }, 'invalid_request'],
  [{ temperature: Number.NaN }, 'invalid_request'],
  [{ logit_bias: new Map([[1, 1]]) }, 'invalid_request'],
  [buildChatRequest('long '.repeat(300)), 'context_length_exceeded'],
])('an invalid request is rejected with an error code, case %#', async (fields, code) => {
  await expect(model.generate({ ...request, ...fields })).rejects.toMatchObject({ code });
});

test.each([
  [{}, /All 6 attempts were invalid/],
  [{ onText() {} }, /It had been streamed/],
])('a call rejects if a stop string makes its structured output invalid, case %#', async (callOptions, message) => {
  const response_format = { type: 'json_schema', json_schema: { name: 'result', schema: { const: 'abc' } } };
  await expect(model.generate({ ...request, response_format, stop: 'b' }, callOptions)).rejects.toMatchObject({
    code: 'invalid_output',
    message: expect.stringMatching(message),
  });
});

test.each([
  [{ threads: 0 }, /--threads must be/],
  [{ port: 0 }, /--port is an option of startServer/],
  [{ apiKeys: [{ tenant: 'a', key: 'b' }] }, /apiKeys is an option of startServer/],
  [{ kvTokenz: 5 }, /unknown option/],
  [{ model: 'no-such-model' }, /no-such-model/],
])('the options %j are rejected without exiting the process', async (overrides, message) => {
  await expect(loadModel({ ...options, ...overrides })).rejects.toThrow(message);
});

test.each([
  ['an invalid tenant', { tenant: 'two words', key: 'SECRET-2' }, /^apiKeys\[1\]: a tenant's name must be/],
  ['a missing tenant', { key: 'SECRET-2' }, /^apiKeys\[1\]: a tenant's name must be/],
  ['swapped fields', { tenant: 'SECRET-2==', key: 'b' }, /^apiKeys\[1\]: a tenant's name must be/],
  ['a key with a space', { tenant: 'b', key: 'SECRET 2' }, /^apiKeys\[1\]: a key must be/],
  ['a key with a comma', { tenant: 'b', key: 'SECRET-2,c:SECRET-3' }, /^apiKeys\[1\]: a key must be/],
  ['a missing key', { tenant: 'b' }, /^apiKeys\[1\]: a key must be/],
  ["another tenant's key", { tenant: 'b', key: 'SECRET-1' }, /^apiKeys\[1\]: another tenant has the same key/],
])('an apiKeys entry with %s is rejected by index, without quoting a key', async (_, entry, expectedMessage) => {
  const apiKeys = [{ tenant: 'a', key: 'SECRET-1' }, entry];
  const starting = startServer({ ...options, port: 0, apiKeys });
  await expect(starting).rejects.toThrow(expectedMessage);
  await expect(starting).rejects.toMatchObject({ message: expect.not.stringContaining('SECRET') });
});

test('an empty apiKeys list disables authentication', async () => {
  const server = await startServer({ ...options, port: 0, apiKeys: [] });
  onTestFinished(() => server.close());
  expect((await createTestClient(server.url).post('/v1/chat/completions', request)).status).toBe(200);
});

test('a flag in `flags` overrides the named option', async () => {
  const overridden = await loadModel({ ...options, flags: ['--kv-tokens', '512'] });
  onTestFinished(() => overridden.close());
  expect([model.contextTokens, overridden.contextTokens]).toEqual([1024, 512]);
});

test('a request field in the call options is rejected by name', async () => {
  await expect(model.generate(request, { logprobs: true })).rejects.toMatchObject({ field: 'logprobs' });
});

test('--warm and --partition-by-cache-key apply in-process', async () => {
  const path = join(createTempDirectory(), 'warm.json');
  writeFileSync(path, JSON.stringify(request));
  const warmedModel = await loadModel({ ...options, flags: ['--warm', path, '--partition-by-cache-key'] });
  const { usage } = await warmedModel.generate(request);
  const partitioned = await warmedModel.generate({ ...request, prompt_cache_key: 'other' });
  await warmedModel.close();
  expect([usage.cachedTokens, partitioned.usage.cachedTokens]).toEqual([usage.promptTokens - 1, 0]);
});

test('a signal aborts its call, and close() fails all open calls', async () => {
  const controller = new AbortController();
  const aborted = model.generate(longRequest, { signal: controller.signal, onText: () => controller.abort() });
  await expect(aborted).rejects.toMatchObject({ name: 'AbortError' });
  // The calls exceed the KV cache capacity, so the last is still queued when the first emits text.
  const calls = Array.from({ length: 32 }, () => model.generate(longRequest, { onText: () => model.close() }));
  expect((await Promise.allSettled(calls)).at(-1).reason).toMatchObject({ code: 'engine_failed' });
  await expect(model.generate(request)).rejects.toMatchObject({ code: 'engine_failed' });
});
