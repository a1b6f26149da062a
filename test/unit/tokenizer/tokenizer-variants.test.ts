import { cpSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Tokenizer as LibraryTokenizer } from '@huggingface/tokenizers';
import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { runToCompletion } from '../../../src/common/threads/time-slices.ts';
import { BpeTokenizer } from '../../../src/tokenizer/encoding/bpe-tokenizer.ts';
import { PromptEncoder } from '../../../src/tokenizer/prompt-encoder.ts';
import { createTokenDecoder } from '../../../src/tokenizer/token-table.ts';
import { readTokenizerFiles } from '../../../src/tokenizer/tokenizer-files.ts';
import { createTempDirectory } from '../../support/tiny-models.ts';
import {
  createChat,
  createUserMessage,
  decodeAll,
  getFixturePath,
  readFixture,
} from '../../support/tokenizer/fixtures.ts';

const CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const PREFIX = String.raw`[^\r\n\p{L}\p{N}]?`;
const [UPPER, LOWER] = [String.raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`, String.raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`];
const WHITESPACE = String.raw`\s*[\r\n]+|\s+(?!\S)|\s+`;
const QWEN3_5_PATTERN = String.raw`${CONTRACTION}|${PREFIX}[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|${WHITESPACE}`;
const O200K_PATTERN = String.raw`${PREFIX}${UPPER}*${LOWER}+${CONTRACTION}?|${PREFIX}${UPPER}+${LOWER}*${CONTRACTION}?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|${WHITESPACE}`;

function createTokenizerJson(Regex, behavior, invert) {
  const json = readFixture('qwen3', 'tokenizer.json');
  Object.assign(json.pre_tokenizer.pretokenizers[0], { pattern: { Regex }, behavior, invert });
  return json;
}

test.each([
  ['Qwen3.5', createTokenizerJson(QWEN3_5_PATTERN, 'Isolated', false)],
  ['Phi-4-mini', createTokenizerJson(O200K_PATTERN, 'Removed', true)],
])(
  "text split at a boundary under %s's pre-tokenizer encodes as the library encodes all of it",
  async (_name, json) => {
    const tokenizer = new BpeTokenizer({ json, config: {} });
    const library = new LibraryTokenizer(json, {});
    const unit = fc.constantFrom(...' \n\raZ7,./"é\u0301你', 'the', ' the', "'s", 'Cache');
    let boundaryCount = 0;
    const property = fc.property(fc.string({ unit, minLength: 8, maxLength: 20 }), (text) => {
      const boundary = tokenizer.findNextBoundary(text, 1, text.length);
      boundaryCount += Number(boundary < text.length);
      const chunks = [text.slice(0, boundary), text.slice(boundary)];
      const tokens = chunks.flatMap((chunk) => [...runToCompletion(tokenizer.encode(chunk, 'continued'))]);
      expect(tokens).toEqual(library.encode(text).ids);
    });
    await fc.assert(property, { seed: 7, numRuns: 200 });
    expect(boundaryCount).toBeGreaterThan(100);
  },
);

/** Applies `changes` to a fixture as test/support/oracles/record_tokenizer_variants.py does. */
function readVariantFiles(family, changes) {
  const json = { ...readFixture(family, 'tokenizer.json'), ...changes.json };
  const { vocab } = Object.assign(json.model, changes.model);
  for (const { content, id } of json.added_tokens) vocab[content] = id;
  const addToVocabulary = (content) => (vocab[content] ??= Object.keys(vocab).length);
  for (const content of changes.vocabulary ?? []) addToVocabulary(content);
  for (const token of changes.addedTokens ?? [])
    json.added_tokens.push({ ...token, id: addToVocabulary(token.content) });
  const directory = createTempDirectory();
  let files = { 'tokenizer.json': json };
  if (changes.isSlow) {
    const addedIds = Object.fromEntries(json.added_tokens.map(({ content, id }) => [content, id]));
    files = { 'vocab.json': vocab, 'added_tokens.json': addedIds };
    const lines = ['#version: 0.2', ...json.model.merges.map((merge) => merge.join(' ')), ''];
    writeFileSync(join(directory, 'merges.txt'), lines.join('\r\n'));
  }
  for (const [name, value] of Object.entries({
    ...files,
    'tokenizer_config.json': { ...readFixture(family, 'tokenizer_config.json'), ...changes.config },
    'special_tokens_map.json': changes.specialTokens ?? {},
    'config.json': { model_type: changes.modelType ?? 'llama' },
  }))
    writeFileSync(join(directory, name), JSON.stringify(value));
  return readTokenizerFiles(directory);
}

const RECORDED = readFixture('variants.json');

test.each(RECORDED.variants)('$family with $name matches transformers, whole and in chunks', (variant) => {
  const encoder = new PromptEncoder(readVariantFiles(variant.family, variant.changes));
  const { tokenizer } = encoder;
  const encodeSegment = (text, position) => [...runToCompletion(tokenizer.encode(text, position))];
  for (const [index, text] of RECORDED.texts.entries()) {
    const { tokens } = runToCompletion(encoder.encode({ kind: 'text', text, addSpecialTokens: true, scopeKey: '' }));
    expect([...tokens], JSON.stringify(text)).toEqual(variant.tokens[index]);
    const decoder = createTokenDecoder(tokenizer.tokenTable, { skipSpecialTokens: true, atTextStart: true });
    expect(decodeAll(decoder, tokens)).toBe(variant.decoded[index]);
    const chunkTokens = [];
    for (let start = 0, end; start < text.length; start = end) {
      end = tokenizer.findNextBoundary(text, start + 1, text.length);
      chunkTokens.push(...encodeSegment(text.slice(start, end), start === 0 ? 'first' : 'continued'));
    }
    expect(chunkTokens, JSON.stringify(text)).toEqual(encodeSegment(text, 'first'));
  }
});

test("a template's normalized control token consumes the space before it, and a message's stays text", () => {
  const { family, changes, tokens } = RECORDED.variants.find(({ name }) => name === 'normalized special tokens');
  const files = readVariantFiles(family, changes);
  const encodeChat = (template, content) => {
    const encoder = new PromptEncoder({ ...files, templates: new Map([['default', template]]) });
    const chat = createChat(createUserMessage(content));
    return [...runToCompletion(encoder.encode({ kind: 'chat', chat, scopeKey: '' })).tokens];
  };
  const text = RECORDED.texts[1];
  expect(encodeChat(`{{ bos_token }}${text}`, '')).toEqual(tokens[1]);
  expect(encodeChat('{{ messages[0].content }}', text)).not.toContain(files.json.added_tokens.at(-1).id);
});

test("Phi-3's </s>, which is not special and strips whitespace, is a control token", () => {
  const json = readFixture('legacy', 'tokenizer.json');
  const token = Object.assign(
    json.added_tokens.find(({ content }) => content === '</s>'),
    { special: false, rstrip: true },
  );
  expect([...new BpeTokenizer({ json, config: {} }).controlTokenMatcher.split('a</s> b')]).toEqual(['a', token, 'b']);
});

test("reads a processor's chat_template.json if the tokenizer has no template", () => {
  const directory = createTempDirectory();
  cpSync(getFixturePath('qwen3', 'tokenizer.json'), join(directory, 'tokenizer.json'));
  writeFileSync(join(directory, 'chat_template.json'), JSON.stringify({ chat_template: 'Hello' }));
  expect(readTokenizerFiles(directory).templates.get('default')).toBe('Hello');
});
