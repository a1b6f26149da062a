import { setImmediate } from 'node:timers/promises';
import { serializeJson } from '../../src/common/json/json-chunks.ts';

/** A `RecordStore` backed by a Map of JSON strings. `beforeWrite` can delay a write, or throw to fail it. */
export function createMemoryRecordStore(files = new Map(), beforeWrite = setImmediate) {
  return {
    files,
    load: () => new Map(Array.from(files, ([key, text]) => [key, JSON.parse(text)])),
    async put(key, value) {
      await beforeWrite();
      files.set(key, [...serializeJson(value)].join(''));
    },
    async delete(key) {
      await beforeWrite();
      files.delete(key);
    },
  };
}
