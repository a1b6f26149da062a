import { add, multiply, sumValues } from './arithmetic.ts';
import { TESTS } from './builtin-tests.ts';
import { compareValues, getDictValue, setDictValue } from './comparison.ts';
import { createItemsView, findAttribute, getItem, getSlice } from './members.ts';
import { NUMBER_FILTERS } from './number-filters.ts';
import { toPythonString } from './python-format.ts';
import { type Builtin, defineBuiltin, getBuiltin } from './signature.ts';
import { STRING_FILTERS } from './string-filters.ts';
import { join } from './strings.ts';
import {
  type Arguments,
  asString,
  createTypeError,
  getLength,
  isDict,
  isTruthy,
  iterate,
  LazyIterator,
  requireInteger,
  requireString,
  Undefined,
  type Value,
} from './values.ts';

type Getter = (item: Value) => Value;

export function applyFilter(name: string, value: Value, args: Arguments): Value {
  return getBuiltin(FILTERS, 'filter', name)(value, args, name);
}

export function applyTest(name: string, value: Value, args: Arguments): Value {
  return getBuiltin(TESTS, 'test', name)(value, args, name);
}

/** Follows a dotted path such as `function.name` or `calls.0`. */
function createGetter(attribute: Value, fallback: Value = null): Getter {
  const keys = asString(attribute)
    ?.split('.')
    .map((key) => (/^\d+$/.test(key) ? BigInt(key) : key));
  const path = keys ?? (attribute === null ? [] : [attribute]);
  return (item) =>
    path.reduce<Value>((object, key) => {
      const value = getItem(object, key);
      return value instanceof Undefined && fallback !== null ? fallback : value;
    }, item);
}

function createKeyGetter(attribute: Value, caseSensitive: Value): Getter {
  const getValue = createGetter(attribute);
  if (isTruthy(caseSensitive)) return getValue;
  return (item) => {
    const value = getValue(item);
    return asString(value)?.toLowerCase() ?? value;
  };
}

function sortByKey(items: Iterable<Value>, getKey: Getter, reverse: Value): Value[] {
  const sign = isTruthy(reverse) ? -1 : 1;
  return Array.from(items, (item) => ({ item, key: getKey(item) }))
    .sort((left, right) => sign * compareValues(left.key, right.key))
    .map(({ item }) => item);
}

function sort(value: Value, reverse: Value = false, caseSensitive: Value = false, attribute: Value = null): Value {
  const getters = (asString(attribute)?.split(',') ?? [attribute]).map((path) => createKeyGetter(path, caseSensitive));
  return sortByKey(iterate(value), (item) => getters.map((getKey) => getKey(item)), reverse);
}

function sortDict(value: Value, caseSensitive: Value = false, by: Value = 'key', reverse: Value = false): Value {
  if (by !== 'key' && by !== 'value') throw new Error("the dictsort argument by must be 'key' or 'value'");
  if (!isDict(value)) throw createTypeError('dictsort', value);
  return sortByKey(createItemsView(value).items, createKeyGetter(by === 'key' ? 0n : 1n, caseSensitive), reverse);
}

function defineExtremum(sign: 1 | -1): Builtin {
  return defineBuiltin('case_sensitive? attribute?', (value, caseSensitive = false, attribute = null) => {
    const getKey = createKeyGetter(attribute, caseSensitive);
    const keyed = Array.from(iterate(value), (item) => ({ item, key: getKey(item) }));
    if (keyed.length === 0) return new Undefined('the minimum or maximum of an empty sequence');
    return keyed.reduce((best, next) => (sign * compareValues(next.key, best.key) > 0 ? next : best)).item;
  });
}

function* generateUnique(value: Value, caseSensitive: Value = false, attribute: Value = null): Generator<Value> {
  const getKey = createKeyGetter(attribute, caseSensitive);
  const seen = new Map<Value, Value>();
  for (const item of iterate(value)) {
    const key = getKey(item);
    if (getDictValue(seen, key)) continue;
    setDictValue(seen, key, true);
    yield item;
  }
}

function* generateItems(value: Value): Generator<Value> {
  if (isDict(value)) yield* createItemsView(value).items;
  else if (!(value instanceof Undefined)) throw createTypeError('items', value);
}

function* generateBatches(value: Value, lineCount: Value, filler: Value = null): Generator<Value> {
  let batch: Value[] = [];
  const size = requireInteger(lineCount, 'linecount');
  for (const item of iterate(value)) {
    if (batch.length === size) yield batch.splice(0);
    batch.push(item);
  }
  if (batch.length === 0) return;
  if (filler !== null) batch = add(batch, multiply([filler], BigInt(size - batch.length))) as Value[];
  yield batch;
}

function* generateMapped(value: Value, { positional, keywords }: Arguments): Generator<Value> {
  if (!isTruthy(value)) return;
  const [filter, ...rest] = positional;
  let transform: Getter;
  if (filter !== undefined) {
    transform = (item) => applyFilter(requireString(filter, 'the filter name'), item, { positional: rest, keywords });
  } else if (keywords.has('attribute') && keywords.size === (keywords.has('default') ? 2 : 1)) {
    transform = createGetter(keywords.get('attribute')!, keywords.get('default'));
  } else throw new TypeError('map takes a filter name, or the keyword arguments attribute and default');
  for (const item of iterate(value)) yield transform(item);
}

function defineSelection(expected: boolean, takesAttribute: boolean): Builtin {
  function* generateSelected(value: Value, { positional, keywords }: Arguments): Generator<Value> {
    if (!isTruthy(value)) return;
    const [attribute, test, ...rest] = takesAttribute ? positional : [null, ...positional];
    if (attribute === undefined) throw new TypeError('selectattr and rejectattr require an attribute name');
    const getSubject = createGetter(attribute);
    const args = { positional: rest, keywords };
    for (const item of iterate(value)) {
      const subject = getSubject(item);
      const result = test === undefined ? subject : applyTest(requireString(test, 'the test name'), subject, args);
      if (isTruthy(result) === expected) yield item;
    }
  }
  return (value, args) => new LazyIterator(generateSelected(value, args));
}

function defineLazy(signature: string, generate: (value: Value, ...values: Value[]) => Generator<Value>): Builtin {
  return defineBuiltin(signature, (value, ...values) => new LazyIterator(generate(value, ...values)));
}

function reverse(value: Value): Value {
  if (asString(value) !== undefined) return getSlice(value, [null, null, -1n]);
  const items = [...iterate(value)].reverse();
  return value instanceof LazyIterator ? items : new LazyIterator(items);
}

function getLast(value: Value): Value {
  if (value instanceof LazyIterator) throw createTypeError('last', value);
  if (asString(value) !== undefined) return getItem(value, -1n);
  const item = [...iterate(value)].at(-1);
  return item === undefined ? new Undefined('the last item of an empty sequence') : item;
}

const defaultFilter = defineBuiltin('default_value? boolean?', (value, fallback = '', replacesFalsy = false) =>
  value instanceof Undefined || (isTruthy(replacesFalsy) && !isTruthy(value)) ? fallback : value,
);
const lengthFilter = defineBuiltin('', (value) => BigInt(getLength(value)));

const FILTERS: Record<string, Builtin> = {
  ...STRING_FILTERS,
  ...NUMBER_FILTERS,
  default: defaultFilter,
  d: defaultFilter,
  length: lengthFilter,
  count: lengthFilter,
  list: defineBuiltin('', (value) => [...iterate(value)]),
  first: defineBuiltin('', (value) => {
    const [item = new Undefined('the first item of an empty sequence')] = iterate(value);
    return item;
  }),
  last: defineBuiltin('', getLast),
  reverse: defineBuiltin('', reverse),
  sort: defineBuiltin('reverse? case_sensitive? attribute?', sort),
  dictsort: defineBuiltin('case_sensitive? by? reverse?', sortDict),
  min: defineExtremum(-1),
  max: defineExtremum(1),
  join: defineBuiltin('d? attribute?', (value, separator = '', attribute = null) =>
    join(Array.from(iterate(value), createGetter(attribute)).map(toPythonString), toPythonString(separator)),
  ),
  sum: defineBuiltin('attribute? start?', (value, attribute = null, start = 0n) => {
    if (asString(start) !== undefined) throw createTypeError('sum', start);
    return sumValues(Array.from(iterate(value), createGetter(attribute)), start);
  }),
  attr: defineBuiltin('name', (value, name) => {
    const attribute = findAttribute(value, requireString(name, 'name'));
    return attribute === undefined ? new Undefined('the result of attr') : attribute;
  }),
  items: defineLazy('', generateItems),
  unique: defineLazy('case_sensitive? attribute?', generateUnique),
  batch: defineLazy('linecount fill_with?', generateBatches),
  map: (value, args) => new LazyIterator(generateMapped(value, args)),
  select: defineSelection(true, false),
  reject: defineSelection(false, false),
  selectattr: defineSelection(true, true),
  rejectattr: defineSelection(false, true),
};
