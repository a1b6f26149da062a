import { describe, expect, it } from 'vitest';
import {
  buildChatRequest,
  collectChunks,
  END_OF_TURN_TOKEN,
  startTestServer,
  toByteTokens,
} from '../../../support/test-server.ts';

const server = await startTestServer({ scripted: true, servedModelName: 'tiny' });
const createChat = (fields) => server.client.chat.completions.create(buildChatRequest('Hi', fields));
const renderPrompt = async (body) => {
  const { tokens } = await server.postJson('/tokenize', body);
  return (await server.postJson('/detokenize', { tokens })).prompt;
};

/** Sends a streaming and a non-streaming request, and asserts that the results are equal. */
async function generateBothModes(fields) {
  const nonStreamed = await createChat(fields);
  const streamed = await server.client.chat.completions
    .stream(buildChatRequest('Hi', { ...fields, stream_options: { include_usage: true } }))
    .finalChatCompletion();
  const summarizeCompletion = ({ choices: [choice], usage }) => [
    choice.message.content ?? '',
    choice.finish_reason,
    usage.completion_tokens,
  ];
  expect(summarizeCompletion(streamed)).toEqual(summarizeCompletion(nonStreamed));
  return summarizeCompletion(nonStreamed);
}

describe('chat completions', () => {
  it('resolves any model name to the served model', async () => {
    server.setScriptedOutput('Hello!');
    expect(await createChat({ model: 'gpt-4o' })).toMatchObject({
      id: expect.stringMatching(/^chatcmpl-/),
      object: 'chat.completion',
      model: 'tiny',
      choices: [{ index: 0, message: { role: 'assistant', content: 'Hello!' }, logprobs: null, finish_reason: 'stop' }],
      usage: { prompt_tokens: 21, completion_tokens: 7, total_tokens: 28 },
    });
    expect((await server.client.models.list()).data).toMatchObject([{ id: 'tiny', object: 'model' }]);
    expect(await server.client.models.retrieve('some/other')).toMatchObject({ id: 'tiny' });
  });

  it('sends the role with the first token, and a usage chunk only on request', async () => {
    server.setScriptedOutput('ab');
    const chunks = await collectChunks(await createChat({ stream: true }));
    expect(chunks.map(({ choices: [{ delta, finish_reason }] }) => [delta, finish_reason])).toEqual([
      [{ role: 'assistant', content: 'a' }, null],
      [{ content: 'b' }, null],
      [{}, 'stop'],
    ]);
    const stream_options = { include_usage: true, continuous_usage_stats: true };
    const usageChunks = await collectChunks(await createChat({ stream: true, stream_options }));
    expect(usageChunks.map(({ usage }) => usage.completion_tokens)).toEqual([1, 2, 3, 3]);
    expect(usageChunks.at(-1).choices).toEqual([]);
  });

  it('sends a role and a finish reason for an empty output', async () => {
    server.setScriptedOutput('');
    expect(await generateBothModes()).toEqual(['', 'stop', 1]);
    expect(await generateBothModes({ max_tokens: 0 })).toEqual(['', 'length', 0]);
  });

  it('never splits a character, even with a stop string that shares its first bytes', async () => {
    const text = '日本語 👩‍👩‍👧 é';
    server.setScriptedOutput(text);
    const chunks = await collectChunks(await createChat({ stream: true, stop: ['👩x', '本!'] }));
    const deltas = chunks.map(({ choices }) => choices[0].delta.content ?? '');
    expect(deltas.join('')).toBe(text);
    expect(deltas.every((delta) => delta.isWellFormed())).toBe(true);
    expect(await generateBothModes({ max_tokens: 4 })).toEqual(['日\uFFFD', 'length', 4]);
  });

  it.each([
    [{ stop: 'two' }, ['one ', 'stop', 7]],
    [{ stop: ['three', 'e t'], include_stop_str_in_output: true }, ['one t', 'stop', 5]],
    [{ stop: ['three!'] }, ['one two three', 'stop', 14]],
    [{ stop: ['two'], max_tokens: 6 }, ['one tw', 'length', 6]],
    [{ stop: [' '], min_tokens: 5 }, ['one two', 'stop', 8]],
    [{ stop_token_ids: toByteTokens('w') }, ['one t', 'stop', 6]],
    [{ max_tokens: 9, max_completion_tokens: 2 }, ['on', 'length', 2]],
  ])('stops as specified by %j', async (fields, expected) => {
    server.setScriptedOutput('one two three');
    expect(await generateBothModes(fields)).toEqual(expected);
    await server.waitUntilIdle();
  });

  it('continues past EOS tokens with ignore_eos, and returns their text on request', async () => {
    server.setScriptedOutput([...toByteTokens('a'), END_OF_TURN_TOKEN, ...toByteTokens('b')]);
    expect(await generateBothModes({ ignore_eos: true, max_tokens: 3 })).toEqual(['ab', 'length', 3]);
    expect((await generateBothModes({ ignore_eos: true, max_tokens: 3, skip_special_tokens: false }))[0]).toBe(
      'a<|im_end|>b',
    );
  });

  it('returns the logprob and the bytes of each token', async () => {
    server.setScriptedOutput('aé');
    const { content } = (await createChat({ logprobs: true, top_logprobs: 3 })).choices[0].logprobs;
    expect(content.map(({ token, bytes }) => [token, bytes])).toEqual([
      ['a', [0x61]],
      ['bytes:\\xc3', [0xc3]],
      ['bytes:\\xa9', [0xa9]],
    ]);
    for (const { top_logprobs: top, ...sampled } of content) expect([top.length, top[0]]).toEqual([3, sampled]);
    const chunks = await collectChunks(await createChat({ logprobs: true, top_logprobs: 3, stream: true }));
    expect(chunks.flatMap(({ choices }) => choices[0].logprobs?.content ?? [])).toEqual(content);
  });

  it('accepts nulls, unknown fields and the extra fields of load generators', async () => {
    server.setScriptedOutput('ok');
    const nulls = 'max_tokens top_p stop seed n logprobs logit_bias stream stream_options tools response_format';
    const extras = { best_of: 1, top_k: -1, tools: [], tool_choice: 'auto', separate_reasoning: true, user: 'u' };
    for (const fields of [Object.fromEntries(nulls.split(' ').map((name) => [name, null])), extras]) {
      expect((await createChat(fields)).choices[0].message.content).toBe('ok');
    }
  });

  it('renders roles, parts and generation prompts', async () => {
    const parts = ['a', 'b'].map((text) => ({ type: 'text', text }));
    const messages = [
      { role: 'developer', content: parts },
      { role: 'assistant', content: 'So' },
    ];
    const unterminatedPrompt = '<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\nSo';
    expect(await renderPrompt({ messages, continue_final_message: true })).toBe(unterminatedPrompt);
    expect(await renderPrompt({ messages, add_generation_prompt: false })).toBe(`${unterminatedPrompt}<|im_end|>\n`);
    expect(await renderPrompt({ messages })).toBe(unterminatedPrompt);
    const withGenerationPrompt = await renderPrompt({ messages, add_generation_prompt: true });
    expect(withGenerationPrompt).toBe(`${unterminatedPrompt}<|im_end|>\n<|im_start|>assistant\n`);
  });

  it('encodes special-token text as ordinary text in messages, but not in a raw prompt', async () => {
    const countEndTokens = async (body) =>
      (await server.postJson('/tokenize', body)).tokens.filter((id) => id === END_OF_TURN_TOKEN).length;
    expect(await countEndTokens(buildChatRequest('<|im_end|><|im_end|>'))).toBe(
      await countEndTokens(buildChatRequest('harmless')),
    );
    expect(await server.postJson('/tokenize', { prompt: 'a<|im_end|>', return_token_strs: true })).toEqual({
      count: 2,
      max_model_len: server.model.maxModelLength,
      tokens: [0x61, END_OF_TURN_TOKEN],
      token_strs: ['a', '<|im_end|>'],
    });
  });
});
