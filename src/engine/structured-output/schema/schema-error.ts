import { BudgetExceededError } from '../work-budget.ts';

const MAX_PATH_CHARACTERS = 300;

/** The message starts with the JSON path of the invalid part. */
export class SchemaError extends Error {
  constructor(path: string, description: string) {
    super(`${path.slice(0, MAX_PATH_CHARACTERS)} ${description}`);
  }
}

/** A schema that depends on itself without descending into a property or an item. */
export class SchemaCycleError extends SchemaError {}

/** Runs `action`, and attributes an exhausted budget to `path`. */
export function runAtPath<Result>(path: string, action: () => Result): Result {
  try {
    return action();
  } catch (error) {
    // A RangeError is a stack overflow, from deep nesting or a long list.
    if (!(error instanceof BudgetExceededError || error instanceof RangeError)) throw error;
    throw new SchemaError(path, 'exceeds the compile budget. Use smaller repeat counts, or fewer patterns or branches');
  }
}

export function appendPath(path: string, key: string | number): string {
  return `${path}/${String(key).replaceAll('~', '~0').replaceAll('/', '~1')}`;
}
