import type { StringPlan } from '../plan/string-plan.ts';
import { NO_CLASS } from '../regex/dfa.ts';
import {
  COMPLETE,
  decodeByte,
  decodeRawByte,
  getBits,
  getPhase,
  INVALID,
  matchesAnyRange,
  QUOTE,
} from './char-decoder.ts';
import { CONTINUE, EXIT, REJECT, type TokenEnd, type TokenScanner } from './frame.ts';

/** Whether the character that `decoderState` has begun can become one after which the string can be finished. */
export function canFinishChar(
  plan: StringPlan,
  state: number,
  length: number,
  decoderState: number,
  excluded: readonly string[] = [],
): boolean {
  return matchesAnyRange(decoderState, plan.hasPattern, (start, end) =>
    plan.canContinue(state, length, excluded, start, end),
  );
}

/** Runs a string's automaton over tokens. */
export class StringScanner implements TokenScanner {
  readonly key: string;
  readonly bounds: TokenScanner['bounds'];
  private readonly plan: StringPlan;
  private readonly startLength: number;
  private readonly isRaw: boolean;
  // The position before the byte at each index.
  private readonly states: number[];
  private readonly decoderStates: number[];
  private readonly charCounts = [0];

  /** If `isRaw`, the string has no escapes and no closing quote. */
  constructor(
    plan: StringPlan,
    start: { state: number; length: number; decoderState: number },
    maxTokenBytes: number,
    isRaw = false,
  ) {
    const isNearBound = plan.isNearBound(start.length, maxTokenBytes);
    this.key = `string ${plan.dfa.id} ${start.state} ${start.decoderState} ${isNearBound} ${isRaw}`;
    this.isRaw = isRaw;
    this.plan = plan;
    this.startLength = start.length;
    this.states = [start.state];
    this.decoderStates = [start.decoderState];
    if (!isNearBound) return;
    const ends = new Map<number | string, TokenEnd>();
    const { minLength, maxLength } = plan.spec;
    this.bounds = {
      key: `${Math.max(0, minLength - start.length)} ${maxLength - start.length}`,
      getEnd: (index) => {
        const end = {
          state: this.states[index + 1]!,
          charCount: this.charCounts[index + 1]!,
          decoderState: this.decoderStates[index + 1]!,
        };
        const key = end.state * (maxTokenBytes + 1) + end.charCount;
        return ends.getOrInsert(end.decoderState === COMPLETE ? key : `${key} ${end.decoderState}`, end);
      },
      allowsEnd: ({ state, charCount, decoderState }) =>
        decoderState === COMPLETE
          ? plan.isViable(state, start.length + charCount)
          : canFinishChar(plan, state, start.length + charCount, decoderState),
    };
  }

  scan(index: number, byte: number): number {
    const { dfa, hasPattern } = this.plan;
    const decoderState = this.decoderStates[index]!;
    let state = this.states[index]!;
    if (byte === QUOTE && decoderState === COMPLETE && !this.isRaw) return dfa.accepting[state] ? EXIT : REJECT;
    const decoded = this.isRaw ? decodeRawByte(decoderState, byte) : decodeByte(decoderState, byte, hasPattern);
    if (decoded === INVALID) return REJECT;
    const isComplete = getPhase(decoded) === COMPLETE;
    if (isComplete) {
      const charClass = dfa.alphabet.getClass(getBits(decoded));
      if (charClass === NO_CLASS) return REJECT;
      state = dfa.getNext(state, charClass);
      if (dfa.distances[state] === Infinity) return REJECT;
    }
    this.states[index + 1] = state;
    this.decoderStates[index + 1] = isComplete ? COMPLETE : decoded;
    this.charCounts[index + 1] = this.charCounts[index]! + (isComplete ? 1 : 0);
    return CONTINUE;
  }

  /** Whether the pattern accepts the text before the byte at `index`. */
  isAcceptingAt(index: number): boolean {
    return this.decoderStates[index] === COMPLETE && this.plan.dfa.accepting[this.states[index]!]!;
  }

  countChars(index: number): number {
    return this.charCounts[index]!;
  }

  canEndAt(index: number): boolean {
    const decoderState = this.decoderStates[index + 1]!;
    // With bounds, `allowsEnd` decides. Otherwise all lengths that share this `key` give the same result.
    if (decoderState === COMPLETE || this.bounds) return true;
    return canFinishChar(this.plan, this.states[index + 1]!, this.startLength, decoderState);
  }
}
