import { crc32 } from 'node:zlib';
import { LRUCache } from 'lru-cache';
import { findMatchingBlocks } from './matching-blocks.ts';

/** Requests that share this many leading tokens are assumed to come from the same application. */
const KEY_PREFIX_TOKENS = 48;
const MIN_RECOMPUTED_TOKENS = 128;
const MIN_PROMPT_FRACTION = 0.15;
/** A popular document is rarely retrieved this many times in a row without ever being ranked first. */
const MIN_STREAK_LENGTH = 8;

interface Streak {
  readonly tokens: Int32Array;
  readonly requestCount: number;
  readonly atMs: number;
}

/** Detects static text after a long dynamic part, from its being recomputed in consecutive requests. */
export class RecomputedTextDetector {
  private readonly streaks: LRUCache<string, Streak>;

  constructor(maxTokens: number) {
    this.streaks = new LRUCache({ max: 64, maxSize: maxTokens, sizeCalculation: ({ tokens }) => tokens.length });
  }

  /** Returns whether the tokens of `prompt` after `matchLength` contain such text. */
  recordPrompt(clientKey: string, prompt: Int32Array, matchLength: number, atMs: number): boolean {
    const suffix = prompt.subarray(matchLength);
    if (suffix.length < MIN_RECOMPUTED_TOKENS) return false;
    const key = `${matchLength < KEY_PREFIX_TOKENS ? '' : crc32(prompt.subarray(0, KEY_PREFIX_TOKENS))} ${clientKey}`;
    const streak = this.streaks.get(key);
    const [longestBlock] = streak ? findMatchingBlocks(suffix, streak.tokens).sort((a, b) => b.length - a.length) : [];
    const extendsStreak =
      longestBlock !== undefined &&
      longestBlock.length >= Math.max(MIN_RECOMPUTED_TOKENS, MIN_PROMPT_FRACTION * prompt.length);
    const tokens = extendsStreak
      ? suffix.slice(longestBlock.currentStart, longestBlock.currentStart + longestBlock.length)
      : suffix.slice();
    const requestCount = extendsStreak ? streak!.requestCount + 1 : 1;
    this.streaks.set(key, { tokens, requestCount, atMs });
    return requestCount >= MIN_STREAK_LENGTH;
  }

  expire(cutoffMs: number): void {
    for (const [key, { atMs }] of [...this.streaks]) if (atMs <= cutoffMs) this.streaks.delete(key);
  }
}
