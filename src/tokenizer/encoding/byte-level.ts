import { ByteLevelDecoder, ByteLevelPreTokenizer } from '@huggingface/tokenizers';
import type { PreTokenizer } from './pre-tokenizer.ts';
import {
  applyTransforms,
  createMapTransform,
  createPrefixTransform,
  createSplitTransform,
  DIGIT_RUN,
  getSplitRule,
  ONE_DIGIT,
  type SplitRule,
} from './split-stages.ts';
import { flattenStages, type PipelineStage, type TokenizerJson } from './tokenizer-json.ts';

export const GPT2_PATTERN = String.raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;
const buildLlamaPattern = (digits: string) =>
  String.raw`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|${digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`;
/** Tekken's and o200k's patterns, which split words where their case changes. */
const buildCasedPattern = (suffix: string, digits: string) =>
  String.raw`[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+${suffix}|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*${suffix}|${digits}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+`;
export const QWEN2_PATTERN = buildLlamaPattern(ONE_DIGIT);
export const QWEN3_5_PATTERN = String.raw`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`;
const THREE_DIGITS = String.raw`\p{N}{1,3}`;

/**
 * In these patterns a space only starts a match or continues whitespace, and a run of letters or digits ends at a line
 * break or punctuation. None has a lookbehind, and lookaheads follow only whitespace. So a match always ends between a
 * pair that `isWordBoundary` accepts, and each side matches the same on its own. NFC preserves this: the right
 * character never composes with the left, and the left keeps its class. Text under any other pattern is never split
 * into chunks.
 */
const SPLITTABLE_PATTERNS = new Set([
  GPT2_PATTERN,
  QWEN2_PATTERN,
  buildLlamaPattern(THREE_DIGITS),
  QWEN3_5_PATTERN,
  buildCasedPattern('', ONE_DIGIT),
  buildCasedPattern("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", THREE_DIGITS),
]);
const WHITESPACE = /\p{White_Space}/u;
const WORD_TERMINATORS = new Set(Array.from('\r\n,.;:"、。，', (character) => character.charCodeAt(0)));
const LETTER_OR_DIGIT = /[0-9A-Za-z\u3041-\u3096\u4e00-\u9fff]/;
const SPACE = 0x20;

/** Byte-level BPE, as in GPT-2: regular expressions split the text into words, which are merged from their bytes. */
export function createByteLevelPreTokenizer(
  json: TokenizerJson,
  vocabulary: ReadonlyMap<string, number>,
): PreTokenizer {
  const stages = flattenStages(json.pre_tokenizer);
  const byteEncoder = new ByteLevelPreTokenizer({ type: 'ByteLevel', use_regex: false });
  const byteByCharacter = new ByteLevelDecoder({ type: 'ByteLevel' }).byte_decoder;
  // SmolLM2 has no token for a few control bytes. BPE drops them, and `mergeLongWord` requires that the tokens of a
  // word concatenate to that word, so they are removed first.
  const missingCharacters = Object.keys(byteByCharacter).filter((character) => !vocabulary.has(character));
  const missingCharacterPattern = new RegExp(`[${RegExp.escape(missingCharacters.join(''))}]`, 'g');
  const encodeBytes = (word: string) => byteEncoder.pre_tokenize_text(word)[0]!;
  // The stages after ByteLevel split its output, as in Falcon 3. If there is none, a long word is encoded in blocks.
  const isLastStage = stages.findIndex(({ type }) => type === 'ByteLevel') === stages.length - 1;
  const transforms = stages.flatMap((stage) => {
    const splitTransforms = listSplitRules(stage).map(createSplitTransform);
    if (stage.type !== 'ByteLevel') return splitTransforms;
    return [
      ...(stage.add_prefix_space ? [createPrefixTransform('always', ' ')] : []),
      ...splitTransforms,
      ...(isLastStage ? [] : [createMapTransform(encodeBytes)]),
    ];
  });

  return {
    stripsLeadingSpace: false,
    isBoundary: isLastStage && isSplittable(flattenStages(json.normalizer), stages) ? isWordBoundary : () => false,
    splitWords: (text, position) => applyTransforms(transforms, text, position),
    toVocabularyAlphabet: (word) => (isLastStage ? encodeBytes(word) : word).replace(missingCharacterPattern, ''),
    getTokenBytes(tokenText, isAdded) {
      const bytes = Array.from(tokenText, (character) => Number(byteByCharacter[character]));
      return Buffer.from(isAdded || bytes.includes(Number.NaN) ? Buffer.from(tokenText) : bytes);
    },
  };
}

function isWordBoundary(left: number, right: number): boolean {
  if (right === SPACE) return left !== SPACE && !WHITESPACE.test(String.fromCharCode(left));
  return WORD_TERMINATORS.has(right) && LETTER_OR_DIGIT.test(String.fromCharCode(left));
}

function listSplitRules(stage: PipelineStage): SplitRule[] {
  if (stage.type !== 'ByteLevel') return [getSplitRule(stage)];
  return stage.use_regex === false ? [] : [{ pattern: { Regex: GPT2_PATTERN }, behavior: 'Isolated' }];
}

/** Whether `isWordBoundary` holds for the pipeline. */
function isSplittable(normalizers: readonly PipelineStage[], stages: readonly PipelineStage[]): boolean {
  // After another stage, each word gets a prefix space, including the first word of a chunk.
  if (normalizers.some(({ type }) => type !== 'NFC') || stages.slice(1).some((stage) => stage.add_prefix_space))
    return false;
  const [rule, ...otherRules] = stages
    .flatMap(listSplitRules)
    .filter(({ pattern, behavior }) => behavior !== 'Isolated' || ![ONE_DIGIT, DIGIT_RUN].includes(pattern.Regex!));
  if (!rule || otherRules.length > 0 || !SPLITTABLE_PATTERNS.has(rule.pattern.Regex!)) return false;
  // Phi-4 and Granite 4 remove the text between matches. These patterns match every character, so there is none.
  return rule.behavior === 'Isolated' || (rule.behavior === 'Removed' && rule.invert === true);
}
