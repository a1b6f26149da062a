import { areEqual, getDictValue, isHashable } from './comparison.ts';
import { checkDeadline } from './deadline.ts';
import { splitCodePoints } from './sentinel.ts';
import { type Builtin, defineBuiltin, getBuiltin } from './signature.ts';
import { STRING_METHODS } from './string-methods.ts';
import {
  asNumber,
  asSequence,
  asString,
  Callable,
  Collection,
  createTuple,
  createTypeError,
  type Dict,
  getTypeName,
  isDict,
  Markup,
  PythonObject,
  preserveMarkup,
  requireInteger,
  Undefined,
  type Value,
} from './values.ts';

const toSet = (names: string) => new Set(names.split(' '));

/** All of Python's `str` methods, since `text.title is defined` holds whether or not the method is supported here. */
const STRING_METHOD_NAMES = new Set([
  ...Object.keys(STRING_METHODS),
  ...toSet('casefold center encode expandtabs format_map isascii isdigit isidentifier isnumeric isprintable istitle'),
  ...toSet('ljust maketrans rjust swapcase translate zfill'),
]);
/** The sandbox makes these undefined, even where the dict has such a key. */
const MUTATING_DICT_METHODS = toSet('clear pop popitem setdefault update');
/** The `str` methods that neither escape an argument nor return a container. */
const MARKUP_METHODS = toSet('strip lstrip rstrip upper lower capitalize title startswith endswith');

const INTEGER_ATTRIBUTES = toSet('real imag numerator denominator conjugate is_integer bit_length bit_count to_bytes');
/** By type name. Python defines these, so reading one is an error here rather than an undefined value. */
const UNSUPPORTED_ATTRIBUTES: Record<string, ReadonlySet<string>> = {
  int: INTEGER_ATTRIBUTES,
  bool: INTEGER_ATTRIBUTES,
  float: toSet('real imag conjugate is_integer hex'),
  range: toSet('start stop step'),
  Macro: toSet('name arguments catch_kwargs catch_varargs caller'),
};

export const createItemsView = (dict: Dict) => new Collection('dict_items', Array.from(dict, createTuple));

const DICT_METHODS: Record<string, Builtin<Dict>> = {
  get: defineBuiltin('key default? /', (dict, key, fallback = null) => {
    const value = getDictValue(dict, key);
    return value === undefined ? fallback : value;
  }),
  items: defineBuiltin('', createItemsView),
  keys: defineBuiltin('', (dict) => new Collection('dict_keys', [...dict.keys()])),
  values: defineBuiltin('', (dict) => new Collection('dict_values', [...dict.values()])),
  copy: defineBuiltin('', (dict) => dict),
};
const DICT_METHOD_NAMES = new Set([...Object.keys(DICT_METHODS), 'fromkeys']);

const SEQUENCE_METHODS: Record<string, Builtin<readonly Value[]>> = {
  count: defineBuiltin('value /', (items, value) => BigInt(items.filter((item) => areEqual(item, value)).length)),
  index: defineBuiltin('value /', (items, value) => {
    const index = items.findIndex((item) => areEqual(item, value));
    if (index < 0) throw new Error('the value is not in the list');
    return BigInt(index);
  }),
  copy: defineBuiltin('', (items) => [...items]),
};

function bindMethod<Subject>(methods: Record<string, Builtin<Subject>>, subject: Subject, name: string): Callable {
  return new Callable((args) => getBuiltin(methods, 'method', name)(subject, args, name));
}

function bindMarkupMethod(markup: Markup, name: string): Callable {
  return new Callable((args) => {
    if (!MARKUP_METHODS.has(name)) throw createTypeError(`the method ${name}`, markup);
    const result = STRING_METHODS[name]!(markup.text, args, name);
    return typeof result === 'string' ? new Markup(result) : result;
  });
}

/** Python's `getattr`, in Jinja's immutable sandbox. */
export function findAttribute(object: Value, name: string): Value | undefined {
  if (isDict(object)) {
    if (DICT_METHOD_NAMES.has(name)) return bindMethod(DICT_METHODS, object, name);
    return MUTATING_DICT_METHODS.has(name) ? new Undefined(`the mutating method dict.${name}`) : undefined;
  }
  if (object instanceof Undefined) throw object.createError();
  if (typeof object === 'string' || object instanceof Markup) {
    if (!STRING_METHOD_NAMES.has(name)) return undefined;
    return typeof object === 'string' ? bindMethod(STRING_METHODS, object, name) : bindMarkupMethod(object, name);
  }
  if (UNSUPPORTED_ATTRIBUTES[getTypeName(object)]?.has(name)) throw createTypeError(`the attribute ${name}`, object);
  const items = asSequence(object);
  if (!items) return object instanceof PythonObject ? object.getAttribute?.(name) : undefined;
  const exists = name === 'count' || name === 'index' || (name === 'copy' && items === object);
  return exists ? bindMethod(SEQUENCE_METHODS, items, name) : undefined;
}

/** `object.name`: the attribute, or else the item. */
export function getAttribute(object: Value, name: string): Value {
  let value = findAttribute(object, name);
  if (value === undefined && isDict(object)) value = object.get(name);
  return value === undefined ? new Undefined(`${getTypeName(object)}.${name}`) : value;
}

/** `object[key]`: the item, or else the attribute. */
export function getItem(object: Value, key: Value): Value {
  checkDeadline();
  if (object instanceof Undefined) throw object.createError();
  let value = findItem(object, key);
  const name = asString(key);
  if (value === undefined && name !== undefined) value = findAttribute(object, name);
  // The message omits `key`, which may be prompt text.
  return value === undefined ? new Undefined(`an item of a ${getTypeName(object)}`) : value;
}

function findItem(object: Value, key: Value): Value | undefined {
  if (isDict(object)) return typeof key === 'string' || isHashable(key) ? getDictValue(object, key) : undefined;
  const index = asNumber(key);
  if (typeof index !== 'bigint') return undefined;
  const text = asString(object);
  if (text === undefined) return asSequence(object)?.at(Number(index));
  const character = getCharacters(text).at(Number(index));
  return character && preserveMarkup(object, character);
}

/** A string without surrogates can be indexed by code point as it is. */
function getCharacters(text: string): string | string[] {
  return /[\ud800-\udfff]/.test(text) ? splitCodePoints(text) : text;
}

/** `object[start:stop:step]` */
export function getSlice(object: Value, [start = null, stop = null, step = null]: readonly Value[]): Value {
  const text = asString(object);
  const items = text === undefined ? asSequence(object) : getCharacters(text);
  if (items === undefined) throw createTypeError('slicing', object);
  const stride = requireInteger(step ?? 1n, 'the slice step');
  if (stride === 0) throw new RangeError('the slice step must not be 0');
  const [minIndex, maxIndex] = stride > 0 ? [0, items.length] : [-1, items.length - 1];
  function resolveBound(bound: Value, fallback: number): number {
    if (bound === null) return fallback;
    const index = requireInteger(bound, 'a slice index');
    return Math.min(Math.max(index < 0 ? index + items!.length : index, minIndex), maxIndex);
  }
  const first = resolveBound(start, stride > 0 ? minIndex : maxIndex);
  const end = resolveBound(stop, stride > 0 ? maxIndex : minIndex);
  const selected =
    stride === 1
      ? items.slice(first, end)
      : Array.from({ length: Math.ceil((end - first) / stride) }, (_, index) => items[first + index * stride]!);
  if (typeof selected === 'string') return preserveMarkup(object, selected);
  if (text !== undefined) return preserveMarkup(object, selected.join(''));
  return object instanceof Collection ? new Collection(object.typeName, selected) : selected;
}
