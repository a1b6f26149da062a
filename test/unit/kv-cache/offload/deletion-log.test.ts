import { join } from 'node:path';
import { expect, test } from 'vitest';
import { FileRecordStore } from '../../../../src/common/storage/record-store.ts';
import { DeletionLog } from '../../../../src/kv-cache/offload/deletion-log.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

// Other releases read these records from the data directory, and the tombstone from Redis.
test('tombstones and the replica record keep their stored field names and hashes', async () => {
  const dataDirectory = createTempDirectory();
  const log = new DeletionLog({ fingerprint: 'fake', pageTokens: 4 }, { dataDirectory, hasRemote: true });
  const entry = log.addLocal({ scope: '["ann",""]', tokens: Int32Array.of(1, 2, 3, 4, 5, 6), retainedLength: 4 });
  await log.update(entry, { isApplied: true });
  await log.flush();

  const loadRecords = (kind) => [...new FileRecordStore(join(dataDirectory, 'records', kind)).load().values()];
  expect(loadRecords('replica')).toEqual([
    {
      joinedAtMs: expect.any(Number),
      keySpaces: [{ fingerprint: 'fake', pageTokens: 4, seenAtMs: expect.any(Number) }],
      expiresAtMs: null,
    },
  ]);
  expect(loadRecords('deletions')).toEqual([
    {
      deletion: {
        id: expect.any(String),
        createdAtMs: expect.any(Number),
        tenant: 'ann',
        prefix: {
          scope: '["ann",""]',
          tokenCount: 6,
          digest: '90d856b7ecac90c26898af8a46404297aa0ef65768f62fdf8c3f08294bcbee49',
          ranges: [
            {
              keyPrefix: 'aefbdba31cf24886-cec78459472eed8b-',
              parentHash: 'b7731c89a74773682ba9406d44fd324877f8bc6e757a0ea35b63693f2f28db98',
              pageTags: ['022d394f116210ac'],
              tailTokenCount: 2,
            },
          ],
        },
      },
      cutoffMs: 0,
      isApplied: true,
      isPublished: false,
      expiresAtMs: null,
    },
  ]);
});
