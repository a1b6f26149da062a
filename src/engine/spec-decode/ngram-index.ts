const NGRAM_SIZE = 3;
/** A longer match does not predict better, so it is not measured. */
const MAX_MATCH_LENGTH = 16;

/** Finds an earlier occurrence of the suffix of a growing token sequence. */
export class NgramIndex {
  /** The position after the occurrence that `findMatch` found, from which draft tokens are copied. */
  matchEnd = 0;
  /** The length of that occurrence, or 0 if there is none. */
  matchLength = 0;
  /** By n-gram hash, the position after the most recent occurrence. A collision only causes a missed match. */
  private readonly endPositions: Int32Array;
  private readonly hashShift: number;
  private indexedLength = NGRAM_SIZE;
  private searchedLength = 0;

  constructor(expectedLength: number) {
    this.hashShift = Math.clz32(expectedLength) - 1;
    this.endPositions = new Int32Array(2 ** (32 - this.hashShift));
  }

  /** Indexes the new tokens, and updates `matchEnd` and `matchLength`. */
  findMatch(tokens: Int32Array, length: number): void {
    if (length <= NGRAM_SIZE || length === this.searchedLength) return;
    for (let end = this.indexedLength; end < length; end++) this.endPositions[this.hashNgram(tokens, end)] = end;
    // Indexing the suffix now saves the next call a cache miss.
    const slot = this.hashNgram(tokens, length);
    const recentEnd = this.endPositions[slot]!;
    this.endPositions[slot] = length;
    this.indexedLength = length + 1;
    // The previous match is extended unless the most recent occurrence is longer.
    const extendedEnd = this.matchLength > 0 ? this.matchEnd + length - this.searchedLength : 0;
    const extendedLength = getSuffixMatchLength(tokens, extendedEnd, length);
    const mayBeLonger = extendedLength < MAX_MATCH_LENGTH && recentEnd !== extendedEnd;
    const recentLength = mayBeLonger ? getSuffixMatchLength(tokens, recentEnd, length) : 0;
    this.matchEnd = recentLength > extendedLength ? recentEnd : extendedEnd;
    this.matchLength = Math.max(recentLength, extendedLength);
    this.searchedLength = length;
  }

  private hashNgram(tokens: Int32Array, end: number): number {
    let hash = 0;
    for (let position = end - NGRAM_SIZE; position < end; position++) {
      hash = Math.imul(hash + tokens[position]! + 1, 0x9e3779b1);
    }
    return hash >>> this.hashShift;
  }
}

/**
 * The length of the common suffix of the first `end` and the first `length` tokens, or 0 if it is below `NGRAM_SIZE`.
 */
function getSuffixMatchLength(tokens: Int32Array, end: number, length: number): number {
  const maxLength = Math.min(end, MAX_MATCH_LENGTH);
  let count = 0;
  while (count < maxLength && tokens[end - 1 - count] === tokens[length - 1 - count]) count++;
  return count >= NGRAM_SIZE ? count : 0;
}
