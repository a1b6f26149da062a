import { readdirSync, rmSync, symlinkSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { IO_BLOCK_BYTES } from '../../../../src/common/storage/entry.ts';
import { DiskTier } from '../../../../src/kv-cache/offload/disk-tier.ts';
import { waitUntil } from '../../../support/test-server.ts';
import { createBlocks, testTierContract } from '../../../support/tiers/tier-contract.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

describe('the disk tier', () => {
  const createTier = ({ capacityBytes = 2 ** 24, retentionMs }) =>
    new DiskTier(createTempDirectory(), capacityBytes, retentionMs);
  testTierContract(createTier);

  test('stays within its capacity, and evicts the least recently used entry', async () => {
    const tier = createTier({ capacityBytes: 3 * IO_BLOCK_BYTES });
    for (const key of ['a', 'b', 'c']) await tier.write(key, createBlocks(1, 1));
    await tier.touch(['a', 'b']);
    await tier.write('d', createBlocks(2, 1));
    await tier.write('too-large', createBlocks(4, 1));
    expect((await tier.listKeys('')).sort()).toEqual(['a', 'd']);
    expect(tier.usedBytes).toBe(3 * IO_BLOCK_BYTES);
  });

  test('deletes partial, expired and over-capacity files at start-up', () => {
    const directory = createTempDirectory();
    const agesS = { 'm-new': 1, 'm-newer': 0, 'm-third': 2, 'm-old': 7200, 'm-x.partial': 0 };
    for (const [name, ageS] of Object.entries(agesS)) {
      writeFileSync(join(directory, name), createBlocks(1, 1));
      utimesSync(join(directory, name), 0, Date.now() / 1000 - ageS);
    }
    expect(new DiskTier(directory, 4 * IO_BLOCK_BYTES, 3_600_000).usedBytes).toBe(3 * IO_BLOCK_BYTES);
    expect(new DiskTier(directory, 2 * IO_BLOCK_BYTES).usedBytes).toBe(2 * IO_BLOCK_BYTES);
    expect(readdirSync(directory).sort()).toEqual(['m-new', 'm-newer']);
  });

  test('deletes expired files while it is idle', async () => {
    const directory = createTempDirectory();
    await new DiskTier(directory, 2 ** 20, 200).write('a', createBlocks(1, 1));
    await waitUntil(() => expect(readdirSync(directory)).toEqual([]));
  });

  test.runIf(process.platform === 'linux')(
    'evicts entries when the disk is full, and leaves no partial file',
    async () => {
      const directory = createTempDirectory();
      const tier = new DiskTier(directory, 2 ** 20);
      for (const key of ['a', 'b', 'c']) await tier.write(key, createBlocks(1, 1));
      // Every write to this device fails as it would on a full disk.
      tier.directFlag = 0;
      symlinkSync('/dev/full', join(directory, 'd.partial'));
      await expect(tier.write('d', createBlocks(1, 1))).rejects.toMatchObject({ code: 'ENOSPC' });
      expect(readdirSync(directory)).toEqual(['c']);
    },
  );

  test('recovers after its directory is deleted', async () => {
    const directory = createTempDirectory();
    const tier = new DiskTier(directory, 2 ** 20);
    await tier.write('a', createBlocks(1, 1));
    rmSync(directory, { recursive: true });
    expect(await tier.read('a', createBlocks(1, 0))).toBe(0);
    await expect(tier.write('b', createBlocks(1, 1))).rejects.toMatchObject({ code: 'ENOENT' });
    await tier.write('b', createBlocks(1, 1));
    expect(await tier.listKeys('')).toEqual(['b']);
  });
});
