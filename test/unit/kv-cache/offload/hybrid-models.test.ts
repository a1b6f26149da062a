import { cpSync } from 'node:fs';
import { expect, test } from 'vitest';
import { createPageAllocator, scheduleSequence } from '../../../../bench/support/drive-runner.ts';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import { getPageBytes } from '../../../../src/common/page-layout.ts';
import { loadRunner } from '../../../../src/runner/load-runner.ts';
import { sampleSweep } from '../../../support/sweep.ts';
import { createPrompt, PAGE_SIZE, startTieredEngine } from '../../../support/tiers/tiered-engine.ts';
import {
  createNamedCache,
  generateWithNamedCache,
  listLeases,
  setBreakpoint,
  startTieredServer,
} from '../../../support/tiers/tiered-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const prompt = createPrompt(1, 400);

test.each(
  sampleSweep(
    [
      ['qwen3_5', {}],
      ['qwen4_moe', {}],
      ['gemma4', { kvDtype: 'int8' }],
      ['phi3', {}],
    ],
    2,
  ),
)('%s with %j restores a lease and resumes from disk, bit-identical to a cold run', async (name, options) => {
  const runner = { directory: writeTinyCheckpoint(name), kvTokens: 32 * PAGE_SIZE, ...options };
  const tiers = { dataDirectory: createTempDirectory() };
  const first = await startTieredEngine(runner, tiers);
  const leases = [{ name: 'pin', tokenCount: 77, ttlMs: Infinity }];
  const { tokens } = await first.generate(prompt, { leases, checkpointPositions: [301] });
  await first.engine.close();

  const { engine, generate, restoreLeases, getTierStats } = await startTieredEngine(runner, tiers);
  await restoreLeases(() => true);
  expect(engine.getStats()).toMatchObject({ liveLeases: 1, computedTokens: 0 });
  expect(await generate([...prompt.slice(0, 77), 300])).toMatchObject({ cachedTokens: 77, hitLeaseTokens: 77 });
  expect((await generate([...prompt.slice(0, 301), 300])).loadedTokens).toEqual({ disk: 301 - 77 });
  expect((await generate([...prompt, ...tokens, 7])).loadedTokens).toEqual({ disk: 405 - 301 });
  expect(getTierStats('disk')).toMatchObject({ hits: 3, failures: 0, corruptEntries: 0 });
});

test('a pin, a breakpoint and a named cache survive a restart with their recurrent states', async () => {
  const [model, dataDirectory] = [writeTinyCheckpoint('qwen3_5'), createTempDirectory()];
  const options = { dataDirectory, runner: { device: 'cpu', threads: 1, kvTokens: 256 * PAGE_SIZE } };
  const first = await startTieredServer(model, options);
  await first.postJson('/cache/pin', { prompt });
  await setBreakpoint(first);
  const cache = await createNamedCache(first, '3600s');
  const [expected, leases] = [await generateWithNamedCache(first, cache), await listLeases(first)];
  await first.close();

  const second = await startTieredServer(model, options);
  expect(await listLeases(second)).toEqual(leases);
  expect(second.engine.getStats()).toMatchObject({ liveLeases: 3, computedTokens: 0 });
  expect((await generateWithNamedCache(second, cache)).candidates).toEqual(expected.candidates);
});

// Release 0.1.0 (format 1) wrote these directories, for a prompt of 270 tokens with a pin on the first 250.
test.runIf(process.arch === 'x64').each([
  ['gemma3', { kvDtype: 'int8' }],
  ['mistral', {}],
])('the pages and the lease that a release without cache groups stored for %s still hit', async (name, options) => {
  const storedPrompt = Array.from({ length: 270 }, (_, index) => (index * index + 7 * index) % 251);
  const runner = { directory: writeTinyCheckpoint(name), kernels: 'portable', kvTokens: 32 * PAGE_SIZE, ...options };
  const dataDirectory = createTempDirectory();
  cpSync(resolvePackagePath(`test/fixtures/windowed-pages/${name}`), dataDirectory, { recursive: true });
  const { engine, generate, restoreLeases, getTierStats } = await startTieredEngine(runner, { dataDirectory });
  await restoreLeases(() => true);
  expect(engine.getStats()).toMatchObject({ liveLeases: 1, computedTokens: 0 });
  for (const length of [41, 200, 268]) {
    expect((await generate([...storedPrompt.slice(0, length), 300])).cachedTokens).toBe(length);
  }
  expect(getTierStats('disk')).toMatchObject({ failures: 0, corruptEntries: 0 });
});

test.each(['qwen3_5', 'qwen4_moe', 'gemma4'])(
  "the blocks and states of %s contain nothing of a page's earlier use",
  (name) => {
    const directory = writeTinyCheckpoint(name);
    const readStoredBytes = (staleByte) => {
      const { runner } = loadRunner({ directory, device: 'cpu', threads: 1, kvTokens: 8 * PAGE_SIZE });
      for (const cache of runner.model.caches) cache.fill(staleByte);
      const tokens = Int32Array.from(prompt.slice(0, PAGE_SIZE));
      const sequence = scheduleSequence(runner.limits, createPageAllocator(runner)(PAGE_SIZE), tokens, 0, 1);
      runner.submit({ pageCopies: [], sequences: [sequence] });
      const { layout, groups } = runner.transfer;
      const [block, ...statePages] = [getPageBytes(layout), ...(layout.groups.statePageBytes ?? [])].map((byteLength) =>
        Buffer.alloc(byteLength),
      );
      groups.readBlock({ fullPage: sequence.pages[0], windowPages: sequence.window?.blocks[0].pages }, block);
      for (const [index, bytes] of statePages.entries())
        groups.readState(sequence.recurrent.outputs[0].pages[index], index, bytes);
      runner.close();
      return Buffer.concat([block, ...statePages]);
    };
    expect(readStoredBytes(0x55).equals(readStoredBytes(0))).toBe(true);
  },
);
