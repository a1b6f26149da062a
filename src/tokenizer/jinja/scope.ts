import type { Block } from './ast.ts';
import { checkDeadline } from './deadline.ts';
import { Undefined, type Value } from './values.ts';

const MAX_STEP_COUNT = 5_000_000;

/** The variables of one execution of a block. */
export class Scope {
  private readonly variables: Map<string, Value>;
  private readonly parent: Scope | undefined;
  /** Shared by all scopes of one rendering. */
  private readonly counter: { stepCount: number };

  constructor(variables: Map<string, Value>, parent?: Scope) {
    this.variables = variables;
    this.parent = parent;
    this.counter = parent?.counter ?? { stepCount: 0 };
  }

  createChild(block?: Block): Scope {
    const child = new Scope(new Map(), this);
    for (const name of block?.localNames ?? []) child.set(name, new Undefined(name));
    return child;
  }

  get(name: string): Value {
    for (let scope: Scope | undefined = this; scope; scope = scope.parent) {
      const value = scope.variables.get(name);
      if (value !== undefined) return value;
    }
    return new Undefined(name);
  }

  set(name: string, value: Value): void {
    this.variables.set(name, value);
  }

  /** The limit is several times what the supported families' templates need for the longest accepted conversation. */
  countStep(): void {
    checkDeadline();
    if (++this.counter.stepCount > MAX_STEP_COUNT) throw new Error(`rendering takes over ${MAX_STEP_COUNT} steps`);
  }
}
