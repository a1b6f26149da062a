/** The right-hand side of a rule, or a part of it. `line` is its line in the grammar's text. */
export type Expression = { readonly line: number } & (
  | { readonly kind: 'text'; readonly text: string }
  /** One character of a class in ECMAScript's syntax. */
  | { readonly kind: 'class'; readonly source: string }
  /** A text that a regular expression matches entirely. */
  | { readonly kind: 'pattern'; readonly source: string }
  | { readonly kind: 'reference'; readonly name: string }
  | { readonly kind: 'sequence' | 'choice'; readonly members: readonly Expression[] }
  | { readonly kind: 'repeat'; readonly body: Expression; readonly min: number; readonly max: number }
);

/** A context-free grammar, regardless of the notation that it was written in. */
export interface ContextFreeGrammar {
  readonly start: Expression;
  readonly rules: ReadonlyMap<string, Expression>;
}

/** The message is a clause without a final period. */
export class GrammarError extends Error {
  readonly line: number;

  constructor(line: number, message: string) {
    super(message);
    this.line = line;
  }
}
