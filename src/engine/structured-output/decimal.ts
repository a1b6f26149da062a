/** `coefficient * 10 ** exponent`. */
export interface Decimal {
  readonly coefficient: bigint;
  readonly exponent: number;
}

/** The shortest decimal that parses to `value`, which is the one that JSON shows. */
export function toDecimal(value: number): Decimal {
  const [mantissa = '', exponent] = value.toExponential().split('e');
  const [integer, fraction = ''] = mantissa.split('.');
  return { coefficient: BigInt(integer + fraction), exponent: Number(exponent) - fraction.length };
}

/** `value * 10 ** decimalPlaces`, rounded up. */
export function scaleAndCeil(value: number, decimalPlaces: number): bigint {
  const { coefficient, exponent } = toDecimal(value);
  const scale = 10n ** BigInt(Math.abs(exponent + decimalPlaces));
  if (exponent + decimalPlaces >= 0) return coefficient * scale;
  return coefficient / scale + (coefficient % scale > 0n ? 1n : 0n);
}

/** In decimal arithmetic: 19.99 is a multiple of 0.01, although the quotient of the two doubles is not an integer. */
export function isMultipleOf(value: number, divisor: number): boolean {
  if (!Number.isFinite(value)) return false;
  if (divisor === 1) return Number.isInteger(value);
  if (Number.isSafeInteger(value) && Number.isSafeInteger(divisor)) return value % divisor === 0;
  const decimalPlaces = -Math.min(toDecimal(value).exponent, toDecimal(divisor).exponent);
  return scaleAndCeil(value, decimalPlaces) % scaleAndCeil(divisor, decimalPlaces) === 0n;
}

/** The smallest double greater than `value`. */
export function getNextDouble(value: number): number {
  if (!Number.isFinite(value)) return value;
  if (value === 0) return Number.MIN_VALUE;
  const double = Float64Array.of(value);
  new BigInt64Array(double.buffer)[0]! += value > 0 ? 1n : -1n;
  return double[0]!;
}
