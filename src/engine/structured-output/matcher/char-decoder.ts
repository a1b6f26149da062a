import { CODE_POINT_COUNT } from '../regex/char-sets.ts';

// Decodes one character of a JSON string, byte by byte. A state is `bits << 5 | phase`, where `bits` is the part of
// the code point that has been read. In phase `COMPLETE` it is the entire code point.

export const QUOTE = 0x22;
export const INVALID = -1;
export const COMPLETE = 0;
/** Phases 1 to 3 count the UTF-8 continuation bytes that are missing. */
const UTF8_LAST = 3;
const ESCAPE = 4;
/** Phases 5 to 8 expect the four digits of `\uXXXX`. */
const HEX_FIRST = 5;
const HEX_LAST = 8;
/** Phases 9 to 14 expect the six characters of a low surrogate. */
const PAIR_FIRST = 9;
const PAIR_HIGH_DIGIT = 12;
const PAIR_LAST = 14;
const PAIR_PREFIXES = ['\\', 'u', 'dD'];
const ESCAPES = new Map([...'"\\/bfnrt'].map((char) => [char.charCodeAt(0), JSON.parse(`"\\${char}"`).charCodeAt(0)]));
const [PRINTABLE_START, PRINTABLE_END] = [0x20, 0x7f];
const ASTRAL_START = 0x10000;

export const getPhase = (state: number) => state & 31;
export const getBits = (state: number) => state >> 5;
const toState = (bits: number, phase: number) => (bits << 5) | phase;

/**
 * Pass `COMPLETE` for a character's first byte, which must not be a quote. If `isCanonical`, printable ASCII may not be
 * written as `\uXXXX`: under a pattern, a model whose preferred token is masked would otherwise fall back on escapes.
 */
export function decodeByte(state: number, byte: number, isCanonical: boolean): number {
  const phase = getPhase(state);
  const bits = getBits(state);
  if (phase === COMPLETE) {
    if (byte < 0x80) return byte < 0x20 ? INVALID : byte === 0x5c ? ESCAPE : toState(byte, COMPLETE);
    if (byte < 0xc2 || byte > 0xf4) return INVALID;
    return byte < 0xe0 ? toState(byte & 0x1f, 1) : byte < 0xf0 ? toState(byte & 0x0f, 2) : toState(byte & 7, 3);
  }
  if (phase <= UTF8_LAST) {
    const isOverlong = bits === 0 && byte < (phase === UTF8_LAST ? 0x90 : 0xa0);
    const isTooLarge = phase === UTF8_LAST && bits === 4 && byte >= 0x90;
    return byte >> 6 !== 2 || isOverlong || isTooLarge ? INVALID : toState((bits << 6) | (byte & 0x3f), phase - 1);
  }
  if (phase === ESCAPE)
    return byte === 0x75 ? HEX_FIRST : ESCAPES.has(byte) ? toState(ESCAPES.get(byte), COMPLETE) : INVALID;
  const next = decodeUnicodeEscape(bits, phase, String.fromCharCode(byte));
  const isPrintable = getPhase(next) === COMPLETE && getBits(next) >= PRINTABLE_START && getBits(next) < PRINTABLE_END;
  return isCanonical && isPrintable ? INVALID : next;
}

/** Like `decodeByte`, for text without escapes. */
export function decodeRawByte(state: number, byte: number): number {
  return state === COMPLETE && byte < 0x80 ? toState(byte, COMPLETE) : decodeByte(state, byte, false);
}

function decodeUnicodeEscape(bits: number, phase: number, char: string): number {
  const prefix = PAIR_PREFIXES[phase - PAIR_FIRST];
  if (prefix) return prefix.includes(char) ? toState(bits, phase + 1) : INVALID;
  const digit = Number.parseInt(char, 16);
  if (Number.isNaN(digit)) return INVALID;
  if (phase === PAIR_HIGH_DIGIT) return digit < 0xc ? INVALID : toState((bits << 2) | (digit & 3), phase + 1);
  const value = (bits << 4) | digit;
  if (phase === PAIR_LAST) return toState(ASTRAL_START + value, COMPLETE);
  if (phase !== HEX_LAST) return toState(value, phase + 1);
  return value >= 0xd800 && value < 0xdc00 ? toState(value - 0xd800, PAIR_FIRST) : toState(value, COMPLETE);
}

/** Whether `test` holds for one of the half-open code point ranges that `state` can complete to. */
export function matchesAnyRange(
  state: number,
  isCanonical: boolean,
  matchesRange: (start: number, end: number) => boolean,
): boolean {
  const phase = getPhase(state);
  const bits = getBits(state);
  if (phase <= UTF8_LAST) {
    const shortestForm = phase === UTF8_LAST ? ASTRAL_START : phase === 2 ? 0x800 : 0;
    return matchesRange(
      Math.max(shortestForm, bits << (6 * phase)),
      Math.min(CODE_POINT_COUNT, (bits + 1) << (6 * phase)),
    );
  }
  const matchesEscapedRange = (start: number, end: number) =>
    isCanonical && start < PRINTABLE_END
      ? (start < PRINTABLE_START && matchesRange(start, Math.min(end, PRINTABLE_START))) ||
        (end > PRINTABLE_END && matchesRange(PRINTABLE_END, end))
      : matchesRange(start, end);
  if (phase === ESCAPE && (matchesRange(QUOTE, QUOTE + 1) || matchesRange(0x5c, 0x5d))) return true;
  if (phase <= HEX_FIRST) return matchesEscapedRange(0, CODE_POINT_COUNT);
  if (phase >= PAIR_FIRST) {
    const shift = Math.min(10, 4 * (PAIR_LAST + 1 - phase));
    return matchesRange(ASTRAL_START + (bits << shift), ASTRAL_START + ((bits + 1) << shift));
  }
  const shift = 4 * (HEX_LAST + 1 - phase);
  const [start, end] = [bits << shift, (bits + 1) << shift];
  const [firstHigh, endHigh] = [Math.max(start, 0xd800) - 0xd800, Math.min(end, 0xdc00) - 0xd800];
  return (
    matchesEscapedRange(start, end) ||
    (firstHigh < endHigh && matchesRange(ASTRAL_START + (firstHigh << 10), ASTRAL_START + (endHigh << 10)))
  );
}
