import type { Frame, ParseStep } from './frame.ts';

const [TAB, NEWLINE, SPACE] = [0x09, 0x0a, 0x20];
/** Enough for indentation, while preventing a model from generating unbounded whitespace. */
const MAX_INDENTS = new Map([
  [SPACE, 16],
  [TAB, 8],
]);

/** The whitespace that may still come, as a state of a small automaton. */
export interface WhitespaceState {
  readonly canSkip: boolean;
  readonly successors: ReadonlyMap<number, WhitespaceState>;
}

/** Where JSON may have whitespace. */
export interface JsonStyle {
  readonly insideBrackets: WhitespaceState;
  readonly afterSeparator: WhitespaceState;
}

const NO_SPACE: WhitespaceState = { canSkip: true, successors: new Map() };
const ONE_SPACE: WhitespaceState = { canSkip: false, successors: new Map([[SPACE, NO_SPACE]]) };
const INDENT: WhitespaceState = {
  canSkip: true,
  successors: new Map(MAX_INDENTS.entries().map(([byte, max]) => [byte, buildRun(byte, max - 1)])),
};
const SPACE_OR_LINE: WhitespaceState = {
  canSkip: true,
  successors: new Map([...ONE_SPACE.successors, [NEWLINE, INDENT]]),
};

export const INDENTED_STYLE: JsonStyle = { insideBrackets: SPACE_OR_LINE, afterSeparator: SPACE_OR_LINE };
/** As chat templates write a tool call, so that a replayed call is the text that was generated. */
export const TEMPLATE_STYLE: JsonStyle = { insideBrackets: NO_SPACE, afterSeparator: ONE_SPACE };
export const COMPACT_STYLE: JsonStyle = { insideBrackets: NO_SPACE, afterSeparator: NO_SPACE };

function buildRun(byte: number, maxCount: number): WhitespaceState {
  return maxCount === 0 ? NO_SPACE : { canSkip: true, successors: new Map([[byte, buildRun(byte, maxCount - 1)]]) };
}

export function allowWhitespace(whitespace: WhitespaceState | undefined, frame: Frame): Frame {
  return !whitespace || whitespace === NO_SPACE ? frame : new WhitespaceFrame(whitespace, frame);
}

class WhitespaceFrame implements Frame {
  private readonly whitespace: WhitespaceState;
  private readonly following: Frame;

  constructor(whitespace: WhitespaceState, following: Frame) {
    this.whitespace = whitespace;
    this.following = following;
  }

  advance(byte: number, step: ParseStep): void {
    const successor = byte <= SPACE ? this.whitespace.successors.get(byte) : undefined;
    if (successor) step.frames.push(allowWhitespace(successor, this.following));
    else if (this.whitespace.canSkip) this.following.advance(byte, step);
  }
}
