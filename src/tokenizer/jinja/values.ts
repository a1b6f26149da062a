import { checkDeadline } from './deadline.ts';
import { removeSentinels, splitCodePoints } from './sentinel.ts';

/** A Python value. An `int` is a bigint, a `float` a number, `None` is null, and a `list` is an array. */
export type Value = string | bigint | number | boolean | null | readonly Value[] | Dict | PythonObject;
export type Dict = ReadonlyMap<Value, Value>;

export interface Arguments {
  readonly positional: readonly Value[];
  readonly keywords: ReadonlyMap<string, Value>;
}

/** Limits the output, and each string or list that an operator builds. */
const MAX_LENGTH = 2 ** 25;

/** A value that has no JavaScript counterpart. */
export abstract class PythonObject {
  abstract readonly typeName: string;
  getAttribute?(name: string): Value | undefined;
  call?(args: Arguments): Value;
}

/** Jinja's default `Undefined`: empty when printed, iterated or tested, and an error in most other operations. */
export class Undefined extends PythonObject {
  readonly typeName = 'Undefined';
  private readonly name: string;

  constructor(name: string) {
    super();
    this.name = name;
  }

  createError(): Error {
    return new Error(`${this.name} is undefined`);
  }
}

/** The result of `safe` and `escape`: a string that HTML-escapes the strings that are added to it. */
export class Markup extends PythonObject {
  readonly typeName = 'Markup';
  readonly text: string;

  constructor(text: string) {
    super();
    this.text = text;
  }
}

export class Collection extends PythonObject {
  readonly typeName: 'tuple' | 'range' | 'dict_keys' | 'dict_values' | 'dict_items';
  readonly items: readonly Value[];

  constructor(typeName: Collection['typeName'], items: readonly Value[]) {
    super();
    this.typeName = typeName;
    this.items = items;
  }
}

/** The result of filters such as `map` and `select`. It is lazy, can be iterated once, and is truthy even if empty. */
export class LazyIterator extends PythonObject implements Iterable<Value> {
  readonly typeName = 'generator';
  private readonly iterator: Iterator<Value>;

  constructor(items: Iterable<Value>) {
    super();
    this.iterator = items[Symbol.iterator]();
  }

  /** Has no `return` method, so a consumer that stops early leaves the remaining items for the next one. */
  [Symbol.iterator](): Iterator<Value> {
    return { next: () => this.iterator.next() };
  }
}

export class Namespace extends PythonObject {
  readonly typeName = 'Namespace';
  private readonly attributes = new Map<Value, Value>();

  override getAttribute(name: string): Value | undefined {
    return this.attributes.get(name);
  }

  setAttribute(name: Value, value: Value): void {
    if (typeof name === 'string' && name.startsWith('_')) {
      throw new Error(`the namespace attribute ${name} must not start with an underscore`);
    }
    this.attributes.set(name, value);
  }
}

export class Callable extends PythonObject {
  readonly typeName: 'function' | 'Macro';
  override readonly call: (args: Arguments) => Value;

  constructor(call: (args: Arguments) => Value, typeName: Callable['typeName'] = 'function') {
    super();
    this.typeName = typeName;
    this.call = call;
  }
}

export const isList = (value: Value): value is readonly Value[] => Array.isArray(value);
export const isDict = (value: Value): value is Dict => value instanceof Map;
export const isTuple = (value: Value): value is Collection => getTypeName(value) === 'tuple';
export const createTuple = (items: readonly Value[]) => new Collection('tuple', items);

export function getTypeName(value: Value): string {
  if (value === null) return 'NoneType';
  if (value instanceof PythonObject) return value.typeName;
  if (typeof value === 'object') return isList(value) ? 'list' : 'dict';
  return { string: 'str', bigint: 'int', number: 'float', boolean: 'bool' }[typeof value as 'string'];
}

/** The error for an operation that does not accept `operands`. An undefined operand is reported by name. */
export function createTypeError(operation: string, ...operands: Value[]): Error {
  const undefinedOperand = operands.find((operand) => operand instanceof Undefined);
  return (
    undefinedOperand?.createError() ??
    new TypeError(`${operation} is not supported for ${operands.map(getTypeName).join(' and ')}`)
  );
}

export function checkLength(length: number): void {
  checkDeadline();
  if (length > MAX_LENGTH) throw new RangeError(`a length of ${length} exceeds the limit of ${MAX_LENGTH}`);
}

export function asString(value: Value | undefined): string | undefined {
  return typeof value === 'string' ? value : value instanceof Markup ? value.text : undefined;
}

/** A `bool` is an `int`, as in Python. */
export function asNumber(value: Value): bigint | number | undefined {
  if (typeof value === 'boolean') return BigInt(value);
  return typeof value === 'bigint' || typeof value === 'number' ? value : undefined;
}

/** The items of a value that has integer indices, other than a string. */
export function asSequence(value: Value): readonly Value[] | undefined {
  if (isList(value)) return value;
  return value instanceof Collection && !value.typeName.startsWith('dict') ? value.items : undefined;
}

export function requireString(value: Value, parameter: string): string {
  const text = asString(value);
  if (text === undefined) throw new TypeError(`${parameter} must be a str, got ${getTypeName(value)}`);
  return text;
}

export function requireInteger(value: Value, parameter: string): number {
  const integer = asNumber(value);
  if (typeof integer !== 'bigint') throw new TypeError(`${parameter} must be an int, got ${getTypeName(value)}`);
  return Number(integer);
}

/** `text` with the type of `source`, since the string operations of a `Markup` return `Markup`. */
export function preserveMarkup(source: Value, text: string): Value {
  return source instanceof Markup ? new Markup(text) : text;
}

export function isTruthy(value: Value): boolean {
  if (typeof value !== 'object' || value === null) return Boolean(value) || Number.isNaN(value);
  return value instanceof Markup ? value.text !== '' : tryGetLength(value) !== 0;
}

export function tryGetLength(value: Value): number | undefined {
  const text = asString(value);
  if (text !== undefined) return countCodePoints(removeSentinels(text));
  if (isList(value)) return value.length;
  if (isDict(value)) return value.size;
  if (value instanceof Collection) return value.items.length;
  return value instanceof Undefined ? 0 : undefined;
}

/** Python's `len`. */
export function getLength(value: Value): number {
  const length = tryGetLength(value);
  if (length === undefined) throw createTypeError('length', value);
  return length;
}

function countCodePoints(text: string): number {
  return text.length - (text.match(/[\ud800-\udbff]/g)?.length ?? 0);
}

/** Python's `iter`. */
export function iterate(value: Value): Iterable<Value> {
  if (isList(value) || value instanceof LazyIterator) return value;
  if (isDict(value)) return value.keys();
  if (value instanceof Collection) return value.items;
  if (value instanceof Undefined) return [];
  const text = asString(value);
  if (text === undefined) throw createTypeError('iteration', value);
  return splitCodePoints(text);
}

export function callValue(callee: Value, args: Arguments): Value {
  if (callee instanceof PythonObject && callee.call) return callee.call(args);
  throw createTypeError('a call', callee);
}

/** The items of `value`, which must have exactly `count`. */
export function unpack(value: Value, count: number): Value[] {
  const items = [...iterate(value)];
  if (items.length !== count) throw new TypeError(`expected ${count} values to unpack, got ${items.length}`);
  return items;
}
