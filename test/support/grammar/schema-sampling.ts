import { Ajv2020 } from 'ajv/dist/2020.js';
import { compileGrammar, createMaskBuilder } from '../../../src/engine/structured-output/compile-grammar.ts';
import { createGrammarSource } from '../../../src/engine/structured-output/grammar-source.ts';
import { addFormats } from '../../../src/engine/structured-output/string-formats.ts';

/** In addition to one token for each byte: tokens that span JSON's boundaries, characters and parts of characters. */
const LONG_TOKENS = [
  ...String.raw`{" ": ", "} "] "," ":" "a" a" "b ab abc aa", }, ], ]} 10 00 1, .5 e- -1 true null \n \" \u \ud83d \ude00 é я 😀 中文`.split(
    ' ',
  ),
  ...[' "', '": ', '", "', ', ', '\n  ', '"a", "a"', '1, 1'],
].map((text) => Buffer.from(text));
export const TOKENS = [
  ...Array.from({ length: 256 }, (_, byte) => Buffer.of(byte)),
  ...LONG_TOKENS,
  Buffer.of(0xf0, 0x9f),
  Buffer.of(0xa9, 0x22),
];
export const STOP_TOKEN = TOKENS.length;
const MAX_OUTPUT_TOKENS = 400;
const CLOSING_TOKENS = [STOP_TOKEN, ...Buffer.from('"]},')];

let offset = 0;
const maskBuilder = createMaskBuilder({
  size: STOP_TOKEN + 1,
  bytes: Buffer.concat(TOKENS),
  offsets: Uint32Array.from([0, ...TOKENS.map(({ length }) => (offset += length)), offset]),
  nonTextTokenIds: new Set([STOP_TOKEN]),
  stopTokenIds: [STOP_TOKEN],
});

export const compileSpec = (spec, tenant) => compileGrammar(maskBuilder, createGrammarSource(spec), tenant);
export const compileSchema = (schema, tenant) =>
  compileSpec({ reasoning: 'closed', json: { schema, field: 'format', strict: true } }, tenant);
export const compileValidator = (schema) =>
  addFormats(new Ajv2020({ strict: false, logger: false, meta: false, validateSchema: false })).compile(schema);

export function acceptsText(grammar, text) {
  const matcher = grammar.createMatcher();
  return matcher.acceptText(text) && matcher.acceptToken(STOP_TOKEN);
}

export function listAllowedTokens(matcher) {
  const mask = matcher.computeMask();
  const tokens = [];
  for (let token = 0; token <= STOP_TOKEN; token++) if ((mask[token >>> 5] >>> (token & 31)) & 1) tokens.push(token);
  return tokens;
}

/**
 * Samples seeded token lists under the masks. It favors tokens that close a value, and drops a list that reaches
 * `MAX_OUTPUT_TOKENS`. Throws if no token is allowed.
 */
export function sampleTokenLists(grammar, sampleCount) {
  let state = 1;
  function nextInteger(bound) {
    state = (state * 48_271) % 2_147_483_647;
    return state % bound;
  }
  return Array.from({ length: sampleCount }).flatMap(() => {
    const matcher = grammar.createMatcher();
    for (const tokens = []; tokens.length < MAX_OUTPUT_TOKENS;) {
      const allowed = listAllowedTokens(matcher);
      const closing = CLOSING_TOKENS.filter((token) => allowed.includes(token));
      const candidates = closing.length > 0 && nextInteger(3) === 0 ? closing : allowed;
      const token = candidates[nextInteger(candidates.length)];
      if (token === undefined || !matcher.acceptToken(token)) {
        throw new Error(`No token is accepted after ${Buffer.concat(tokens.map((id) => TOKENS[id]))}`);
      }
      if (token === STOP_TOKEN) return [tokens];
      tokens.push(token);
    }
    return [];
  });
}

export function sampleOutputs(grammar, sampleCount) {
  const decoder = new TextDecoder('utf-8', { fatal: true });
  return sampleTokenLists(grammar, sampleCount).map((tokens) =>
    decoder.decode(Buffer.concat(tokens.map((id) => TOKENS[id]))),
  );
}
