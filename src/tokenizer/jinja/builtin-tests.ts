import { modulo } from './arithmetic.ts';
import { areEqual, COMPARISONS } from './comparison.ts';
import { LoopContext } from './loop-context.ts';
import { toPythonString } from './python-format.ts';
import { type Builtin, defineBuiltin } from './signature.ts';
import { isLowerCase, isUpperCase } from './strings.ts';
import {
  asNumber,
  asSequence,
  asString,
  createTypeError,
  isDict,
  LazyIterator,
  Markup,
  PythonObject,
  tryGetLength,
  Undefined,
  type Value,
} from './values.ts';

const definePredicate = (predicate: (value: Value) => boolean) => defineBuiltin('', predicate);
const defineComparison = (operator: string) => defineBuiltin('other /', COMPARISONS.get(operator)!);

/** Python's `is`. Whether two equal strings or numbers are one object depends on CPython's interning. */
function isSameObject(value: Value, other: Value): boolean {
  const isSmallInteger = typeof value === 'bigint' && value >= -5n && value <= 256n;
  const hasIdentity = typeof value === 'object' || typeof value === 'boolean' || isSmallInteger;
  if (value === other && !hasIdentity) throw createTypeError('sameas', value, other);
  return value === other;
}

/** Jinja's tests, as in `value is defined`. */
export const TESTS: Record<string, Builtin> = {
  defined: definePredicate((value) => !(value instanceof Undefined)),
  undefined: definePredicate((value) => value instanceof Undefined),
  none: definePredicate((value) => value === null),
  true: definePredicate((value) => value === true),
  false: definePredicate((value) => value === false),
  boolean: definePredicate((value) => typeof value === 'boolean'),
  integer: definePredicate((value) => typeof value === 'bigint'),
  float: definePredicate((value) => typeof value === 'number'),
  number: definePredicate((value) => asNumber(value) !== undefined),
  string: definePredicate((value) => asString(value) !== undefined),
  escaped: definePredicate((value) => value instanceof Markup),
  mapping: definePredicate(isDict),
  sequence: definePredicate(
    (value) => isDict(value) || value instanceof Undefined || (asString(value) ?? asSequence(value)) !== undefined,
  ),
  iterable: definePredicate(
    (value) => value instanceof LazyIterator || value instanceof LoopContext || tryGetLength(value) !== undefined,
  ),
  callable: definePredicate(
    (value) => value instanceof Undefined || (value instanceof PythonObject && value.call !== undefined),
  ),
  lower: definePredicate((value) => isLowerCase(toPythonString(value))),
  upper: definePredicate((value) => isUpperCase(toPythonString(value))),
  odd: definePredicate((value) => areEqual(modulo(value, 2n), 1n)),
  even: definePredicate((value) => areEqual(modulo(value, 2n), 0n)),
  divisibleby: defineBuiltin('num', (value, divisor) => areEqual(modulo(value, divisor), 0n)),
  sameas: defineBuiltin('other', isSameObject),
  in: defineBuiltin('seq', COMPARISONS.get('in')!),
  ...Object.fromEntries(
    ['== eq equalto', '!= ne', '< lt lessthan', '<= le', '> gt greaterthan', '>= ge']
      .map((aliases) => aliases.split(' '))
      .flatMap((aliases) => aliases.map((alias) => [alias, defineComparison(aliases[0]!)])),
  ),
};
