import { expect, onTestFinished, test } from 'vitest';
import { IO_BLOCK_BYTES } from '../../../src/common/storage/entry.ts';
import { allocateAlignedMemory } from '../../../src/kv-cache/offload/buffer-pool.ts';
import { createPrompt } from '../engine/harness.ts';
import { waitUntil } from '../test-server.ts';
import { createTieredHarness } from './tiered-harness.ts';

const HOUR_MS = 3_600_000;

export const createBlocks = (count, byte) => allocateAlignedMemory(count * IO_BLOCK_BYTES).fill(byte);

/** The contract tests of `Tier`. `createTier({ retentionMs })` returns an empty tier. */
export function testTierContract(createTier) {
  async function openTier(options = {}) {
    const tier = await createTier(options);
    onTestFinished(() => tier.close());
    return tier;
  }
  async function readEntry(tier, key, blockCount = 4) {
    const target = createBlocks(blockCount, 0);
    return Buffer.from(target.subarray(0, await tier.read(key, target)));
  }

  test('returns a copy of the written bytes, and overwrites the full entry', async () => {
    const tier = await openTier();
    const bytes = createBlocks(3, 0).map((_, index) => index % 251);
    const written = createBlocks(3, 0);
    written.set(bytes);
    await tier.write('m-a', written);
    written.fill(0);
    expect((await readEntry(tier, 'm-a')).equals(bytes)).toBe(true);
    expect((await readEntry(tier, 'm-a', 1)).equals(bytes.subarray(0, IO_BLOCK_BYTES))).toBe(true);
    await tier.write('m-a', createBlocks(1, 7));
    expect((await readEntry(tier, 'm-a')).equals(createBlocks(1, 7))).toBe(true);
    expect(await readEntry(tier, 'm-b')).toHaveLength(0);
  });

  test('reports which keys are present, lists them by prefix and removes them', async () => {
    const tier = await openTier();
    for (const key of ['m-a-1', 'm-a-2', 'm-b-1']) await tier.write(key, createBlocks(1, 1));
    expect(await tier.touch(['m-a-1', 'm-c-1', 'm-b-1', 'm-b-2'])).toEqual([true, false, true, false]);
    expect((await tier.listKeys('m-a-')).sort()).toEqual(['m-a-1', 'm-a-2']);
    await tier.remove(['m-a-1', 'm-c-1']);
    await tier.remove([]);
    expect((await tier.listKeys('m-')).sort()).toEqual(['m-a-2', 'm-b-1']);
    expect(await readEntry(tier, 'm-a-1')).toHaveLength(0);
  });

  test('expires an entry after its retention time unless it was touched', async () => {
    const tier = await openTier({ retentionMs: HOUR_MS });
    await tier.write('m-touched', createBlocks(1, 1), HOUR_MS - 1000);
    await tier.touch(['m-touched']);
    await tier.write('m-unused', createBlocks(1, 1), HOUR_MS - 1000);
    await waitUntil(async () => expect(await tier.listKeys('m-')).toEqual(['m-touched']));
    expect(await readEntry(tier, 'm-unused')).toHaveLength(0);
  });

  test('gives a second engine a token-exact hit, and is emptied by a reset', async () => {
    const tier = await openTier();
    const prompt = createPrompt(1, 100);
    await createTieredHarness([tier]).generate(prompt);
    const second = createTieredHarness([tier]);
    const branch = [...prompt.slice(0, 75), (prompt[75] + 1) % 32, 0];
    expect((await second.generate(branch)).loadedTokens).toEqual({ [tier.name]: 75 });
    await second.runUntilSettled(second.engine.resetCache());
    expect(await tier.listKeys('')).toEqual([]);
  });
}
