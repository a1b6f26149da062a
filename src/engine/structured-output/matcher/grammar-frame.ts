import type { GrammarAutomaton, ParserState } from '../cfg/grammar-automaton.ts';
import { WorkBudget } from '../work-budget.ts';
import { COMPLETE, decodeRawByte, getBits, getPhase, INVALID, matchesAnyRange } from './char-decoder.ts';
import { CONTINUE, type Frame, type ParseStep, REJECT, type TokenScanner } from './frame.ts';
import { MAX_PLAIN_LENGTH, PLAIN_CHARS } from './plain-tokens.ts';

/** For one mask or one byte. Only transitions that are not cached cost any. */
const MAX_PARSE_UNITS = 10_000_000;
const MIN_LEAD_BYTE = 0xc0;

/** Reads the rest of the output as a text of a context-free grammar. It and its scanner throw a `BudgetExceededError`. */
export class GrammarFrame implements Frame {
  readonly canEnd: boolean;
  private readonly automaton: GrammarAutomaton;
  private readonly state: ParserState;
  private readonly decoderState: number;

  constructor(automaton: GrammarAutomaton, state = automaton.start, decoderState = COMPLETE) {
    this.canEnd = state.isAccepting && decoderState === COMPLETE;
    this.automaton = automaton;
    this.state = state;
    this.decoderState = decoderState;
  }

  advance(byte: number, step: ParseStep): void {
    const scanner = this.createScanner();
    if (scanner.scan(0, byte) === REJECT || !scanner.canEndAt(0)) return;
    const [state, decoderState] = [scanner.states[1]!, scanner.decoderStates[1]!];
    const isUnchanged = state === this.state && decoderState === this.decoderState;
    step.frames.push(isUnchanged ? this : new GrammarFrame(this.automaton, state, decoderState));
  }

  createScanner(): GrammarScanner {
    return new GrammarScanner(this.automaton, this.state, this.decoderState);
  }
}

/** A parser state includes its stacks, so no token exits the frame, and the scan is the entire mask. */
class GrammarScanner implements TokenScanner {
  // The position before the byte at each index.
  readonly states: ParserState[];
  readonly decoderStates: number[];
  private readonly automaton: GrammarAutomaton;
  private readonly budget = new WorkBudget(MAX_PARSE_UNITS);

  constructor(automaton: GrammarAutomaton, state: ParserState, decoderState: number) {
    this.automaton = automaton;
    this.states = [state];
    this.decoderStates = [decoderState];
  }

  get key(): string {
    return `grammar ${this.states[0]!.id} ${this.decoderStates[0]}`;
  }

  scan(index: number, byte: number): number {
    const decoded = decodeRawByte(this.decoderStates[index]!, byte);
    if (decoded === INVALID) return REJECT;
    const state = this.states[index]!;
    const isComplete = getPhase(decoded) === COMPLETE;
    const next = isComplete ? this.automaton.advance(state, getBits(decoded), this.budget) : state;
    // Rejecting a lead byte skips its subtree, which is much of a multilingual vocabulary.
    if (next === null || (byte >= MIN_LEAD_BYTE && !this.canFinishChar(state, decoded))) return REJECT;
    this.states[index + 1] = next;
    this.decoderStates[index + 1] = isComplete ? COMPLETE : decoded;
    return CONTINUE;
  }

  canEndAt(index: number): boolean {
    const decoderState = this.decoderStates[index + 1]!;
    return decoderState === COMPLETE || this.canFinishChar(this.states[index + 1]!, decoderState);
  }

  getPlainLength(): number | undefined {
    if (this.decoderStates[0] !== COMPLETE) return undefined;
    return this.automaton.findUniformLength(this.states[0]!, PLAIN_CHARS, MAX_PLAIN_LENGTH, this.budget);
  }

  private canFinishChar(state: ParserState, decoderState: number): boolean {
    const { automaton, budget } = this;
    return matchesAnyRange(decoderState, false, (start, end) => automaton.canContinue(state, start, end, budget));
  }
}
