import type { Value } from './values.ts';

export interface CallArguments {
  readonly positional: Expression[];
  readonly keywords: [name: string, value: Expression][];
  /** `*args` */
  spread?: Expression;
  /** `**kwargs` */
  keywordSpread?: Expression;
}

export interface FilterCall {
  readonly name: string;
  readonly args: CallArguments;
}

export type Expression =
  | { readonly kind: 'literal'; readonly value: Value }
  | { readonly kind: 'name'; readonly name: string }
  | { readonly kind: 'list' | 'tuple'; readonly items: readonly Expression[] }
  | { readonly kind: 'dict'; readonly entries: readonly (readonly [Expression, Expression])[] }
  | { readonly kind: 'attribute'; readonly object: Expression; readonly name: string }
  | { readonly kind: 'item'; readonly object: Expression; readonly key: Expression }
  | { readonly kind: 'slice'; readonly object: Expression; readonly bounds: readonly (Expression | undefined)[] }
  | { readonly kind: 'call'; readonly callee: Expression; readonly args: CallArguments }
  | ({ readonly kind: 'filter' | 'test'; readonly operand: Expression } & FilterCall)
  | { readonly kind: 'not' | 'negative' | 'positive'; readonly operand: Expression }
  | { readonly kind: 'binary'; readonly operator: string; readonly left: Expression; readonly right: Expression }
  | { readonly kind: 'compare'; readonly first: Expression; readonly rest: readonly (readonly [string, Expression])[] }
  | {
      readonly kind: 'conditional';
      readonly test: Expression;
      readonly ifTrue: Expression;
      readonly ifFalse?: Expression;
    };

export type Target =
  | { readonly kind: 'variable'; readonly name: string }
  | { readonly kind: 'namespaceAttribute'; readonly namespace: Expression; readonly name: string }
  | { readonly kind: 'unpack'; readonly targets: readonly Target[] };

/** Statements with their own scope. */
export interface Block {
  readonly kind: 'block';
  /** The names that are bound before the first statement runs. */
  readonly parameters: readonly Target[];
  /** Default values of macro parameters, by parameter index. */
  readonly defaults: readonly (Expression | undefined)[];
  readonly statements: readonly Statement[];
  /** Filled in by `analyzeScopes`: the variables that are undefined until the block assigns them. */
  readonly localNames: Set<string>;
  /** Filled in by `analyzeScopes`: the variables that the block or a nested block reads. */
  readonly loadedNames: Set<string>;
}

export type Signature = Pick<Block, 'parameters' | 'defaults'>;

export function createBlock(statements: readonly Statement[], signature?: Signature): Block {
  const names = { localNames: new Set<string>(), loadedNames: new Set<string>() };
  return { kind: 'block', parameters: [], defaults: [], ...signature, statements, ...names };
}

export interface ForStatement {
  readonly kind: 'for';
  readonly iterable: Expression;
  readonly target: Target;
  readonly test?: Expression;
  readonly isRecursive: boolean;
  readonly body: Block;
  readonly elseBody?: Block;
}

/** Each statement lists its fields in the order of evaluation, which `analyzeScopes` relies on. */
export type Statement =
  | { readonly kind: 'text'; readonly text: string }
  | { readonly kind: 'print'; readonly value: Expression }
  | { readonly kind: 'if'; readonly test: Expression; readonly ifTrue: Statement[]; readonly ifFalse: Statement[] }
  | ForStatement
  | { readonly kind: 'break' | 'continue' }
  | { readonly kind: 'set'; readonly value: Expression; readonly target: Target }
  /** A `filter` block, or with `target` a `set` block. */
  | { readonly kind: 'capture'; readonly body: Block; readonly filters: FilterCall[]; readonly target?: Target }
  | { readonly kind: 'with'; readonly values: readonly Expression[]; readonly body: Block }
  | { readonly kind: 'macro'; readonly body: Block; readonly target: Target & { kind: 'variable' } }
  | { readonly kind: 'callBlock'; readonly call: Expression & { kind: 'call' }; readonly body: Block };
