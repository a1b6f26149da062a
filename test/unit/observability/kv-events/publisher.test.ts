import { join } from 'node:path';
import { decode } from '@msgpack/msgpack';
import { expect, onTestFinished, test } from 'vitest';
import { Subscriber } from 'zeromq';
import { zeroMqAddress } from '../../../../src/server/config/value-types.ts';
import { startTestServer, toByteTokens } from '../../../support/test-server.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

const limits = { pageSize: 8 };
const PROMPT = 'Two whole pages, and a bit';

function createSubscriber() {
  const socket = new Subscriber({ linger: 0 });
  onTestFinished(() => socket.close());
  socket.subscribe('kv@');
  return socket;
}

async function receiveMessage(socket) {
  const [topic, sequenceNumber, payload] = await socket.receive();
  return { topic: topic.toString(), sequenceNumber: sequenceNumber.readBigUInt64BE(), events: decode(payload)[1] };
}

test('sends each new subscriber a snapshot of the cache', async () => {
  const kvEvents = `ipc://${join(createTempDirectory(), 'events')}`;
  const server = await startTestServer({ limits, kvEvents, kvEventsPod: '10.0.0.7:8000', servedModelName: 'tiny' });
  await server.postJson('/v1/completions', {
    prompt: toByteTokens(PROMPT).slice(0, 20),
    max_tokens: 1,
    cache_salt: 'pepper',
  });
  const stored = {
    type: 'BlockStored',
    block_hashes: [expect.any(Uint8Array), expect.any(Uint8Array)],
    parent_block_hash: null,
    token_ids: toByteTokens(PROMPT).slice(0, 16),
    block_size: 8,
    lora_id: null,
    medium: 'GPU',
    lora_name: null,
    extra_keys: [['pepper'], null],
  };
  for (const sequenceNumber of [0n, 1n]) {
    const socket = createSubscriber();
    socket.connect(kvEvents);
    const events = [{ type: 'AllBlocksCleared' }, stored];
    expect(await receiveMessage(socket)).toEqual({ topic: 'kv@10.0.0.7:8000@tiny', sequenceNumber, events });
  }
});

test('connects to a listening subscriber, and publishes stored and removed blocks', async () => {
  const socket = createSubscriber();
  await socket.bind('tcp://127.0.0.1:*');
  const server = await startTestServer({ limits, kvEventsTo: socket.lastEndpoint });
  expect((await receiveMessage(socket)).events).toEqual([{ type: 'AllBlocksCleared' }]);
  await server.postJson('/v1/completions', { prompt: toByteTokens(PROMPT), max_tokens: 1 });
  const [{ block_hashes: hashes }] = (await receiveMessage(socket)).events;
  expect(hashes).toHaveLength(3);
  await server.postJson('/reset_prefix_cache', {});
  expect((await receiveMessage(socket)).events).toEqual([
    { type: 'BlockRemoved', block_hashes: hashes.toReversed(), medium: 'GPU' },
  ]);
});

test('fails at startup if the address is in use', async () => {
  const socket = createSubscriber();
  await socket.bind('tcp://127.0.0.1:*');
  await expect(startTestServer({ kvEvents: socket.lastEndpoint })).rejects.toThrow(
    `Cannot publish KV events at ${socket.lastEndpoint}: Address already in use`,
  );
});

test('accepts only ZeroMQ addresses in the flags', () => {
  for (const valid of ['tcp://*:5557', 'tcp://[::1]:5557', 'tcp://picker.models:5557', 'ipc:///run/events']) {
    expect(zeroMqAddress.parse(valid)).toBe(valid);
  }
  for (const invalid of ['5557', 'localhost:5557', 'http://localhost:5557', 'tcp://localhost', 'tcp://*:70000']) {
    expect(zeroMqAddress.parse(invalid)).toBeUndefined();
  }
});
