import { type CharSet, CODE_POINT_COUNT, hasChar } from '../regex/char-sets.ts';
import { COMPLETE, decodeRawByte, getBits, getPhase, INVALID } from './char-decoder.ts';
import { createMask, setBit, TokenTrie } from './token-trie.ts';

/** The characters that free text seldom excludes: space, letters, digits, and all above U+009F but line separators. */
export const PLAIN_CHARS: CharSet = [
  ...[0x20, 0x21, 0x30, 0x3a, 0x41, 0x5b, 0x61, 0x7b],
  ...[0xa0, 0x2028, 0x202a, CODE_POINT_COUNT],
];
/** A longer token is not plain. */
export const MAX_PLAIN_LENGTH = 24;

/** Partitions a vocabulary into the tokens of only `PLAIN_CHARS`, which are most, and the others. */
export class PlainTokens {
  readonly otherTokens: TokenTrie;
  /** `masks[n]` has the plain tokens of at most `n` characters. */
  readonly masks: readonly Int32Array[];

  constructor({ tokens }: TokenTrie, tokenTexts: readonly string[]) {
    const masks = Array.from({ length: MAX_PLAIN_LENGTH + 1 }, () => createMask(tokenTexts.length));
    const otherTokens: number[] = [];
    for (const token of tokens) {
      const mask = masks[countPlainChars(tokenTexts[token]!)];
      if (mask) setBit(mask, token);
      else otherTokens.push(token);
    }
    for (let length = 1; length < masks.length; length++)
      masks[length] = masks[length]!.map((word, index) => word | masks[length - 1]![index]!);
    this.otherTokens = new TokenTrie(otherTokens, tokenTexts);
    this.masks = masks;
  }
}

/** Returns Infinity unless `bytes` is a sequence of complete plain characters. */
function countPlainChars(bytes: string): number {
  let [charCount, decoderState] = [0, COMPLETE];
  for (let index = 0; index < bytes.length; index++) {
    decoderState = decodeRawByte(decoderState, bytes.charCodeAt(index));
    if (decoderState === INVALID) return Infinity;
    if (getPhase(decoderState) !== COMPLETE) continue;
    if (!hasChar(PLAIN_CHARS, getBits(decoderState))) return Infinity;
    charCount++;
    decoderState = COMPLETE;
  }
  return decoderState === COMPLETE ? charCount : Infinity;
}
