import { AddedTokenMatcher } from './added-tokens.ts';
import { type Normalizer, normalizeToken } from './normalizer.ts';
import { type BoundaryPredicate, packCodeUnitPair, replaceSpace } from './pre-tokenizer.ts';
import type { AddedToken } from './tokenizer-json.ts';

/** Matches the added tokens that are ordinary text, such as Gemma's runs of line breaks or a fine-tune's new words. */
export interface TextTokenMatchers {
  readonly beforeNormalization: AddedTokenMatcher;
  readonly afterNormalization: AddedTokenMatcher;
  /** Rejects a boundary that could change a match, or that could lie immediately after one. */
  readonly isOutsideTokens: BoundaryPredicate;
}

const WHITESPACE = /\p{White_Space}/u;
/** Marks, Hangul jamo and surrogates: NFC may compose them with the preceding character. */
const COMPOSING_CODE_UNIT = /[\p{M}\u1100-\u11ff\p{Cs}]/u;

export function createTextTokenMatchers(tokens: readonly AddedToken[], normalize: Normalizer): TextTokenMatchers {
  const rawTokens = tokens.filter(({ normalized }) => !normalized);
  const normalizedTokens = tokens
    .filter(({ normalized }) => normalized)
    .map((token) => normalizeToken(token, normalize));
  return {
    beforeNormalization: new AddedTokenMatcher(rawTokens),
    afterNormalization: new AddedTokenMatcher(normalizedTokens),
    isOutsideTokens: createOutsideTokensPredicate([...rawTokens, ...normalizedTokens]),
  };
}

/** Only text under NFC or the replacement of spaces has boundaries, so no other normalizer is considered. */
function createOutsideTokensPredicate(tokens: readonly AddedToken[]): BoundaryPredicate {
  const getCodeUnit = (text: string, index: number) => replaceSpace(text.at(index)?.charCodeAt(0) ?? 0);
  const innerPairs = new Set<number>();
  const lastUnits = new Set(tokens.map(({ content }) => getCodeUnit(content, -1)));
  const wordStarts = new Set(tokens.filter((token) => token.single_word).map(({ content }) => getCodeUnit(content, 0)));
  for (const { content } of tokens) {
    for (let index = 1; index < content.length; index++) {
      innerPairs.add(packCodeUnitPair(getCodeUnit(content, index - 1), getCodeUnit(content, index)));
    }
  }
  const stripsWhitespace = tokens.some(({ lstrip, rstrip }) => lstrip || rstrip);
  const hasNormalizedTokens = tokens.some(({ normalized }) => normalized);
  return (leftUnit, rightUnit) => {
    const [left, right] = [replaceSpace(leftUnit), replaceSpace(rightUnit)];
    if (lastUnits.has(left) || wordStarts.has(right) || innerPairs.has(packCodeUnitPair(left, right))) return false;
    const character = String.fromCharCode(leftUnit);
    if (stripsWhitespace && WHITESPACE.test(character)) return false;
    return !hasNormalizedTokens || (!COMPOSING_CODE_UNIT.test(character) && character.normalize() === character);
  };
}
