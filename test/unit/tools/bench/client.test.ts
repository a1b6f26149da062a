import { once } from 'node:events';
import { createServer } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { SetupError } from '../../../../src/common/errors.ts';
import { StreamingClient } from '../../../../src/tools/bench/index.ts';
import { formatSseEvent, startMockServer } from '../../../support/bench/mock-server.ts';
import { startHttpServer } from '../../../support/http-server.ts';

const FINISH_EVENT = formatSseEvent({ choices: [{ delta: {}, finish_reason: 'length' }] });
const formatDeltaEvent = (fields) => formatSseEvent({ choices: [{ delta: fields }] });

function createClient(url, timeoutMs) {
  const client = new StreamingClient({ url, name: 'target' }, timeoutMs);
  onTestFinished(() => client.close());
  return client;
}

/** Times a completion whose events arrive at the given times of a mocked `performance.now`. */
async function timeEvents(timedEvents) {
  let clockMs = 0;
  const now = vi.spyOn(performance, 'now').mockImplementation(() => clockMs);
  const parse = vi.spyOn(JSON, 'parse');
  onTestFinished(() => vi.restoreAllMocks());
  const { url } = await startHttpServer(async (_request, response) => {
    for (const [atMs, data] of timedEvents) {
      clockMs = atMs;
      response.write(data);
      const json = data.slice('data: '.length).trim();
      while (!parse.mock.calls.some(([parsed]) => parsed === json)) await sleep(1);
    }
    response.end();
  });
  const completion = await createClient(url).complete({ messages: [] }, 3);
  now.mockRestore();
  return completion;
}

describe('StreamingClient', () => {
  it('measures TTFT at the first text chunk, not the role chunk, and latency at finish_reason', async () => {
    const completion = await timeEvents([
      [1, formatDeltaEvent({ role: 'assistant', content: '' })],
      [50, formatDeltaEvent({ reasoning_content: 'hm' })],
      [60, formatDeltaEvent({ content: 'a' })],
      [90, formatDeltaEvent({ content: 'b' })],
      [91, FINISH_EVENT],
      [200, formatSseEvent({ choices: [], usage: { prompt_tokens: 9, completion_tokens: 4 } })],
    ]);
    expect(completion).toEqual({
      text: 'ab',
      ttftMs: 50,
      latencyMs: 91,
      maxGapMs: 30,
      outputTokens: 4,
      promptTokens: 9,
    });
  });

  it('measures TTFT at finish_reason if no chunk has text', async () => {
    const completion = await timeEvents([
      [1, formatSseEvent({ choices: [{ text: '' }] })],
      [70, FINISH_EVENT],
    ]);
    expect(completion.ttftMs).toBe(70);
  });

  it('parses events split inside a UTF-8 character, with comments and CRLF', async () => {
    const bytes = Buffer.from(
      `: ping\n\n${formatDeltaEvent({ content: '日本' })}${FINISH_EVENT}`.replaceAll('\n', '\r\n'),
    );
    const splitIndex = bytes.indexOf('日') + 1;
    const { url } = await startHttpServer(async (_request, response) => {
      response.write(bytes.subarray(0, splitIndex));
      await sleep(10);
      response.end(bytes.subarray(splitIndex));
    });
    expect(await createClient(url).complete({ messages: [] }, 1)).toMatchObject({ text: '日本', outputTokens: 1 });
  });

  it.each(['', '/', '/v1', '/v1/'])('accepts a URL that ends in "%s"', async (suffix) => {
    const { url } = await startMockServer({ model: 'tiny' });
    expect(await createClient(url + suffix).resolveModel()).toBe('tiny');
  });

  it.each(['localhost:8000', '8000', 'ftp://127.0.0.1'])('rejects the URL %s', (url) => {
    expect(() => new StreamingClient({ url })).toThrow(/Expected one such as http:/);
  });

  it('reports a refused connection', async () => {
    const server = createServer().listen(0, '127.0.0.1');
    await once(server, 'listening');
    const url = `http://127.0.0.1:${server.address().port}`;
    await once(server.close(), 'close');
    await expect(createClient(url).resolveModel()).rejects.toThrow(`target (${url}/v1/models): connection refused`);
  });

  it.each([
    ['an HTTP error', (response) => response.writeHead(400).end('too\u001b[2J\nlong'), /HTTP 400: too \[2J long$/],
    [
      'an error event',
      (response) => response.end(formatSseEvent({ error: { message: 'overloaded' } })),
      /stream failed.*overloaded/,
    ],
    ['a truncated stream', (response) => response.end(formatDeltaEvent({ content: 'a' })), /finish_reason/],
    ['a web page', (response) => response.end('<html></html>'), /not an event stream/],
    ['an event that is not JSON', (response) => response.end('data: {oops\n\n'), /JSON/],
    ['a dropped connection', (response) => response.write(': hi\n\n', () => response.destroy()), /stream failed/],
    ['a timeout', () => {}, /timed out after 0.5 s/],
  ])('throws a SetupError for %s', async (_name, respond, message) => {
    const { url } = await startHttpServer((_request, response) => respond(response));
    const error = await createClient(url, 500)
      .complete({ prompt: 'a' }, 2)
      .catch((thrown) => thrown);
    expect(error).toBeInstanceOf(SetupError);
    expect(error.message).toMatch(message);
  });
});
