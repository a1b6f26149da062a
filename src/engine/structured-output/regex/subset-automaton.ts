import type { WorkBudget } from '../work-budget.ts';
import { hasChar } from './char-sets.ts';
import { Alphabet, type LazyAutomaton } from './dfa.ts';
import type { PatternGraph, PatternNode } from './pattern-graph.ts';

/** Gives equal lists of numbers equal ids. */
class ListInterner {
  readonly lists: (readonly number[])[] = [];
  private readonly ids = new Map<string, number>();

  intern(list: readonly number[]): number {
    return this.ids.getOrInsertComputed(list.join(), () => this.lists.push(list) - 1);
  }
}

const EMPTY_THREAD = 0;
const FALSE = 0;
const TRUE = 1;
/** A state is `context * FORMULA_LIMIT + formula`. */
const FORMULA_LIMIT = 2 ** 22;

/**
 * The subset construction for a PatternGraph. A formula is a disjunction of threads. A thread is a conjunction of
 * terms, each a `char` node or the bitwise complement of a formula that must not match. A context holds one formula
 * for each lookbehind tracker.
 */
export class SubsetAutomaton implements LazyAutomaton {
  readonly alphabet: Alphabet;
  readonly start: number;
  private readonly threads = new ListInterner();
  private readonly formulas = new ListInterner();
  private readonly contexts = new ListInterner();
  private readonly closures = new Map<number, number>();
  private readonly contextSteps = new Map<number, number>();
  private readonly threadSteps = new Map<number, number>();
  private readonly graph: PatternGraph;
  private readonly budget: WorkBudget;

  constructor(graph: PatternGraph, budget: WorkBudget) {
    this.graph = graph;
    this.budget = budget;
    const boundaries = graph.sets.flat();
    budget.consume(500 + boundaries.length * (4 + graph.sets.length));
    this.alphabet = new Alphabet(boundaries, (char) => graph.sets.map((set) => Number(hasChar(set, char))).join(''));
    this.threads.intern([]);
    this.formulas.intern([]);
    this.formulas.intern([EMPTY_THREAD]);
    const context = this.buildContext((index, inner) => this.getClosure(graph.trackers[index]!, inner));
    this.start = context * FORMULA_LIMIT + this.getClosure(graph.start, context);
  }

  getNext(state: number, charClass: number): number {
    const formula = state % FORMULA_LIMIT;
    if (formula === TRUE || formula === FALSE) return formula;
    const context = this.stepContext(Math.floor(state / FORMULA_LIMIT), charClass);
    return context * FORMULA_LIMIT + this.stepFormula(formula, charClass, context);
  }

  isAccepting(state: number): boolean {
    return this.matchesEnd(state % FORMULA_LIMIT);
  }

  private matchesEnd(formula: number): boolean {
    this.budget.consume(1);
    return this.formulas.lists[formula]!.some((thread) =>
      this.threads.lists[thread]!.every((term) => term < 0 && !this.matchesEnd(~term)),
    );
  }

  /** Each tracker is computed in the context of those before it. */
  private buildContext(computeTracker: (index: number, innerContext: number) => number): number {
    let formulas: number[] = [];
    for (const index of this.graph.trackers.keys()) {
      this.budget.consume(4 + index);
      formulas = [...formulas, computeTracker(index, this.contexts.intern(formulas))];
    }
    return this.contexts.intern(formulas);
  }

  private stepContext(context: number, charClass: number): number {
    return this.contextSteps.getOrInsertComputed(context * this.alphabet.representatives.length + charClass, () =>
      this.buildContext((index, inner) => this.stepFormula(this.contexts.lists[context]![index]!, charClass, inner)),
    );
  }

  private stepFormula(formula: number, charClass: number, context: number): number {
    const offset = (context * this.alphabet.representatives.length + charClass) * FORMULA_LIMIT;
    const successors = this.formulas.lists[formula]!.map((thread) =>
      this.threadSteps.getOrInsertComputed(offset + thread, () => this.stepThread(thread, charClass, context)),
    );
    return this.disjoin(successors);
  }

  private stepThread(thread: number, charClass: number, context: number): number {
    let result = TRUE;
    for (const term of this.threads.lists[thread]!) {
      this.budget.consume(4);
      if (term < 0) {
        result = this.conjoin(result, this.negate(this.stepFormula(~term, charClass, context)));
        continue;
      }
      const { set, next } = this.graph.nodes[term] as PatternNode & { kind: 'char' };
      if (!hasChar(this.graph.sets[set]!, this.alphabet.representatives[charClass]!)) return FALSE;
      result = this.conjoin(result, this.getClosure(next, context));
    }
    return result;
  }

  private getClosure(node: number, context: number): number {
    const key = context * this.graph.nodes.length + node;
    return this.closures.getOrInsertComputed(key, () => this.computeClosure(node, context, []));
  }

  /** Follows every edge that consumes no character. `openAssertions` breaks the cycles that pass through a lookahead. */
  private computeClosure(start: number, context: number, openAssertions: readonly number[]): number {
    const reached = new Set([start]);
    const parts: number[] = [];
    for (const index of reached) {
      const node = this.graph.nodes[index]!;
      this.budget.consume(4 + openAssertions.length);
      if (node.kind === 'accept') return TRUE;
      if (node.kind === 'char') parts.push(this.createTermFormula(index));
      else if (node.kind === 'choice') for (const option of node.options) reached.add(option);
      else if (node.kind === 'lookbehind') {
        if (this.matchesEnd(this.contexts.lists[context]![node.tracker]!) !== node.negate) reached.add(node.next);
      } else if (!openAssertions.includes(index)) {
        const body = this.getClosure(node.body, context);
        const rest = this.computeClosure(node.next, context, [...openAssertions, index]);
        // The double negation keeps `body` as one term, which avoids multiplying its threads with those of `rest`.
        parts.push(this.conjoin(this.negate(node.negate ? body : this.negate(body)), rest));
      }
    }
    return this.disjoin(parts);
  }

  private createTermFormula(term: number): number {
    return this.formulas.intern([this.threads.intern([term])]);
  }

  private negate(formula: number): number {
    return formula === TRUE ? FALSE : formula === FALSE ? TRUE : this.createTermFormula(~formula);
  }

  private disjoin(formulas: readonly number[]): number {
    this.budget.consume(formulas.length);
    if (formulas.includes(TRUE)) return TRUE;
    const parts = formulas.filter((formula) => formula !== FALSE);
    if (parts.length <= 1) return parts[0] ?? FALSE;
    return this.formulas.intern(this.removeSubsumed(this.computeUnion(this.formulas.lists, parts)));
  }

  /** Without this, a state of `(\S+\s*){1,200}` would hold a thread for every count that the text allows. */
  private removeSubsumed(threads: readonly number[]): readonly number[] {
    if (this.graph.repeatSlots.size === 0) return threads;
    const latestNodes = new Map<number, number>();
    const entries = threads.map((thread) => {
      const terms = this.threads.lists[thread]!;
      const node = terms[0]!;
      const slots = (terms.length === 1 && this.graph.repeatSlots.get(node)) || [];
      this.budget.consume(2 + 2 * slots.length);
      for (const slot of slots) latestNodes.set(slot, Math.max(node, latestNodes.get(slot) ?? 0));
      return { node, slots };
    });
    return threads.filter((_, index) =>
      entries[index]!.slots.every((slot) => latestNodes.get(slot) === entries[index]!.node),
    );
  }

  private conjoin(first: number, second: number): number {
    if (first === TRUE || second === FALSE) return second;
    if (second === TRUE || first === FALSE) return first;
    const products = this.formulas.lists[first]!.flatMap((left) =>
      this.formulas.lists[second]!.map((right) => [
        this.threads.intern(this.computeUnion(this.threads.lists, [left, right])),
      ]),
    );
    return this.formulas.intern(this.computeUnion(products, products.keys()));
  }

  private computeUnion(lists: readonly (readonly number[])[], indices: Iterable<number>): number[] {
    const members = new Set<number>();
    for (const index of indices) {
      this.budget.consume(4 + 2 * lists[index]!.length);
      for (const member of lists[index]!) members.add(member);
    }
    return [...members].sort((first, second) => first - second);
  }
}
