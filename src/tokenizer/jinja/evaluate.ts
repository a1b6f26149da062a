import { applySign, BINARY_OPERATORS } from './arithmetic.ts';
import type { CallArguments, Expression } from './ast.ts';
import { COMPARISONS, createDict } from './comparison.ts';
import { applyFilter, applyTest } from './filters.ts';
import { getAttribute, getItem, getSlice } from './members.ts';
import type { Scope } from './scope.ts';
import {
  type Arguments,
  callValue,
  createTuple,
  createTypeError,
  isDict,
  isTruthy,
  iterate,
  requireString,
  Undefined,
  type Value,
} from './values.ts';

const NO_KEYWORDS: Arguments['keywords'] = new Map();

export function evaluate(node: Expression, scope: Scope): Value {
  scope.countStep();
  switch (node.kind) {
    case 'literal':
      return node.value;
    case 'name':
      return scope.get(node.name);
    case 'attribute':
      return getAttribute(evaluate(node.object, scope), node.name);
    case 'item':
      return getItem(evaluate(node.object, scope), evaluate(node.key, scope));
    case 'slice':
      return getSlice(
        evaluate(node.object, scope),
        node.bounds.map((bound) => (bound ? evaluate(bound, scope) : null)),
      );
    case 'binary':
      return evaluateBinary(node, scope);
    case 'compare':
      return evaluateComparison(node, scope);
    case 'not':
      return !isTruthy(evaluate(node.operand, scope));
    case 'negative':
    case 'positive':
      return applySign(node.kind === 'negative' ? '-' : '+', evaluate(node.operand, scope));
    case 'conditional': {
      const branch = isTruthy(evaluate(node.test, scope)) ? node.ifTrue : node.ifFalse;
      return branch ? evaluate(branch, scope) : new Undefined('the result of an if expression without else');
    }
    case 'filter':
      return applyFilter(node.name, evaluate(node.operand, scope), evaluateArguments(node.args, scope));
    case 'test':
      return applyTest(node.name, evaluate(node.operand, scope), evaluateArguments(node.args, scope));
    case 'call':
      return callValue(evaluate(node.callee, scope), evaluateArguments(node.args, scope));
    case 'list':
      return evaluateAll(node.items, scope);
    case 'tuple':
      return createTuple(evaluateAll(node.items, scope));
    case 'dict':
      return createDict(node.entries.map(([key, value]) => [evaluate(key, scope), evaluate(value, scope)]));
  }
}

export function evaluateAll(nodes: readonly Expression[], scope: Scope): Value[] {
  return nodes.map((node) => evaluate(node, scope));
}

function evaluateBinary({ operator, left, right }: Expression & { kind: 'binary' }, scope: Scope): Value {
  const value = evaluate(left, scope);
  if (operator === 'and') return isTruthy(value) ? evaluate(right, scope) : value;
  if (operator === 'or') return isTruthy(value) ? value : evaluate(right, scope);
  return BINARY_OPERATORS.get(operator)!(value, evaluate(right, scope));
}

function evaluateComparison({ first, rest }: Expression & { kind: 'compare' }, scope: Scope): boolean {
  let left = evaluate(first, scope);
  for (const [operator, operand] of rest) {
    const right = evaluate(operand, scope);
    if (!COMPARISONS.get(operator)!(left, right)) return false;
    left = right;
  }
  return true;
}

export function evaluateArguments(args: CallArguments, scope: Scope): Arguments {
  let positional = evaluateAll(args.positional, scope);
  if (args.spread) positional = [...positional, ...iterate(evaluate(args.spread, scope))];
  if (args.keywords.length === 0 && !args.keywordSpread) return { positional, keywords: NO_KEYWORDS };
  const entries = args.keywords.map(([name, value]): [string, Value] => [name, evaluate(value, scope)]);
  if (args.keywordSpread) {
    const dict = evaluate(args.keywordSpread, scope);
    if (!isDict(dict)) throw createTypeError('** unpacking', dict);
    for (const [key, value] of dict) entries.push([requireString(key, 'a keyword'), value]);
  }
  const keywords = new Map(entries);
  if (keywords.size < entries.length) throw new TypeError('a keyword argument is repeated');
  return { positional, keywords };
}
