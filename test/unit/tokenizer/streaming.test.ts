import * as fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { StopStringMatcher } from '../../../src/tokenizer/stop-string-matcher.ts';
import { createTokenDecoder, getTokenBytes } from '../../../src/tokenizer/token-table.ts';
import { createTestEncoder, decodeAll } from '../../support/tokenizer/fixtures.ts';

describe.each(['llama3', 'mistral'])('decoding with %s', (family) => {
  const { tokenizer, encodeText } = createTestEncoder(family);
  const { tokenTable } = tokenizer;
  const createDecoder = (options = {}) => createTokenDecoder(tokenTable, options);
  const allTokens = Array.from({ length: tokenTable.offsets.length - 1 }, (_, token) => token);

  test('a character split across byte tokens is emitted in one delta', () => {
    const findByteToken = (byte) => allTokens.find((token) => getTokenBytes(tokenTable, token).join() === String(byte));
    const stream = createDecoder();
    const deltas = [...Buffer.from('\ufeff雨👩‍👧')].map((byte) => stream.push(findByteToken(byte)));
    expect(deltas.filter(Boolean)).toEqual([...'\ufeff雨👩‍👧']);
  });

  test('streamed deltas concatenate to the decoded bytes, including invalid UTF-8 and unknown ids', async () => {
    const property = fc.property(fc.array(fc.nat(allTokens.length + 5), { size: 'medium' }), (tokens) => {
      const expected = Buffer.concat(tokens.map((token) => getTokenBytes(tokenTable, token))).toString();
      expect(decodeAll(createDecoder(), tokens)).toBe(expected);
    });
    await fc.assert(property, { seed: 3 });
  });

  test('spaces are not cleaned up, and special tokens are skipped only with skipSpecialTokens', () => {
    const eosText = tokenizer.namedTokens.get('eos_token');
    const tokens = encodeText(`x != y , isn 't .${eosText}`);
    expect(decodeAll(createDecoder({ atTextStart: true }), tokens)).toBe(`x != y , isn 't .${eosText}`);
    expect(decodeAll(createDecoder({ atTextStart: true, skipSpecialTokens: true }), tokens)).toBe("x != y , isn 't .");
  });
});

function streamChunks(stops, chunks) {
  const matcher = new StopStringMatcher(stops);
  const deltas = [];
  for (const chunk of chunks) {
    const { text, stop } = matcher.push(chunk);
    deltas.push(text);
    if (stop !== undefined) return { deltas, stop };
  }
  return { deltas: [...deltas, matcher.flush()] };
}

/** Reference implementation: the stop string that ends first, and the longest if several end together. */
function findFirstStop(stops, text) {
  for (let endIndex = 1; endIndex <= text.length; endIndex++) {
    const [stop] = stops.filter((stop) => text.endsWith(stop, endIndex)).sort((a, b) => b.length - a.length);
    if (stop) return { text: text.slice(0, endIndex - stop.length), stop };
  }
  return { text };
}

describe('StopStringMatcher', () => {
  test('stops at the same offset for any chunking, and emits no lone surrogate', async () => {
    const createTextArbitrary = (minLength, maxLength) =>
      fc.string({ unit: fc.constantFrom(...'ab😀😁'), minLength, maxLength, size: 'max' });
    const stopLists = fc.array(createTextArbitrary(1, 4), { maxLength: 3 });
    const property = fc.property(
      stopLists,
      createTextArbitrary(0, 20),
      fc.integer({ min: 1, max: 5 }),
      (stops, text, width) => {
        const { deltas, stop } = streamChunks(stops, text.match(new RegExp(`.{1,${width}}`, 'g')) ?? []);
        expect({ text: deltas.join(''), stop }).toEqual(findFirstStop(stops, text));
        expect(deltas.every((delta) => delta.isWellFormed())).toBe(true);
      },
    );
    await fc.assert(property, { seed: 5, numRuns: 1000 });
  });

  test('buffers only a prefix of a stop string', () => {
    expect(streamChunks(['END', ''], ['the E', 'N', 'E', 'x', 'EN']).deltas).toEqual([
      'the ',
      '',
      'EN',
      'Ex',
      '',
      'EN',
    ]);
  });

  test('replaces a lone surrogate with U+FFFD', () => {
    expect(streamChunks([], ['\ude00a', '\ud83d']).deltas).toEqual(['\ufffda', '', '\ufffd']);
  });
});
