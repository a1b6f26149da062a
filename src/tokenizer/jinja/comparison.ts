import { checkDeadline } from './deadline.ts';
import { removeSentinels } from './sentinel.ts';
import {
  asNumber,
  asString,
  Collection,
  createTypeError,
  type Dict,
  isDict,
  isList,
  isTuple,
  iterate,
  Undefined,
  type Value,
} from './values.ts';

/** For each dict, its keys that `Map` does not compare as Python does (all but strings without sentinels), by hash key. */
const keysByHash = new WeakMap<Dict, Map<unknown, Value>>();

/** Python's `==`. */
export function areEqual(left: Value, right: Value): boolean {
  checkDeadline();
  if (left === right) return true;
  const [leftText, rightText] = [asString(left), asString(right)];
  if (leftText !== undefined) {
    return rightText !== undefined && removeSentinels(leftText) === removeSentinels(rightText);
  }
  const [leftNumber, rightNumber] = [asNumber(left), asNumber(right)];
  if (leftNumber !== undefined) return rightNumber !== undefined && compareNumbers(leftNumber, rightNumber) === 0;
  if (left instanceof Undefined) return right instanceof Undefined;
  if (isList(left)) {
    return isList(right) && left.length === right.length && left.every((item, index) => areEqual(item, right[index]!));
  }
  if (isDict(left)) return isDict(right) && areDictsEqual(left, right);
  if (!(left instanceof Collection && right instanceof Collection)) return false;
  if (isSetLike(left) && isSetLike(right)) {
    return left.items.length === right.items.length && left.items.every((item) => contains(right, item));
  }
  return left.typeName === right.typeName && left.typeName !== 'dict_values' && areEqual(left.items, right.items);
}

const isSetLike = ({ typeName }: Collection) => typeName === 'dict_keys' || typeName === 'dict_items';

function areDictsEqual(left: Dict, right: Dict): boolean {
  return (
    left.size === right.size &&
    left.entries().every(([key, item]) => {
      const other = getDictValue(right, key);
      return other !== undefined && areEqual(item, other);
    })
  );
}

/** Python's ordering: negative, zero or positive, or NaN if a float is NaN. */
export function compareValues(left: Value, right: Value): number {
  checkDeadline();
  const [leftNumber, rightNumber] = [asNumber(left), asNumber(right)];
  if (leftNumber !== undefined && rightNumber !== undefined) return compareNumbers(leftNumber, rightNumber);
  const [leftText, rightText] = [asString(left), asString(right)];
  if (leftText !== undefined && rightText !== undefined) {
    // UTF-8 sorts in code point order; UTF-16 does not.
    return Buffer.compare(Buffer.from(removeSentinels(leftText)), Buffer.from(removeSentinels(rightText)));
  }
  if (isTuple(left) && isTuple(right)) return compareValues(left.items, right.items);
  if (!isList(left) || !isList(right)) throw createTypeError('ordering', left, right);
  const index = left.findIndex((item, position) => position < right.length && !areEqual(item, right[position]!));
  return index < 0 ? left.length - right.length : compareValues(left[index]!, right[index]!);
}

function compareNumbers(left: bigint | number, right: bigint | number): number {
  if (left < right) return -1;
  return left > right ? 1 : left >= right ? 0 : Number.NaN;
}

/** Python's `item in container`. */
export function contains(container: Value, item: Value): boolean {
  const text = asString(container);
  if (text !== undefined) {
    const substring = asString(item);
    if (substring === undefined) throw createTypeError('in', item, container);
    return removeSentinels(text).includes(removeSentinels(substring));
  }
  if (isDict(container)) return getDictValue(container, item) !== undefined;
  if (container instanceof Collection && container.typeName === 'dict_keys') requireHashable(item);
  for (const candidate of iterate(container)) if (areEqual(candidate, item)) return true;
  return false;
}

export function isHashable(value: Value): boolean {
  checkDeadline();
  if (isTuple(value)) return value.items.every(isHashable);
  const other = value as Value;
  return !isList(other) && !isDict(other) && !(other instanceof Collection && isSetLike(other));
}

function requireHashable(key: Value): void {
  if (!isHashable(key)) throw createTypeError('hashing', key);
}

/** Equal for keys that are equal in Python, such as `1`, `1.0` and `True`. */
function computeHashKey(key: Value): unknown {
  checkDeadline();
  const [text, number] = [asString(key), asNumber(key)];
  if (text !== undefined) return JSON.stringify(removeSentinels(text));
  if (number !== undefined) return String(Number.isInteger(number) ? BigInt(number) : number);
  if (key instanceof Undefined) return 'Undefined';
  return key instanceof Collection ? `${key.typeName}(${key.items.map((item) => String(computeHashKey(item)))})` : key;
}

/** The stored key that equals `key`, or else `key`. */
function findKey(dict: Dict, key: Value): Value {
  if (typeof key !== 'string') requireHashable(key);
  const stored = keysByHash.get(dict)?.get(computeHashKey(key));
  if (stored !== undefined) return stored;
  const text = asString(key);
  return text !== undefined && dict.has(removeSentinels(text)) ? removeSentinels(text) : key;
}

export function getDictValue(dict: Dict, key: Value): Value | undefined {
  return dict.get(findKey(dict, key));
}

export function setDictValue(dict: Map<Value, Value>, key: Value, value: Value): void {
  const stored = findKey(dict, key);
  dict.set(stored, value);
  if (typeof stored === 'string' && stored.isWellFormed()) return;
  keysByHash.set(dict, (keysByHash.get(dict) ?? new Map()).set(computeHashKey(stored), stored));
}

export function createDict(entries: Iterable<readonly [Value, Value]>): Dict {
  const dict = new Map<Value, Value>();
  for (const [key, value] of entries) setDictValue(dict, key, value);
  return dict;
}

export const COMPARISONS = new Map<string, (left: Value, right: Value) => boolean>([
  ['==', areEqual],
  ['!=', (left, right) => !areEqual(left, right)],
  ['<', (left, right) => compareValues(left, right) < 0],
  ['<=', (left, right) => compareValues(left, right) <= 0],
  ['>', (left, right) => compareValues(left, right) > 0],
  ['>=', (left, right) => compareValues(left, right) >= 0],
  ['in', (left, right) => contains(right, left)],
  ['not in', (left, right) => !contains(right, left)],
]);
