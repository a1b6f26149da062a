import { join } from 'node:path';
import { expect, it } from 'vitest';
import { readMooncakeTrace } from '../../../src/observability/trace/mooncake.ts';
import { buildChatRequest, startTestServer, toByteTokens } from '../../support/test-server.ts';
import { createTempDirectory } from '../../support/tiny-models.ts';

const CHAT_PATH = '/v1/chat/completions';
/** A grammar cannot enforce a back-reference, so an invalid output is retried. */
const schema = { type: 'string', pattern: String.raw`^(\d)\1$` };
const response_format = { type: 'json_schema', json_schema: { name: 'code', schema } };

async function sendTwice(server) {
  for (const _attempt of [1, 2]) await server.postJson(CHAT_PATH, buildChatRequest('Hi', { temperature: 0 }));
}

it.each([
  {
    name: 'a list of two prompts',
    send: (server) => server.postJson('/v1/completions', { prompt: ['a', 'b'] }),
    expected: { tracedOutputTokens: [5, 5], scheduledPrompts: 2, retries: 0, loggedOutputTokens: [10] },
  },
  {
    name: 'a schema retry',
    send: (server) => server.postJson(CHAT_PATH, buildChatRequest('Hi', { response_format })),
    expected: { tracedOutputTokens: [5, 5], scheduledPrompts: 1, retries: 1, loggedOutputTokens: [10] },
  },
  {
    name: 'a request and its response-cache hit',
    send: sendTwice,
    expected: { tracedOutputTokens: [5], scheduledPrompts: 1, retries: 0, loggedOutputTokens: [5] },
  },
  {
    name: 'a warm-up',
    send: (server) => server.postJson('/cache/warm', buildChatRequest('Hi')),
    expected: { tracedOutputTokens: [0], scheduledPrompts: 0, retries: 0, loggedOutputTokens: [] },
  },
  {
    name: 'the creation of a named cache',
    send: (server) => server.postJson('/v1/cachedContents', { contents: [{ parts: [{ text: 'Hi' }] }] }),
    expected: { tracedOutputTokens: [0], scheduledPrompts: 0, retries: 0, loggedOutputTokens: [] },
  },
])('reports $name to the trace, the metrics and the request log', async ({ send, expected }) => {
  const tracePath = join(createTempDirectory(), 'trace.jsonl');
  const logEntries = [];
  const writeLog = (line) => logEntries.push(JSON.parse(line));
  const server = await startTestServer({ scripted: true, responseCache: true, tracePath, writeLog });
  server.setScriptedOutput(() => toByteTokens(server.submitted.length === 1 ? '"21"' : '"22"'));
  await send(server);
  const samples = await server.readMetrics();
  await server.close();
  expect({
    tracedOutputTokens: (await readMooncakeTrace(tracePath)).map(({ outputTokens }) => outputTokens),
    scheduledPrompts: samples.reprise_queue_seconds_count,
    retries: samples.reprise_schema_retries_total,
    loggedOutputTokens: logEntries.map(({ tokens }) => tokens.output),
  }).toEqual(expected);
});
