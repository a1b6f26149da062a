/** Under a second of CPU time. */
export const MAX_COMPILE_UNITS = 10_000_000;

export class BudgetExceededError extends Error {}

/** Bounds compile time and memory by counting work, so that a schema's outcome does not depend on the machine's load. */
export class WorkBudget {
  private remainingUnits: number;
  private readonly parent: WorkBudget | undefined;

  /** A unit is roughly one array element processed. Units are also charged to `parent`. */
  constructor(units: number, parent?: WorkBudget) {
    this.remainingUnits = units;
    this.parent = parent;
  }

  consume(units: number): void {
    this.remainingUnits -= units;
    if (this.remainingUnits < 0) throw new BudgetExceededError();
    this.parent?.consume(units);
  }
}
