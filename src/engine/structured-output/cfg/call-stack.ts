import type { WorkBudget } from '../work-budget.ts';
import { RETURN } from './rule-network.ts';

/** Above the number of nodes that the compile budget allows. */
const NODE_LIMIT = 2 ** 20;
/** With a few items. */
const STACK_BYTES = 700;

/** One way to parse the text so far: a node of the network, and the stack that its rule returns to. */
export interface Item {
  readonly id: number;
  readonly node: number;
  readonly stack: CallStack;
  /** In a `pattern` node, the state of its DFA and the number of characters that it has read. */
  readonly dfaState: number;
  readonly length: number;
  /** The last closure that reached this item. */
  closureId: number;
}

let nextItemId = 0;

/** A node of a graph-structured stack: all the callers of a rule that was entered at one position of the text. */
export class CallStack {
  /** The items at which the callers continue. */
  returns: Item[] = [];
  private readonly items = new Map<number, Item>();

  /** Returns the same object for equal arguments. `dfaState` is below `stateCount`. */
  getItem(node: number, dfaState = 0, length = 0, stateCount = 0): Item {
    const key = node + NODE_LIMIT * (dfaState + stateCount * length);
    let item = this.items.get(key);
    if (!item) {
      item = { id: nextItemId++, node, stack: this, dfaState, length, closureId: 0 };
      this.items.set(key, item);
    }
    return item;
  }
}

/** The stack of a rule that the current closure has entered, and which may therefore get more callers. */
export class PendingStack extends CallStack {
  /** The first node of the rule. */
  readonly rule: number;
  /** Whether the rule has matched the empty text. */
  hasReturned = false;
  isVisited = false;
  interned: CallStack | undefined;

  constructor(rule: number) {
    super();
    this.rule = rule;
  }
}

/** Equal for equal sets of items. `items` has no duplicates. */
export function createItemsKey(items: readonly Item[]): string {
  return new Float64Array(items.map(({ id }) => id)).sort().join();
}

/** The same item on its interned stack, if that exists. An item on a pending stack has read no character. */
export function resolveItem(item: Item): Item {
  return (item.stack instanceof PendingStack && item.stack.interned?.getItem(item.node)) || item;
}

/** Makes stacks with equal callers one object, so that the parser's state does not depend on its position in the text. */
export class StackInterner {
  private readonly stacks = new Map<string, CallStack>();
  /** An estimate of the stacks' memory. */
  sizeBytes = 0;

  /** Sets `interned` on the stacks of one closure. */
  internStacks(pendingStacks: readonly PendingStack[], budget: WorkBudget): void {
    for (const stack of pendingStacks) stack.returns = eliminateTailCalls(stack, budget);
    for (const stack of pendingStacks) this.internAcyclic(stack);
    const cyclicStacks = pendingStacks.filter(({ interned }) => !interned);
    // Left recursion makes a stack its own ancestor, so its key describes all of its pending ancestors.
    const keys = cyclicStacks.map((stack) => describeAncestors(stack, budget));
    for (const [index, stack] of cyclicStacks.entries()) stack.interned = this.getStack(keys[index]!);
    for (const { interned, returns } of cyclicStacks) {
      if (interned!.returns.length === 0) interned!.returns = returns.map(resolveItem);
    }
  }

  private internAcyclic(stack: CallStack): boolean {
    if (!(stack instanceof PendingStack) || stack.interned) return true;
    if (stack.isVisited) return false;
    stack.isVisited = true;
    if (!stack.returns.every((item) => this.internAcyclic(item.stack))) return false;
    const returns = [...new Set(stack.returns.map(resolveItem))];
    stack.interned = this.getStack(createItemsKey(returns));
    stack.interned.returns = returns;
    return true;
  }

  private getStack(key: string): CallStack {
    return this.stacks.getOrInsertComputed(key, () => {
      this.sizeBytes += STACK_BYTES + 2 * key.length;
      return new CallStack();
    });
  }
}

/** Replaces each caller that would only return with its own callers, so that right recursion does not grow the stack. */
function eliminateTailCalls(stack: CallStack, budget: WorkBudget): Item[] {
  const items = new Set(stack.returns);
  for (const item of items) {
    if (item.node !== RETURN) continue;
    budget.consume(item.stack.returns.length);
    for (const caller of item.stack.returns) items.add(caller);
  }
  return [...items].filter(({ node }) => node !== RETURN);
}

function describeAncestors(first: PendingStack, budget: WorkBudget): string {
  const ancestors = new Set([first]);
  const descriptions: string[] = [];
  for (const { rule, returns } of ancestors) {
    budget.consume(10 + 4 * returns.length);
    const callers = returns.map(resolveItem).map(({ id, node, stack }) => {
      if (!(stack instanceof PendingStack)) return String(id);
      ancestors.add(stack);
      return `${node}@${stack.rule}`;
    });
    descriptions.push(`${rule}:${callers.sort()}`);
  }
  return `${first.rule} ${descriptions.sort().join(' ')}`;
}
