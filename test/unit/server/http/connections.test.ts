import { once } from 'node:events';
import { request } from 'node:http';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { buildChatRequest, collectChunks, startTestServer, waitUntil } from '../../../support/test-server.ts';

const CHAT = '/v1/chat/completions';
const server = await startTestServer({ scripted: true, manual: true, keepAliveMs: 10, maxQueue: 2 });
const { engine } = server;
const getCanceledCount = async (target = server) =>
  (await target.readMetrics())['reprise_request_seconds_count{outcome="cancelled"}'];

/** Resolves once the request that `send` makes is queued in the engine, which has not stepped. */
async function enqueueRequest(send) {
  const before = server.submitted.length;
  const response = send();
  response.catch(() => {});
  await waitUntil(() => expect(server.submitted).toHaveLength(before + 1));
  return { response };
}

function stepUntilIdle() {
  do engine.step();
  while (engine.core.hasWork);
}

function mockConsoleError() {
  const errorSpy = vi.spyOn(console, 'error').mockImplementation(() => {});
  onTestFinished(() => errorSpy.mockRestore());
  return errorSpy;
}

describe('a disconnect', () => {
  const phases = [
    ['queued', 0],
    ['in prefill', 1],
    ['in decode', 6],
  ];
  it.each(phases.flatMap((phase) => [true, false].map((stream) => [...phase, stream])))(
    'aborts four choices %s (after %i steps), with stream %s',
    async (phase, steps, stream) => {
      const body = buildChatRequest('long '.repeat(80), { stream, n: 4, ignore_eos: true, cache_salt: phase + stream });
      const [controller, initialCanceledCount] = [new AbortController(), await getCanceledCount()];
      await enqueueRequest(() => server.post(CHAT, body, controller.signal));
      const { generatedTokens } = engine.getStats();
      for (let step = 0; step < steps; step++) engine.step();
      expect(engine.getStats().generatedTokens > generatedTokens).toBe(phase === 'in decode');
      controller.abort();
      await waitUntil(async () => expect(await getCanceledCount()).toBe(initialCanceledCount + 1));
      const stepsBefore = server.runner.steps;
      stepUntilIdle();
      expect(server.runner.steps).toBe(stepsBefore);
      await server.waitUntilIdle();

      const { response } = await enqueueRequest(() => server.postJson(CHAT, { ...body, stream: false, max_tokens: 1 }));
      stepUntilIdle();
      const { prompt_tokens, prompt_tokens_details } = (await response).usage;
      expect(prompt_tokens_details.cached_tokens).toBe(
        Math.min(steps * engine.limits.maxBatchTokens, prompt_tokens - 1),
      );
    },
  );

  it('is forced on a client that stops reading, while other clients are served', async () => {
    const autoSteppingServer = await startTestServer({
      keepAliveMs: 10,
      limits: { maxModelLength: 8192, pageCount: 4096 },
    });
    const body = { prompt: 'p'.repeat(1000), echo: true, logprobs: 20, n: 32, ignore_eos: true, max_tokens: 7000 };
    const call = request(`${autoSteppingServer.url}/v1/completions`, {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
    });
    onTestFinished(() => call.destroy());
    const [unreadResponse] = await once(call.end(JSON.stringify({ ...body, stream: true })), 'response');
    unreadResponse.on('error', () => {});
    expect(
      (await autoSteppingServer.postJson('/v1/completions', { prompt: 'Hi', max_tokens: 1 })).usage.completion_tokens,
    ).toBe(1);
    await waitUntil(async () => expect(await getCanceledCount(autoSteppingServer)).toBe(1));
    await autoSteppingServer.waitUntilIdle();
  });
});

describe('a queued request', () => {
  it.each([true, false])('receives only blank lines before the response, with stream %s', async (stream) => {
    server.setScriptedOutput('ok');
    const received = [];
    const fetchAndRecordChunks = async (...call) => {
      const response = await fetch(...call);
      void response.clone().body.pipeTo(new WritableStream({ write: (bytes) => received.push(bytes) }));
      return response;
    };
    const { completions } = server.client.withOptions({ fetch: fetchAndRecordChunks }).chat;
    const { response } = await enqueueRequest(() =>
      stream
        ? completions.stream(buildChatRequest('Hi')).finalChatCompletion()
        : completions.create(buildChatRequest('Hi')),
    );
    await waitUntil(() => expect(String(Buffer.concat(received))).toMatch(/^\n{3,}$/));
    expect((await fetch(`${server.url}/health`)).status).toBe(200);
    stepUntilIdle();
    expect((await response).choices[0].message.content).toBe('ok');
  });

  it('gets 429 with Retry-After beyond the queue limit, and the queued requests still complete', async () => {
    server.setScriptedOutput('ok');
    const waiting = [
      await enqueueRequest(() => server.postJson(CHAT, buildChatRequest('1'))),
      await enqueueRequest(() => server.postJson(CHAT, buildChatRequest('2'))),
    ];
    const error = await server.client.chat.completions
      .create(buildChatRequest('3', { stream: true }))
      .catch((error) => error);
    expect(error).toMatchObject({ status: 429, code: 'queue_full', type: 'rate_limit_error' });
    expect(error.headers.get('retry-after')).toBe('1');
    stepUntilIdle();
    for (const { response } of waiting) expect((await response).choices[0].message.content).toBe('ok');
  });
});

describe('a failed step', () => {
  it('is an error to the client, streamed or not, and logs nothing of the prompt', async () => {
    const errorSpy = mockConsoleError();
    const failingServer = await startTestServer({ scripted: true });
    const { completions } = failingServer.client.chat;
    failingServer.setScriptedOutput('abcdef');
    failingServer.runner.failAtStep = 3;
    await expect(completions.create(buildChatRequest('SECRET'))).rejects.toMatchObject({
      status: 500,
      code: 'engine_failed',
    });
    failingServer.runner.failAtStep = 6;
    const stream = await completions.create(buildChatRequest('SECRET', { stream: true }));
    await expect(collectChunks(stream)).rejects.toMatchObject({ code: 'engine_failed' });
    expect((await completions.create(buildChatRequest('SECRET'))).choices[0].message.content).toBe('abcdef');
    expect(errorSpy).toHaveBeenCalledTimes(2);
    expect(String(errorSpy.mock.calls)).not.toContain('SECRET');
  });

  it('aborts the connection of a non-streaming response whose 200 status has been sent', async () => {
    mockConsoleError();
    const response = await server.post(CHAT, buildChatRequest('Hi'));
    server.runner.failAtStep = server.runner.steps + 1;
    stepUntilIdle();
    const chunks = [];
    await expect(
      response.body.pipeTo(new WritableStream({ write: (bytes) => void chunks.push(bytes) })),
    ).rejects.toThrow('terminated');
    expect(JSON.parse(Buffer.concat(chunks)).error.code).toBe('engine_failed');
  });
});
