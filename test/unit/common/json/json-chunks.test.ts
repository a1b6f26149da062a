import { expect, test } from 'vitest';
import { mapLazily, serializeJson } from '../../../../src/common/json/json-chunks.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';

const joinChunks = (value) => Buffer.concat(Array.from(serializeJson(value), (chunk) => Buffer.from(chunk))).toString();

function createValue(random, depth) {
  const createMembers = () => Array.from({ length: random.nextInt(5) }, () => createValue(random, depth + 1));
  const leaves = [
    () => random.pick([null, undefined, true, -1.5, Number.NaN, '', '\ud800', new Date(0)]),
    () => 'a'.repeat(random.nextInt(3)) + random.pick(['😀', '"\n\u0000', 'é']).repeat(random.nextInt(50_000)),
    () => Array.from({ length: random.nextInt(6000) }, (_, index) => (index % 7 ? index : undefined)),
  ];
  const containers = [createMembers, () => Object.fromEntries(createMembers().map((item, key) => [`"${key}`, item]))];
  return random.pick(depth < 3 ? [...leaves, ...containers, ...containers] : leaves)();
}

test('the chunks join to what JSON.stringify returns', () => {
  for (let seed = 0; seed < 60; seed++) {
    const value = [createValue(createSeededRandom(seed), 0)];
    expect(joinChunks(value) === JSON.stringify(value), `seed ${seed}`).toBe(true);
  }
});

test('JSON text is inserted as it is, and a typed array is an array', () => {
  const value = { a: Buffer.from('{"é":1.0}'), b: [Object('2.0'), Int32Array.of(3, 4)] };
  expect(joinChunks(value)).toBe('{"a":{"é":1.0},"b":[2.0,[3,4]]}');
  const integers = Int32Array.from({ length: 20_000 }, (_, index) => index - 5);
  expect(joinChunks([integers, new Int32Array(0)]) === JSON.stringify([[...integers], []])).toBe(true);
});

test('a lazy array computes only the items of the chunks that have been read', () => {
  let computedCount = 0;
  const value = mapLazily(Array(1000).fill('x'.repeat(1000)), (text) => ({ text, index: computedCount++ }));
  expect(serializeJson(value).next().value.length).toBeLessThan(70_000);
  expect(computedCount).toBeLessThan(70);
  expect(JSON.parse(joinChunks(value))).toHaveLength(1000);
});
