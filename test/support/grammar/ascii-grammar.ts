import { createMatcherClient } from '../../../src/engine/structured-output/grammar-constraint.ts';
import { GrammarPool } from '../../../src/engine/structured-output/grammar-pool.ts';
import { createGrammarSource } from '../../../src/engine/structured-output/grammar-source.ts';
import { afterEachFile } from '../file-hooks.ts';

/** Each ASCII character is a token. */
const STOP_TOKEN = 128;
const ids = Array.from({ length: STOP_TOKEN + 1 }, (_, id) => id);
export const ASCII_VOCABULARY = {
  size: STOP_TOKEN + 1,
  bytes: Uint8Array.from(ids),
  offsets: Uint32Array.from([...ids, STOP_TOKEN + 1]),
  nonTextTokenIds: new Set([STOP_TOKEN]),
  stopTokenIds: [STOP_TOKEN],
};
let pool;
const getPool = () => (pool ??= new GrammarPool(ASCII_VOCABULARY));
afterEachFile(async () => {
  await pool?.close();
  pool = undefined;
});

export const createStrictSpec = (schema) => ({ reasoning: 'closed', json: { schema, field: 'format', strict: true } });
export const openGrammar = (spec, choiceCount, outputPrefix = '', grammarPool = getPool()) =>
  grammarPool.open({ tenant: '', source: createGrammarSource(spec), outputPrefix, choiceCount, field: 'format' });

export const listMaskTokens = (mask) => ids.filter((id) => (mask[id >>> 5] >>> (id & 31)) & 1);

/** Blocks until the worker has responded. */
export function readMasks(matcher) {
  if (!matcher.waitForMasks(60_000)) throw new Error('The grammar worker did not respond within 60 s.');
  return matcher.getMasks();
}

/** Returns each choice's text, or undefined if `selectToken` returned a masked token. */
export async function generateTexts(spec, choiceCount, selectToken) {
  const { constraint, close } = await openGrammar(spec, choiceCount);
  const texts = Array.from({ length: choiceCount }, (_, choiceIndex) => {
    const matcher = createMatcherClient(constraint, choiceIndex);
    for (let text = ''; ;) {
      const allowed = listMaskTokens(readMasks(matcher)[0]);
      const token = selectToken(allowed, text, choiceIndex);
      if (!allowed.includes(token)) return undefined;
      if (token === STOP_TOKEN) return text;
      matcher.acceptToken(token);
      text += String.fromCharCode(token);
    }
  });
  close();
  return texts;
}

export async function filterAllowedTexts(spec, texts) {
  const generated = await generateTexts(
    spec,
    texts.length,
    (_, text, choiceIndex) => texts[choiceIndex].codePointAt(text.length) ?? STOP_TOKEN,
  );
  return generated.filter((text) => text !== undefined);
}

/** A seeded sampler that favors tokens that close a value, so that generation terminates. */
export function createRandomSampler() {
  let state = 1;
  function nextInteger(count) {
    state = (state * 48_271) % 2_147_483_647;
    return state % count;
  }
  return (allowed) => {
    const closingTokens = allowed.filter((id) => id === STOP_TOKEN || '"]},'.includes(String.fromCharCode(id)));
    const candidates = closingTokens.length > 0 && nextInteger(3) === 0 ? closingTokens : allowed;
    return candidates[nextInteger(candidates.length)];
  };
}

export const createObjectSchema = (properties, rest) => ({
  type: 'object',
  properties,
  required: Object.keys(properties),
  ...rest,
});
