import { readdirSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { afterEach, expect, test, vi } from 'vitest';
import { FileRecordStore } from '../../../../src/common/storage/record-store.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

const createRecord = (text) => ({ expiresAtMs: null, text });
const STORAGE_FAILED = { code: 'storage_failed', message: expect.stringContaining('ENOSPC') };

async function failNextCall(methodName) {
  await using file = await open(import.meta.filename);
  const error = Object.assign(new Error('No space left on device'), { code: 'ENOSPC' });
  vi.spyOn(Object.getPrototypeOf(file), methodName).mockRejectedValueOnce(error);
}

afterEach(() => vi.restoreAllMocks());

test.each([
  ['create', 'writeFile'],
  ['create', 'datasync'],
  ['create', 'sync'],
  ['replace', 'writeFile'],
  ['replace', 'datasync'],
  ['replace', 'sync'],
  ['delete', 'sync'],
])('a %s that fails in %s rejects and leaves the directory unchanged', async (operation, methodName) => {
  const directory = createTempDirectory();
  const store = new FileRecordStore(directory);
  await store.put('existing', createRecord('old'));
  await failNextCall(methodName);
  const id = operation === 'create' ? 'new' : 'existing';
  const change = operation === 'delete' ? store.delete(id) : store.put(id, createRecord('new'));
  await expect(change).rejects.toMatchObject(STORAGE_FAILED);
  expect([store.failureCount, readdirSync(directory).length]).toEqual([1, 1]);
  expect([...store.load()]).toEqual([['existing', createRecord('old')]]);
});

test('a failed change fails neither the next change to the same id nor flush', async () => {
  const store = new FileRecordStore(createTempDirectory());
  await failNextCall('datasync');
  const changes = [store.put('a', createRecord('first')), store.put('a', createRecord('second')), store.flush()];
  const statuses = (await Promise.allSettled(changes)).map(({ status }) => status);
  expect(statuses).toEqual(['rejected', 'fulfilled', 'fulfilled']);
  expect([...store.load()]).toEqual([['a', createRecord('second')]]);
});
