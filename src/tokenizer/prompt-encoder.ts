import { RequestError } from '../common/errors.ts';
import { deserializeBatches, type SerializedBatches } from '../common/threads/batched-clone.ts';
import type { Coroutine } from '../common/threads/time-slices.ts';
import type { Chat, ChatLocation, ForkQuery } from './chat.ts';
import { getPositionAfter, type PromptPart } from './encoding/added-tokens.ts';
import { BpeTokenizer } from './encoding/bpe-tokenizer.ts';
import type { SegmentPosition } from './encoding/pre-tokenizer.ts';
import { limitVocabulary } from './encoding/vocabulary-limit.ts';
import { EncodingCache, type ScopedEncodingCache } from './encoding-cache.ts';
import { buildInfillSections, detectInfillFormat, type Infill, type InfillFormat, type InfillPart } from './infill.ts';
import { findSharedOffset } from './shared-offset.ts';
import type { ChatTemplate } from './template/chat-template.ts';
import {
  type ChatTemplateConfig,
  createChatTemplate,
  type PackedRenderedChat,
  type ProbedChat,
  renderAndProbeChat,
  unpackRenderedChat,
} from './template/rendered-chat.ts';
import { getTokenByteCount, getTokenBytes, type TokenTable } from './token-table.ts';
import type { TokenizerAndTemplateFiles } from './tokenizer-files.ts';

/** Text is encoded and cached in chunks of about this length, so a changed suffix re-encodes at most one chunk. */
const MIN_CHUNK_LENGTH = 1024;
/** Bounds the memory for merging one word, and the regex engine's stack. */
export const MAX_UNBROKEN_LENGTH = 2 ** 21;
/**
 * A prompt up to this far over `maxModelLength` is still counted exactly, so that the client knows how much to trim.
 */
const MAX_COUNTED_EXCESS_TOKENS = 500_000;
const BOUNDARY_SEARCH_LENGTH = 2 ** 15;
const CHUNKS_PER_YIELD = 1024;
const LINE_FEED = 0x0a;
/** What may follow a breakpoint in a chat: the end of the message, or another text part. */
const CHAT_CONTINUATIONS = ['', '\nthe', '\n\nthe'];
const TEXT_CONTINUATIONS = [...CHAT_CONTINUATIONS, 'the', ' the'];

export interface TokenizerOptions {
  /** A Jinja file that replaces the model's chat template. */
  readonly chatTemplatePath?: string;
  /** The date that templates print, as YYYY-MM-DD. Without it they print today's, so the prefix changes at midnight. */
  readonly templateDate?: string;
  /** Template variables, for requests that do not set them. */
  readonly defaultTemplateArguments?: Readonly<Record<string, unknown>>;
  /** Encoding stops with an error once a prompt exceeds this by `MAX_COUNTED_EXCESS_TOKENS`. */
  readonly maxModelLength?: number;
  /** The model's embedding row count. The text of a token with a higher id is encoded as ordinary text. */
  readonly vocabularySize?: number;
}

export type EncodeRequest = { readonly scopeKey: string } & (
  | {
      readonly kind: 'chat';
      readonly chat: Chat;
      readonly locations?: readonly ChatLocation[];
      readonly forkQuery?: ForkQuery;
    }
  | { readonly kind: 'infill'; readonly infill: Infill; readonly addSpecialTokens: boolean }
  | { readonly kind: 'renderedChat'; readonly renderedChat: SerializedBatches }
  | { readonly kind: 'text'; readonly text: string; readonly addSpecialTokens: boolean; readonly findsForks?: boolean }
);

export interface EncodedPrompt {
  readonly tokens: Int32Array<ArrayBuffer>;
  /** For each `ChatLocation`, the number of tokens that end at or before it. 0 if the template omits the location. */
  readonly tokenCounts: readonly number[];
  /** Present if the request asked for it. */
  readonly forks?: PromptForks;
}

/** The token positions at which likely later prompts diverge from a prompt. */
export interface PromptForks {
  /** For another question, the next turn and the next step of a tool loop. */
  readonly positions: readonly number[];
  /**
   * For each breakpoint, or for the end of a raw prompt: the number of tokens before it that do not depend on the text
   * after it.
   */
  readonly stableTokenCounts: readonly number[];
}

/** Collects the tokens of one prompt, chunk by chunk. */
class TokenAccumulator {
  readonly scopeKey: string;
  readonly cache: ScopedEncodingCache;
  readonly field: 'messages' | 'prompt';
  private readonly chunks: ArrayLike<number>[] = [];
  private readonly chunkTexts: string[] = [];
  tokenCount = 0;

  constructor(scopeKey: string, cache: ScopedEncodingCache, field: 'messages' | 'prompt') {
    this.scopeKey = scopeKey;
    this.cache = cache;
    this.field = field;
  }

  append(tokens: ArrayLike<number>, text = ''): void {
    this.chunkTexts.push(text);
    this.chunks.push(tokens);
    this.tokenCount += tokens.length;
  }

  toTokenArray(): Int32Array<ArrayBuffer> {
    const tokens = new Int32Array(this.tokenCount);
    let offset = 0;
    for (const chunk of this.chunks) {
      tokens.set(chunk, offset);
      offset += chunk.length;
    }
    return tokens;
  }

  /** For each of `offsets` in `text`, the concatenation of the chunks, counts the tokens that end at or before it. */
  *countTokensBefore(offsets: readonly number[], text: string, table: TokenTable): Coroutine<number[]> {
    const counts = offsets.map(() => 0);
    const sortedIndices = Uint32Array.from(offsets.keys()).sort((left, right) => offsets[left]! - offsets[right]!);
    let [nextRank, textEnd, tokenStart] = [0, 0, 0];
    for (let chunkIndex = 0; chunkIndex < this.chunks.length && nextRank < sortedIndices.length; chunkIndex++) {
      const [chunk, firstRank] = [this.chunks[chunkIndex]!, nextRank];
      // A control token with `lstrip` or `rstrip` may have consumed the whitespace between two chunks.
      textEnd = text.indexOf(this.chunkTexts[chunkIndex]!, textEnd) + this.chunkTexts[chunkIndex]!.length;
      while (
        nextRank < sortedIndices.length &&
        (offsets[sortedIndices[nextRank]!]! <= textEnd || chunkIndex === this.chunks.length - 1)
      )
        nextRank++;
      // Counts backward from the chunk's end, because the tokenizer may prepend a space to it.
      let [tokenCountBeforeOffset, bytesAfterOffset, previousOffset] = [chunk.length, 0, textEnd];
      for (let rank = nextRank - 1; rank >= firstRank; rank--) {
        const offset = Math.min(offsets[sortedIndices[rank]!]!, textEnd);
        bytesAfterOffset += Buffer.byteLength(text.slice(offset, previousOffset));
        previousOffset = offset;
        while (bytesAfterOffset > 0 && tokenCountBeforeOffset > 0)
          bytesAfterOffset -= getTokenByteCount(table, chunk[--tokenCountBeforeOffset]!);
        counts[sortedIndices[rank]!] = offset === 0 ? 0 : tokenStart + tokenCountBeforeOffset;
        yield;
      }
      tokenStart += chunk.length;
      if (chunkIndex % CHUNKS_PER_YIELD === 0) yield;
    }
    return counts;
  }
}

/** Encodes chats and raw prompts. Only the chunks that are not cached in the request's scope are tokenized. */
export class PromptEncoder {
  private readonly cache: EncodingCache;
  readonly tokenizer: BpeTokenizer;
  readonly templateConfig: ChatTemplateConfig;
  readonly template: ChatTemplate;
  readonly infillFormat: InfillFormat | undefined;
  private readonly maxModelLength: number;

  constructor(files: TokenizerAndTemplateFiles, options: TokenizerOptions = {}, cache = new EncodingCache()) {
    this.cache = cache;
    this.tokenizer = new BpeTokenizer(limitVocabulary(files, options.vocabularySize));
    const { controlTokenMatcher, namedTokens } = this.tokenizer;
    const { templateDate, defaultTemplateArguments } = options;
    this.templateConfig = {
      sources: files.templates,
      controlTokens: controlTokenMatcher.tokens,
      namedTokens,
      templateDate,
      defaultTemplateArguments,
    };
    this.template = createChatTemplate(this.templateConfig);
    this.infillFormat = detectInfillFormat(controlTokenMatcher.tokens);
    this.maxModelLength = options.maxModelLength ?? Number.POSITIVE_INFINITY;
  }

  *encode(request: EncodeRequest): Coroutine<EncodedPrompt> {
    const { scopeKey } = request;
    const accumulator = new TokenAccumulator(
      scopeKey,
      this.cache.getScope(scopeKey),
      request.kind === 'text' || request.kind === 'infill' ? 'prompt' : 'messages',
    );
    if (request.kind === 'infill') return yield* this.encodeInfill(request, accumulator);
    if (request.kind !== 'text') {
      const { parts, text, offsets, forks } =
        request.kind === 'chat'
          ? renderAndProbeChat(this.template, request.chat, request.locations, request.forkQuery)
          : unpackRenderedChat(yield* deserializeBatches<PackedRenderedChat>(request.renderedChat));
      yield* this.encodeParts(parts, accumulator);
      return {
        tokens: accumulator.toTokenArray(),
        tokenCounts: yield* accumulator.countTokensBefore(offsets, text, this.tokenizer.tokenTable),
        forks: forks && (yield* this.resolveForks({ text, offsets, forks }, CHAT_CONTINUATIONS, accumulator)),
      };
    }
    const { controlTokenMatcher, promptAffixes } = this.tokenizer;
    // A prompt that starts with the BOS text does not get a second BOS.
    if (request.addSpecialTokens && controlTokenMatcher.matchAt(request.text, 0)?.id !== promptAffixes.prefixIds[0])
      accumulator.append(promptAffixes.prefixIds);
    const text = request.text.toWellFormed();
    yield* this.encodeParts(yield* controlTokenMatcher.splitInSteps(text), accumulator);
    if (request.addSpecialTokens) accumulator.append(promptAffixes.suffixIds);
    const end = { text, offsets: [text.length], forks: { textForks: [], breakpointCount: 1 } };
    const forks = request.findsForks ? yield* this.resolveForks(end, TEXT_CONTINUATIONS, accumulator) : undefined;
    return { tokens: accumulator.toTokenArray(), tokenCounts: [], forks };
  }

  clearCache(): void {
    this.cache.clear();
    this.tokenizer.clearWordCache();
  }

  /** An editor's next request has other text on the cursor's line, or another part of the file, so those are the forks. */
  private *encodeInfill(
    { infill, addSpecialTokens }: Extract<EncodeRequest, { kind: 'infill' }>,
    accumulator: TokenAccumulator,
  ): Coroutine<EncodedPrompt> {
    const { infillFormat, tokenizer } = this;
    if (!infillFormat) {
      const message =
        "'suffix' and /infill are not supported: this model's vocabulary has no fill-in-the-middle tokens, such as <|fim_prefix|>. Serve a code model.";
      throw new RequestError('invalid_request', message, 'suffix');
    }
    const { context, beforeCursor, afterCursor } = buildInfillSections(infillFormat, infill);
    if (addSpecialTokens) accumulator.append(tokenizer.promptAffixes.prefixIds);
    const contextEnd = yield* this.encodeInfillParts(context, accumulator);
    const cursor = yield* this.encodeInfillParts(beforeCursor, accumulator);
    yield* this.encodeInfillParts(afterCursor, accumulator);
    const tokens = accumulator.toTokenArray();
    // The token with the line break may merge with the indentation after it.
    const lineBreakIndex = tokens
      .subarray(0, cursor)
      .findLastIndex((token) => getTokenBytes(tokenizer.tokenTable, token).includes(LINE_FEED));
    const positions = [...(infill.contextFiles?.length ? [contextEnd] : []), Math.max(lineBreakIndex, 0)];
    return { tokens, tokenCounts: [], forks: { positions, stableTokenCounts: [] } };
  }

  /** Returns the prompt's token count after `parts`. */
  private *encodeInfillParts(parts: readonly InfillPart[], accumulator: TokenAccumulator): Coroutine<number> {
    for (const part of parts) {
      if ('text' in part) yield* this.encodeSegment(part.text, part.position, accumulator);
      else this.append([part.id], part.content, accumulator);
    }
    return accumulator.tokenCount;
  }

  private *resolveForks(
    { text, offsets, forks }: Required<Omit<ProbedChat, 'parts'>>,
    continuations: readonly string[],
    accumulator: TokenAccumulator,
  ): Coroutine<PromptForks> {
    const { tokenizer } = this;
    const sharedOffsets: number[] = [];
    for (const fork of forks.textForks)
      sharedOffsets.push(yield* findSharedOffset(tokenizer, text, fork, accumulator.scopeKey));
    for (const offset of offsets.slice(0, forks.breakpointCount)) {
      let stableOffset = offset;
      for (const continuation of continuations) {
        const sharedOffset = yield* findSharedOffset(tokenizer, text, { offset, continuation }, accumulator.scopeKey);
        stableOffset = Math.min(stableOffset, sharedOffset);
      }
      sharedOffsets.push(stableOffset);
    }
    const counts = yield* accumulator.countTokensBefore(sharedOffsets, text, tokenizer.tokenTable);
    return { positions: counts.splice(0, forks.textForks.length), stableTokenCounts: counts };
  }

  private *encodeParts(parts: Iterable<PromptPart>, accumulator: TokenAccumulator): Coroutine {
    let position: SegmentPosition = 'first';
    for (const part of parts) {
      if (typeof part === 'string') yield* this.encodeSegment(part, position, accumulator);
      else this.append([part.id], part.content, accumulator);
      if (typeof part !== 'string') position = getPositionAfter(part);
      yield;
    }
  }

  /**
   * Boundaries are searched from the segment's start, so segments with a common prefix have the same leading chunks.
   */
  private *encodeSegment(text: string, segmentPosition: SegmentPosition, accumulator: TokenAccumulator): Coroutine {
    const { cache, field } = accumulator;
    for (let start = 0; start < text.length;) {
      let [end, searchEnd] = [start + MIN_CHUNK_LENGTH, start + MIN_CHUNK_LENGTH];
      for (; end === searchEnd && end - start <= MAX_UNBROKEN_LENGTH; yield) {
        searchEnd += BOUNDARY_SEARCH_LENGTH;
        end = this.tokenizer.findNextBoundary(text, end, searchEnd);
      }
      if (end - start > MAX_UNBROKEN_LENGTH) {
        const message = `The prompt has a run of more than ${MAX_UNBROKEN_LENGTH} characters with no word break.`;
        throw new RequestError('context_length_exceeded', message, field);
      }
      const chunk = text.slice(start, end);
      const position = start === 0 ? segmentPosition : 'continued';
      const key = cache.createKey(position.charAt(0), chunk);
      let tokens = cache.get(key);
      if (!tokens) {
        tokens = yield* this.tokenizer.encode(chunk, position, accumulator.scopeKey);
        cache.set(key, tokens);
      }
      this.append(tokens, chunk, accumulator);
      start = end;
    }
  }

  private append(tokens: ArrayLike<number>, text: string, accumulator: TokenAccumulator): void {
    accumulator.append(tokens, text);
    if (accumulator.tokenCount <= this.maxModelLength + MAX_COUNTED_EXCESS_TOKENS) return;
    const limitMessage = `This model's maximum context length is ${this.maxModelLength} tokens.`;
    const message = `${limitMessage} However, your prompt is too long: it has at least ${accumulator.tokenCount} tokens.`;
    throw new RequestError('context_length_exceeded', message, accumulator.field);
  }
}
