import { cpSync, readFileSync, rmSync, statSync, symlinkSync, truncateSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { createPrompt, listPageFiles, PAGE_SIZE, startTieredEngine } from '../../../support/tiers/tiered-engine.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const directory = writeTinyCheckpoint('llama');
const prompt = createPrompt(1, 3 * PAGE_SIZE + 1);
const ONE_TOKEN = { maxTokens: 1 };

/** Starts an engine whose pool fits only one prompt of this length. */
async function startSmallEngine(runner = {}, dataDirectory = createTempDirectory()) {
  const started = await startTieredEngine({ directory, kvTokens: 4 * PAGE_SIZE, ...runner }, { dataDirectory });
  const evictPool = () => started.generate(createPrompt(2, 4 * PAGE_SIZE - 1), { ...ONE_TOKEN, tenant: 'other' });
  return { ...started, dataDirectory, evictPool };
}

function flipByte(path, offset) {
  const bytes = readFileSync(path);
  bytes[(offset + bytes.length) % bytes.length] ^= 1;
  writeFileSync(path, bytes);
}

test('corrupt, swapped and missing files cause a miss, and are saved again', async () => {
  const { generate, getTierStats, evictPool, dataDirectory } = await startSmallEngine();
  await generate(prompt, ONE_TOKEN);
  const files = listPageFiles(dataDirectory).filter((path) => statSync(path).size > 2 ** 15);
  expect(files).toHaveLength(3);
  const faults = [
    (path) => flipByte(path, 5000),
    (path) => truncateSync(path, 2 ** 14),
    (path, index) => writeFileSync(path, originals[(index + 1) % 3]),
    (path) => rmSync(path),
  ];
  const originals = files.map((path) => readFileSync(path));
  for (const fault of faults) {
    await evictPool();
    files.forEach(fault);
    expect((await generate(prompt, ONE_TOKEN)).cachedTokens).toBe(0);
    await evictPool();
    expect((await generate(prompt, ONE_TOKEN)).cachedTokens).toBe(3 * PAGE_SIZE);
  }
  expect(getTierStats('disk').corruptEntries).toBeGreaterThanOrEqual(3);
});

test.runIf(process.platform === 'linux')(
  'a full disk causes a miss and a failure count, until space is available',
  async () => {
    const { engine, generate, getTierStats, evictPool, dataDirectory } = await startSmallEngine();
    await generate(prompt, ONE_TOKEN);
    const files = listPageFiles(dataDirectory);
    await engine.resetCache();
    // Every write to this device fails as it would on a full disk.
    for (const path of files) symlinkSync('/dev/full', `${path}.partial`);
    await generate(prompt, ONE_TOKEN);
    expect(getTierStats('disk').failures).toBeGreaterThan(0);
    await evictPool();
    expect((await generate(prompt, ONE_TOKEN)).cachedTokens).toBeLessThan(3 * PAGE_SIZE);
    await evictPool();
    expect((await generate(prompt, ONE_TOKEN)).cachedTokens).toBe(3 * PAGE_SIZE);
  },
);

test('changed weights with the same name, size and mtime miss, and an identical copy hits', async () => {
  const first = await startSmallEngine();
  await first.generate(prompt);
  await first.engine.close();
  const copy = createTempDirectory();
  cpSync(directory, copy, { recursive: true });
  const second = await startSmallEngine({ directory: copy }, first.dataDirectory);
  expect((await second.generate(prompt)).cachedTokens).toBe(prompt.length - 1);
  await second.engine.close();

  const weights = join(copy, 'model.safetensors');
  const { atime, mtime } = statSync(weights);
  flipByte(weights, -2);
  utimesSync(weights, atime, mtime);
  const third = await startSmallEngine({ directory: copy }, first.dataDirectory);
  expect((await third.generate(prompt)).cachedTokens).toBe(0);
});

test('a restart with another fingerprint keeps the pages, and a deletion under it still removes them', async () => {
  const dataDirectory = createTempDirectory();
  async function countCachedTokens(runnerOptions) {
    const { generate, engine } = await startSmallEngine(runnerOptions, dataDirectory);
    const { cachedTokens } = await generate(prompt);
    await engine.close();
    return cachedTokens;
  }
  expect(await countCachedTokens()).toBe(0);
  expect(await countCachedTokens({ dtype: 'f32' })).toBe(0);
  expect(await countCachedTokens()).toBe(prompt.length - 1);

  const { engine } = await startSmallEngine({ dtype: 'f32' }, dataDirectory);
  await engine.resetCache();
  await engine.flushTiers();
  expect(listPageFiles(dataDirectory)).toEqual([]);
});
