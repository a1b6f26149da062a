import { CODE_POINT_COUNT } from '../regex/char-sets.ts';
import { ANY_TEXT, type Dfa, NO_CLASS } from '../regex/dfa.ts';
import { hasString, type StringSpec } from '../schema/value-set.ts';
import type { WorkBudget } from '../work-budget.ts';
import { type Domain, MAX_COUNT } from './value-plan.ts';

/** Strings longer than this are not counted. */
const MAX_COUNTED_LENGTH = 64;

/** Decides whether a prefix can still become a string that meets both the pattern and the length bounds. */
export class StringPlan implements Domain {
  readonly spec: StringSpec;
  readonly dfa: Dfa;
  readonly hasPattern: boolean;
  /** No state that can reach an accepting one needs more characters than this. */
  private readonly maxDistance: number;
  private readonly valueCount: number;
  /** `excessLengths[n][state]` is the minimum length beyond `n` of an accepted suffix of at least `n` characters. */
  private readonly excessLengths: Float64Array[];
  /** From this index on, `excessLengths` repeats. */
  private cycleStart = 0;

  constructor(spec: StringSpec, budget: WorkBudget) {
    this.spec = spec;
    this.dfa = spec.dfa;
    this.hasPattern = spec.dfa !== ANY_TEXT;
    this.excessLengths = [spec.dfa.distances];
    budget.consume(20 + spec.dfa.accepting.length / 4 + 4 * spec.excluded.length);
    this.maxDistance = spec.dfa.distances.reduce((max, next) => (next < Infinity ? Math.max(max, next) : max), 0);
    // Brent's cycle detection: compare with the row at the latest power of two.
    for (let length = 1; length <= spec.minLength; length++) {
      budget.consume(20 + spec.dfa.accepting.length + spec.dfa.transitions.length / 8);
      const row = this.computeRow(this.excessLengths.at(-1)!);
      if (row.every((excessLength, state) => excessLength === this.excessLengths[this.cycleStart]![state])) break;
      this.excessLengths.push(row);
      if (length >= 2 * this.cycleStart) this.cycleStart = length;
    }
    this.valueCount = this.countValues(budget);
  }

  isSatisfiable(): boolean {
    return this.valueCount > 0 && this.canFinish(0, 0, this.spec.excluded);
  }

  has(value: unknown): boolean {
    return typeof value === 'string' && hasString(this.spec, value);
  }

  count(): number {
    return this.valueCount;
  }

  /** The state after `codePoint`, or -1 if no string continues that way. `length` does not include it. */
  advance(state: number, length: number, codePoint: number): number {
    const charClass = this.dfa.alphabet.getClass(codePoint);
    if (charClass === NO_CLASS) return -1;
    const next = this.dfa.getNext(state, charClass);
    return this.isViable(next, length + 1) ? next : -1;
  }

  /** The length after one more character. Without a maximum, all lengths from the minimum on behave alike. */
  getNextLength(length: number): number {
    return length + Number(length < this.spec.minLength || this.spec.maxLength < Infinity);
  }

  canClose(state: number, length: number): boolean {
    return this.dfa.accepting[state]! && length >= this.spec.minLength;
  }

  /** Whether some suffix that is not one of `excluded` completes the string. */
  canFinish(state: number, length: number, excluded: readonly string[]): boolean {
    if (!this.isViable(state, length)) return false;
    if (excluded.length === 0 || (this.canClose(state, length) && !excluded.includes(''))) return true;
    return this.canContinue(state, length, excluded, 0, CODE_POINT_COUNT);
  }

  /** Like `canFinish`, for suffixes whose first code point is at least `start` and below `end`. */
  canContinue(state: number, length: number, excluded: readonly string[], start: number, end: number): boolean {
    const { alphabet } = this.dfa;
    for (let interval = alphabet.findInterval(start); (alphabet.starts[interval] ?? end) < end; interval++) {
      const first = Math.max(start, alphabet.starts[interval]!);
      const next = this.advance(state, length, first);
      if (next < 0) continue;
      if (excluded.length === 0) return true;
      const size = Math.min(end, alphabet.starts[interval + 1] ?? end) - first;
      if (size > excluded.length) return true;
      for (let codePoint = first; codePoint < first + size; codePoint++) {
        if (this.canFinish(next, length + 1, stripPrefix(excluded, codePoint))) return true;
      }
    }
    return false;
  }

  /** Whether a length bound may rule out some of the next `lookaheadLength` characters that the pattern allows. */
  isNearBound(length: number, lookaheadLength: number): boolean {
    const { minLength, maxLength } = this.spec;
    return (this.hasPattern && length < minLength) || maxLength - length <= lookaheadLength + this.maxDistance;
  }

  /** Whether some suffix completes the string. */
  isViable(state: number, length: number): boolean {
    const { excessLengths, cycleStart, spec } = this;
    const missing = length < spec.minLength ? spec.minLength - length : 0;
    const index =
      missing < excessLengths.length
        ? missing
        : cycleStart + ((missing - cycleStart) % (excessLengths.length - cycleStart));
    const excessLength = excessLengths[index]![state]!;
    return excessLength < Infinity && length + missing + excessLength <= spec.maxLength;
  }

  private countValues(budget: WorkBudget): number {
    const { dfa, spec } = this;
    const countSuffixes = (state: number, length: number): number => {
      if (!this.isViable(state, length)) return 0;
      if (length > MAX_COUNTED_LENGTH || (!this.hasPattern && spec.maxLength > 0)) return Infinity;
      budget.consume(dfa.classCount);
      let count = Number(this.canClose(state, length));
      for (let charClass = 0; charClass < dfa.classCount && count <= MAX_COUNT; charClass++) {
        count += dfa.alphabet.classSizes[charClass]! * countSuffixes(dfa.getNext(state, charClass), length + 1);
      }
      return count <= MAX_COUNT ? count : Infinity;
    };
    const unrestricted = { ...spec, excluded: [] };
    const total = countSuffixes(0, 0);
    return total < Infinity ? total - spec.excluded.filter((value) => hasString(unrestricted, value)).length : total;
  }

  private computeRow(previous: Float64Array): Float64Array {
    const { transitions, classCount } = this.dfa;
    const row = new Float64Array(previous.length).fill(Infinity);
    for (let state = 0, edge = 0; state < row.length; state++) {
      for (const end = edge + classCount; edge < end; edge++)
        row[state] = Math.min(row[state]!, previous[transitions[edge]!]!);
    }
    return row;
  }
}

/** The suffixes after `codePoint` of those `texts` that start with it. */
export function stripPrefix(texts: readonly string[], codePoint: number): readonly string[] {
  if (texts.length === 0) return texts;
  return texts
    .filter((text) => text.codePointAt(0) === codePoint)
    .map((text) => text.slice(codePoint > 0xffff ? 2 : 1));
}
