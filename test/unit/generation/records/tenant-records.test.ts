import { expect, it } from 'vitest';
import { runToCompletion } from '../../../../src/common/threads/time-slices.ts';
import { createNode, listNodes, parseNode } from '../../../../src/generation/records/record-graph.ts';
import { TenantRecords } from '../../../../src/generation/records/tenant-records.ts';
import { createMemoryRecordStore } from '../../../support/memory-record-store.ts';

const createTextNode = (text, children) => runToCompletion(createNode(text, children));

/** By default a tenant has capacity for two records from `put`. */
function openRecords(files = new Map(), { nowMs = 0, bytesPerTenant = 25_000 } = {}) {
  const records = new TenantRecords({
    now: () => nowMs,
    store: createMemoryRecordStore(files, () => {}),
    importFlatRecord: ({ text }) => createTextNode(text),
    bytesPerTenant,
  });
  const putRecord = (tenant, id, { expiresAtMs = 10, children } = {}) =>
    records.put(tenant, id, createTextNode(id.padEnd(10_000), children), expiresAtMs);
  const listStoredIds = (tenant, ids) => ids.filter((id) => records.get(tenant, id));
  return { records, files, putRecord, listStoredIds };
}

it("evicts a tenant's least recently used records, from the store too, and no other tenant's", async () => {
  const { records, files, putRecord, listStoredIds } = openRecords();
  await putRecord('quiet', 'a');
  for (const id of ['a', 'b']) await putRecord('busy', id);
  records.get('busy', 'a');
  await putRecord('busy', 'c');
  expect([listStoredIds('quiet', ['a', 'b']), listStoredIds('busy', ['a', 'b', 'c'])]).toEqual([['a'], ['a', 'c']]);
  expect(files.size).toBe(3);
});

it('keeps the nodes of an evicted record that another refers to', async () => {
  const { records, files, putRecord } = openRecords();
  await putRecord('ann', 'a');
  const children = [records.get('ann', 'a')];
  await putRecord('ann', 'b');
  await putRecord('ann', 'c', { children });
  const reopened = openRecords(files);
  expect(reopened.listStoredIds('ann', ['a', 'b', 'c'])).toEqual(['c']);
  expect(listNodes(reopened.records.get('ann', 'c')).map((node) => parseNode(node).trim())).toEqual(['c', 'a']);
});

it('rejects a record that is larger than the limit, and evicts nothing for it', async () => {
  const { putRecord, listStoredIds } = openRecords();
  await putRecord('ann', 'a');
  const children = [createTextNode('x'.repeat(20_000))];
  await expect(putRecord('ann', 'b', { children })).rejects.toMatchObject({ code: 'invalid_request', field: 'store' });
  expect(listStoredIds('ann', ['a', 'b'])).toEqual(['a']);
});

it('loads what was stored, and deletes the records that have expired', async () => {
  const { files, putRecord } = openRecords();
  await putRecord('ann', 'short', { expiresAtMs: 5 });
  await putRecord('ann', 'long');
  const { records, listStoredIds } = openRecords(files, { nowMs: 5 });
  await records.sweep();
  expect([listStoredIds('ann', ['short', 'long']), [...files.keys()]]).toEqual([['long'], ['["ann","long"]']]);
});

it('drops a record whose descendant was in a lost file, instead of serving part of it', async () => {
  const { records, files, putRecord } = openRecords(new Map(), { bytesPerTenant: Infinity });
  for (const id of ['a', 'other']) await putRecord('ann', id);
  await putRecord('ann', 'b', { children: [records.get('ann', 'a')] });
  await putRecord('ann', 'c', { children: [records.get('ann', 'b')] });
  files.delete('["ann","a"]');
  const reopened = openRecords(files);
  await reopened.records.sweep();
  expect([reopened.listStoredIds('ann', ['a', 'b', 'c', 'other']), files.size]).toEqual([['other'], 1]);
});

it('opens every flat record even beyond the limit, and then evicts them gradually', async () => {
  const ids = [...'abcdef'];
  const createFlatRecord = (id) => JSON.stringify({ tenant: 'ann', id, expiresAtMs: 10, text: id.padEnd(10_000) });
  const { putRecord, listStoredIds } = openRecords(new Map(ids.map((id) => [`["ann","${id}"]`, createFlatRecord(id)])));
  expect(listStoredIds('ann', ids)).toEqual(ids);
  await putRecord('ann', 'g');
  expect(listStoredIds('ann', ids)).toEqual(ids.slice(2));
});

it('stores, loads and deletes a path of 30,000 nodes without overflowing the stack', async () => {
  const { records, files } = openRecords(new Map(), { bytesPerTenant: Infinity });
  let root = createTextNode('first');
  for (let length = 1; length < 30_000; length++) root = createTextNode(null, [root]);
  await records.put('ann', 'a', root, 10);
  const reopened = openRecords(files).records;
  expect(listNodes(reopened.get('ann', 'a')).length).toBe(30_000);
  expect([await reopened.delete('ann', 'a'), files.size]).toEqual([true, 0]);
});
