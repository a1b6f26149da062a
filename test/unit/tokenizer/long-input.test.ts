import { BPE, Tokenizer as LibraryTokenizer } from '@huggingface/tokenizers';
import { afterEach, describe, expect, test, vi } from 'vitest';
import { runToCompletion } from '../../../src/common/threads/time-slices.ts';
import { BpeTokenizer } from '../../../src/tokenizer/encoding/bpe-tokenizer.ts';
import { sortLongCombiningRuns } from '../../../src/tokenizer/encoding/combining-marks.ts';
import { createTestEncoder, readFixture } from '../../support/tokenizer/fixtures.ts';

const LENGTH = 40_000;

afterEach(() => vi.restoreAllMocks());

describe.each(['smollm2', 'qwen3', 'mistral'])('%s', (family) => {
  test.each(['a', ' ', '7', '\u0301\u0323'])('merges a run of %j in short steps, with linear total work', (unit) => {
    const { bpe } = BPE.prototype;
    const workByStep = [0];
    vi.spyOn(BPE.prototype, 'bpe').mockImplementation(function (word) {
      workByStep[workByStep.length - 1] += word.length;
      return bpe.call(this, word);
    });
    const encodeRequest = { kind: 'text', text: ''.padEnd(LENGTH, unit), addSpecialTokens: false, scopeKey: '' };
    for (const _ of createTestEncoder(family).encoder.encode(encodeRequest)) workByStep.push(0);
    const totalWork = workByStep.reduce((total, work) => total + work);
    expect(totalWork).toBeGreaterThan(0);
    expect(totalWork).toBeLessThan(6 * LENGTH);
    expect(Math.max(...workByStep)).toBeLessThan(LENGTH / 10);
  });
});

test('a long word with an out-of-vocabulary character falls back to its bytes', () => {
  const json = readFixture('gemma3', 'tokenizer.json');
  Object.assign(json.model.vocab, { '😀': 5000, '😀😀': 5001 });
  json.model.merges.push(['😀', '😀']);
  // The two share a high surrogate, so code units alone do not show that no merge joins them.
  const text = `${'😀'.repeat(301)}😁`.repeat(2);
  const { ids } = new LibraryTokenizer(json, {}).encode(text, { add_special_tokens: false });
  expect([...runToCompletion(new BpeTokenizer({ json, config: {} }).encode(text, 'first'))]).toEqual(ids);
});

test('a long run of combining marks is sorted into canonical order', () => {
  const ordered = runToCompletion(sortLongCombiningRuns('\u0301\u0323'.repeat(LENGTH)));
  expect(ordered === '\u0323'.repeat(LENGTH) + '\u0301'.repeat(LENGTH)).toBe(true);
});

test.each([
  ['far beyond maxModelLength', 'word 1, '.repeat(200_000), 'maximum context length is 100 tokens'],
  ['of megabytes with no word break', 'a'.repeat(3_000_000), 'no word break'],
])('a prompt %s is rejected before it is fully encoded', (_name, prompt, message) => {
  expect(() => createTestEncoder('smollm2', { maxModelLength: 100 }).encodeText(prompt)).toThrow(
    expect.objectContaining({ code: 'context_length_exceeded', message: expect.stringContaining(message) }),
  );
});
