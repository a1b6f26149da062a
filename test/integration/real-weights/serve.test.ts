import { beforeAll, expect, it } from 'vitest';
import { runServe } from '../../support/serve-process.ts';
import { buildChatRequest, collectChunks } from '../../support/test-server.ts';

let server;
beforeAll(async () => {
  server = await runServe(['--port', '0']).waitUntilReady();
});

it('streams a correct response from the default model', async () => {
  const question = buildChatRequest('What is the capital of France?', {
    stream: true,
    temperature: 0,
    max_tokens: 200,
  });
  const chunks = await collectChunks(await server.client.chat.completions.create(question));
  expect(chunks.map(({ choices }) => choices[0].delta.content).join('')).toMatch(/capital of France is Paris/);
  expect(chunks.at(-1)).toMatchObject({
    model: 'HuggingFaceTB/SmolLM2-135M-Instruct',
    choices: [{ finish_reason: 'stop' }],
  });
});

it('prints a working curl command', () => {
  expect(server.runCurlLine().choices[0].message.content).toContain('Paris');
});

it('reuses a shared prefix, and its output equals the uncached output', async () => {
  const inventory = Array.from({ length: 80 }, (_, shelf) => `Shelf ${shelf} holds ${(shelf * 37) % 101} boxes.`).join(
    ' ',
  );
  const buildRequest = (question, cache_salt) => ({
    messages: [
      { role: 'system', content: inventory },
      { role: 'user', content: question },
    ],
    temperature: 0,
    max_tokens: 8,
    logprobs: true,
    cache_salt,
  });
  const [first, second] = [
    buildRequest('Which shelf is empty?', 'shared'),
    buildRequest('How many shelves are there?', 'shared'),
  ];
  const [{ tokens }, secondTokenized] = await Promise.all(
    [first, second].map((body) => server.postJson('/tokenize', body)),
  );
  const sharedTokens = tokens.findIndex((token, index) => token !== secondTokenized.tokens[index]);
  expect(sharedTokens).toBeGreaterThan(800);

  await server.client.chat.completions.create(first);
  const computedBefore = (await server.readMetrics()).reprise_computed_tokens_total;
  const warm = await server.client.chat.completions.create(second);
  expect(warm.usage.prompt_tokens_details.cached_tokens).toBe(sharedTokens);
  expect((await server.readMetrics()).reprise_computed_tokens_total - computedBefore).toBe(
    secondTokenized.count - sharedTokens,
  );

  const cold = await server.client.chat.completions.create({ ...second, cache_salt: 'alone' });
  expect(cold.usage.prompt_tokens_details.cached_tokens).toBe(0);
  expect(warm.choices).toEqual(cold.choices);
});
