import { type StringPlan, stripPrefix } from '../plan/string-plan.ts';
import { COMPLETE, decodeByte, decodeRawByte, getBits, getPhase, INVALID } from './char-decoder.ts';
import { canFinishChar } from './string-scanner.ts';

/** A position in a string. */
export interface StringCursor {
  readonly state: number;
  /** In characters. */
  readonly length: number;
  /** The decoder's state within a character. */
  readonly decoderState: number;
  /** Suffixes that must not complete the string. */
  readonly excluded: readonly string[];
}

export function createCursor(plan: StringPlan, excludedValues: readonly unknown[]): StringCursor {
  const excluded = [...plan.spec.excluded, ...excludedValues.filter((value) => typeof value === 'string')];
  return { state: 0, length: 0, decoderState: COMPLETE, excluded };
}

export function canCloseString(plan: StringPlan, { state, length, decoderState, excluded }: StringCursor): boolean {
  return decoderState === COMPLETE && plan.canClose(state, length) && !excluded.includes('');
}

/** See `Frame.isStricterThanScanner`. */
export function isCursorStricter(plan: StringPlan, cursor: StringCursor, maxTokenBytes: number): boolean {
  const alwaysContinues = !plan.hasPattern && plan.spec.maxLength - cursor.length > maxTokenBytes + 1;
  return cursor.excluded.length > 0 && !alwaysContinues;
}

/**
 * Returns the same cursor if nothing changes, which lets the matcher reuse its mask. If `isRaw`, the string has no
 * escapes.
 */
export function advanceCursor(
  plan: StringPlan,
  cursor: StringCursor,
  byte: number,
  isRaw = false,
): StringCursor | undefined {
  const decoded = isRaw
    ? decodeRawByte(cursor.decoderState, byte)
    : decodeByte(cursor.decoderState, byte, plan.hasPattern);
  if (decoded === INVALID) return undefined;
  if (getPhase(decoded) !== COMPLETE) {
    const { state, length, excluded } = cursor;
    return canFinishChar(plan, state, length, decoded, excluded)
      ? { state, length, decoderState: decoded, excluded }
      : undefined;
  }
  const state = plan.advance(cursor.state, cursor.length, getBits(decoded));
  if (state < 0) return undefined;
  const length = plan.getNextLength(cursor.length);
  const excluded = stripPrefix(cursor.excluded, getBits(decoded));
  if (excluded.length > 0 && !plan.canFinish(state, length, excluded)) return undefined;
  const isUnchanged =
    state === cursor.state &&
    length === cursor.length &&
    cursor.decoderState === COMPLETE &&
    excluded === cursor.excluded;
  return isUnchanged ? cursor : { state, length, decoderState: COMPLETE, excluded };
}
