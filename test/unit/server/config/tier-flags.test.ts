import { totalmem } from 'node:os';
import { Command } from 'commander';
import { expect, test } from 'vitest';
import { addServeFlags, readServeFlags } from '../../../../src/server/config/flags.ts';
import { startServer } from '../../../../src/server/start-server.ts';
import { startTieredServer } from '../../../support/tiers/tiered-server.ts';
import { writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const parseFlags = (flags, env = {}) =>
  readServeFlags(addServeFlags(new Command()).parse(flags, { from: 'user' }), env);

test('tiers are configured by flags and environment variables', () => {
  const flags = ['--host-cache', '32GiB', '--data-dir', 'kept', '--disk-cache', '1GB', '--max-retention', '30d'];
  expect(parseFlags(flags, { REPRISE_REMOTE_CACHE: 'rediss://user:p%40ss@cache.test:6380/2' })).toMatchObject({
    hostCacheBytes: 2 ** 35,
    dataDirectory: 'kept',
    diskCacheBytes: 1e9,
    maxRetentionMs: 30 * 86_400_000,
    remoteCacheUrl: 'rediss://user:p%40ss@cache.test:6380/2',
  });
});

test.each([
  ['off', 0],
  ['0', 0],
  ['auto', undefined],
])('--host-cache %s overrides the environment', (value, expectedBytes) =>
  expect(parseFlags(['--host-cache', value], { REPRISE_HOST_CACHE: '1GiB' }).hostCacheBytes).toBe(expectedBytes),
);

test.each([
  'http://:hunter2@cache.test',
  'redis://:hunter2%@cache.test',
  'redis://:hunter2@cache.test/one',
  'redis://:hunter2#@cache.test',
])('%s is rejected without echoing the password', (url) =>
  expect(() => parseFlags(['--remote-cache', url])).toThrow(/^--remote-cache must be a URL(?!.*hunter2)/),
);

test('--disk-cache without --data-dir is rejected', () =>
  expect(startServer({ port: 0, diskCacheBytes: 2 ** 30 })).rejects.toThrow('--disk-cache requires --data-dir.'));

test('a data directory path that is a file is rejected', () =>
  expect(startServer({ port: 0, dataDirectory: import.meta.filename })).rejects.toThrow(/data directory .* is a file/));

test('a host cache larger than system memory is clamped, with a start-up note', async () => {
  const options = { hostCacheBytes: 2 * totalmem() };
  const { engine, runnerDescription } = await startTieredServer(writeTinyCheckpoint('llama'), options);
  expect(engine.getStats().tiers[0].capacityBytes).toBeLessThanOrEqual(totalmem() / 2);
  expect(runnerDescription.notes).toContainEqual(expect.stringContaining('--host-cache'));
});
