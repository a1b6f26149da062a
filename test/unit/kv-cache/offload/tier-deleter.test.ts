import { setImmediate } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { DeletionLog } from '../../../../src/kv-cache/offload/deletion-log.ts';
import { FaultTolerantTier } from '../../../../src/kv-cache/offload/fault-tolerant-tier.ts';
import { PageSaver } from '../../../../src/kv-cache/offload/page-saver.ts';
import { TierDeleter } from '../../../../src/kv-cache/offload/tier-deleter.ts';
import { createHookedTier, createMemoryTier } from '../../../support/tiers/tiered-harness.ts';

test('a flush does not report a later deletion that is still in progress as failed', async () => {
  const tiers = [new FaultTolerantTier(createHookedTier(createMemoryTier(), () => setImmediate()))];
  const log = new DeletionLog({ fingerprint: 'fake', pageTokens: 16 });
  const deleter = new TierDeleter(tiers, new PageSaver({ tiers }), log, undefined);
  const [, flushed, later] = [deleter.deletePages({}), deleter.flush(undefined), deleter.deletePages({})];
  expect(await flushed).toBeUndefined();
  expect(log.pending).toHaveLength(1);
  await later;
});
