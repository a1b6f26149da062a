import { expect, test } from 'vitest';
import { findMissedTokens } from '../../../../src/observability/explain/divergence.ts';

test('prompts that differ in whitespace are compared over a bounded length of text', () => {
  const tokenTexts = [' ', '\t'].map((space) => `word${space}`.repeat(20));
  let decodedLength = 0;
  function decode(tokens) {
    const text = Array.from(tokens, (token) => tokenTexts[token]).join('');
    decodedLength += text.length;
    return text;
  }
  const [current, earlier] = [0, 1].map((token) => ({ tokens: new Int32Array(250_000).fill(token) }));
  const miss = findMissedTokens({ ...current, reusedTokens: 0 }, earlier, decode);
  expect(miss.divergence.cause).toBe('whitespace');
  expect(miss.lostTokens).toBeGreaterThan(10_000);
  expect(decodedLength).toBeLessThan(5_000_000);
});
