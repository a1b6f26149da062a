import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { parseOrderedJson } from '../../../../src/common/json/ordered-json.ts';
import { parseIfUnparsed, toUnparsedJson } from '../../../../src/common/json/unparsed-json.ts';
import { deserializeBatches, serializeBatches } from '../../../../src/common/threads/batched-clone.ts';
import { runToCompletion } from '../../../../src/common/threads/time-slices.ts';
import { computeFingerprint } from '../../../../src/generation/response-cache/request-fingerprint.ts';

const PROPERTY_OPTIONS = { seed: 1, numRuns: 300 };
const cloneInBatches = (value) => runToCompletion(deserializeBatches(runToCompletion(serializeBatches(value))));
const getFingerprint = (value) => runToCompletion(computeFingerprint(value));

test('a clone in batches equals the structured clone', async () => {
  const options = { withMap: true, withBigInt: true, withBoxedValues: true, withTypedArray: true, withDate: true };
  const property = fc.property(fc.anything(options), (value) => {
    expect(cloneInBatches(value)).toEqual(structuredClone(value));
  });
  await fc.assert(property, PROPERTY_OPTIONS);
});

test('a __proto__ key stays an own property', () => {
  const clone = cloneInBatches(JSON.parse('{"__proto__":{"a":1}}'));
  expect(Object.entries(clone)).toEqual([['__proto__', { a: 1 }]]);
  expect(clone.a).toBeUndefined();
});

test.each([
  ['one long array', [Array(50_000).fill(1)]],
  ['many short arrays', Array.from({ length: 500 }, () => Array(100).fill(1))],
  ['a large Map', new Map(Array.from({ length: 25_000 }, (_, index) => [index, 1]))],
  ['long strings', Array(12).fill('a'.repeat(2 ** 20))],
])('cloning and fingerprinting %s yields at regular intervals', (_name, value) => {
  const batches = runToCompletion(serializeBatches(value));
  expect(batches.length).toBeGreaterThan(10);
  expect([...deserializeBatches(batches)]).toHaveLength(batches.length);
  expect([...computeFingerprint(value)].length).toBeGreaterThan(10);
  expect(getFingerprint(runToCompletion(deserializeBatches(batches)))).toBe(getFingerprint(value));
});

test('values that render differently have different fingerprints', () => {
  const longText = 'a'.repeat(100_000);
  const values = [
    ...[1, Object(1), '1', toUnparsedJson(1), 1n, [1], Int32Array.of(1), Int32Array.of(2), Object(0), Object(-0)],
    ...[null, Infinity, -Infinity, [[], 1], [[1]], { a: 1 }, new Map([['a', 1]]), ['a', 1]],
    ...[`${longText}\ud800`, `${longText}\ud801`, [`${longText}b`, longText], [longText, `b${longText}`]],
  ];
  expect(new Set(values.map(getFingerprint)).size).toBe(values.length);
});

test('unparsed JSON parses to the ordered JSON that it was serialized from', async () => {
  const edgeCaseJson = '{"10":[1.0,-0.0,1e21,1e999,-1e999,12345678901234567890,1.5e-7],"2":"\\ud800","__proto__":{}}';
  const property = fc.property(fc.json(), (text) => {
    const value = parseOrderedJson(text);
    const restored = parseIfUnparsed(toUnparsedJson(value));
    expect(getFingerprint(restored)).toBe(getFingerprint(value));
  });
  await fc.assert(property, { ...PROPERTY_OPTIONS, examples: [[edgeCaseJson]] });
});
