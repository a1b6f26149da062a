import { describe, expect, test } from 'vitest';
import { createSeedSource } from '../../../src/generation/seed-source.ts';
import { applyConfigOverrides } from '../../../src/model/config-overrides.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';
import { AGENT_TEMPLATE, buildChatRequest, startTestServer } from '../../support/test-server.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

test("suppress_tokens are not sampled, unless the request's logit_bias lists them", async () => {
  const allowedToken = 'a'.charCodeAt(0);
  // The last ids are outside the vocabulary.
  const suppressedTokens = [...Array(400).keys()].filter((token) => token !== allowedToken);
  const server = await startTestServer({ generationConfig: { suppress_tokens: suppressedTokens } });
  const completeText = async (fields) =>
    (await server.postJson('/v1/completions', { prompt: 'Hi', max_tokens: 4, ...fields })).choices[0].text;
  expect(await completeText()).toBe('aaaa');
  expect(await completeText({ temperature: 0 })).toBe('aaaa');
  expect(await completeText({ logit_bias: { [allowedToken + 1]: 100 } })).toBe('bbbb');
});

test.each([
  [undefined, 2048, [expect.stringContaining('set --max-model-len (up to 8192)')]],
  [4000, 4000, []],
])('a LongRoPE model with maxModelLength %s serves %i tokens', (maxModelLength, expectedLength, expectedNotes) => {
  const directory = writeTinyCheckpoint('phi3');
  const { runner, description } = loadRunner({ directory, device: 'cpu', kvTokens: 4096, threads: 1, maxModelLength });
  runner.close();
  expect(runner.limits.maxModelLength).toBe(expectedLength);
  expect(description.notes.filter((note) => note.includes('LongRoPE'))).toEqual(expectedNotes);
});

describe('--hf-overrides', () => {
  const yarn = { rope_type: 'yarn', factor: 4 };
  const plain = { rope_type: 'default', rope_theta: 5 };
  const scaled = { ...yarn, rope_theta: 5 };

  test.each([
    [{ a: { b: 1, c: [2] } }, { a: { c: [3] }, d: null }, { a: { b: 1, c: [3] }, d: null }],
    [{ rope_scaling: null }, { rope_scaling: yarn }, { rope_scaling: yarn }],
    [
      { rope_parameters: plain },
      { rope_scaling: { type: 'yarn' } },
      { rope_parameters: { type: 'yarn', rope_theta: 5 } },
    ],
    [{ rope_scaling: { rope_type: 'llama3', low_freq_factor: 1 } }, { rope_parameters: yarn }, { rope_scaling: yarn }],
    [{ rope_parameters: scaled }, { rope_parameters: { factor: 2 } }, { rope_parameters: { ...scaled, factor: 2 } }],
    [{ rope_parameters: scaled }, { rope_scaling: null }, { rope_parameters: plain }],
    [{ rope_parameters: plain }, { rope_theta: 7 }, { rope_theta: 7, rope_parameters: { ...plain, rope_theta: 7 } }],
    [
      { rope_parameters: { full_attention: plain, sliding_attention: plain } },
      { rope_scaling: yarn },
      { rope_parameters: { full_attention: scaled, sliding_attention: plain } },
    ],
    [
      { text_config: { rope_parameters: plain } },
      { rope_scaling: yarn, model_type: 'a' },
      { rope_scaling: yarn, model_type: 'a', text_config: { rope_parameters: scaled } },
    ],
    [{ rope_parameters: plain }, { text_config: { rope_parameters: yarn } }, { rope_parameters: scaled }],
  ])('merges into %j the values %j', (config, overrides, expected) => {
    expect(applyConfigOverrides(config, overrides)).toEqual(expected);
  });

  test('changes the fingerprint only with the arithmetic, and --revision with the commit', () => {
    const directory = writeTinyCheckpoint('qwen3');
    function getFingerprint(options) {
      const fixedOptions = { directory, device: 'cpu', kvTokens: 256, threads: 1, maxModelLength: 128 };
      const { runner, fingerprint } = loadRunner({ ...fixedOptions, computesFingerprint: true, ...options });
      runner.close();
      return fingerprint;
    }
    const optionSets = [{}, { configOverrides: { rope_scaling: yarn } }, { commit: 'a' }, { commit: 'b' }];
    const fingerprints = optionSets.map(getFingerprint);
    expect(new Set(fingerprints).size).toBe(optionSets.length);
    expect(getFingerprint({ configOverrides: { use_cache: false } })).toBe(fingerprints[0]);
  });
});

test('start-up fails if --max-model-len exceeds the KV cache', async () => {
  const options = { limits: { pageCount: 4, pageSize: 16 }, runner: { maxModelLength: 65 } };
  await expect(startTestServer(options)).rejects.toThrow(/--max-model-len is 65, .* at most 64 tokens/);
});

test("--seed gives a tenant distinct seeds that do not depend on other tenants' requests", () => {
  const [first, second] = [createSeedSource(7), createSeedSource(7)];
  const seeds = [first('a'), first('a')];
  expect([second('b'), second('a'), second('b'), second('a')].filter((_, index) => index % 2)).toEqual(seeds);
  expect(new Set([...seeds, createSeedSource(8)('a')]).size).toBe(3);
});

describe("a server with vLLM's options", async () => {
  const server = await startTestServer({
    servedModelName: ['org/first', 'second'],
    strictModelName: true,
    seed: 7,
    generationConfig: { temperature: 0.3, top_k: 5 },
    generationOverrides: { top_k: 9, presence_penalty: -1, max_new_tokens: 2 },
    chatTemplatePath: AGENT_TEMPLATE,
    defaultTemplateArguments: { enable_thinking: false },
  });
  const messages = [{ role: 'user', content: 'Hi' }];
  const contents = [{ parts: [{ text: 'Hi' }] }];

  test('applies the sampling defaults, the seed, the output limit and the priority', async () => {
    await server.postJson('/v1/completions', { prompt: 'Hi', max_tokens: 50, priority: -3 });
    const sampling = { temperature: 0.3, topK: 9, presencePenalty: -1, seed: createSeedSource(7)() };
    expect(server.submitted.at(-1)).toMatchObject({ maxTokens: 2, priority: -3, sampling });
  });

  test('prefers the priority header to the field', async () => {
    const postWithHeader = (priority) =>
      fetch(`${server.url}/v1/responses`, {
        method: 'POST',
        headers: { 'content-type': 'application/json', 'x-vllm-priority': priority },
        body: JSON.stringify({ input: 'Hi', priority: 1 }),
      });
    expect((await postWithHeader('high')).status).toBe(400);
    await postWithHeader('-2');
    expect(server.submitted.at(-1).priority).toBe(-2);
  });

  test.each([
    [{}, true],
    [{ chat_template_kwargs: { enable_thinking: true } }, false],
    [{ reasoning_effort: 'high' }, false],
  ])('applies the default template variables unless %j sets them', async (fields, isThinkingDisabled) => {
    await server.postJson('/v1/chat/completions', buildChatRequest('Hi', { model: 'second', ...fields }));
    expect(Buffer.from(server.submitted.at(-1).promptTokenIds).includes('</think>')).toBe(isThinkingDisabled);
  });

  const openAiError = { error: { code: 'model_not_found', param: 'model' } };
  const geminiError = { error: { status: 'NOT_FOUND' } };
  test.each([
    ['/v1/chat/completions', { messages }, openAiError],
    ['/v1/completions', { prompt: 'Hi' }, openAiError],
    ['/v1/responses', { input: 'Hi' }, openAiError],
    ['/tokenize', { prompt: 'Hi' }, openAiError],
    ['/v1/models/NAME', undefined, openAiError],
    ['/v1/messages', { messages, max_tokens: 1 }, { error: { type: 'not_found_error' } }],
    ['/v1beta/models/NAME:generateContent', { contents }, geminiError],
    ['/v1beta/models/NAME', undefined, geminiError],
    ['/api/chat', { messages, stream: false }, { error: expect.stringContaining('does not exist') }],
  ])('responds on %s with 404 to an unknown model name', async (path, body, expected) => {
    const sendRequest = (model) =>
      body
        ? server.post(path.replace('NAME', model), path.includes('NAME') ? body : { ...body, model })
        : server.request('GET', path.replace('NAME', model));
    for (const model of ['org/first', 'second:latest']) expect((await sendRequest(model)).status).toBe(200);
    const response = await sendRequest('first');
    expect(response.status).toBe(404);
    expect(await response.json()).toMatchObject(expected);
  });

  test('accepts every name that it lists', async () => {
    const { data } = await (await server.request('GET', '/v1/models')).json();
    expect(data.map(({ id }) => id)).toEqual(['org/first', 'second']);
    const anthropicList = await fetch(`${server.url}/v1/models`, { headers: { 'anthropic-version': '2023-06-01' } });
    const { last_id: model } = await anthropicList.json();
    expect(await server.postJson('/v1/messages', { model, messages, max_tokens: 1 })).toMatchObject({
      model: 'org/first',
    });
  });
});
