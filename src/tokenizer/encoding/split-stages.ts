import { SplitPreTokenizer } from '@huggingface/tokenizers';
import { isHighSurrogate } from '../../common/surrogates.ts';
import type { SegmentPosition } from './pre-tokenizer.ts';
import { createUnsupportedError, type PipelineStage } from './tokenizer-json.ts';

/** One step of pre-tokenization. It is lazy, unlike the library's, so that encoding can yield within a long text. */
export type WordTransform = (words: Iterable<string>, position: SegmentPosition) => Iterable<string>;

export interface SplitRule {
  readonly pattern: NonNullable<PipelineStage['pattern']>;
  readonly behavior: string;
  /** Whether the delimiters are the text between the matches. */
  readonly invert?: boolean;
}

type CutPredicate = (isAfterDelimiter: boolean, isDelimiter: boolean) => boolean;

export const ONE_DIGIT = String.raw`\p{N}`;
export const DIGIT_RUN = String.raw`\p{N}+`;
const PUNCTUATION = String.raw`[\p{P}$+<=>^|~\x60]`;
/** Rust's `\w`, which differs from Oniguruma's. */
export const WORD_CHARACTERS = String.raw`\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}`;

/** By `behavior`: whether a word ends between two adjacent spans, each of which is a delimiter or other text. */
const CUT_PREDICATES = new Map<string, CutPredicate>([
  ['Isolated', () => true],
  ['Removed', () => true],
  ['MergedWithPrevious', (isAfterDelimiter, isDelimiter) => isAfterDelimiter || !isDelimiter],
  ['MergedWithNext', (isAfterDelimiter, isDelimiter) => isDelimiter || !isAfterDelimiter],
  ['Contiguous', (isAfterDelimiter, isDelimiter) => isAfterDelimiter !== isDelimiter],
]);

/** The Split that is equivalent to the pre-tokenizer `stage`. */
export function getSplitRule(stage: PipelineStage): SplitRule {
  const { behavior = 'Isolated' } = stage;
  switch (stage.type) {
    case 'Split':
      return { pattern: stage.pattern!, behavior, invert: stage.invert };
    case 'Digits':
      return { pattern: { Regex: stage.individual_digits ? ONE_DIGIT : DIGIT_RUN }, behavior };
    case 'Punctuation':
      return { pattern: { Regex: PUNCTUATION }, behavior };
    case 'CharDelimiterSplit':
      return { pattern: { String: stage.delimiter }, behavior: 'Removed' };
    case 'WhitespaceSplit':
      return { pattern: { Regex: String.raw`\s+` }, behavior: 'Removed' };
    case 'Whitespace': {
      const Regex = String.raw`[${WORD_CHARACTERS}]+|[^${WORD_CHARACTERS}\s]+`;
      return { pattern: { Regex }, behavior: 'Removed', invert: true };
    }
    default:
      throw createUnsupportedError(`the ${stage.type} pre-tokenizer`);
  }
}

export function createSplitTransform({ pattern, behavior, invert = false }: SplitRule): WordTransform {
  const isCut = CUT_PREDICATES.get(behavior);
  if (!isCut) throw createUnsupportedError(`a Split with the behavior ${behavior}`);
  // The library translates Oniguruma's syntax.
  const regex = new SplitPreTokenizer({ type: 'Split', pattern, behavior, invert } as never).pattern!;
  return function* (texts) {
    for (const text of texts) {
      let wordStart = 0;
      let spanStart = 0;
      let searchStart = 0;
      let isAfterDelimiter = false;
      // Spans alternate between the text before a match, which may be empty, and the match.
      for (let isMatch = false, matchEnd = 0; spanStart < text.length; isMatch = !isMatch) {
        let spanEnd = matchEnd;
        if (!isMatch) {
          // matchAll would copy the regex for each text.
          regex.lastIndex = searchStart;
          const match = regex.exec(text);
          spanEnd = match?.index ?? text.length;
          matchEnd = spanEnd + (match?.[0].length ?? 0);
          searchStart = matchEnd > spanEnd ? matchEnd : matchEnd + (isHighSurrogate(text.charCodeAt(matchEnd)) ? 2 : 1);
        }
        if (spanEnd === spanStart) continue;
        const isDelimiter = isMatch !== invert;
        if (spanStart > wordStart && isCut(isAfterDelimiter, isDelimiter)) {
          yield text.slice(wordStart, spanStart);
          wordStart = spanStart;
        }
        if (isDelimiter && behavior === 'Removed') wordStart = spanEnd;
        isAfterDelimiter = isDelimiter;
        spanStart = spanEnd;
      }
      if (wordStart < text.length) yield text.slice(wordStart);
    }
  };
}

/** Prepends a space to the words that `scheme` selects, unless they start with one of `spaces`. */
export function createPrefixTransform(scheme: 'always' | 'first', spaces: string): WordTransform {
  return function* (words, position) {
    let wordPosition = position;
    for (const word of words) {
      const isSelected = wordPosition === 'first' || (scheme === 'always' && wordPosition !== 'continued');
      yield isSelected && !spaces.includes(word.charAt(0)) ? ` ${word}` : word;
      wordPosition = 'afterToken';
    }
  };
}

export function createMapTransform(mapWord: (word: string) => string): WordTransform {
  return (words) => Iterator.from(words).map(mapWord);
}

export function applyTransforms(
  transforms: readonly WordTransform[],
  text: string,
  position: SegmentPosition,
): Iterable<string> {
  return transforms.reduce<Iterable<string>>((words, transform) => transform(words, position), text ? [text] : []);
}
