import { StringDecoder } from 'node:string_decoder';
import { type PackedLogprobs, readTokenLogprobs } from '../../common/packed-logprobs.ts';
import type { Coroutine } from '../../common/threads/time-slices.ts';
import type { TokenLogprobs } from '../../engine/engine.ts';
import { concatTokenBytes, type DecoderOptions, type TokenDecoder } from '../../tokenizer/token-table.ts';
import type { TokenizerClient } from '../../tokenizer/tokenizer-client.ts';
import type { LogprobEntry } from '../generation.ts';

/** With long tokens, this yields strings in V8's large-object space, which the garbage collector does not copy. */
const TOKENS_PER_YIELD = 16_384;
const LOGPROBS_PER_YIELD = 2048;

export interface DecodedText {
  readonly text: string;
  readonly logprobs: readonly LogprobEntry[];
}

/** Decodes a sequence one token at a time, and computes each logprob entry's `textOffset`. */
export class IncrementalDetokenizer {
  private readonly tokenizer: TokenizerClient;
  /** In code points. */
  textOffset = 0;
  private readonly decoder: TokenDecoder;

  constructor(tokenizer: TokenizerClient, options: DecoderOptions) {
    this.tokenizer = tokenizer;
    this.decoder = tokenizer.createDecoder(options);
  }

  /** With null `logprobs`, the token gets an entry whose `logprob` is null. */
  push(token: number, logprobs?: TokenLogprobs | null): DecodedText {
    const text = this.decoder.push(token);
    if (logprobs === undefined) return { text, logprobs: [] };
    const entry = this.createEntry(token, logprobs);
    this.textOffset += [...text].length;
    return { text, logprobs: [entry] };
  }

  createEntry(token: number, logprobs: TokenLogprobs | null): LogprobEntry {
    const { tokenizer, textOffset } = this;
    const alternatives = (logprobs?.top ?? []).map((top) => ({
      bytes: tokenizer.getTokenBytes(top.token),
      logprob: top.logprob,
    }));
    return { bytes: tokenizer.getTokenBytes(token), textOffset, logprob: logprobs?.logprob ?? null, alternatives };
  }

  flush(): string {
    return this.decoder.flush();
  }
}

/**
 * Decodes a prompt, including special tokens, in batches with their logprobs. `emit` also gets the length of the text so
 * far, in code points.
 */
export function* decodeScoredPrompt(
  tokenizer: TokenizerClient,
  tokens: Int32Array,
  packed: PackedLogprobs,
  emit: (decoded: DecodedText, textOffset: number) => void,
): Coroutine {
  const detokenizer = new IncrementalDetokenizer(tokenizer, { skipSpecialTokens: false, atTextStart: true });
  const batchLength = Math.ceil(LOGPROBS_PER_YIELD / (1 + packed.topCount));
  for (let start = 0; start < tokens.length; start += batchLength) {
    const end = Math.min(tokens.length, start + batchLength);
    const logprobs: LogprobEntry[] = [];
    let text = '';
    for (let position = start; position < end; position++) {
      const decoded = detokenizer.push(tokens[position]!, position > 0 ? readTokenLogprobs(packed, position) : null);
      text += decoded.text;
      logprobs.push(...decoded.logprobs);
    }
    const remainder = end === tokens.length ? detokenizer.flush() : '';
    emit({ text: text + remainder, logprobs }, detokenizer.textOffset + [...remainder].length);
    yield;
  }
}

/** Decodes a complete sequence, including special tokens. */
export function* decodeText(tokenizer: TokenizerClient, tokens: Int32Array): Coroutine<string> {
  const decoder = new StringDecoder();
  let text = '';
  for (let start = 0; start < tokens.length; start += TOKENS_PER_YIELD) {
    text += decoder.write(concatTokenBytes(tokenizer.tokenTable, tokens.subarray(start, start + TOKENS_PER_YIELD)));
    yield;
  }
  text += decoder.end();
  return tokenizer.tokenTable.stripsLeadingSpace && text.startsWith(' ') ? text.slice(1) : text;
}

/** Concatenates the bytes of `tokens`, including special tokens. Unlike `decodeText`, it keeps a leading space. */
export function decodeRawText(tokenizer: TokenizerClient, tokens: Int32Array): string {
  return concatTokenBytes(tokenizer.tokenTable, tokens).toString();
}
