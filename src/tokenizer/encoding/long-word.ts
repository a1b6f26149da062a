import type { BPE } from '@huggingface/tokenizers';
import type { Coroutine } from '../../common/threads/time-slices.ts';

const BLOCK_PATTERN = /[\s\S]{1,96}/gu;

/**
 * Applies BPE to a long word block by block, because the library takes seconds for a megabyte and cannot yield.
 *
 * The result is exact. A token list is the encoding of its text if each adjacent pair, encoded on its own, is
 * unchanged: the first merge to cross a boundary in the entire text would also cross it in that pair. The tokens on
 * both sides of a block boundary already satisfy this, so only that boundary is checked, with backtracking until it
 * holds.
 */
export function* mergeLongWord(
  word: string,
  model: BPE,
  toVocabularyAlphabet: (text: string) => string,
): Coroutine<string[]> {
  const tokens: string[] = [];
  for (const [block] of word.matchAll(BLOCK_PATTERN)) {
    let unmerged = toVocabularyAlphabet(block);
    for (let backtrackCount = 1; unmerged !== ''; backtrackCount *= 2) {
      unmerged = tokens.splice(-backtrackCount).join('') + unmerged;
      const merged = model.bpe(unmerged);
      const last = tokens.at(-1);
      if (last !== undefined && model.bpe(last + merged[0])[0] !== last) continue;
      tokens.push(...merged);
      break;
    }
    yield;
  }
  return tokens;
}
