import { Tokenizer as LibraryTokenizer } from '@huggingface/tokenizers';
import * as fc from 'fast-check';
import { describe, expect, test, vi } from 'vitest';
import { runToCompletion } from '../../../src/common/threads/time-slices.ts';
import { BpeTokenizer } from '../../../src/tokenizer/encoding/bpe-tokenizer.ts';
import { sortLongCombiningRuns } from '../../../src/tokenizer/encoding/combining-marks.ts';
import { mergeLongWord } from '../../../src/tokenizer/encoding/long-word.ts';
import { EncodingCache } from '../../../src/tokenizer/encoding-cache.ts';
import {
  createChat,
  createTestEncoder,
  createUserMessage,
  FAMILIES,
  readFixture,
} from '../../support/tokenizer/fixtures.ts';

const ATOMS = [
  ...'  \n\r\t\u00a0\u0085\ufeffaeZ17²,.;:"\'!=-<>▁é\u0301\u0323\u1100\u1161你好、。😀\x04',
  ...['the', ' the', "'s", '  ', '\n\n', '<b>', '</b>', '123', 'cache'],
];
const createTextArbitrary = (minLength, maxLength, atoms = ATOMS) =>
  fc.string({ unit: fc.constantFrom(...atoms), minLength, maxLength, size: 'max' });
const assertProperty = (numRuns, ...rest) => fc.assert(fc.property(...rest), { seed: 7, numRuns });
const DOCUMENT = Array.from({ length: 4000 }, (_, line) => `Line ${line} of the report.`).join('\n');

/** Returns a function that runs `action` and returns the number of characters that `tokenizer` encoded. */
function createEncodeCounter(tokenizer) {
  const spy = vi.spyOn(tokenizer, 'encode');
  return (action) => {
    spy.mockClear();
    action();
    return spy.mock.calls.reduce((total, [text]) => total + text.length, 0);
  };
}

describe.each(FAMILIES)('%s', (family) => {
  const { tokenizer, encodeText, encodeChat } = createTestEncoder(family);
  const encodeUnsplit = (input, position = 'first') => [...runToCompletion(tokenizer.encode(input, position))];

  test('splitting at any boundary from findNextBoundary leaves the tokens unchanged', async () => {
    let boundaryCount = 0;
    await assertProperty(300, createTextArbitrary(2, 24), (input) => {
      const findBoundary = (start) => tokenizer.findNextBoundary(input, start, input.length);
      for (
        let boundary = findBoundary(1);
        boundary < input.length;
        boundary = findBoundary(boundary + 1), boundaryCount++
      ) {
        const concatenated = [
          ...encodeUnsplit(input.slice(0, boundary)),
          ...encodeUnsplit(input.slice(boundary), 'continued'),
        ];
        expect(concatenated.join()).toBe(encodeUnsplit(input).join());
      }
    });
    expect(boundaryCount).toBeGreaterThan(200);
  });

  test('a cached document with a new suffix encodes the same as the unsplit text', async () => {
    await assertProperty(
      8,
      createTextArbitrary(1500, 2500),
      fc.array(createTextArbitrary(0, 20), { minLength: 3, maxLength: 3 }),
      (document, suffixes) => {
        for (const suffix of suffixes) expect(encodeText(document + suffix)).toEqual(encodeUnsplit(document + suffix));
      },
    );
  });

  test('a changed suffix of a long message re-encodes only its last chunk', () => {
    const countEncodedCharacters = createEncodeCounter(tokenizer);
    expect(
      countEncodedCharacters(() => encodeChat(createChat(createUserMessage(`${DOCUMENT} Why?`)))),
    ).toBeGreaterThanOrEqual(DOCUMENT.length);
    expect(countEncodedCharacters(() => encodeChat(createChat(createUserMessage(`${DOCUMENT} When?`))))).toBeLessThan(
      1200,
    );
  });

  test('mergeLongWord equals BPE on the entire word', async () => {
    const { model } = new LibraryTokenizer(readFixture(family, 'tokenizer.json'), {});
    const atoms = ['a', 'aaaa', 'the', 'h', 'e', '=-', '-', 'Ġ', 'ĠĠĠĠĠ', '▁▁▁'];
    const vocabularyAtoms = atoms.filter((atom) => model.tokens_to_ids.has(atom[0]));
    await assertProperty(30, createTextArbitrary(200, 900, vocabularyAtoms), (word) => {
      expect(runToCompletion(mergeLongWord(word, model, (block) => block))).toEqual(model.bpe(word));
    });
  });

  test('a long word with out-of-vocabulary characters encodes as the library does', () => {
    const library = new LibraryTokenizer(readFixture(family, 'tokenizer.json'), {});
    const word = ['Ġ', '龘', '🦩', ''].map((rare) => 'a'.repeat(3000) + rare).join('');
    expect(encodeUnsplit(word)).toEqual(library.encode(word, { add_special_tokens: false }).ids);
  });
});

test('no boundary falls inside an added token that is ordinary text', () => {
  const json = { ...readFixture('llama3', 'tokenizer.json'), added_tokens: [{ id: 900, content: 'New York' }] };
  const text = 'New York is big';
  expect(new BpeTokenizer({ json, config: {} }).findNextBoundary(text, 1, text.length)).toBe('New York is'.length);
});

test('an appended message is the only text that is encoded', () => {
  const { tokenizer, encodeChat } = createTestEncoder('qwen3');
  const turns = DOCUMENT.split('\n', 200).map(createUserMessage);
  encodeChat(createChat(...turns));
  expect(createEncodeCounter(tokenizer)(() => encodeChat(createChat(...turns, createUserMessage('Why?'))))).toBe(
    'user\nWhy?'.length,
  );
});

test('encodings are cached per scope until clearCache', () => {
  const { encoder, tokenizer, encodeText } = createTestEncoder('llama3');
  const countEncodedCharacters = createEncodeCounter(tokenizer);
  const countEncodedInScope = (scope) => countEncodedCharacters(() => encodeText(DOCUMENT, scope));
  expect(['a', 'a', 'b'].map(countEncodedInScope)).toEqual([DOCUMENT.length, 0, DOCUMENT.length]);
  encoder.clearCache();
  expect(countEncodedInScope('a')).toBe(DOCUMENT.length);
});

test("the library's word cache is cleared when the scope changes", () => {
  const { tokenizer, encodeText } = createTestEncoder('llama3');
  encodeText(DOCUMENT, 'a');
  expect(tokenizer.model.cache.cache.size).toBeGreaterThan(1);
  encodeText('zqxj', 'b');
  expect([...tokenizer.model.cache.cache.keys()]).toEqual(['zqxj']);
});

test('a full cache evicts the least recently used encodings', () => {
  const { tokenizer, encodeText } = createTestEncoder('llama3', { cache: new EncodingCache(20_000) });
  const countEncodedCharacters = createEncodeCounter(tokenizer);
  encodeText('old');
  encodeText(DOCUMENT);
  encodeText('new');
  expect([countEncodedCharacters(() => encodeText('new')), countEncodedCharacters(() => encodeText('old'))]).toEqual([
    0, 3,
  ]);
});

test('sorting long runs of combining marks does not change their normal form', async () => {
  const marks = [...'\u0301\u0308\u0323\u0334\u0344\u0345\u05b0\u0f73\u093e\u{1d165}'];
  await assertProperty(100, fc.constantFrom('', 'a', 'ǖ', 'ᾷ'), createTextArbitrary(64, 200, marks), (base, run) => {
    expect(runToCompletion(sortLongCombiningRuns(base + run)).normalize()).toBe((base + run).normalize());
  });
});
