import { fileURLToPath } from 'node:url';
import { describe, expect, it } from 'vitest';
import { buildAgentSessions } from '../../../../src/tools/bench/agent-sessions.ts';
import { computeSpeedup, runBench } from '../../../../src/tools/bench/index.ts';
import { startMockServer } from '../../../support/bench/mock-server.ts';
import { startHttpServer } from '../../../support/http-server.ts';

const trace = fileURLToPath(new URL('../../../fixtures/traces/small.jsonl', import.meta.url));
const SMALL_RUN = { prefixTokens: [100], newTokens: 10, outputTokens: 3, repeats: 1, runId: 'test' };

/** Excludes the initial request of `warmUpServer`. */
const getBenchRequests = (mock) => mock.requests.slice(1);
const getPrompts = (mock) => getBenchRequests(mock).map(({ tokens }) => tokens);

/** Delays responses until `count` are pending, so that a client with fewer requests in flight deadlocks. */
function createBarrier(count, outputTokens) {
  const waiting = [];
  return (body) =>
    body.max_tokens === outputTokens &&
    new Promise((release) => {
      if (waiting.push(release) === count) for (const waiter of waiting.splice(0)) waiter();
    });
}

describe('workloads', () => {
  it('sends agent sessions with growing histories, think time and a working set of twice the pool', async () => {
    const options = { workload: ['agent-sessions'], repeats: 1, poolTokens: 1024, concurrency: 4, thinkTime: 0.03 };
    const server = await startMockServer();
    const [row] = (await runBench({ ...options, server })).rows;
    const sessions = [...Map.groupBy(getPrompts(server), (tokens) => String(tokens.slice(0, 4))).values()];
    const getMeanLength = (prompts) => prompts.reduce((sum, { length }) => sum + length, 0) / prompts.length;
    expect(sessions.reduce((sum, prompts) => sum + getMeanLength(prompts), 0) / 1024).toBeCloseTo(2, 0.7);
    for (const prompts of sessions) expect(prompts.at(-1).slice(0, prompts.at(-2).length)).toEqual(prompts.at(-2));
    const thinkTimesMs = buildAgentSessions(
      { sessionCount: 4, historyTokens: 512, thinkTimeMs: 30 },
      '1/sessions',
      '',
    ).map((turns) => turns.reduce((sum, { thinkTimeMs }) => sum + Math.floor(thinkTimeMs), 0));
    expect(row.server.medianMs).toBeGreaterThan(Math.max(...thinkTimesMs));
    expect(row.server.hitRate).toBeGreaterThan(0.75);
    expect(row.server.maxTtftMs).toBeGreaterThanOrEqual(row.server.ttftMs.p99);
    expect(row.server.faults).toEqual([]);
    await expect(runBench({ ...options, server, poolTokens: undefined })).rejects.toThrow('--pool-tokens');
    await expect(runBench({ ...options, server, concurrency: 1 })).rejects.toThrow('exceeds --pool-tokens 1024');
  });

  it('sends the headline workloads with exact token counts', async () => {
    const server = await startMockServer();
    const { rows } = await runBench({ server, suite: 'headline', repeats: 1, runId: 'test' });
    const sizes = rows.map(({ workload, server: measurement }) => [
      workload,
      measurement.requests,
      Math.round(measurement.promptTokensPerSecond / measurement.requestsPerSecond),
      Math.round(measurement.outputTokensPerSecond / measurement.requestsPerSecond),
      measurement.hitRate,
    ]);
    const closeTo = (rate) => expect.closeTo(rate, 6);
    expect(sizes).toEqual([
      ['cold-prefixes', 32, 2112, 64, closeTo((28 * 2048) / (32 * 2112))],
      ['warm-prefix', 16, 2112, 64, closeTo(2048 / 2112)],
      ['ttft-warm', 5, 4128, 1, closeTo(4096 / 4128)],
      ['ttft-cold', 1, 4128, 1, 0],
      ['unshared', 16, 256, 64, 0],
      ['decode-long', 1, 4097, 64, closeTo(4096 / 4097)],
      ['decode-short', 1, 16, 128, 0],
    ]);
    expect(rows.flatMap((row) => [...row.server.faults, ...row.server.notes])).toEqual([]);
    expect(server.requests.every(({ body }) => body.prompt.every(Number.isInteger) && body.ignore_eos)).toBe(true);
  });

  it.each(['chat', 'text', 'tokens'])(
    'shares prefixes in every standard workload but no-sharing, with --api %s',
    async (api) => {
      const sharing = ['system-prompts', 'chat', 'documents', 'agent'];
      const { rows } = await runBench({
        ...SMALL_RUN,
        server: await startMockServer(),
        api,
        workload: [...sharing, 'no-sharing'],
      });
      expect(rows.filter((row) => row.server.hitRate > 0.6).map((row) => row.workload)).toEqual(sharing);
      expect(rows.flatMap((row) => row.server.faults)).toEqual([]);
    },
  );

  it("includes the server's output in the next turn's prompt", async () => {
    const server = await startMockServer();
    await runBench({ ...SMALL_RUN, server, workload: ['chat'], requests: 1 });
    const [first, second] = getBenchRequests(server).map(({ body }) => body.messages);
    expect(first.map(({ role }) => role)).toEqual(['system', 'user']);
    expect(second.slice(0, 3)).toEqual([...first, { role: 'assistant', content: ' w0 w1 w2' }]);
  });

  it('puts a document and its question in one message', async () => {
    const server = await startMockServer();
    await runBench({ ...SMALL_RUN, server, workload: ['documents'], requests: 1 });
    expect(getBenchRequests(server)[0].body.messages).toHaveLength(1);
    expect(getPrompts(server)[0]).toHaveLength(1 + 100 + 10);
  });

  it.each([1, 8])("replays a trace's shared prefixes with lengths divided by %i", async (traceShrink) => {
    const server = await startMockServer();
    await runBench({ server, trace, traceShrink, concurrency: 1, repeats: 1, runId: 'test' });
    const sent = getBenchRequests(server).map(({ tokens, cached, body }) => [tokens.length, cached, body.max_tokens]);
    const recorded = [
      [1104, 0, 16],
      [600, 512, 8],
      [1536, 1024, 24],
    ];
    expect(sent).toEqual(recorded.map((sizes) => sizes.map((tokens) => tokens / traceShrink)));
  });

  it('keeps token ids inside a small vocabulary', async () => {
    const server = await startMockServer();
    await runBench({ ...SMALL_RUN, server, workload: ['unshared'], vocabSize: 64 });
    expect(Math.max(...server.requests.flatMap(({ tokens }) => tokens))).toBe(63);
  });

  it('times the HTTP layer without the model, and fails on HTTP errors', async () => {
    const server = await startMockServer();
    const options = { workload: ['http'], requests: 40, repeats: 1 };
    const { rows } = await runBench({ ...options, server });
    expect(rows[0].server.requests).toBe(40);
    expect(server.requests).toEqual([]);
    const { url } = await startHttpServer((_request, response) => response.writeHead(401).end());
    await expect(runBench({ ...options, server: { url, model: 'any' } })).rejects.toThrow('40 requests rejected');
  });

  it('lists the valid names for an unknown workload', async () => {
    const run = runBench({ server: await startMockServer(), workload: ['chats'] });
    await expect(run).rejects.toThrow(/Unknown --workload "chats".*chat, documents/);
  });
});

describe('the gpu suite', () => {
  const runWorkload = async (server, name, options) =>
    (await runBench({ server, workload: [name], shrink: 4, repeats: 1, ...options })).rows[0].server;

  it('keeps every workload valid, and its sharing, when shrunk', async () => {
    const server = await startMockServer({ createWord: () => '{' });
    const { rows } = await runBench({ server, suite: 'gpu', shrink: 64, repeats: 1, runId: 'test' });
    expect(rows.flatMap((row) => [...row.server.faults, ...row.server.notes])).toEqual([]);
    const getRow = (name) => rows.find(({ workload }) => workload === name);
    expect(getRow('shared-2k').description).toBe('8 requests, 2 cold 32-token prefixes, 2 new, 4 out, 4 at once');
    expect(getRow('shared-2k').server.hitRate).toBe((6 * 32) / (8 * 34));
    expect(getRow('ttft-cold-16k')).toMatchObject({ metric: 'ttft', server: { requests: 2, hitRate: 0 } });
    expect(getRow('one-stream').server.requests).toBe(1);
  });

  it('sends the sampling fields, also in the warm-up, and hashes only greedy output', async () => {
    const server = await startMockServer();
    expect(await runWorkload(server, 'penalties-64')).not.toHaveProperty('outputHash');
    expect(server.requests.map(({ body }) => [body.temperature, body.top_p])).toEqual(Array(17).fill([0.7, 0.9]));
  });

  it('puts the instruction before the text to quote', async () => {
    const server = await startMockServer();
    await runWorkload(server, 'quoting', { newTokens: 3 });
    expect(getBenchRequests(server)[0].body.messages).toEqual([
      { role: 'user', content: expect.stringMatching(/^Repeat this text word for word:( \w+){3}$/) },
    ]);
  });

  it('reports a fault if the server ignores the schema', async () => {
    const { faults } = await runWorkload(await startMockServer(), 'schema-64');
    expect(faults).toEqual([expect.stringContaining('16 of 16 responses were not JSON')]);
  });

  it('counts the responses that change when warm, and hashes them', async () => {
    const isAffected = ({ tokens, cached }) => cached > 1 && tokens[0] % 2 === 1;
    const stable = await startMockServer({ createWord: ({ tokens }) => tokens[0] });
    const unstable = await startMockServer({
      createWord: (request) => (isAffected(request) ? 'x' : request.tokens[0]),
    });
    const run = (server) => runWorkload(server, 'cold-then-warm', { requests: 10, runId: 'test' });
    const [first, second, changed] = [await run(stable), await run(stable), await run(unstable)];
    expect(second).toMatchObject({ changedResponses: 0, outputHash: first.outputHash });
    expect(changed.changedResponses).toBe(unstable.requests.filter(isAffected).length);
    expect(changed.outputHash).not.toBe(first.outputHash);
  });

  it.each([
    [(count) => `reprise_accepted_draft_tokens_total ${16 * count}\n`, 0.25],
    [
      (count) =>
        [0, 1]
          .map((index) => `vllm:spec_decode_num_accepted_tokens_total{engine="${index}"} ${16 * count}.0\n`)
          .join(''),
      0.5,
    ],
    [() => 'other_total 1\n', undefined],
  ])('reads the draft tokens that the timed requests alone accepted: %#', async (formatMetrics, expected) => {
    const server = await startMockServer({ getMetrics: (requests) => formatMetrics(requests.length) });
    expect((await runWorkload(server, 'regenerating')).draftedFraction).toBe(expected);
  });
});

describe('fairness', () => {
  it('sends uncached prompts in every repeat, at every length and in every invocation', async () => {
    const server = await startMockServer();
    const options = { server, workload: ['ttft-cold'], prefixTokens: [50, 100], repeats: 3 };
    await runBench(options);
    await runBench(options);
    expect(server.requests).toHaveLength(14);
    // A first token can match by chance.
    expect(Math.max(...server.requests.map(({ cached }) => cached))).toBeLessThan(2);
  });

  it('repeats prompts for the same seed and run id, and reports a fault if they are cached', async () => {
    const server = await startMockServer();
    const run = async (seed) =>
      (await runBench({ ...SMALL_RUN, server, seed, workload: ['ttft-cold'] })).rows[0].server;
    expect((await run(1)).faults).toEqual([]);
    expect((await run(2)).faults).toEqual([]);
    expect((await run(1)).faults).toEqual([expect.stringContaining('prompts were already cached')]);
  });

  it('warms up at full concurrency, excludes the warm-up from the metrics, and notes cache misses', async () => {
    const server = await startMockServer();
    const baseline = await startMockServer({ prefixCache: false });
    const [row] = (await runBench({ ...SMALL_RUN, server, baseline, workload: ['warm-prefix'] })).rows;
    expect(getBenchRequests(server)).toHaveLength(32);
    expect(row.server).toMatchObject({ requests: 16, hitRate: 100 / 110, notes: [] });
    expect(row.peer.notes).toEqual([expect.stringContaining('16 of 16 requests missed')]);
    expect(computeSpeedup(row).ratio).toBe(row.peer.medianMs / row.server.medianMs);
  });

  it('alternates the servers, with identical prompts and separate API keys', async () => {
    const order = [];
    const server = { ...(await startMockServer({ beforeResponse: () => order.push('a') })), apiKey: 'secret' };
    const baseline = await startMockServer({ beforeResponse: () => order.push('b') });
    const results = await runBench({ ...SMALL_RUN, server, baseline, workload: ['ttft-cold'], repeats: 4 });
    expect(order.slice(2).join('')).toBe('abbaabba');
    expect(getPrompts(baseline)).toEqual(getPrompts(server));
    expect([server, baseline].map((mock) => mock.requests[0].headers.authorization)).toEqual([
      'Bearer secret',
      undefined,
    ]);
    expect(JSON.stringify(results)).not.toContain('secret');
  });

  it('reports no speedup when responses are shorter than requested', async () => {
    const servers = { server: await startMockServer(), baseline: await startMockServer({ maxOutputTokens: 2 }) };
    const [row] = (await runBench({ ...SMALL_RUN, ...servers, workload: ['unshared'] })).rows;
    expect(row.peer.faults).toEqual([
      expect.stringContaining('16 of 16 responses had the wrong length (expected 3 tokens, got 2)'),
    ]);
    expect(computeSpeedup(row)).toBeUndefined();
  });

  it('omits the hit rate for a server that reports no usage', async () => {
    const [row] = (
      await runBench({ ...SMALL_RUN, server: await startMockServer({ usage: false }), workload: ['unshared'] })
    ).rows;
    expect(row.server).not.toHaveProperty('hitRate');
    expect(row.server).toMatchObject({ faults: [], notes: [expect.stringContaining('no usage')] });
  });
});

describe('load', () => {
  it('keeps exactly `concurrency` requests in flight in a closed loop', async () => {
    const inFlight = [];
    let finished = 0;
    const waitAtBarrier = createBarrier(4, SMALL_RUN.outputTokens);
    const beforeResponse = async (body) => {
      inFlight.push(inFlight.length + 1 - finished);
      await waitAtBarrier(body);
      finished++;
    };
    await runBench({
      ...SMALL_RUN,
      server: await startMockServer({ beforeResponse }),
      workload: ['unshared'],
      concurrency: 4,
    });
    expect(Math.max(...inFlight)).toBe(4);
  });

  it('does not wait for responses in an open loop', async () => {
    const server = await startMockServer({ beforeResponse: createBarrier(16, SMALL_RUN.outputTokens) });
    const [row] = (await runBench({ ...SMALL_RUN, server, workload: ['unshared'], rate: 1000 })).rows;
    expect(row).toMatchObject({ metric: 'latency', server: { requests: 16 } });
  });

  it('stops at a rejected request without waiting for later arrivals', async () => {
    const beforeResponse = (body, response) => body.max_tokens === 3 && response.writeHead(429).end('queue full');
    const server = await startMockServer({ beforeResponse });
    const run = runBench({ ...SMALL_RUN, server, workload: ['unshared'], rate: 0.001 });
    await expect(run).rejects.toThrow('rejected with HTTP 429: queue full');
    expect(getBenchRequests(server)).toHaveLength(1);
  });
});
