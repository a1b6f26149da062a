import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { startServer } from '../../../src/server/start-server.ts';
import { createEngineRequest, trackRequest } from '../../support/local-engine.ts';
import { buildChatRequest, createTestClient, toByteTokens } from '../../support/test-server.ts';
import { TINY_MODELS, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const ROW_COUNT = TINY_MODELS.llama.vocab_size;
const servers = [];
afterAll(() => Promise.all(servers.map((server) => server.close())));

/** The real engine and CPU runner, after each function in `edits` has changed the JSON file that is its key. */
async function startEditedServer(edits) {
  const model = writeTinyCheckpoint('llama');
  for (const [file, edit] of Object.entries(edits)) {
    const json = JSON.parse(readFileSync(join(model, file), 'utf8'));
    edit(json);
    writeFileSync(join(model, file), JSON.stringify(json));
  }
  const server = await startServer({ model, port: 0, runner: { device: 'cpu', threads: 1, kvTokens: 2048 } });
  servers.push(server);
  return { ...server, ...createTestClient(server.url) };
}

const BOOLEAN_REQUEST = buildChatRequest('Well?', {
  max_tokens: 40,
  response_format: { type: 'json_schema', json_schema: { name: 'flag', schema: { type: 'boolean' } } },
});

describe('a tokenizer with more tokens than the embeddings have rows', async () => {
  const server = await startEditedServer({
    'tokenizer.json': ({ added_tokens: addedTokens, model }) => {
      addedTokens.push({ id: ROW_COUNT, content: '<picture>', special: true }, { id: ROW_COUNT + 1, content: 'word' });
      Object.assign(model.vocab, { ab: ROW_COUNT + 2, abc: ROW_COUNT + 3, '~': ROW_COUNT + 4 });
      Object.assign(model, { merges: ['a b', ['ab', 'c']], ignore_merges: true });
    },
    'tokenizer_config.json': (config) => {
      config.added_tokens_decoder = { [ROW_COUNT + 5]: { content: '<end>', special: true } };
      config.eos_token = '<end>';
      config.chat_template = '<picture>{% for message in messages %}{{ message.content }}{% endfor %}{{ eos_token }}';
    },
    'generation_config.json': (config) => Object.assign(config, { eos_token_id: [config.eos_token_id, ROW_COUNT + 5] }),
  });

  test.each(['<picture>', '<end>', 'word', 'abc'])('%s is text in a prompt and in a chat', async (text) => {
    expect((await server.postJson('/tokenize', { prompt: text })).tokens).toEqual(toByteTokens(text));
    expect((await server.postJson('/tokenize', buildChatRequest(text))).tokens).toEqual(
      toByteTokens(`<picture>${text}<end>`),
    );
    const { usage } = await server.postJson('/v1/completions', { prompt: text, max_tokens: 2, min_tokens: 2 });
    expect(usage).toMatchObject({ prompt_tokens: text.length, completion_tokens: 2 });
  });

  test.each([
    ['/v1/completions', { prompt: '~' }],
    ['/v1/completions', { prompt: [1, ROW_COUNT] }],
    ['/v1/completions', { prompt: 'Hi', logit_bias: { [ROW_COUNT]: 1 } }],
    ['/v1/completions', { prompt: 'Hi', stop_token_ids: [ROW_COUNT] }],
    ['/v1/chat/completions', buildChatRequest('~')],
    ['/v1/messages', buildChatRequest('~', { max_tokens: 1, stream: true })],
    ['/v1/responses', { model: 'any', input: '~' }],
    ['/v1beta/models/any:generateContent', { contents: [{ parts: [{ text: '~' }] }] }],
    ['/v1beta/cachedContents', { model: 'models/any', contents: [{ parts: [{ text: '~' }] }] }],
  ])('%s with %j is a 400, and a running request finishes', async (path, body) => {
    const running = trackRequest(server.engine, createEngineRequest(toByteTokens('Once'), { maxTokens: 64 }));
    const response = await server.post(path, body);
    expect(response.status).toBe(400);
    expect((await response.json()).error.message).toMatch(/integers from 0 to 330; item \d+ is 33\d/);
    expect((await running.done).reasons).toEqual(['length']);
  });

  test.each([-1, ROW_COUNT, 2 ** 31 - 1])('the engine rejects id %i in every field', async (id) => {
    for (const request of [
      createEngineRequest([1, id]),
      createEngineRequest([1], { stopTokenIds: [id] }),
      createEngineRequest([1], { sampling: { logitBias: new Map([[id, 1]]) } }),
    ]) {
      expect(() => server.engine.submit(request, () => {})).toThrow(`is ${id}.`);
    }
    await expect(server.engine.pinPublicPrefix(Int32Array.of(id))).rejects.toThrow(`item 0 is ${id}.`);
  });

  test('structured output ends with an EOS token that has a row', async () => {
    const [choice] = (await server.postJson('/v1/chat/completions', BOOLEAN_REQUEST)).choices;
    expect([typeof JSON.parse(choice.message.content), choice.finish_reason]).toEqual(['boolean', 'stop']);
  });
});

describe('embeddings with more rows than the tokenizer has tokens', async () => {
  const server = await startEditedServer({
    'tokenizer.json': ({ model }) => {
      model.vocab = Object.fromEntries(Object.entries(model.vocab).filter(([, id]) => id < 300 && id !== 280));
    },
  });

  test.each([280, 300, ROW_COUNT - 1])('id %i has no text, in the prompt or the output', async (id) => {
    const body = { prompt: [72, id], max_tokens: 3, logit_bias: { [id]: 100 }, echo: true, logprobs: 2 };
    const { choices, usage } = await server.postJson('/v1/completions', body);
    expect([choices[0].text, usage.completion_tokens]).toEqual(['H', 3]);
  });

  test('a grammar never allows an id without text', async () => {
    const logitBias = { 280: 100, 300: 100, [ROW_COUNT - 1]: 100 };
    const [choice] = (await server.postJson('/v1/chat/completions', { ...BOOLEAN_REQUEST, logit_bias: logitBias }))
      .choices;
    expect([typeof JSON.parse(choice.message.content), choice.finish_reason]).toEqual(['boolean', 'stop']);
  });
});

test('structured output is a 400 if no EOS token has a row', async () => {
  const server = await startEditedServer({
    'tokenizer_config.json': (config) => delete config.eos_token,
    'generation_config.json': (config) => Object.assign(config, { eos_token_id: ROW_COUNT }),
  });
  const response = await server.post('/v1/chat/completions', BOOLEAN_REQUEST);
  expect([response.status, (await response.json()).error.message]).toEqual([400, expect.stringContaining('schema')]);
});
