import type { WorkBudget } from '../work-budget.ts';
import { type CharSet, CODE_POINT_COUNT, findUpperBound, hasChar, SURROGATES } from './char-sets.ts';

/** The class of the surrogates, which are not characters. */
export const NO_CLASS = -1;

/** Partitions the code points into classes that an automaton does not distinguish. */
export class Alphabet {
  /** The first code point of each interval. */
  readonly starts: readonly number[];
  readonly intervalClasses: readonly number[];
  /** One code point of each class. */
  readonly representatives: number[] = [];
  readonly classSizes: number[] = [];
  private readonly asciiClasses: Int32Array;

  /** `getSignature` is constant between `boundaries`, and equal for code points of one class. */
  constructor(boundaries: readonly number[], getSignature: (codePoint: number) => string) {
    const starts = [...new Set([0, ...SURROGATES, ...boundaries])].filter((start) => start < CODE_POINT_COUNT);
    this.starts = starts.sort((first, second) => first - second);
    const classes = new Map<string, number>();
    this.intervalClasses = starts.map((start, index) => {
      if (hasChar(SURROGATES, start)) return NO_CLASS;
      const charClass = classes.getOrInsertComputed(getSignature(start), () => this.representatives.push(start) - 1);
      this.classSizes[charClass] = (this.classSizes[charClass] ?? 0) + (starts[index + 1] ?? CODE_POINT_COUNT) - start;
      return charClass;
    });
    this.asciiClasses = new Int32Array(0x80).map((_, codePoint) => this.intervalClasses[this.findInterval(codePoint)]!);
  }

  findInterval(codePoint: number): number {
    return findUpperBound(this.starts, codePoint) - 1;
  }

  /** One code point of each class that intersects `set`. */
  listRepresentatives(set: CharSet): number[] {
    const { starts } = this;
    const classes = this.intervalClasses.filter((charClass, index) => {
      const [start, end] = [starts[index]!, starts[index + 1] ?? CODE_POINT_COUNT];
      return charClass !== NO_CLASS && (hasChar(set, start) || (set[findUpperBound(set, start)] ?? end) < end);
    });
    return [...new Set(classes)].map((charClass) => this.representatives[charClass]!);
  }

  getClass(codePoint: number): number {
    return codePoint < 0x80 ? this.asciiClasses[codePoint]! : this.intervalClasses[this.findInterval(codePoint)]!;
  }
}

/** A complete deterministic automaton over code points. State 0 is the start. */
export class Dfa {
  private static nextId = 0;
  readonly id = Dfa.nextId++;
  readonly alphabet: Alphabet;
  readonly classCount: number;
  readonly transitions: Int32Array;
  readonly accepting: readonly boolean[];
  /** For each state, the minimum number of characters to an accepting state, or Infinity. */
  readonly distances: Float64Array;

  constructor(alphabet: Alphabet, transitions: Int32Array, accepting: readonly boolean[]) {
    this.alphabet = alphabet;
    this.classCount = alphabet.representatives.length;
    this.transitions = transitions;
    this.accepting = accepting;
    this.distances = this.computeDistances();
  }

  getNext(state: number, charClass: number): number {
    return this.transitions[state * this.classCount + charClass]!;
  }

  accepts(text: string): boolean {
    let state = 0;
    for (const char of text.toWellFormed()) state = this.getNext(state, this.alphabet.getClass(char.codePointAt(0)!));
    return this.accepting[state]!;
  }

  private computeDistances(): Float64Array {
    const { transitions, accepting, classCount } = this;
    // The transitions into each state, as linked lists.
    const lastEdges = new Int32Array(accepting.length).fill(-1);
    const previousEdges = new Int32Array(transitions.length);
    for (let edge = 0; edge < transitions.length; edge++) {
      previousEdges[edge] = lastEdges[transitions[edge]!]!;
      lastEdges[transitions[edge]!] = edge;
    }
    const distances = Float64Array.from(accepting, (isAccepting) => (isAccepting ? 0 : Infinity));
    const queue = [...accepting.keys()].filter((state) => accepting[state]);
    for (const state of queue) {
      for (let edge = lastEdges[state]!; edge >= 0; edge = previousEdges[edge]!) {
        const source = Math.floor(edge / classCount);
        if (distances[source] !== Infinity) continue;
        distances[source] = distances[state]! + 1;
        queue.push(source);
      }
    }
    return distances;
  }
}

/** An automaton whose states are arbitrary numbers, and are computed on demand. */
export interface LazyAutomaton {
  readonly alphabet: Alphabet;
  readonly start: number;
  getNext(state: number, charClass: number): number;
  isAccepting(state: number): boolean;
}

export function buildDfa(automaton: LazyAutomaton, budget: WorkBudget): Dfa {
  const classCount = automaton.alphabet.representatives.length;
  const indices = new Map([[automaton.start, 0]]);
  const transitions: number[] = [];
  const accepting: boolean[] = [];
  for (const state of indices.keys()) {
    budget.consume(4 + 2 * classCount);
    accepting.push(automaton.isAccepting(state));
    for (let charClass = 0; charClass < classCount; charClass++) {
      transitions.push(indices.getOrInsert(automaton.getNext(state, charClass), indices.size));
    }
  }
  return new Dfa(automaton.alphabet, Int32Array.from(transitions), accepting);
}

export const ANY_TEXT = new Dfa(new Alphabet([], () => ''), Int32Array.of(0), [true]);

export function complementDfa({ alphabet, transitions, accepting }: Dfa, budget: WorkBudget): Dfa {
  budget.consume(transitions.length);
  const rejecting = accepting.map((isAccepting) => !isAccepting);
  return new Dfa(alphabet, transitions, rejecting);
}

export function intersectDfas(first: Dfa, second: Dfa, budget: WorkBudget): Dfa {
  if (first === ANY_TEXT || first === second) return second;
  if (second === ANY_TEXT) return first;
  const boundaries = [...first.alphabet.starts, ...second.alphabet.starts];
  budget.consume(200 + 8 * boundaries.length);
  const getClasses = (char: number) => [first.alphabet.getClass(char), second.alphabet.getClass(char)] as const;
  const alphabet = new Alphabet(boundaries, (char) => getClasses(char).join());
  const classPairs = alphabet.representatives.map(getClasses);
  const width = second.accepting.length;
  const DEAD = -1;
  function getNext(state: number, charClass: number): number {
    if (state === DEAD) return DEAD;
    const left = first.getNext(Math.floor(state / width), classPairs[charClass]![0]);
    const right = second.getNext(state % width, classPairs[charClass]![1]);
    return first.distances[left]! + second.distances[right]! === Infinity ? DEAD : left * width + right;
  }
  const isAccepting = (state: number) =>
    state !== DEAD && first.accepting[Math.floor(state / width)]! && second.accepting[state % width]!;
  return buildDfa({ alphabet, start: 0, getNext, isAccepting }, budget);
}
