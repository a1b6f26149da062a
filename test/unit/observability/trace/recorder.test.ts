import { mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, it } from 'vitest';
import { readMooncakeTrace } from '../../../../src/observability/trace/mooncake.ts';
import { TraceRecorder } from '../../../../src/observability/trace/recorder.ts';
import { TraceReplay } from '../../../../src/tools/simulate/replay.ts';
import {
  AGENT_TEMPLATE,
  buildChatRequest,
  createTestClient,
  formatToolCall,
  startTestServer,
  waitUntil,
} from '../../../support/test-server.ts';

const directory = mkdtempSync(join(tmpdir(), 'reprise-recorder-'));
afterAll(() => rmSync(directory, { recursive: true }));

let fileCount = 0;
const createTracePath = () => join(directory, `${fileCount++}.jsonl`);
const limits = { maxModelLength: 4096, pageSize: 16, pageCount: 1024 };
const SECRET = 'The launch code is swordfish. '.repeat(40);
const listIds = ({ blockIds, fineIds }) => [...blockIds, ...fineIds];
const findSharedIds = (first, second) => listIds(first).filter((id) => listIds(second).includes(id));

/** Runs a server for the duration of `use`, and returns its trace. */
async function recordTrace(sendRequests, options, tracePath = createTracePath()) {
  const server = await startTestServer({ tracePath, limits, ...options });
  await sendRequests(server);
  await server.close();
  return readMooncakeTrace(tracePath);
}

describe('--trace-file', () => {
  it("replays to the server's own hit rate, including outputs and short prefixes", async () => {
    const totals = { prompt: 0, cached: 0 };
    const runConversations = async (server) => {
      server.setScriptedOutput('A reply that the next turn repeats. '.repeat(8));
      for (const name of ['Ann', 'Bob']) {
        const messages = [{ role: 'system', content: SECRET.slice(0, 300) }];
        for (let turn = 0; turn < 3; turn++) {
          messages.push({ role: 'user', content: `${name} asks question ${turn}. `.repeat(5) });
          const { choices, usage } = await server.postJson('/v1/chat/completions', { model: 'any', messages });
          messages.push({ role: 'assistant', content: choices[0].message.content });
          totals.prompt += usage.prompt_tokens;
          totals.cached += usage.prompt_tokens_details.cached_tokens;
        }
      }
    };
    const replay = new TraceReplay(await recordTrace(runConversations, { scripted: true }));
    expect(replay.promptTokens).toBe(totals.prompt);
    const missedTokens = totals.cached - replay.computeHitRate(16_384, 'learned') * totals.prompt;
    expect(totals.cached / totals.prompt).toBeGreaterThan(0.7);
    expect(missedTokens).toBeGreaterThanOrEqual(0);
    expect(missedTokens).toBeLessThan(5 * 32);
  });

  it('contains only numbers, has mode 0600, and shares no id between tenants, salts or runs', async () => {
    const path = createTracePath();
    writeFileSync(path, '', { mode: 0o644 });
    const apiKeys = ['ann', 'bob'].map((tenant) => ({ tenant, key: `${tenant}-0123456789abcdef` }));
    const sendChat = (url, { key }, fields) =>
      createTestClient(url, key).postJson(
        '/v1/chat/completions',
        buildChatRequest(SECRET, { max_tokens: 2, temperature: 0, ...fields }),
      );
    const [ann, bob] = apiKeys;
    const sendFirstRunRequests = async ({ url }) => {
      for (const [key, fields] of [[ann], [ann], [bob], [ann, { cache_salt: 'other' }]])
        await sendChat(url, key, fields);
    };
    await recordTrace(sendFirstRunRequests, { apiKeys }, path);
    const [first, repeat, ...otherScopes] = await recordTrace(({ url }) => sendChat(url, ann), { apiKeys }, path);

    expect(listIds(repeat)).toEqual(listIds(first));
    // The text repeats itself, which the ids must not reveal.
    expect(new Set(first.fineIds).size).toBe(first.fineIds.length);
    expect(otherScopes.map((other) => findSharedIds(first, other))).toEqual([[], [], []]);
    expect(new Set(readFileSync(path, 'utf8').match(/[a-z_]+/gi))).toEqual(
      new Set(['timestamp', 'input_length', 'output_length', 'hash_ids', 'fine_ids']),
    );
    expect(statSync(path).mode & 0o777).toBe(0o600);
  });

  it('has one line for several choices or a stop string, and none for a rejected request', async () => {
    const sendRequests = async (server) => {
      server.setScriptedOutput('one two three');
      await server.postJson('/v1/chat/completions', buildChatRequest('a', { n: 3 }));
      await server.postJson('/v1/chat/completions', buildChatRequest('b', { stop: 'two' }));
      expect((await server.post('/v1/chat/completions', buildChatRequest('c'.repeat(5000)))).status).toBe(400);
    };
    expect((await recordTrace(sendRequests, { scripted: true })).map(({ outputTokens }) => outputTokens)).toEqual([
      14, 7,
    ]);
  });

  it('records a tool call in the trace, and reports it to the eviction policy', async () => {
    const tools = [{ type: 'function', function: { name: 'read' } }];
    const call = formatToolCall('read', '{}');
    const sendRequests = async (server) => {
      for (const [output, fields] of [[call], ['Done.'], [call + call, { parallel_tool_calls: false }]]) {
        server.setScriptedOutput(output);
        await server.postJson('/v1/chat/completions', buildChatRequest('a', { tools, ...fields }));
      }
      const { records } = server.engine.kvCache.getInternalsForTesting().policy.ghostCache;
      const listEndReasons = () => records.filter(Boolean).map(({ endReason }) => endReason);
      await waitUntil(() => expect(listEndReasons()).toEqual(['toolCall', 'finished', 'toolCall']));
    };
    const requests = await recordTrace(sendRequests, { scripted: true, chatTemplatePath: AGENT_TEMPLATE });
    expect(requests.map(({ endsInToolCall }) => endsInToolCall)).toEqual([true, undefined, true]);
  });

  it('fails at startup if the file cannot be written', async () => {
    const startup = startTestServer({ tracePath: join(directory, 'absent', 'trace.jsonl') });
    await expect(startup).rejects.toThrow(/Cannot write the trace file .*absent/);
  });
});

describe('TraceRecorder', () => {
  const createRequest = (length) => ({
    arrivalMs: 0,
    scope: '',
    promptTokenIds: new Int32Array(length),
    outputTokens: [],
  });

  it('stops with one warning when the disk is full', async () => {
    const warnings = [];
    const file = { appendFile: () => Promise.reject(new Error('no space left')), close() {} };
    const recorder = new TraceRecorder(file, (message) => warnings.push(message));
    for (let count = 0; count < 3; count++) recorder.record(createRequest(4));
    await recorder.close();
    expect(warnings).toEqual(['Stopped writing the trace file: no space left']);
  });

  it('drops requests instead of queueing them without bound behind a stalled write', async () => {
    const warnings = [];
    let writeCount = 0;
    const file = { appendFile: () => new Promise(() => writeCount++) };
    const recorder = new TraceRecorder(file, (message) => warnings.push(message));
    for (const length of [4, 2 ** 24, 4, 4]) recorder.record(createRequest(length));
    await waitUntil(() => expect(writeCount).toBe(1));
    expect(warnings).toEqual([expect.stringContaining('requests are dropped')]);
  });
});
