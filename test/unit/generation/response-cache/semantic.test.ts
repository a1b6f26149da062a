import { beforeAll, expect, it, vi } from 'vitest';
import {
  API_KEYS,
  buildShortChatRequest,
  CHAT_PATH,
  loadLetterEmbedder,
  sendRequest,
} from '../../../support/server/route-requests.ts';
import { startTestServer } from '../../../support/test-server.ts';

const SEMANTIC_HEADERS = { 'x-reprise-semantic-cache': 'on' };
let server;
beforeAll(async () => {
  server = await startTestServer({ semanticCache: true, loadEmbedder: loadLetterEmbedder, apiKeys: API_KEYS });
});

it('replays the response to the most similar earlier question', async () => {
  const results = [];
  for (const question of ['silent night', 'wholly unrelated', 'listen things']) {
    const { text, layer, headers } = await sendRequest(
      server,
      CHAT_PATH,
      buildShortChatRequest(question),
      SEMANTIC_HEADERS,
    );
    results.push([layer, JSON.parse(text).choices, headers.get('x-reprise-similarity')]);
  }
  expect(results.map(([layer]) => layer)).toEqual(['miss', 'miss', 'semantic']);
  expect(results[2].slice(1)).toEqual([results[0][1], expect.stringMatching(/^0\.9\d{3}$/)]);
});

it('requires both the flag and the header, and loads no embedder without the flag', async () => {
  const loadEmbedder = vi.fn();
  const defaultServer = await startTestServer({ loadEmbedder });
  for (const _attempt of [1, 2])
    expect(
      (await sendRequest(defaultServer, CHAT_PATH, buildShortChatRequest('both'), SEMANTIC_HEADERS)).layer,
    ).toBeNull();
  expect(loadEmbedder).not.toHaveBeenCalled();
  await sendRequest(server, CHAT_PATH, buildShortChatRequest('both'));
  expect((await sendRequest(server, CHAT_PATH, buildShortChatRequest('both'), SEMANTIC_HEADERS)).layer).toBe('miss');
  expect((await sendRequest(server, CHAT_PATH, buildShortChatRequest('both'))).layer).toBeNull();
  expect(
    (await sendRequest(server, CHAT_PATH, buildShortChatRequest('both'), { 'x-reprise-semantic-cache': 'maybe' }))
      .status,
  ).toBe(400);
});

it('requires everything except the last message to be equal', async () => {
  const withSystem = (content) => ({
    messages: [{ role: 'system', content }, ...buildShortChatRequest('context').messages],
  });
  for (const change of [{}, withSystem('ab'), withSystem('ba'), { max_tokens: 7 }, { cache_salt: 'x' }]) {
    expect(
      (await sendRequest(server, CHAT_PATH, buildShortChatRequest('context', change), SEMANTIC_HEADERS)).layer,
    ).toBe('miss');
  }
  expect(
    (await sendRequest(server, CHAT_PATH, buildShortChatRequest('context'), { ...SEMANTIC_HEADERS, tenant: 'bob' }))
      .layer,
  ).toBe('miss');
  expect(
    (await sendRequest(server, CHAT_PATH, buildShortChatRequest('context', withSystem('ba')), SEMANTIC_HEADERS)).layer,
  ).toBe('semantic');
});

it.each([
  ['add 12 and 7', 'add 21 and 7'],
  ['work out 12 + 7', 'work out 12 - 7'],
  ['it is on', 'it is no'],
  ['boil two eggs for ten minutes', 'boil ten eggs for two minutes'],
  ['is recording these meetings legal', 'is recording these meetings illegal'],
  ['why does this test pass here', 'why doesnt this test pass here'],
  ['move it from savings to checking', 'move it from checking to savings'],
  ['fly from Oslo to Rome', 'fly from Rome to Oslo'],
])('does not match %j with %j, regardless of their embeddings', async (first, second) => {
  for (const question of [first, second])
    expect((await sendRequest(server, CHAT_PATH, buildShortChatRequest(question), SEMANTIC_HEADERS)).layer).toBe(
      'miss',
    );
});

it.each(['a '.repeat(129), 'unknown ?'])(
  'skips a message that is too long or has unknown tokens, case %#',
  async (text) => {
    for (const _attempt of [1, 2]) {
      expect(await sendRequest(server, CHAT_PATH, buildShortChatRequest(text), SEMANTIC_HEADERS)).toMatchObject({
        status: 200,
        layer: null,
      });
    }
  },
);

it('falls back to the model if the embedder fails', async () => {
  const loadEmbedder = async () => ({
    embed: () => Promise.reject(new Error('embedder failure')),
    close: async () => {},
  });
  const failingServer = await startTestServer({ semanticCache: true, loadEmbedder });
  expect(await sendRequest(failingServer, CHAT_PATH, buildShortChatRequest('Hi'), SEMANTIC_HEADERS)).toMatchObject({
    status: 200,
    layer: null,
  });
});
