/**
 * Tags the character after it. String operations keep it with that character and otherwise ignore it: it has no length
 * and no effect on a comparison or a search. It is a lone surrogate, which no well-formed string contains.
 */
export const SENTINEL = '\ud800';
export const SENTINELS = /\ud800(?![\udc00-\udfff])/g;

export function removeSentinels(text: string): string {
  return text.isWellFormed() ? text : text.replace(SENTINELS, '');
}

/** Slices `text` by UTF-16 offsets into `removeSentinels(text)`, and keeps the sentinels of the selected characters. */
export function createSlicer(text: string): (start: number, end?: number) => string {
  if (text.isWellFormed()) return (start, end) => text.slice(start, end);
  const offsets = Array.from(text.matchAll(SENTINELS), ({ index }, count) => index - count);
  function toTaggedOffset(offset: number): number {
    let [low, high] = [0, offsets.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (offsets[middle]! < offset) low = middle + 1;
      else high = middle;
    }
    return offset + low;
  }
  return (start, end = text.length) => text.slice(toTaggedOffset(start), toTaggedOffset(end));
}

/** One string for each code point, with its sentinel. */
export function splitCodePoints(text: string): string[] {
  return text.match(/\ud800*[^\ud800]/gu) ?? [];
}
