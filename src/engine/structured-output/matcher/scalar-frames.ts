import type { NumberPlan } from '../plan/number-plan.ts';
import type { StringPlan } from '../plan/string-plan.ts';
import { COMPLETE, QUOTE } from './char-decoder.ts';
import {
  CharFrame,
  type Continuation,
  type Frame,
  type FrameExit,
  type ParseStep,
  type TokenScanner,
} from './frame.ts';
import { advanceCursor, canCloseString, isCursorStricter, type StringCursor } from './string-cursor.ts';
import { StringScanner } from './string-scanner.ts';

const NUMBER_BYTES = new Set(Buffer.from('0123456789+-.eE'));

/** Reads the rest of a string, after its opening quote. */
export class StringFrame implements Frame {
  private readonly plan: StringPlan;
  private readonly cursor: StringCursor;
  private readonly next: Continuation;

  constructor(plan: StringPlan, cursor: StringCursor, next: Continuation) {
    this.plan = plan;
    this.cursor = cursor;
    this.next = next;
  }

  advance(byte: number, step: ParseStep): void {
    const { plan, cursor } = this;
    if (byte !== QUOTE || cursor.decoderState !== COMPLETE) {
      const moved = advanceCursor(plan, cursor, byte);
      if (moved) step.frames.push(moved === cursor ? this : new StringFrame(plan, moved, this.next));
    } else if (canCloseString(plan, cursor)) {
      this.next(step);
    }
  }

  isStricterThanScanner(maxTokenBytes: number): boolean {
    return isCursorStricter(this.plan, this.cursor, maxTokenBytes);
  }

  createScanner(maxTokenBytes: number): TokenScanner {
    return new StringScanner(this.plan, this.cursor, maxTokenBytes);
  }

  getExit(): FrameExit | undefined {
    const { length, decoderState, excluded } = this.cursor;
    if (decoderState !== COMPLETE || excluded.length > 0) return undefined;
    const { minLength, maxLength } = this.plan.spec;
    return { frame: new CharFrame('"', this.next), minCharCount: minLength - length, maxCharCount: maxLength - length };
  }
}

/** Reads a number, which may end after any digit that makes it valid. */
export class NumberFrame implements Frame {
  private readonly plan: NumberPlan;
  private readonly excluded: readonly unknown[];
  private readonly next: Continuation;
  private readonly text: string;

  constructor(plan: NumberPlan, excluded: readonly unknown[], next: Continuation, text = '') {
    this.plan = plan;
    this.excluded = excluded;
    this.next = next;
    this.text = text;
  }

  advance(byte: number, step: ParseStep): void {
    if (!NUMBER_BYTES.has(byte)) return;
    const { plan, excluded, next } = this;
    const text = this.text + String.fromCharCode(byte);
    if (!plan.canFinish(text, excluded)) return;
    step.frames.push(new NumberFrame(plan, excluded, next, text));
    if (!step.isLastByte && plan.isComplete(text, excluded)) next(step);
  }
}
