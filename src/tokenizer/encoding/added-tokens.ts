import { isJsonObject } from '../../common/json/json-file.ts';
import type { Coroutine } from '../../common/threads/time-slices.ts';
import { METASPACE, type SegmentPosition } from './pre-tokenizer.ts';
import { isSpaceReplacement } from './sentence-piece.ts';
import { WORD_CHARACTERS } from './split-stages.ts';
import {
  type AddedToken,
  createUnsupportedError,
  flattenStages,
  type TokenizerConfig,
  type TokenizerFiles,
  type TokenizerJson,
} from './tokenizer-json.ts';

/** Text to encode, or an added token that is already matched. */
export type PromptPart = string | AddedToken;

export interface AddedTokenMatch {
  readonly index: number;
  readonly token: AddedToken;
}

interface TrieNode {
  readonly next: Map<number, TrieNode>;
  token?: AddedToken;
}

/** Gemma's vocabulary has these as added tokens, and its training text used them as ordinary HTML. */
const HTML_TAG =
  /^<\/?(?:a|b|i|u|s|em|strong|su[bp]|code|h[1-6]|t[rhd]|table|caption|thead|tbody|tfoot|blockquote|html|body|img|span|bbox|ul|li|div|iframe|footer)>$/;
const CHARACTERS_PER_STEP = 2 ** 16;
const WHITESPACE = /\p{White_Space}/u;
const WORD_END = new RegExp(`[${WORD_CHARACTERS}]$`, 'u');
const WORD_START = new RegExp(`^[${WORD_CHARACTERS}]`, 'u');

/** Whether a token delimits the structure of a prompt. Some do without being `special`, such as Qwen3's `<think>`. */
export function isControlToken({ special, content, lstrip, rstrip }: AddedToken): boolean {
  // Phi-3's `</s>` is not `special`, but it strips whitespace, which an HTML tag would not.
  const isHtmlTag = HTML_TAG.test(content) && !lstrip && !rstrip;
  return special === true || (/[<[]/.test(content) && !isHtmlTag);
}

/** The text of a token that tokenizer_config.json gives as a string or as `{ content }`. */
function getTokenContent(value: unknown): string | undefined {
  const content = isJsonObject(value) ? value.content : value;
  return typeof content === 'string' && content !== '' ? content : undefined;
}

/** `bos_token`, `eos_token` and the other `*_token` fields, which are template variables. */
export function getNamedTokens(config: TokenizerConfig): Map<string, string> {
  const named = new Map<string, string>();
  const extraTokens = isJsonObject(config.extra_special_tokens) ? config.extra_special_tokens : {};
  for (const [name, value] of Object.entries({ ...config, ...extraTokens })) {
    const content = getTokenContent(value);
    if (name.endsWith('_token') && content) named.set(name, content);
  }
  return named;
}

/** The special tokens that have no name, under the keys of transformers 5 and 4. */
export function listExtraSpecialTokens(config: TokenizerConfig): string[] {
  const lists = [config.extra_special_tokens, config.additional_special_tokens].filter(Array.isArray);
  return lists.flat().flatMap((token) => getTokenContent(token) ?? []);
}

/**
 * The added tokens of both files. As in transformers, a token has its id in tokenizer.json and its options in the
 * config. A token that the config names, such as the EOS, is always special.
 */
export function getAddedTokens({ json, config }: TokenizerFiles): AddedToken[] {
  const ids = new Map((json.added_tokens ?? []).map(({ content, id }) => [content, id]));
  const configured = Object.entries(config.added_tokens_decoder ?? {}).map(([id, token]) => ({
    ...token,
    id: ids.get(token.content) ?? Number(id),
  }));
  const tokens = new Map(configured.map((token): [string, AddedToken] => [token.content, token]));
  for (const token of json.added_tokens ?? []) tokens.set(token.content, { ...token, ...tokens.get(token.content) });
  const extraContents = listExtraSpecialTokens(config).filter((content) => !tokens.has(content));
  for (const content of [...getNamedTokens(config).values(), ...extraContents]) {
    const id = tokens.get(content)?.id ?? json.model.vocab[content];
    if (typeof id === 'number') tokens.set(content, { ...tokens.get(content), id, content, special: true });
  }
  return [...tokens.values()];
}

/** Control tokens are matched before normalization, so a `normalized` one gets the options that have the same effect. */
export function resolveControlToken(token: AddedToken, json: TokenizerJson): AddedToken {
  let resolved = token;
  for (const stage of token.normalized ? flattenStages(json.normalizer) : []) {
    const prefixSpaceId = stage.prepend === METASPACE ? json.model.vocab[METASPACE] : undefined;
    if (prefixSpaceId !== undefined) resolved = { ...resolved, prefixSpaceId };
    else if (isSpaceReplacement(stage)) resolved = { ...resolved, keepsSpaces: true };
    else if (stage.type === 'Prepend' || stage.type === 'Strip')
      throw createUnsupportedError(`a normalized control token (${token.content}) with the ${stage.type} normalizer`);
  }
  return resolved;
}

export function getPositionAfter(token: AddedToken): SegmentPosition {
  return token.prefixSpaceId === undefined ? 'afterToken' : 'continued';
}

/** Finds added tokens in text, with leftmost-longest matching. */
export class AddedTokenMatcher {
  readonly tokens: readonly AddedToken[];
  private readonly root: TrieNode = { next: new Map() };
  private readonly isFirstCodeUnit = new Uint8Array(0x10000);

  constructor(tokens: readonly AddedToken[]) {
    this.tokens = tokens;
    for (const token of tokens) {
      let node = this.root;
      for (let index = 0; index < token.content.length; index++) {
        const codeUnit = token.content.charCodeAt(index);
        if (!node.next.has(codeUnit)) node.next.set(codeUnit, { next: new Map() });
        node = node.next.get(codeUnit)!;
      }
      node.token = token;
      this.isFirstCodeUnit[token.content.charCodeAt(0)] = 1;
    }
  }

  matchAt(text: string, start: number): AddedToken | undefined {
    let longestMatch: AddedToken | undefined;
    let node: TrieNode | undefined = this.root;
    for (let index = start; node && index < text.length; index++) {
      node = node.next.get(text.charCodeAt(index));
      longestMatch = node?.token ?? longestMatch;
    }
    return longestMatch;
  }

  /** The first match that starts at or after `start` and before `end`. */
  find(text: string, start: number, end = text.length): AddedTokenMatch | undefined {
    for (let index = start; index < end; index++) {
      const token = this.isFirstCodeUnit[text.charCodeAt(index)] === 1 && this.matchAt(text, index);
      if (token) return { index, token };
    }
    return undefined;
  }

  split(text: string): Iterable<PromptPart> {
    return this.tokens.length === 0 ? [text] : splitAtTokens(text, (start) => this.find(text, start));
  }

  /** `split` for a text that is too long to search in one step. */
  *splitInSteps(text: string): Coroutine<Iterable<PromptPart>> {
    const starts: number[] = [];
    for (let start = 0; start < text.length; start += CHARACTERS_PER_STEP) {
      const end = Math.min(start + CHARACTERS_PER_STEP, text.length);
      for (let match = this.find(text, start, end); match; match = this.find(text, match.index + 1, end)) {
        starts.push(match.index);
      }
      yield;
    }
    return this.splitAt(text, starts);
  }

  /** Splits only at tokens that start at one of `starts`, which must be ascending. */
  splitAt(text: string, starts: readonly number[]): Iterable<PromptPart> {
    let next = 0;
    return splitAtTokens(text, (start) => {
      while (next < starts.length) {
        const index = starts[next++]!;
        const token = index >= start && this.matchAt(text, index);
        if (token) return { index, token };
      }
      return undefined;
    });
  }
}

/** Splits `text` at the matches of `find` that the token's options allow, and drops the whitespace that they consume. */
function* splitAtTokens(text: string, find: (start: number) => AddedTokenMatch | undefined): Generator<PromptPart> {
  let start = 0;
  let isPrefixedSegment = true;
  for (let match = find(0), searchStart = 0; match; match = find(searchStart)) {
    const { token, index } = match;
    searchStart = index + token.content.length;
    if (token.single_word && isInsideWord(text, index, searchStart)) continue;
    const hasOwnPrefix = token.prefixSpaceId !== undefined && !(isPrefixedSegment && index === start);
    if (hasOwnPrefix && (index === start || !` ${METASPACE}`.includes(text.charAt(index - 1)))) continue;
    let end = hasOwnPrefix ? index - 1 : index;
    while (token.lstrip && end > start && isStripped(token, text.charAt(end - 1))) end--;
    if (end > start) yield text.slice(start, end);
    else if (hasOwnPrefix && isPrefixedSegment) yield { id: token.prefixSpaceId!, content: text.charAt(index - 1) };
    yield token;
    while (token.rstrip && isStripped(token, text.charAt(searchStart))) searchStart++;
    start = searchStart;
    isPrefixedSegment = token.prefixSpaceId === undefined;
  }
  if (start < text.length) yield text.slice(start);
}

function isStripped({ keepsSpaces }: AddedToken, character: string): boolean {
  return WHITESPACE.test(character) && !(keepsSpaces && character === ' ');
}

function isInsideWord(text: string, start: number, end: number): boolean {
  return WORD_END.test(text.slice(Math.max(start - 2, 0), start)) || WORD_START.test(text.slice(end, end + 2));
}
