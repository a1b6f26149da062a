import { toFloat } from './arithmetic.ts';
import { type Builtin, defineBuiltin } from './signature.ts';
import { strip } from './strings.ts';
import { asNumber, asString, createTypeError, Undefined, type Value } from './values.ts';

const DIGITS = String.raw`\d+(?:_\d+)*`;
const INTEGER = new RegExp(`^[-+]?${DIGITS}$`);
const FLOAT = new RegExp(
  `^[-+]?(?:(?:${DIGITS}(?:\\.(?:${DIGITS})?)?|\\.${DIGITS})(?:e[-+]?${DIGITS})?|inf|infinity|nan)$`,
  'i',
);
/** Python's own limit. Converting more digits than this takes more than linear time. */
const MAX_INTEGER_DIGITS = 4300;

/** Python reads the decimal digits of every script. Unicode stores each script's digits in order, from zero. */
function normalizeDigits(text: string): string {
  return strip(text).replace(/[\p{Nd}--\d]/gv, (digit) => {
    const code = digit.codePointAt(0)!;
    let zero = code;
    while (/\p{Nd}/u.test(String.fromCodePoint(zero - 1))) zero--;
    return String((code - zero) % 10);
  });
}

/** `value` if it is a number, or the number that its text parses to, if any. */
function parseNumber(value: Value, type: 'int' | 'float'): bigint | number | undefined {
  if (value instanceof Undefined) throw value.createError();
  const text = asString(value);
  if (text === undefined) return asNumber(value);
  const literal = normalizeDigits(text);
  const digits = literal.replaceAll('_', '');
  if (type === 'int' && digits.length <= MAX_INTEGER_DIGITS && INTEGER.test(literal)) return BigInt(digits);
  return FLOAT.test(literal) ? Number(digits.replace(/inf.*/i, 'Infinity')) : undefined;
}

export const NUMBER_FILTERS: Record<string, Builtin> = {
  int: defineBuiltin('default?', (value, fallback = 0n) => {
    if (value === Infinity || value === -Infinity) throw new RangeError('an infinite float cannot be converted to int');
    const number = parseNumber(value, 'int');
    if (typeof number === 'bigint') return number;
    return Number.isFinite(number) ? BigInt(Math.trunc(number!)) : fallback;
  }),
  float: defineBuiltin('default?', (value, fallback = 0) => {
    const number = parseNumber(value, 'float');
    return number === undefined ? fallback : toFloat(number);
  }),
  abs: defineBuiltin('', (value) => {
    const number = asNumber(value);
    if (number === undefined) throw createTypeError('abs', value);
    return typeof number === 'number' ? Math.abs(number) : number < 0n ? -number : number;
  }),
};
