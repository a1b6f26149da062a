import { once } from 'node:events';
import { Agent, get } from 'node:http';
import { connect } from 'node:net';
import { buffer } from 'node:stream/consumers';
import { expect, test } from 'vitest';
import { listen } from '../../../src/server/listener.ts';

const LONG_SHUTDOWN_TIMEOUT_MS = 3_600_000;
const LARGE_BYTES = 2 ** 25;
const getResponse = async (url, agent) => (await once(get(url, { agent }), 'response'))[0];

async function startListener() {
  const listener = await listen('127.0.0.1', 0);
  listener.serve(({ url }, response) => response.end(Buffer.alloc(url === '/large' ? LARGE_BYTES : 1)));
  return listener;
}

test('on shutdown, an unread response is delivered in full, and a reused connection gets Connection: close', async () => {
  const { url, close } = await startListener();
  const agent = new Agent({ keepAlive: true });
  const unreadResponse = await getResponse(`${url}/large`, false);
  await buffer(await getResponse(url, agent));
  const closed = close(LONG_SHUTDOWN_TIMEOUT_MS);
  await expect(getResponse(url, false)).rejects.toMatchObject({ code: 'ECONNREFUSED' });
  expect((await getResponse(url, agent)).resume().headers.connection).toBe('close');
  expect(await buffer(unreadResponse)).toHaveLength(LARGE_BYTES);
  await closed;
});

test('a connection that is opened and never used does not delay shutdown', async () => {
  const { url, close } = await startListener();
  const unusedSocket = connect(new URL(url).port, '127.0.0.1').resume();
  await once(unusedSocket, 'connect');
  await buffer(await getResponse(url, false));
  await Promise.all([close(LONG_SHUTDOWN_TIMEOUT_MS), once(unusedSocket, 'close')]);
  expect(unusedSocket.bytesRead).toBe(0);
});

test('a client that never reads is disconnected at the shutdown timeout', async () => {
  const { url, close } = await startListener();
  const unreadResponse = await getResponse(`${url}/large`, false);
  await close(10);
  await expect(buffer(unreadResponse)).rejects.toThrow('aborted');
});
