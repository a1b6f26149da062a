import type { StringPlan } from '../plan/string-plan.ts';
import {
  type Continuation,
  EXIT,
  type Frame,
  LiteralFrame,
  type ParseStep,
  REJECT,
  type TokenScanner,
  toByteString,
} from './frame.ts';
import { advanceCursor, canCloseString, createCursor, isCursorStricter, type StringCursor } from './string-cursor.ts';
import { StringScanner } from './string-scanner.ts';
import { buildMarkerTransitions } from './text-frame.ts';

/** How a string without escapes ends, and an automaton over its bytes that excludes what a parser would misread. */
export interface RawStringRule {
  /** Equal for equal rules. */
  readonly key: string;
  /** From `toByteString`. */
  readonly endBytes: string;
  /** The successor of a state is at `256 * state + byte`. State 0 is the start. */
  readonly transitions: Uint16Array;
  readonly rejectedState: number;
}

/** The string must not contain `end`, even without its padding. */
export function createRawValueRule(end: string): RawStringRule {
  const marker = toByteString(end.trim());
  const transitions = buildMarkerTransitions(marker);
  return { key: `value ${end}`, endBytes: toByteString(end), transitions, rejectedState: marker.length };
}

/** The key must not contain a control character or any of the ASCII `reservedChars`, nor start with a space. */
export function createRawKeyRule(end: string, reservedChars: string): RawStringRule {
  const [laterState, rejectedState] = [1, 2];
  const transitions = new Uint16Array(256 * rejectedState).map((_, index) => {
    const isReserved = index <= 0x20 || index % 256 < 0x20 || reservedChars.includes(String.fromCharCode(index % 256));
    return isReserved ? rejectedState : laterState;
  });
  return { key: `key ${reservedChars} ${end}`, endBytes: toByteString(end), transitions, rejectedState };
}

interface RawString {
  readonly plan: StringPlan;
  readonly rule: RawStringRule;
  readonly endFrame: Frame;
}

/** Reads a string without escapes, and its end marker. A prefix of the marker is read both as text and as the marker. */
export class RawStringFrame implements Frame {
  private readonly string: RawString;
  private readonly cursor: StringCursor;
  private readonly ruleState: number;

  static start(plan: StringPlan, excluded: readonly unknown[], rule: RawStringRule, next: Continuation): Frame {
    const endFrame = new LiteralFrame([{ bytes: rule.endBytes, next }]);
    return new RawStringFrame({ plan, rule, endFrame }, createCursor(plan, excluded), 0);
  }

  constructor(string: RawString, cursor: StringCursor, ruleState: number) {
    this.string = string;
    this.cursor = cursor;
    this.ruleState = ruleState;
  }

  advance(byte: number, step: ParseStep): void {
    const { string, cursor } = this;
    const { plan, rule, endFrame } = string;
    if (byte === rule.endBytes.charCodeAt(0) && canCloseString(plan, cursor)) endFrame.advance(byte, step);
    const ruleState = rule.transitions[256 * this.ruleState + byte]!;
    const moved = ruleState === rule.rejectedState ? undefined : advanceCursor(plan, cursor, byte, true);
    if (!moved) return;
    const isUnchanged = moved === cursor && ruleState === this.ruleState;
    step.frames.push(isUnchanged ? this : new RawStringFrame(string, moved, ruleState));
  }

  isStricterThanScanner(maxTokenBytes: number): boolean {
    return isCursorStricter(this.string.plan, this.cursor, maxTokenBytes);
  }

  createScanner(maxTokenBytes: number): TokenScanner {
    const { plan, rule } = this.string;
    const scanner = new StringScanner(plan, this.cursor, maxTokenBytes, true);
    const endByte = rule.endBytes.charCodeAt(0);
    const ruleStates = [this.ruleState];
    return {
      key: `${scanner.key} ${this.ruleState} ${rule.key}`,
      bounds: scanner.bounds,
      canEndAt: (index) => scanner.canEndAt(index),
      scan(index, byte) {
        if (byte === endByte && scanner.isAcceptingAt(index)) return EXIT;
        ruleStates[index + 1] = rule.transitions[256 * ruleStates[index]! + byte]!;
        return ruleStates[index + 1] === rule.rejectedState ? REJECT : scanner.scan(index, byte);
      },
    };
  }
}
