import { type CharSet, findUpperBound, hasChar } from '../regex/char-sets.ts';
import { Alphabet, buildDfa, type Dfa, NO_CLASS } from '../regex/dfa.ts';
import type { WorkBudget } from '../work-budget.ts';
import { CallStack, createItemsKey, type Item, PendingStack, resolveItem, StackInterner } from './call-stack.ts';
import type { RuleNetwork } from './rule-network.ts';

/** A recursive grammar has infinitely many states, so the cache is cleared at this size. */
const MAX_CACHE_BYTES = 24 * 2 ** 20;
const STATE_BYTES = 400;
/** With more character classes, a state's successors are a sparse array. */
const MAX_DENSE_CLASS_COUNT = 256;
const MAX_FRONTIER_SIZE = 16;

/** All the ways to parse a text. Each of them can be completed. */
export interface ParserState {
  /** Unique among all grammars. */
  readonly id: number;
  /** The items that read a character. */
  readonly items: readonly Item[];
  readonly isAccepting: boolean;
  /** By character class: null if the class is rejected, and undefined until it is computed. */
  readonly successors: (ParserState | null | undefined)[];
}

let nextStateId = 0;

/**
 * A GLL recognizer for any context-free grammar. Its stacks and states are interned, so it is also a lazily built DFA:
 * a transition that has been taken before is one array lookup. The methods throw a `BudgetExceededError`.
 */
export class GrammarAutomaton {
  readonly start: ParserState;
  /** The line of the expression that read a character last, for an error about the budget. */
  latestLine = 1;
  private readonly alphabet: Alphabet;
  private readonly network: RuleNetwork;
  private readonly maxCacheBytes: number;
  /** Each state by its items, and by the seeds of each closure that has produced it. */
  private readonly states = new Map<string, ParserState>();
  private readonly charsBySet = new Map<CharSet, readonly number[]>();
  private stacks = new StackInterner();
  private stateBytes = 0;
  private closureCount = 0;

  constructor(network: RuleNetwork, budget: WorkBudget, maxCacheBytes = MAX_CACHE_BYTES) {
    this.network = network;
    this.maxCacheBytes = maxCacheBytes;
    this.alphabet = createAlphabet(network, budget);
    this.start = this.computeClosure([new CallStack().getItem(network.start)], budget);
  }

  /** Returns null if no text continues with `codePoint`. */
  advance(state: ParserState, codePoint: number, budget: WorkBudget): ParserState | null {
    const charClass = this.alphabet.getClass(codePoint);
    if (charClass === NO_CLASS) return null;
    const successor = state.successors[charClass];
    return successor === undefined ? this.computeSuccessor(state, charClass, budget) : successor;
  }

  /** Whether some code point that is at least `start` and below `end` may follow. */
  canContinue(state: ParserState, start: number, end: number, budget: WorkBudget): boolean {
    const { starts } = this.alphabet;
    for (let interval = this.alphabet.findInterval(start); (starts[interval] ?? end) < end; interval++) {
      if (this.advance(state, starts[interval]!, budget)) return true;
    }
    return false;
  }

  /**
   * Returns `n` if, of the texts of up to `maxLength` characters of `set`, exactly those of at most `n` may follow.
   * Returns undefined otherwise, or if they lead to too many states to tell.
   */
  findUniformLength(state: ParserState, set: CharSet, maxLength: number, budget: WorkBudget): number | undefined {
    const chars = this.charsBySet.getOrInsertComputed(set, () => this.alphabet.listRepresentatives(set));
    let frontier = [state];
    for (let length = 0; length < maxLength; length++) {
      const successors = new Set<ParserState | null>();
      for (const source of frontier) {
        for (const char of chars) {
          successors.add(this.advance(source, char, budget));
          if (successors.size > (successors.has(null) ? 1 : MAX_FRONTIER_SIZE)) return undefined;
        }
      }
      if (successors.has(null)) return length;
      frontier = [...successors] as ParserState[];
    }
    return maxLength;
  }

  /** Builds every state, which exhausts `budget` if the grammar's rules nest without bound. */
  buildDfa(budget: WorkBudget): Dfa {
    const { alphabet, start } = this;
    const DEAD = -1;
    const statesById = new Map([[start.id, start]]);
    const getNext = (id: number, charClass: number) => {
      const next = id !== DEAD && this.advance(statesById.get(id)!, alphabet.representatives[charClass]!, budget);
      return next ? statesById.getOrInsert(next.id, next).id : DEAD;
    };
    const isAccepting = (id: number) => statesById.get(id)?.isAccepting ?? false;
    return buildDfa({ alphabet, start: start.id, getNext, isAccepting }, budget);
  }

  private computeSuccessor(state: ParserState, charClass: number, budget: WorkBudget): ParserState | null {
    if (this.stateBytes + this.stacks.sizeBytes > this.maxCacheBytes) this.clearCache();
    budget.consume(1 + state.items.length / 8);
    const codePoint = this.alphabet.representatives[charClass]!;
    const seeds = new Set<Item>();
    for (const { node: index, stack, dfaState, length } of state.items) {
      const node = this.network.nodes[index]!;
      if (node.kind === 'char' && hasChar(node.set, codePoint)) seeds.add(stack.getItem(node.next));
      if (node.kind !== 'pattern') continue;
      const { plan } = node;
      const next = plan.advance(dfaState, length, codePoint);
      if (next >= 0) seeds.add(stack.getItem(index, next, plan.getNextLength(length), plan.dfa.accepting.length));
    }
    budget.consume(4 * seeds.size);
    const items = [...seeds];
    if (items.length > 0) this.latestLine = this.network.lines[state.items[0]!.node]!;
    const successor =
      items.length === 0
        ? null
        : this.getCachedState(`seeds ${createItemsKey(items)}`, () => this.computeClosure(items, budget));
    state.successors[charClass] = successor;
    if (charClass >= MAX_DENSE_CLASS_COUNT) this.stateBytes += 24;
    return successor;
  }

  /** Follows every edge from `seeds` that reads no character. */
  private computeClosure(seeds: readonly Item[], budget: WorkBudget): ParserState {
    const closureId = ++this.closureCount;
    const queue: Item[] = [];
    function addItem(item: Item): void {
      budget.consume(item.closureId === closureId ? 1 : 6);
      if (item.closureId !== closureId) queue.push(item);
      item.closureId = closureId;
    }
    for (const seed of seeds) addItem(seed);
    const stacksByRule = new Map<number, PendingStack>();
    const readers: Item[] = [];
    let isAccepting = false;
    for (const item of queue) {
      const { stack } = item;
      const node = this.network.nodes[item.node]!;
      if (node.kind === 'accept') isAccepting = true;
      else if (node.kind === 'choice') for (const option of node.options) addItem(stack.getItem(option));
      else if (node.kind === 'return') {
        if (stack instanceof PendingStack) stack.hasReturned = true;
        for (const caller of stack.returns) addItem(caller);
      } else if (node.kind === 'call') {
        budget.consume(20);
        const callee = stacksByRule.getOrInsertComputed(node.rule, (rule) => new PendingStack(rule));
        callee.returns.push(stack.getItem(node.next));
        addItem(callee.getItem(node.rule));
        if (callee.hasReturned) addItem(stack.getItem(node.next));
      } else {
        readers.push(item);
        if (node.kind === 'pattern' && node.plan.canClose(item.dfaState, item.length))
          addItem(stack.getItem(node.next));
      }
    }
    this.stacks.internStacks([...stacksByRule.values()], budget);
    return this.internState([...new Set(readers.map(resolveItem))], isAccepting, budget);
  }

  private internState(items: readonly Item[], isAccepting: boolean, budget: WorkBudget): ParserState {
    const slotCount = Math.min(this.alphabet.representatives.length, MAX_DENSE_CLASS_COUNT);
    budget.consume(40 + 2 * items.length + slotCount / 16);
    return this.getCachedState(`${isAccepting} ${createItemsKey(items)}`, () => {
      this.stateBytes += STATE_BYTES + 8 * (items.length + slotCount);
      return { id: nextStateId++, items, isAccepting, successors: new Array(slotCount).fill(undefined) };
    });
  }

  private getCachedState(key: string, createState: () => ParserState): ParserState {
    return this.states.getOrInsertComputed(key, () => {
      this.stateBytes += key.length;
      return createState();
    });
  }

  /** The states that matchers hold stay valid. */
  private clearCache(): void {
    for (const { successors } of new Set([this.start, ...this.states.values()])) successors.length = 0;
    this.states.clear();
    this.stacks = new StackInterner();
    this.stateBytes = 0;
  }
}

function createAlphabet({ sets, plans }: RuleNetwork, budget: WorkBudget): Alphabet {
  const alphabets = [...plans.values()].map(({ dfa }) => dfa.alphabet);
  const boundaries = new Set([0, ...sets.values(), ...alphabets.map(({ starts }) => starts)].flat());
  const starts = [...boundaries].sort((first, second) => first - second);
  budget.consume(starts.length * (10 + alphabets.length));
  const signatures = starts.map((start) => alphabets.map((alphabet) => alphabet.getClass(start)));
  // Visiting only each set's own intervals keeps thousands of literal characters linear.
  for (const [setIndex, set] of [...sets.values()].entries()) {
    for (let index = 0; index < set.length; index += 2) {
      const [first, end] = [findUpperBound(starts, set[index]!) - 1, findUpperBound(starts, set[index + 1]!) - 1];
      budget.consume(end - first);
      for (let interval = first; interval < end; interval++) signatures[interval]!.push(setIndex);
    }
  }
  return new Alphabet(starts, (codePoint) => signatures[findUpperBound(starts, codePoint) - 1]!.join());
}
