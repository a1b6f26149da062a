import { describe, expect, it } from 'vitest';
import { LineLimiter } from '../../../../src/generation/output/line-limiter.ts';
import { FILE_SEPARATOR_TOKEN, writeInfillCheckpoint } from '../../../support/server/infill-model.ts';
import { collectChunks, startTestServer, toByteTokens } from '../../../support/test-server.ts';

const server = await startTestServer();
const createCompletion = (fields) =>
  server.client.completions.create({ model: 'any', temperature: 0, ignore_eos: true, ...fields });
const getTexts = ({ choices }) => choices.map(({ text }) => text);

describe('text completions', () => {
  it('generates the same output from text, token ids and lists of either', async () => {
    const prompts = ['first prompt', 'the second'];
    const separateTexts = [];
    for (const prompt of prompts) separateTexts.push(...getTexts(await createCompletion({ prompt })));
    expect(separateTexts[0]).not.toBe(separateTexts[1]);
    expect(getTexts(await createCompletion({ prompt: toByteTokens(prompts[0]) }))).toEqual([separateTexts[0]]);
    expect(getTexts(await createCompletion({ prompt: prompts.map(toByteTokens) }))).toEqual(separateTexts);
    const batched = await createCompletion({ prompt: prompts, n: 2 });
    expect(getTexts(batched)).toEqual([separateTexts[0], separateTexts[0], separateTexts[1], separateTexts[1]]);
    expect(batched.usage).toMatchObject({ prompt_tokens: 22, completion_tokens: 4 * 16 });
  });

  it('streams each choice of a list under its own index', async () => {
    const fields = { prompt: ['one', 'two'], n: 2, temperature: 1, seed: 5, echo: true };
    const streamed = ['', '', '', ''];
    for await (const { choices } of await createCompletion({ ...fields, stream: true })) {
      streamed[choices[0].index] += choices[0].text;
    }
    expect(streamed).toEqual(getTexts(await createCompletion(fields)));
    expect(streamed.map((text) => text.slice(0, 3))).toEqual(['one', 'one', 'two', 'two']);
  });

  it('treats a single token id as a token, not as text', async () => {
    expect(getTexts(await createCompletion({ prompt: [42], echo: true, max_tokens: 0 }))).toEqual(['*']);
  });

  it('samples n seeded choices from one prefill', async () => {
    const fields = { prompt: 'A cold prompt that does not end on a page boundary.', n: 4, temperature: 1, seed: 7 };
    const before = server.engine.getStats().computedTokens;
    const cold = await createCompletion(fields);
    await server.waitUntilIdle();
    expect(new Set(getTexts(cold)).size).toBe(4);
    expect(cold.usage).toMatchObject({ prompt_tokens: 51, prompt_tokens_details: { cached_tokens: 0 } });
    expect(server.engine.getStats().computedTokens - before).toBeLessThan(51 + 4);
    expect(getTexts(await createCompletion(fields))).toEqual(getTexts(cold));
    expect(getTexts(await createCompletion({ ...fields, seed: undefined }))).not.toEqual(getTexts(cold));
  });

  it('ends the logprobs of an echo with the generated token, also if it is a stop token', async () => {
    const fields = { prompt: 'abc', echo: true, logprobs: 1, max_tokens: 1, logit_bias: { 122: 100 } };
    const [plain] = (await createCompletion(fields)).choices;
    const [stopped] = (await createCompletion({ ...fields, stop_token_ids: [122] })).choices;
    expect(plain.logprobs.tokens).toEqual(['a', 'b', 'c', 'z']);
    expect(stopped).toMatchObject({ text: 'abc', finish_reason: 'stop', logprobs: plain.logprobs });
  });

  it('returns the same prompt logprobs warm and cold, and reports the cached tokens', async () => {
    const fields = { prompt: 'Score é me', echo: true, logprobs: 5, max_tokens: 0 };
    const cold = await createCompletion(fields);
    await createCompletion({ prompt: fields.prompt });
    const warm = await createCompletion(fields);
    expect(warm.choices).toEqual(cold.choices);
    expect(warm.usage).toMatchObject({ prompt_tokens: 11, prompt_tokens_details: { cached_tokens: 10 } });
    const { text, logprobs } = warm.choices[0];
    expect(text).toBe(fields.prompt);
    expect(logprobs.text_offset).toEqual([0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 9]);
    expect([logprobs.token_logprobs[0], logprobs.top_logprobs[0]]).toEqual([null, null]);
    for (let index = 1; index < 11; index++) {
      expect(logprobs.token_logprobs[index]).toBeLessThan(0);
      expect(logprobs.top_logprobs[index][logprobs.tokens[index]]).toBe(logprobs.token_logprobs[index]);
    }
    const longer = (await createCompletion({ ...fields, logprobs: 1, max_tokens: 2 })).choices[0].logprobs;
    expect(longer.text_offset[11]).toBe(10);
    expect(longer.token_logprobs).toEqual([...logprobs.token_logprobs, expect.any(Number), expect.any(Number)]);
  });

  it('lowers maxTokens to stay within the logprob limit', async () => {
    await createCompletion({
      prompt: ['a', 'b'],
      n: 64,
      logprobs: 20,
      max_tokens: 4000,
      logit_bias: { 122: 100 },
      stop: 'z',
    });
    expect(server.submitted.at(-1).maxTokens).toBe(Math.floor(2 ** 20 / 128 / 21));
  });

  it('applies logit_bias', async () => {
    expect(getTexts(await createCompletion({ prompt: 'x', max_tokens: 3, logit_bias: { 122: 100 } }))).toEqual(['zzz']);
  });

  it("uses the model's sampling defaults and EOS tokens unless the request sets its own", async () => {
    const generationConfig = { temperature: 0.6, top_p: 0.9, top_k: 20, repetition_penalty: 1.1, eos_token_id: [7, 9] };
    const configuredServer = await startTestServer({ generationConfig });
    await configuredServer.postJson('/v1/completions', { prompt: 'x', temperature: null });
    const sampling = { temperature: 1.5, top_p: 0.5, top_k: -1, min_p: 0.1, repetition_penalty: 1.2, seed: 3 };
    const penalties = { presence_penalty: 0.3, frequency_penalty: 0.4 };
    await configuredServer.postJson('/v1/completions', {
      prompt: 'x',
      ...sampling,
      ...penalties,
      ignore_eos: true,
      min_tokens: 20,
    });
    expect(configuredServer.submitted).toMatchObject([
      {
        stopTokenIds: [7, 9, 258],
        sampling: { temperature: 0.6, topP: 0.9, topK: 20, minP: 0, repetitionPenalty: 1.1 },
      },
      {
        stopTokenIds: [],
        minTokens: 20,
        maxTokens: 20,
        sampling: { temperature: 1.5, topP: 0.5, topK: 0, minP: 0.1, repetitionPenalty: 1.2, seed: 3 },
      },
    ]);
    expect(configuredServer.submitted[1].sampling).toMatchObject({ presencePenalty: 0.3, frequencyPenalty: 0.4 });
  });
});

it.each([false, true])('returns logprobs for an echo that spans several batches, with stream %s', async (stream) => {
  const prompt = 'é€a'.repeat(80);
  const response = await server.client.completions.create({
    prompt,
    echo: true,
    logprobs: 20,
    n: 2,
    max_tokens: 1,
    stream,
  });
  const choices = (stream ? await collectChunks(response) : [response]).flatMap((chunk) => chunk.choices);
  const parts = choices.filter(({ index, logprobs }) => index === 1 && logprobs);
  const offsets = parts.flatMap(({ logprobs }) => logprobs.text_offset);
  const expectedOffsets = [...prompt].flatMap((character, index) => Array(Buffer.byteLength(character)).fill(index));
  expect(parts.map(({ text }) => text).join('')).toMatch(new RegExp(`^${prompt}`));
  expect(offsets).toEqual([...expectedOffsets, prompt.length]);
  expect(parts.flatMap(({ logprobs }) => logprobs.token_logprobs).lastIndexOf(null)).toBe(0);
});

it("reports the tokenizer's named tokens and chat template at /tokenizer_info", async () => {
  expect(await (await server.request('GET', '/tokenizer_info')).json()).toMatchObject({
    tokenizer_class: 'PreTrainedTokenizerFast',
    eos_token: '<|im_end|>',
    bos_token: null,
    chat_template: expect.stringContaining('add_generation_prompt'),
  });
});

describe('fill-in-the-middle', async () => {
  const codeServer = await startTestServer({ scripted: true, model: writeInfillCheckpoint() });
  const getLastPrompt = () => codeServer.model.decodeRawText(codeServer.submitted.at(-1).promptTokenIds);
  const sendInfill = (fields) => codeServer.postJson('/infill', { input_prefix: 'a\n', input_suffix: 'z', ...fields });

  it('wraps `prompt` and `suffix`, and stops at a token that ends only the middle', async () => {
    codeServer.setScriptedOutput([...toByteTokens('mid'), FILE_SEPARATOR_TOKEN]);
    const complete = (fields) => codeServer.client.completions.create({ model: 'any', prompt: 'a', ...fields });
    expect((await complete({ suffix: 'z' })).choices).toMatchObject([{ text: 'mid', finish_reason: 'stop' }]);
    expect(getLastPrompt()).toBe('<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>');
    expect(getTexts(await complete({ suffix: '' }))).toEqual(['mid<|file_sep|>']);
    await expect(complete({ suffix: 'z', echo: true })).rejects.toThrow("'suffix' cannot be combined with 'echo'");
    await expect(complete({ suffix: 'z', prompt: [1] })).rejects.toThrow("'suffix' requires 'prompt' to be text");
    await expect(createCompletion({ prompt: 'a', suffix: 'z' })).rejects.toThrow('has no fill-in-the-middle tokens');
  });

  it("renders /infill's context files, and reuses everything before the cursor while the user types", async () => {
    const input_extra = [{ filename: 'b.py', text: 'b = 1' }];
    await sendInfill({ input_extra, prompt: 'x' });
    const response_fields = ['timings/prompt_n', 'stop_type', 'constructor'];
    const response = await sendInfill({ input_extra, prompt: 'xy', response_fields });
    expect(getLastPrompt()).toBe(
      '<|repo_name|>myproject\n<|file_sep|>b.py\nb = 1<|file_sep|>filename\n<|fim_prefix|>a\nxy<|fim_suffix|>z<|fim_middle|>',
    );
    // The typed character, the suffix and its two control tokens.
    expect(response).toEqual({ 'timings/prompt_n': 4, stop_type: 'eos' });
  });

  it('applies the time limit only at a line break', () => {
    const limiter = new LineLimiter({ minIndent: 0, timeoutMs: 100 });
    const offsets = [limiter.findLimit('a\n', 1000), limiter.findLimit('b', 1200), limiter.findLimit('c\nd', 1300)];
    expect(offsets).toEqual([undefined, undefined, 2]);
  });

  it.each([
    [{ n_indent: 2 }, 'a\n  b\n ', 'limit'],
    [{ stop: ['b'] }, 'a\n  ', 'word'],
    [{ samplers: ['top_k', 'infill'], t_max_predict_ms: -1 }, 'a\n  b\n c', 'eos'],
  ])('streams /infill with %j', async (fields, expected, stopType) => {
    codeServer.setScriptedOutput('a\n  b\n c');
    const response = await codeServer.post('/infill', { input_prefix: '', input_suffix: '', stream: true, ...fields });
    const chunks = (await response.text()).match(/(?<=^data: ).*/gm).map((data) => JSON.parse(data));
    expect(chunks.map(({ content }) => content).join('')).toBe(expected);
    expect(chunks.at(-1)).toMatchObject({ stop: true, stop_type: stopType });
  });
});
