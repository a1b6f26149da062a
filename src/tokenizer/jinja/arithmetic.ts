import { interpolatePercent } from './interpolation.ts';
import { escapeHtml, toPythonString } from './python-format.ts';
import {
  asNumber,
  asString,
  checkLength,
  createTuple,
  createTypeError,
  isList,
  isTuple,
  Markup,
  preserveMarkup,
  type Value,
} from './values.ts';

type Operator = (left: Value, right: Value) => Value;

/** Keeps one multiplication or power from taking seconds. */
const MAX_INTEGER_BITS = 65_536;

/** Applies `onIntegers` to two ints, and `onFloats` to any other two numbers. */
function defineNumeric(
  symbol: string,
  onIntegers: (left: bigint, right: bigint) => Value,
  onFloats: (left: number, right: number) => number,
): Operator {
  const isDivision = ['/', '//', '%'].includes(symbol);
  return (left, right) => {
    const [first, second] = [asNumber(left), asNumber(right)];
    if (first === undefined || second === undefined) throw createTypeError(symbol, left, right);
    if (isDivision && Number(second) === 0) throw new RangeError('division by zero');
    if (typeof first === 'bigint' && typeof second === 'bigint') return onIntegers(first, second);
    return onFloats(toFloat(first), toFloat(second));
  };
}

export function toFloat(number: bigint | number): number {
  if (typeof number === 'number' || Number.isFinite(Number(number))) return Number(number);
  throw new RangeError('an int is too large to convert to float');
}

const countBits = (integer: bigint) => integer.toString(16).length * 4;

function checkBitCount(bitCount: number): void {
  if (bitCount > MAX_INTEGER_BITS)
    throw new RangeError(`an int may have at most ${MAX_INTEGER_BITS} bits, got up to ${bitCount}`);
}

function multiplyIntegers(left: bigint, right: bigint): bigint {
  checkBitCount(countBits(left) + countBits(right));
  return left * right;
}

function computeIntegerPower(base: bigint, exponent: bigint): Value {
  if (exponent < 0n) return computeFloatPower(toFloat(base), toFloat(exponent));
  checkBitCount(countBits(base) * Number(exponent));
  return base ** exponent;
}

function computeFloatPower(base: number, exponent: number): number {
  const power = base ** exponent;
  if (!Number.isFinite(power)) throw new RangeError(`${base} ** ${exponent} is not a finite real number`);
  return power;
}

/** The remainder has the sign of the divisor. */
const computeIntegerModulo = (left: bigint, right: bigint) => ((left % right) + right) % right;

function computeFloatModulo(left: number, right: number): number {
  const remainder = left % right;
  if (remainder === 0) return 0 * Math.sign(right);
  return remainder < 0 === right < 0 ? remainder : remainder + right;
}

function floorDivideFloats(left: number, right: number): number {
  const remainder = left % right;
  const quotient = Math.round((left - remainder) / right) - Number(remainder !== 0 && remainder < 0 !== right < 0);
  return quotient === 0 ? 0 * (left / right) : quotient;
}

const addNumbers = defineNumeric(
  '+',
  (left, right) => left + right,
  (left, right) => left + right,
);
const subtract = defineNumeric(
  '-',
  (left, right) => left - right,
  (left, right) => left - right,
);
const divide = defineNumeric(
  '/',
  (left, right) => toFloat(left) / toFloat(right),
  (left, right) => left / right,
);
const floorDivide = defineNumeric(
  '//',
  (left, right) => (left - computeIntegerModulo(left, right)) / right,
  floorDivideFloats,
);
const multiplyNumbers = defineNumeric('*', multiplyIntegers, (left, right) => left * right);
const computeModulo = defineNumeric('%', computeIntegerModulo, computeFloatModulo);

function joinStrings(left: string, right: string): string {
  checkLength(left.length + right.length);
  return left + right;
}

function joinLists(left: readonly Value[], right: readonly Value[]): Value[] {
  checkLength(left.length + right.length);
  return [...left, ...right];
}

export function add(left: Value, right: Value): Value {
  if (typeof left === 'string' && typeof right === 'string') return joinStrings(left, right);
  if (asString(left) !== undefined && asString(right) !== undefined) {
    return new Markup(joinStrings(escapeHtml(left), escapeHtml(right)));
  }
  if (isList(left) && isList(right)) return joinLists(left, right);
  if (isTuple(left) && isTuple(right)) return createTuple(joinLists(left.items, right.items));
  return addNumbers(left, right);
}

/** Python's `sum`, which uses Neumaier's compensated summation for floats. */
export function sumValues(items: readonly Value[], start: Value): Value {
  let [total, compensation] = [start, 0];
  for (const item of items) {
    const next = add(total, item);
    if (typeof total === 'number' && typeof next === 'number') {
      const addend = Number(item);
      compensation += Math.abs(total) >= Math.abs(addend) ? total - next + addend : addend - next + total;
    }
    total = next;
  }
  return typeof total === 'number' && compensation && Number.isFinite(compensation) ? total + compensation : total;
}

export function multiply(left: Value, right: Value): Value {
  const [repeated, factor] = asNumber(left) === undefined ? [left, asNumber(right)] : [right, asNumber(left)];
  const items = asString(repeated) ?? (isTuple(repeated) ? repeated.items : isList(repeated) ? repeated : undefined);
  if (items === undefined || typeof factor !== 'bigint') return multiplyNumbers(left, right);
  const length = items.length * Math.max(Number(factor), 0);
  checkLength(length);
  if (typeof items === 'string') return preserveMarkup(repeated, ''.padEnd(length, items));
  const copies = Array.from({ length }, (_, index) => items[index % items.length]!);
  return isTuple(repeated) ? createTuple(copies) : copies;
}

export function modulo(left: Value, right: Value): Value {
  return typeof left === 'string' ? interpolatePercent(left, right) : computeModulo(left, right);
}

export function applySign(symbol: '-' | '+', operand: Value): Value {
  const number = asNumber(operand);
  if (number === undefined) throw createTypeError(`unary ${symbol}`, operand);
  return symbol === '-' ? -number : number;
}

export const BINARY_OPERATORS = new Map<string, Operator>([
  ['+', add],
  ['-', subtract],
  ['*', multiply],
  ['/', divide],
  ['//', floorDivide],
  ['%', modulo],
  ['**', defineNumeric('**', computeIntegerPower, computeFloatPower)],
  ['~', (left, right) => joinStrings(toPythonString(left), toPythonString(right))],
]);
