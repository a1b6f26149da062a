import { describe, expect, it } from 'vitest';
import { SetupError } from '../../../src/common/errors.ts';
import { listen } from '../../../src/server/listener.ts';
import { startServer } from '../../../src/server/start-server.ts';
import { buildChatRequest, collectChunks, startTestServer } from '../../support/test-server.ts';
import { createTempDirectory } from '../../support/tiny-models.ts';

describe('the port', () => {
  it('returns 503 until the model is loaded', async () => {
    const listener = await listen('127.0.0.1', 0);
    const response = await fetch(`${listener.url}/health`);
    expect([response.status, response.headers.get('retry-after')]).toEqual([503, '1']);
    expect((await response.json()).error.code).toBe('loading');
    await listener.close(0);
  });

  it('is released when the model cannot be loaded', async () => {
    const first = await listen('127.0.0.1', 0);
    const port = Number(new URL(first.url).port);
    await first.close(0);
    await expect(startServer({ model: createTempDirectory(), port })).rejects.toThrow(SetupError);
    expect((await startTestServer({ port })).url).toBe(first.url);
  });
});

describe('close', () => {
  it('aborts a request that exceeds the drain timeout', async () => {
    const server = await startTestServer({ manual: true });
    const stream = await server.client.chat.completions.create(buildChatRequest('Hi', { stream: true }));
    const rejection = expect(collectChunks(stream)).rejects.toThrow('terminated');
    await server.close(20);
    await rejection;
    await expect(fetch(`${server.url}/health`)).rejects.toThrow('fetch failed');
  });
});
