import { expect, it } from 'vitest';
import { compileGrammar, createMaskBuilder } from '../../../../src/engine/structured-output/compile-grammar.ts';
import { createGrammarSource } from '../../../../src/engine/structured-output/grammar-source.ts';

const TOKEN_TEXTS = ['a","a"', 'b","a"', '","a"'];

function listAllowedTexts(schema, prefix) {
  let offset = 0;
  const maskBuilder = createMaskBuilder({
    size: TOKEN_TEXTS.length,
    bytes: Buffer.from(TOKEN_TEXTS.join('')),
    offsets: Uint32Array.from([0, ...TOKEN_TEXTS.map(({ length }) => (offset += length))]),
    nonTextTokenIds: new Set(),
    stopTokenIds: [],
  });
  const source = createGrammarSource({ reasoning: 'closed', json: { schema, field: 'format', strict: true } });
  const matcher = compileGrammar(maskBuilder, source).createMatcher();
  matcher.acceptText(prefix);
  const [word] = matcher.computeMask();
  return TOKEN_TEXTS.filter((_, token) => (word >>> token) & 1);
}

it('distinguishes tokens that differ only before a closing quote, if the value of the string matters', () => {
  const schema = { type: 'array', items: { type: 'string' } };
  expect(listAllowedTexts(schema, '["')).toEqual(TOKEN_TEXTS);
  expect(listAllowedTexts({ ...schema, uniqueItems: true }, '["')).toEqual(['b","a"', '","a"']);
  expect(listAllowedTexts({ ...schema, uniqueItems: true }, '["a')).toEqual(['a","a"', 'b","a"']);
});
