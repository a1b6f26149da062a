import { createDict } from './comparison.ts';
import { defineBuiltin } from './signature.ts';
import {
  type Arguments,
  Callable,
  Collection,
  type Dict,
  isDict,
  iterate,
  Namespace,
  requireInteger,
  Undefined,
  unpack,
  type Value,
} from './values.ts';

/** Jinja's sandbox has the same limit. */
const MAX_RANGE_LENGTH = 100_000;

/** A global function. `signature` is that of `defineBuiltin`. */
export function defineFunction(
  name: string,
  signature: string,
  implementation: (...values: Value[]) => Value,
): [string, Value] {
  const builtin = defineBuiltin(signature, (_, ...values) => implementation(...values));
  return [name, new Callable((args) => builtin(null, args, name))];
}

function createRange(...bounds: Value[]): Value {
  const numbers = bounds.map((bound) => requireInteger(bound, 'each argument of range'));
  const [start = 0, stop = 0, step = 1] = numbers.length === 1 ? [0, ...numbers] : numbers;
  if (step === 0 || !numbers.every(Number.isSafeInteger)) throw new RangeError(`range(${numbers}) is not supported`);
  const length = Math.ceil((stop - start) / step);
  if (length > MAX_RANGE_LENGTH)
    throw new RangeError(`a range may have at most ${MAX_RANGE_LENGTH} items, got ${length}`);
  return new Collection(
    'range',
    Array.from({ length }, (_, index) => BigInt(start + index * step)),
  );
}

/** Python's `dict(source, **keywords)`. */
function constructDict({ positional, keywords }: Arguments): Dict {
  if (positional.length > 1) throw new TypeError(`dict takes at most 1 positional argument, got ${positional.length}`);
  const [source = []] = positional;
  if (source instanceof Undefined) throw source.createError();
  const entries = isDict(source) ? source : Array.from(iterate(source), (pair) => unpack(pair, 2) as [Value, Value]);
  return createDict([...entries, ...keywords]);
}

function constructNamespace(args: Arguments): Value {
  const namespace = new Namespace();
  for (const [name, value] of constructDict(args)) namespace.setAttribute(name, value);
  return namespace;
}

function createJoiner(separator: Value = ', '): Value {
  let callCount = 0;
  return new Callable(() => (callCount++ === 0 ? '' : separator));
}

function defineUnsupported(name: string): [string, Value] {
  return [
    name,
    new Callable(() => {
      throw new Error(`the function ${name} is not supported`);
    }),
  ];
}

/** Jinja's default global functions. */
export const GLOBALS: ReadonlyMap<string, Value> = new Map([
  defineFunction('range', 'start stop? step? /', createRange),
  defineFunction('joiner', 'sep?', createJoiner),
  ['dict', new Callable(constructDict)],
  ['namespace', new Callable(constructNamespace)],
  ...['cycler', 'lipsum'].map(defineUnsupported),
]);
