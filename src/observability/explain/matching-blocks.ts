/** A token range that occurs in both the current and the previous prompt. */
export interface MatchingBlock {
  readonly currentStart: number;
  readonly previousStart: number;
  readonly length: number;
}

/** Shorter matches occur in unrelated texts. */
const MIN_BLOCK_LENGTH = 16;
const WINDOW_SIZE = 8;
/** One window in `2 ** ANCHOR_BITS` is an anchor. */
const ANCHOR_BITS = 4;

/** A gear hash: a token is shifted out of the 32 bits after `WINDOW_SIZE` steps, so it needs no explicit removal. */
function rollHash(hash: number, token: number): number {
  return ((hash << (32 / WINDOW_SIZE)) + (Math.imul(token + 1, 0x9e3779b1) ^ (token << 7))) | 0;
}

function mixHash(hash: number): number {
  return Math.imul(hash ^ (hash >>> 15), 0x85ebca6b);
}

/** Returns a content-defined sample of window hashes, which is independent of the text's position in a prompt. */
export function computeAnchors(tokens: Int32Array): Set<number> {
  const anchors = new Set<number>();
  let [hash, previousWindowHash] = [0, 0];
  for (let index = 0; index < tokens.length; index++) {
    hash = rollHash(hash, tokens[index]!);
    if (index >= WINDOW_SIZE) previousWindowHash = rollHash(previousWindowHash, tokens[index - WINDOW_SIZE]!);
    if (mixHash(hash) >>> (32 - ANCHOR_BITS) === 0) anchors.add((mixHash(previousWindowHash) ^ hash) >> 1);
  }
  return anchors;
}

/** Returns non-overlapping matches of `current` in `previous`, ordered by `currentStart`, in linear time. */
export function findMatchingBlocks(current: Int32Array, previous: Int32Array): MatchingBlock[] {
  const shift = Math.clz32(previous.length * 2 + 64);
  /** The end of the first window with each hash, or 0. */
  const windowEnds = new Int32Array(2 ** (32 - shift));
  for (let index = 0, hash = 0; index < previous.length; index++) {
    hash = rollHash(hash, previous[index]!);
    if (index >= WINDOW_SIZE - 1) windowEnds[mixHash(hash) >>> shift] ||= index + 1;
  }
  const blocks: MatchingBlock[] = [];
  let matchedEnd = 0;
  for (let index = 0, hash = 0; index < current.length; index++) {
    hash = rollHash(hash, current[index]!);
    const windowEnd = index >= matchedEnd && windowEnds[mixHash(hash) >>> shift]!;
    if (!windowEnd) continue;
    const offset = windowEnd - 1 - index;
    let [start, end] = [index + 1, index + 1];
    while (start > matchedEnd && start + offset > 0 && current[start - 1] === previous[start - 1 + offset]) start--;
    if (end - start < WINDOW_SIZE) continue;
    while (end < current.length && end + offset < previous.length && current[end] === previous[end + offset]) end++;
    if (end - start < MIN_BLOCK_LENGTH) continue;
    blocks.push({ currentStart: start, previousStart: start + offset, length: end - start });
    matchedEnd = end;
  }
  return blocks;
}

/** Counts the matched tokens at or after position `start` of the current prompt. */
export function countMatchedTokens(blocks: readonly MatchingBlock[], start = 0): number {
  return blocks.reduce(
    (sum, { currentStart, length }) => sum + Math.max(0, currentStart + length - Math.max(currentStart, start)),
    0,
  );
}
