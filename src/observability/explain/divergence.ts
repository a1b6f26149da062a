import { getCommonPrefixLength } from '../../common/radix.ts';
import type { ChatLayout, PromptLocation, SectionKind } from '../../generation/input/conversation.ts';
import {
  classifyChangedValue,
  containsTimestamp,
  type Excerpt,
  getMatchLengthIgnoringWhitespace,
} from './changed-value.ts';
import type { ChatChecksums } from './chat-checksums.ts';
import type { Divergence, DivergenceCause } from './explanation.ts';
import { countMatchedTokens, findMatchingBlocks, type MatchingBlock } from './matching-blocks.ts';

/** A smaller miss is not reported. The lower threshold applies to the tools and the system prompt. */
export const MIN_MISSED_TOKENS = 64;
export const MIN_STATIC_MISSED_TOKENS = 24;
/** A change up to this length is a value or a sentence. A longer one may be a different document. */
const MAX_SMALL_CHANGE_CHARACTERS = 240;
/** A change up to this length is a typo or an edit, not intentionally dynamic content. */
const MAX_EDIT_CHARACTERS = 16;
const EXCERPT_CHARACTERS = 60;
/** Text is compared on the event loop, and a window of long tokens can decode to tens of megabytes. */
const MAX_COMPARED_CHARACTERS = 2 ** 20;
const TOKENS_PER_CHUNK = 1024;

export type TokenDecodeFunction = (tokens: Int32Array) => string;

export interface ComparedPrompt {
  readonly tokens: Int32Array;
  readonly checksums: ChatChecksums | undefined;
}

export interface CurrentPrompt extends ComparedPrompt {
  readonly layout: ChatLayout | undefined;
  readonly reusedTokens: number;
  /** Whether it extends an earlier request by one assistant turn and the messages after it. */
  readonly isNextTurn: boolean;
  /** Whether consecutive requests have recomputed part of its text. See `RecomputedTextDetector`. */
  readonly hasRecomputedText: boolean;
}

export interface DivergenceMiss {
  readonly divergence: Divergence;
  readonly lostTokens: number;
}

/** The input that caused the first difference between two chats. */
export type ChangeSource = 'tools' | 'system' | 'messages' | 'template';

/** Two prompts' suffixes, from their first difference on. */
interface SuffixDiff {
  readonly current: Int32Array;
  readonly previous: Int32Array;
  readonly blocks: readonly MatchingBlock[];
  /** The first block of at least `MIN_STATIC_MISSED_TOKENS`. */
  readonly firstBlock: MatchingBlock;
  readonly longestBlock: MatchingBlock;
  readonly matchedTokens: number;
  /** `matchedTokens` as a fraction of the shorter suffix. */
  readonly matchedFraction: number;
  readonly excerpt: Excerpt;
  readonly section: SectionKind | undefined;
  readonly changeSource: ChangeSource | undefined;
}

/** Returns the cache miss caused by diverging from `previousPrompt`, or `undefined` if the suffix is new content. */
export function findMissedTokens(
  prompt: CurrentPrompt,
  previousPrompt: ComparedPrompt,
  decode: TokenDecodeFunction,
): DivergenceMiss | undefined {
  const position = getCommonPrefixLength(prompt.tokens, previousPrompt.tokens);
  const [current, previous] = [prompt.tokens.subarray(position), previousPrompt.tokens.subarray(position)];
  if (Math.min(current.length, previous.length) < MIN_STATIC_MISSED_TOKENS) return undefined;
  const blocks = findMatchingBlocks(current, previous);
  const excerpt = createExcerpt(position, prompt.tokens, previousPrompt.tokens, decode);
  const whitespaceMatchTokens = countMatchesIgnoringWhitespace(current, previous, excerpt, decode);
  const reusedSuffixTokens = Math.max(0, prompt.reusedTokens - position);
  const lostTokens = Math.max(
    countMatchedTokens(blocks, reusedSuffixTokens),
    whitespaceMatchTokens - reusedSuffixTokens,
  );
  if (lostTokens < MIN_STATIC_MISSED_TOKENS) return undefined;

  const section = prompt.layout?.sections.find(({ end }) => end > position)?.kind;
  if (lostTokens < MIN_MISSED_TOKENS && section !== 'system' && section !== 'tools') return undefined;
  const location = prompt.layout?.locateToken(position);
  const changeSource = getChangeSource(location, prompt.checksums, previousPrompt.checksums);
  if (prompt.isNextTurn && changeSource !== 'template') return undefined;
  const overlap = summarizeOverlap(blocks, Math.min(current.length, previous.length));
  const diff = overlap && { current, previous, blocks, ...overlap, excerpt, section, changeSource };
  const isWhitespaceChange = whitespaceMatchTokens >= MIN_STATIC_MISSED_TOKENS && changeSource !== 'template';
  const cause = isWhitespaceChange
    ? 'whitespace'
    : diff && classifyDivergence(diff, isKnownStaticText(prompt, position, diff.longestBlock), decode);
  return cause && { divergence: { cause, token: position, section, place: location, excerpt }, lostTokens };
}

/** Returns `undefined` if either prompt is not a chat. */
export function getChangeSource(
  location: PromptLocation | undefined,
  current?: ChatChecksums,
  previous?: ChatChecksums,
): ChangeSource | undefined {
  if (!location || !current || !previous) return undefined;
  const commonMessageCount = getCommonPrefixLength(current.messages, previous.messages);
  const systemDiffers = commonMessageCount < Math.max(current.systemMessageCount, previous.systemMessageCount);
  const toolsDiffer = current.tools !== previous.tools;
  if (location.at === 'tool') return toolsDiffer ? 'tools' : systemDiffers ? 'system' : 'template';
  const { message, offset } = location.at === 'message' ? location : { message: current.messages.length, offset: 0 };
  if (message < commonMessageCount) return toolsDiffer ? 'tools' : 'template';
  if (systemDiffers) return 'system';
  // Template text between a removed tool and the next message is attributed to that message.
  return toolsDiffer && !offset ? 'tools' : 'messages';
}

function summarizeOverlap(blocks: readonly MatchingBlock[], minSuffixLength: number) {
  const firstBlock = blocks.find(({ length }) => length >= MIN_STATIC_MISSED_TOKENS);
  if (!firstBlock) return undefined;
  const longestBlock = blocks.reduce((best, block) => (block.length > best.length ? block : best));
  const matchedTokens = countMatchedTokens(blocks);
  return { firstBlock, longestBlock, matchedTokens, matchedFraction: matchedTokens / minSuffixLength };
}

/** Whether a matching block is known to be static across requests, as a system message after the first turn is. */
function isKnownStaticText(
  { hasRecomputedText, layout, checksums }: CurrentPrompt,
  position: number,
  { currentStart, length }: MatchingBlock,
): boolean {
  if (hasRecomputedText) return true;
  if (!layout || !checksums || checksums.firstSystemIndex <= 0) return false;
  const middle = layout.locateToken(position + currentStart + (length >> 1));
  return middle.at === 'message' && middle.message === checksums.firstSystemIndex;
}

function classifyDivergence(
  diff: SuffixDiff,
  isStaticText: boolean,
  decode: TokenDecodeFunction,
): DivergenceCause | undefined {
  const { firstBlock, longestBlock, matchedTokens, matchedFraction, section, changeSource } = diff;
  if (changeSource === 'template') return 'template';
  const changedCharacterCount = countChangedCharacters(diff, decode);
  const isSmallChange = changedCharacterCount <= MAX_SMALL_CHANGE_CHARACTERS && isFollowedByStaticText(diff);
  const isSameChat = section === 'history' && matchedFraction >= 0.25;
  const isMoved = isReordered(diff) || isTokenPermutation(diff);
  const valueKind = !isMoved && (isSmallChange || isSameChat) ? classifyChangedValue(diff.excerpt) : undefined;
  if (valueKind === 'timestamp') return valueKind;
  if (changeSource === 'tools')
    return matchedTokens >= MIN_MISSED_TOKENS && hasLargeOverlap(diff) ? 'tools_changed' : undefined;
  if (isMoved) return 'reordered';
  if (isSameChat) return 'history_edited';
  if (valueKind) return valueKind;
  if (isSmallChange && matchedTokens >= 6 * Math.max(firstBlock.currentStart, firstBlock.previousStart)) {
    const isInsertion = section === 'system' && Math.min(firstBlock.currentStart, firstBlock.previousStart) <= 1;
    if (isInsertion && containsTimestamp(decode(diff.current.subarray(0, firstBlock.currentStart)))) return 'timestamp';
    return changedCharacterCount <= MAX_EDIT_CHARACTERS || isInsertion ? 'other' : 'dynamic_first';
  }
  return isChangeSmallRelativeToMatch(diff) || (isStaticText && longestBlock.length >= MIN_MISSED_TOKENS)
    ? 'dynamic_first'
    : undefined;
}

function countChangedCharacters({ current, previous, firstBlock }: SuffixDiff, decode: TokenDecodeFunction): number {
  if (Math.max(firstBlock.currentStart, firstBlock.previousStart) > MAX_SMALL_CHANGE_CHARACTERS)
    return Number.POSITIVE_INFINITY;
  return Math.max(
    decode(current.subarray(0, firstBlock.currentStart)).length,
    decode(previous.subarray(0, firstBlock.previousStart)).length,
  );
}

function hasLargeOverlap({ matchedFraction, longestBlock }: SuffixDiff): boolean {
  return matchedFraction >= 0.5 || longestBlock.length >= 2 * MIN_MISSED_TOKENS;
}

/** Requires one long match: similar files, or records in one format, differ slightly too but have only short ones. */
function isFollowedByStaticText(diff: SuffixDiff): boolean {
  const { longestBlock, matchedTokens, section } = diff;
  if (!hasLargeOverlap(diff)) return false;
  if (section === 'system' || section === 'tools') return longestBlock.length * 4 >= matchedTokens;
  return longestBlock.length >= Math.max(MIN_MISSED_TOKENS, matchedTokens / 2, 2 * longestBlock.currentStart);
}

/** Retrieval often returns some of the same documents, so only a change much shorter than the match is reported. */
function isChangeSmallRelativeToMatch({ current, previous, blocks, firstBlock }: SuffixDiff): boolean {
  const last = blocks.at(-1)!;
  const hasCommonSuffix =
    last.currentStart + last.length === current.length && last.previousStart + last.length === previous.length;
  const exceedsOffset = ({ currentStart, previousStart, length }: MatchingBlock, factor: number) =>
    length >= Math.max(MIN_MISSED_TOKENS, factor * Math.max(currentStart, previousStart));
  return (
    (exceedsOffset(firstBlock, 10) && firstBlock.length >= 2 * MIN_MISSED_TOKENS) ||
    (hasCommonSuffix && exceedsOffset(last, 3))
  );
}

/** Whether both suffixes contain nearly the same text, and the start of `previous` occurs later in `current`. */
function isReordered({ blocks, firstBlock, matchedTokens, matchedFraction }: SuffixDiff): boolean {
  const end = blocks.reduce(
    (max, { currentStart, previousStart, length }) => Math.max(max, currentStart + length, previousStart + length),
    0,
  );
  const moved = blocks.filter(
    ({ previousStart, length }) =>
      length >= MIN_STATIC_MISSED_TOKENS && previousStart + length / 2 < firstBlock.previousStart,
  );
  const isSameText = matchedTokens >= 0.85 * end && matchedFraction >= 0.7;
  return isSameText && countMatchedTokens(moved) >= Math.max(MIN_STATIC_MISSED_TOKENS, firstBlock.previousStart / 2);
}

/** Detects reordered items shorter than a block: the tokens before `longestBlock` are the same multiset. */
function isTokenPermutation({ current, previous, longestBlock }: SuffixDiff): boolean {
  if (longestBlock.currentStart < MIN_STATIC_MISSED_TOKENS || longestBlock.currentStart !== longestBlock.previousStart)
    return false;
  const [currentSorted, previousSorted] = [current, previous].map((tokens) =>
    tokens.slice(0, longestBlock.currentStart).sort(),
  );
  return getCommonPrefixLength(currentSorted!, previousSorted!) === longestBlock.currentStart;
}

function createExcerpt(
  position: number,
  current: Int32Array,
  previous: Int32Array,
  decode: TokenDecodeFunction,
): Excerpt {
  const start = Math.max(0, position - EXCERPT_CHARACTERS);
  // Compare decoded text, because tokens can diverge before the text does, or inside a character.
  const [currentCharacters, previousCharacters] = [current, previous].map((tokens) => [
    ...decode(tokens.subarray(start, position + 2 * EXCERPT_CHARACTERS)),
  ]) as [string[], string[]];
  let commonLength = 0;
  while (
    commonLength < currentCharacters.length &&
    currentCharacters[commonLength] === previousCharacters[commonLength]
  )
    commonLength++;
  return {
    shared: currentCharacters.slice(Math.max(0, commonLength - EXCERPT_CHARACTERS), commonLength).join(''),
    previous: previousCharacters.slice(commonLength, commonLength + EXCERPT_CHARACTERS).join(''),
    current: currentCharacters.slice(commonLength, commonLength + EXCERPT_CHARACTERS).join(''),
  };
}

/** Compares text, because changed line endings leave no long token match. */
function countMatchesIgnoringWhitespace(
  current: Int32Array,
  previous: Int32Array,
  excerpt: Excerpt,
  decode: TokenDecodeFunction,
): number {
  if (getMatchLengthIgnoringWhitespace(excerpt.previous, excerpt.current) < EXCERPT_CHARACTERS / 3) return 0;
  const compared = takeComparedPrefix(current, decode);
  const text = decode(compared);
  const matchLength = getMatchLengthIgnoringWhitespace(decode(takeComparedPrefix(previous, decode)), text);
  return Math.floor((compared.length * matchLength) / Math.max(1, text.length));
}

/** Returns the leading tokens that decode to about `MAX_COMPARED_CHARACTERS` at most. */
function takeComparedPrefix(tokens: Int32Array, decode: TokenDecodeFunction): Int32Array {
  let end = 0;
  for (let length = 0; end < tokens.length && length < MAX_COMPARED_CHARACTERS; end += TOKENS_PER_CHUNK) {
    length += decode(tokens.subarray(end, end + TOKENS_PER_CHUNK)).length;
  }
  return tokens.subarray(0, end);
}
