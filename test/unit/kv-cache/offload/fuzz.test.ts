import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { encodeEntry, HEADER_BYTES, IO_BLOCK_BYTES } from '../../../../src/common/storage/entry.ts';
import { FileRecordStore } from '../../../../src/common/storage/record-store.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { createPrompt } from '../../../support/engine/harness.ts';
import { corruptEntry } from '../../../support/tiers/corrupt-entry.ts';
import { createMemoryTier, createTieredHarness } from '../../../support/tiers/tiered-harness.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

/** Payloads that another program might have written with a valid checksum. */
const MALFORMED_PAYLOADS = [
  '',
  'null',
  '{}',
  '[null]',
  '[{"tokens":"abc"}]',
  '[{"tokens":[0.5]}]',
  '[[',
  '{"id":1,"value":null}',
];

function createEntry(key, payload) {
  const buffer = Buffer.alloc(IO_BLOCK_BYTES);
  return encodeEntry(key, buffer, buffer.write(payload, HEADER_BYTES));
}

test('corrupt pages and child lists never change the output', async () => {
  const prompt = createPrompt(1, 60);
  const tier = createMemoryTier();
  await createTieredHarness([tier]).generate(prompt);
  const originals = new Map([...tier.index].map(([key, bytes]) => [key, bytes.slice()]));
  const harness = createTieredHarness([tier]);
  const hits = new Set();
  for (let seed = 0; seed < 120; seed++) {
    const random = createSeededRandom(seed);
    await harness.runUntilSettled(harness.engine.resetCache());
    for (const [key, bytes] of originals) {
      const other = random.pick([...originals.values()]);
      const faults = [corruptEntry(bytes, random), other, createEntry(key, random.pick(MALFORMED_PAYLOADS))];
      await tier.write(key, random.isOneIn(4) ? random.pick(faults) : bytes);
    }
    hits.add((await harness.generate(prompt.slice(0, 50 + random.nextInt(11)), { maxTokens: 2 })).cachedTokens);
  }
  expect([...hits]).toEqual(expect.arrayContaining([0, 16, 32, 48, 59]));
});

test('a corrupt record is deleted and counted, and the other records load unchanged', async () => {
  const directory = createTempDirectory();
  const records = new Map(['a', '../b', 'ç\n'].map((id) => [id, { expiresAtMs: null, text: `${id} \ud800 😀` }]));
  const writer = new FileRecordStore(directory, { synced: false });
  for (const [id, record] of records) await writer.put(id, record);
  const originals = new Map(readdirSync(directory).map((name) => [name, readFileSync(join(directory, name))]));
  for (let seed = 0; seed < 300; seed++) {
    const random = createSeededRandom(seed);
    const [name, bytes] = random.pick([...originals]);
    const other = [...originals.values()].find((entry) => entry !== bytes);
    const faults = [
      corruptEntry(bytes, random),
      corruptEntry(bytes, random),
      other,
      createEntry(name, random.pick(MALFORMED_PAYLOADS)),
    ];
    writeFileSync(join(directory, name), random.pick(faults));
    const store = new FileRecordStore(directory);
    const loaded = store.load();
    expect([loaded.size, store.failureCount, readdirSync(directory).length], `seed ${seed}`).toEqual([2, 1, 2]);
    for (const [id, record] of loaded) expect(record).toEqual(records.get(id));
    writeFileSync(join(directory, name), bytes);
  }
  expect([...new FileRecordStore(directory).load()]).toEqual([...records]);
});
