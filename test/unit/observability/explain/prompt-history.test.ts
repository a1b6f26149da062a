import * as fc from 'fast-check';
import { expect, it } from 'vitest';
import { createContentGenerator } from '../../../../bench/support/chat-content.ts';
import { getCommonPrefixLength } from '../../../../src/common/radix.ts';
import { ExplanationStore, MAX_STORED_EXPLANATIONS } from '../../../../src/observability/explain/explanation-store.ts';
import { countMatchedTokens, findMatchingBlocks } from '../../../../src/observability/explain/matching-blocks.ts';
import { PromptHistory } from '../../../../src/observability/explain/prompt-history.ts';

const { sampleInteger } = createContentGenerator(9);
const createRandomTokens = (length) => Int32Array.from({ length }, () => sampleInteger(50_000));
const prompts = fc.array(
  fc.record({
    scope: fc.constantFrom('a', 'b'),
    tokens: fc.int32Array({ min: 0, max: 2, minLength: 1 }),
    leased: fc.nat(10),
  }),
  { maxLength: 40, size: 'max' },
);

function insertPrompt(history, { scope = '', tokens, leased = 0 }, atMs = 0) {
  const record = { scope, atMs };
  history.insert(record, tokens, history.matchPrefix(scope, tokens), 0, [
    { tokenCount: Math.min(leased, tokens.length), ttlMs: 1 },
  ]);
  return record;
}

it('matches the longest prefix of an earlier prompt in the scope, and returns each stored prompt', async () => {
  const property = fc.property(prompts, (promptList) => {
    const history = new PromptHistory(Infinity);
    const records = promptList.map((prompt, index) => {
      const earlier = promptList.slice(0, index).filter(({ scope }) => scope === prompt.scope);
      const expectedLength = Math.max(0, ...earlier.map(({ tokens }) => getCommonPrefixLength(tokens, prompt.tokens)));
      expect(history.matchPrefix(prompt.scope, prompt.tokens).tokenCount).toBe(expectedLength);
      return insertPrompt(history, prompt);
    });
    expect(records.map((record) => history.getTokens(record))).toEqual(promptList.map(({ tokens }) => tokens));
  });
  await fc.assert(property, { seed: 1, numRuns: 50 });
});

it('stays within maxTokens, returns only valid prefixes, and expires to empty', async () => {
  const property = fc.property(prompts, fc.integer({ min: 1, max: 2000 }), (promptList, limit) => {
    const history = new PromptHistory(limit);
    const records = promptList.map((prompt, atMs) => insertPrompt(history, prompt, atMs));
    expect(history.size).toBeLessThanOrEqual(limit);
    for (const [index, record] of records.entries()) {
      const retained = history.getTokens(record);
      expect(retained).toEqual(promptList[index].tokens.slice(0, retained.length));
    }
    history.expire(promptList.length);
    expect([history.size, history.getLatestRecord('a')]).toEqual([0, undefined]);
  });
  await fc.assert(property, { seed: 2, numRuns: 100 });
});

it('stores a shared prefix once, and finds text at another position', () => {
  const history = new PromptHistory(30_000);
  const [prefix, document] = [createRandomTokens(10_000), createRandomTokens(300)];
  const first = insertPrompt(history, { tokens: Int32Array.of(...prefix, ...document) });
  for (let count = 0; count < 20; count++)
    insertPrompt(history, { tokens: Int32Array.of(...prefix, ...createRandomTokens(100)) });
  expect(history.findMostSimilar('', Int32Array.of(1, 2, 3, ...document))).toBe(first);
  expect(history.findMostSimilar('another scope', document)).toBeUndefined();
});

it('findMatchingBlocks finds moved and repetitive blocks, with no false matches', () => {
  const [a, b, c] = [createRandomTokens(100), createRandomTokens(200), new Int32Array(300).fill(7)];
  const [current, earlier] = [
    Int32Array.of(...c, ...createRandomTokens(50), ...a, ...b),
    Int32Array.of(...b, ...a, ...c),
  ];
  const blocks = findMatchingBlocks(current, earlier);
  expect(countMatchedTokens(blocks)).toBe(600);
  for (const { currentStart, previousStart, length } of blocks)
    expect(current.slice(currentStart, currentStart + length)).toEqual(
      earlier.slice(previousStart, previousStart + length),
    );
});

it('ExplanationStore keeps only the latest MAX_STORED_EXPLANATIONS records', () => {
  const store = new ExplanationStore(String, 100);
  for (let id = 0; id <= MAX_STORED_EXPLANATIONS; id++) store.addRecord({ promptRecord: { id } });
  expect([store.getRecord(0), store.getRecord(1)]).toEqual([undefined, { promptRecord: { id: 1 } }]);
});
