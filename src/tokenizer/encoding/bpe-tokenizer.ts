import { BPE } from '@huggingface/tokenizers';
import { SetupError } from '../../common/errors.ts';
import type { Coroutine } from '../../common/threads/time-slices.ts';
import type { TokenTable } from '../token-table.ts';
import {
  AddedTokenMatcher,
  getAddedTokens,
  getNamedTokens,
  isControlToken,
  resolveControlToken,
} from './added-tokens.ts';
import { createByteLevelPreTokenizer } from './byte-level.ts';
import { mergeLongWord } from './long-word.ts';
import { createNormalizer, type Normalizer, normalizeToken } from './normalizer.ts';
import type { PreTokenizer, SegmentPosition } from './pre-tokenizer.ts';
import { createSentencePiecePreTokenizer } from './sentence-piece.ts';
import { createTextTokenMatchers, type TextTokenMatchers } from './text-tokens.ts';
import {
  type AddedToken,
  createUnsupportedError,
  flattenStages,
  parseMerge,
  type TokenizerFiles,
  type TokenizerJson,
} from './tokenizer-json.ts';

const TOKENS_PER_STEP = 128;
/** Longer than any vocabulary entry, so `ignore_merges` never applies to such a word. */
const LONG_WORD_LENGTH = 512;

/** Drives the library's BPE model so that encoding can yield and never produces a control token from text. */
export class BpeTokenizer {
  readonly controlTokenMatcher: AddedTokenMatcher;
  readonly namedTokens: ReadonlyMap<string, string>;
  readonly eosTokenIds: readonly number[];
  /** The special tokens that the post-processor adds to a raw prompt. */
  readonly promptAffixes: { readonly prefixIds: readonly number[]; readonly suffixIds: readonly number[] };
  readonly tokenTable: TokenTable;
  private readonly model: BPE;
  private readonly preTokenizer: PreTokenizer;
  private readonly normalize: Normalizer;
  private readonly textTokens: TextTokenMatchers;
  private wordCacheScopeKey = '';

  constructor(files: TokenizerFiles) {
    const { json } = files;
    validateSupported(json);
    const addedTokens = getAddedTokens(files);
    this.controlTokenMatcher = new AddedTokenMatcher(
      addedTokens.filter(isControlToken).map((token) => resolveControlToken(token, json)),
    );
    this.normalize = createNormalizer(flattenStages(json.normalizer));
    this.textTokens = createTextTokenMatchers(
      addedTokens.filter((token) => !isControlToken(token)),
      this.normalize,
    );
    this.namedTokens = getNamedTokens(files.config);
    this.eosTokenIds = addedTokens
      .filter(({ content }) => content === this.namedTokens.get('eos_token'))
      .map(({ id }) => id);
    this.promptAffixes = getPromptAffixes(json);
    const controlTexts = new Set(this.controlTokenMatcher.tokens.map(({ content }) => content));
    const merges = json.model.merges.map(parseMerge).filter(([left, right]) => !controlTexts.has(left + right));
    // The SentencePiece pre-tokenizer splits words further, so it applies `ignore_merges` itself.
    const ignoresMerges = json.model.ignore_merges && isByteLevel(json);
    this.model = new BPE({ ...json.model, merges, ignore_merges: ignoresMerges } as never);
    this.model.max_length_to_cache = LONG_WORD_LENGTH;
    this.preTokenizer = isByteLevel(json)
      ? createByteLevelPreTokenizer(json, this.model.tokens_to_ids)
      : createSentencePiecePreTokenizer(json, merges, this.model.tokens_to_ids);
    const decodedTokens = addedTokens.map((token) => (token.special ? token : normalizeToken(token, this.normalize)));
    this.tokenTable = createTokenTable(this.model.vocab, decodedTokens, this.preTokenizer);
    // With `ignore_merges`, a word that equals a control token's text would be looked up as that token.
    for (const text of controlTexts) if (text.length > 1) this.model.tokens_to_ids.delete(text);
  }

  *encode(text: string, position: SegmentPosition, scopeKey = ''): Coroutine<Int32Array> {
    for (const steps = this.encodeWords(text, position); ; yield) {
      // The library caches words, which would be a timing side channel between scopes.
      if (scopeKey !== this.wordCacheScopeKey) this.clearWordCache();
      this.wordCacheScopeKey = scopeKey;
      const step = steps.next();
      if (step.done) return step.value;
    }
  }

  private *encodeWords(text: string, textPosition: SegmentPosition): Coroutine<Int32Array> {
    const { beforeNormalization, afterNormalization } = this.textTokens;
    const tokens: number[] = [];
    let position = textPosition;
    for (const rawPart of beforeNormalization.split(text)) {
      const parts =
        typeof rawPart === 'string' ? afterNormalization.split(yield* this.normalize(rawPart, position)) : [rawPart];
      for (const part of parts) {
        if (typeof part === 'string') yield* this.appendWordTokens(part, position, tokens);
        else if (tokens.push(part.id) % TOKENS_PER_STEP === 0) yield;
        position = 'afterToken';
      }
    }
    return new Int32Array(tokens);
  }

  private *appendWordTokens(normalized: string, position: SegmentPosition, tokens: number[]): Coroutine {
    const { model, preTokenizer } = this;
    for (const word of preTokenizer.splitWords(normalized, position)) {
      if (typeof word === 'number') {
        if (tokens.push(word) % TOKENS_PER_STEP === 0) yield;
        continue;
      }
      const isLong = word.length > LONG_WORD_LENGTH;
      for (const segment of isLong
        ? yield* mergeLongWord(word, model, preTokenizer.toVocabularyAlphabet)
        : [preTokenizer.toVocabularyAlphabet(word)]) {
        for (const tokenText of model.encode([segment])) {
          if (tokens.push(model.tokens_to_ids.get(tokenText)!) % TOKENS_PER_STEP === 0) yield;
        }
      }
    }
  }

  /**
   * The first offset from `start` at which splitting `text` does not change its tokens, or else `limit` or the text's
   * end.
   */
  findNextBoundary(text: string, start: number, limit: number): number {
    const end = Math.min(limit, text.length);
    for (let index = start; index < end; index++) {
      const left = text.charCodeAt(index - 1);
      const right = text.charCodeAt(index);
      if (this.preTokenizer.isBoundary(left, right) && this.textTokens.isOutsideTokens(left, right)) return index;
    }
    return end;
  }

  clearWordCache(): void {
    this.model.clear_cache();
  }
}

function isByteLevel(json: TokenizerJson): boolean {
  return flattenStages(json.pre_tokenizer).some(({ type }) => type === 'ByteLevel');
}

/** `dropout`, `truncation` and `padding` are left over from training, and are ignored. */
function validateSupported(json: TokenizerJson): void {
  const { model } = json;
  if (!model?.vocab) throw new SetupError('tokenizer.json has no vocabulary.');
  if ((model.type ?? 'BPE') !== 'BPE' || !model.merges)
    throw createUnsupportedError(`a ${model.type ?? 'non-BPE'} model`);
  for (const option of ['continuing_subword_prefix', 'end_of_word_suffix'] as const) {
    if (model[option]) throw createUnsupportedError(option);
  }
  if (!model.byte_fallback && !isByteLevel(json)) {
    throw createUnsupportedError('BPE with neither ByteLevel nor byte fallback');
  }
}

function createTokenTable(
  vocabulary: readonly string[],
  addedTokens: readonly AddedToken[],
  preTokenizer: PreTokenizer,
): TokenTable {
  const entries: (Uint8Array | undefined)[] = vocabulary.map((tokenText) =>
    preTokenizer.getTokenBytes(tokenText, false),
  );
  for (const { id, content } of addedTokens) entries[id] = preTokenizer.getTokenBytes(content, true);
  const offsets = new Uint32Array(entries.length + 1);
  for (const [id, bytes] of entries.entries()) offsets[id + 1] = offsets[id]! + (bytes?.length ?? 0);
  return {
    bytes: new Uint8Array(Buffer.concat(entries.filter((bytes) => bytes !== undefined))),
    offsets,
    specialTokenIds: new Set(addedTokens.filter(({ special }) => special).map(({ id }) => id)),
    stripsLeadingSpace: preTokenizer.stripsLeadingSpace,
  };
}

function getPromptAffixes(json: TokenizerJson): BpeTokenizer['promptAffixes'] {
  const prefixIds: number[] = [];
  const suffixIds: number[] = [];
  for (const stage of flattenStages(json.post_processor)) {
    if (stage.type === 'ByteLevel') continue;
    if (stage.cls && stage.sep) {
      prefixIds.unshift(stage.cls[1]);
      suffixIds.push(stage.sep[1]);
      continue;
    }
    if (stage.type !== 'TemplateProcessing') throw createUnsupportedError(`the ${stage.type} post-processor`);
    let affixIds = prefixIds;
    for (const { SpecialToken: special } of stage.single!) {
      if (special) affixIds.push(...stage.special_tokens![special.id]!.ids);
      else affixIds = suffixIds;
    }
  }
  return { prefixIds, suffixIds };
}
