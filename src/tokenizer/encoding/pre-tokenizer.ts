/** What precedes a text segment: nothing, an added token, or more of the same text. */
export type SegmentPosition = 'first' | 'afterToken' | 'continued';

/** Whether splitting any text between the adjacent code units `left` and `right` leaves its tokens unchanged. */
export type BoundaryPredicate = (left: number, right: number) => boolean;

/** Word splitting and the alphabet, which differ between byte-level and SentencePiece-style BPE. */
export interface PreTokenizer {
  readonly stripsLeadingSpace: boolean;
  readonly isBoundary: BoundaryPredicate;
  /** Lazily splits normalized text into words, which no merge crosses. A number is the id of a word that is one token. */
  splitWords(text: string, position: SegmentPosition): Iterable<string | number>;
  /** Accepts a word or any substring of one. */
  toVocabularyAlphabet(word: string): string;
  /** The bytes that a vocabulary entry decodes to. */
  getTokenBytes(tokenText: string, isAdded: boolean): Uint8Array;
}

/** SentencePiece's character for a space. */
export const METASPACE = '▁';

export function replaceSpace(codeUnit: number): number {
  return codeUnit === 0x20 ? METASPACE.charCodeAt(0) : codeUnit;
}

/** Packs two code units into one 32-bit integer, for use as a `Set` key. */
export function packCodeUnitPair(left: number, right: number): number {
  return (left << 16) | right;
}
