import { readFileSync } from 'node:fs';
import { beforeAll, expect, it } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { runServe } from '../../support/serve-process.ts';
import { buildShortChatRequest, CHAT_PATH, sendRequest } from '../../support/server/route-requests.ts';

let server;
const sendEmbed = (body) => fetch(`${server.url}/api/embed`, { method: 'POST', body: JSON.stringify(body) });
beforeAll(async () => {
  server = await runServe(['--port', '0', '--semantic-cache']).waitUntilReady();
});

it('matches the PyTorch reference embeddings', async () => {
  const { texts } = JSON.parse(readFileSync(resolvePackagePath('test/fixtures/real/all-MiniLM-L6-v2.json'), 'utf8'));
  const { data, usage } = await server.client.embeddings.create({ model: 'any', input: texts.map(({ text }) => text) });
  expect(usage.prompt_tokens).toBe(texts.reduce((sum, { tokenCount }) => sum + tokenCount, 0));
  expect(data.map(({ embedding }) => embedding)).toEqual(
    texts.map(({ vector }) => vector.map((value) => expect.closeTo(value, 5))),
  );
});

it('embeds 512 tokens and rejects 513', async () => {
  const embed = (wordCount) => server.client.embeddings.create({ model: 'any', input: 'word '.repeat(wordCount) });
  expect((await embed(510)).usage.prompt_tokens).toBe(512);
  await expect(embed(511)).rejects.toMatchObject({ status: 400, code: 'context_length_exceeded' });
});

it("truncates a text to 512 tokens on Ollama's route, unless `truncate` is false", async () => {
  const input = ['word '.repeat(5000), 'word '.repeat(510)];
  const { embeddings, prompt_eval_count } = await (await sendEmbed({ input })).json();
  expect([embeddings[0], prompt_eval_count]).toEqual([embeddings[1], 2 * 512]);
  expect((await sendEmbed({ input, truncate: false })).status).toBe(400);
});

const LONG_TEXT = 'The warehouse was inspected and every shelf was counted. '.repeat(15);
it.each([
  ['What is the capital of France?', 'Which city is the capital of France?', 'semantic'],
  ['How do bees make honey?', 'How do plants make sugar?', 'miss'],
  [`${LONG_TEXT}Summarise this.`, `${LONG_TEXT}Translate this.`, null],
  ['Describe 🐙', 'Describe 🚀', null],
])('applies the semantic cache to a pair of questions, case %#', async (first, second, layer) => {
  const headers = { 'x-reprise-semantic-cache': 'on' };
  await sendRequest(server, CHAT_PATH, buildShortChatRequest(first), headers);
  expect(await sendRequest(server, CHAT_PATH, buildShortChatRequest(second), headers)).toMatchObject({
    status: 200,
    layer,
  });
});
