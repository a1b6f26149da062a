import { getDictValue } from './comparison.ts';
import { toPythonRepr, toPythonString } from './python-format.ts';
import {
  type Arguments,
  asNumber,
  asSequence,
  createTypeError,
  isDict,
  isTuple,
  Undefined,
  type Value,
} from './values.ts';

/** Python's `template % operand`, for `%s`, `%r`, `%d` and `%i` without flags. */
export function interpolatePercent(template: string, operand: Value): string {
  const pending = isTuple(operand) ? [...operand.items] : [operand];
  const text = template.replace(/%(?:\(([^()]*)\))?(.?)/gs, (specifier, key: string | undefined, type: string) => {
    if (specifier === '%%') return '%';
    if (!/[srdi]/.test(type)) throw new Error('% formatting supports only %s, %r, %d, %i and %%');
    let value = pending.shift();
    if (key !== undefined) value = isDict(operand) ? getDictValue(operand, key) : undefined;
    if (value === undefined) throw new TypeError('a % format specifier has no argument');
    if (type === 's' || type === 'r') return type === 's' ? toPythonString(value) : toPythonRepr(value);
    const number = asNumber(value);
    if (number === undefined) throw createTypeError(`%${type}`, value);
    return String(typeof number === 'bigint' ? number : BigInt(Math.trunc(number)));
  });
  // Python takes any other subscriptable operand for a mapping, which may go unused.
  const isMapping = isDict(operand) || operand instanceof Undefined || (asSequence(operand) && !isTuple(operand));
  if (pending.length > 0 && !isMapping) throw new TypeError('a % format string has too many arguments');
  return text;
}

/** Python's `str.format`, for `{}`, `{0}` and `{name}` without a conversion or format specification. */
export function interpolateBraces(template: string, { positional, keywords }: Arguments): string {
  let nextIndex = 0;
  let hasExplicitIndex = false;
  return template.replace(/\{\{|\}\}|\{(\w*)\}|[{}]/g, (match, field: string | undefined) => {
    if (match.length === 1) throw new Error('str.format supports only {}, {INDEX} and {NAME}');
    if (field === undefined) return match[0]!;
    const isIndex = /^\d+$/.test(field);
    hasExplicitIndex ||= isIndex;
    const value = field === '' ? positional[nextIndex++] : isIndex ? positional[Number(field)] : keywords.get(field);
    if (hasExplicitIndex && nextIndex > 0) throw new Error('str.format cannot mix {} and {INDEX}');
    if (value === undefined) throw new TypeError('a str.format field has no argument');
    return toPythonString(value);
  });
}
