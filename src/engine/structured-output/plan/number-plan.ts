import { scaleAndCeil, toDecimal } from '../decimal.ts';
import { hasNumber, type NumberSpec } from '../schema/value-set.ts';
import type { WorkBudget } from '../work-budget.ts';
import { type Domain, MAX_COUNT } from './value-plan.ts';

const NUMBER_PREFIX = /^(-?)(?:(0|[1-9]\d*)(?:\.(\d*))?(?:(?<=\d)[eE]([+-]?\d{0,3}))?)?$/;
const PLAIN_DECIMAL = /^-?(?:0|[1-9]\d*)(?:\.\d+)?$/;
const DECIMAL_PLACES = 20;
/** A decimal of up to this many digits round-trips through a double, and so stays a multiple. */
const EXACT_DIGITS = 15;
/** How many consecutive multiples are tried before an interval counts as empty, beyond those that are excluded. */
const MAX_ATTEMPTS = 16;

/**
 * Decides whether a prefix can still become a number of a spec, by searching for a witness. The search counts in units
 * of the last decimal place, so that it is exact.
 */
export class NumberPlan implements Domain {
  private readonly spec: NumberSpec;
  private readonly decimalPlaces: number;
  private readonly maxFractionDigits: number;
  /** The least common multiple of the divisors, or one unit. */
  private readonly step: bigint;
  /** Inclusive bounds of the magnitude, for positive and for negative numbers. */
  private readonly magnitudes: readonly (readonly [bigint, bigint])[];
  private readonly valueCount: number;

  constructor(spec: NumberSpec, budget: WorkBudget) {
    const { minimum, maximum, divisors } = spec;
    const minMagnitude = Math.max(minimum, -maximum, ...divisors, 0);
    const maxMagnitude = Math.max(Math.abs(minimum), Math.abs(maximum));
    const divisorDecimalPlaces = Math.max(0, ...divisors.map((divisor) => -toDecimal(divisor).exponent));
    const leadingZeros = maxMagnitude > 0 ? Math.max(0, -Math.floor(Math.log10(maxMagnitude))) : 0;
    this.decimalPlaces = divisors.length > 0 ? divisorDecimalPlaces : DECIMAL_PLACES + leadingZeros;
    // A price in steps of 0.5 may be written 1.50.
    this.maxFractionDigits = this.decimalPlaces === 1 ? 2 : this.decimalPlaces;
    const needsExactDigits = divisors.some((divisor) => divisor !== 1) || spec.nonDivisors.length > 0;
    const exactLimit = Math.max(10 ** (EXACT_DIGITS - divisorDecimalPlaces), 1000 * minMagnitude);
    const limit = Math.min(Number.MAX_VALUE, needsExactDigits ? exactLimit : Infinity);
    this.spec = { ...spec, minimum: Math.max(minimum, -limit), maximum: Math.min(maximum, limit) };
    budget.consume(200 + (this.decimalPlaces + 1) * (1 + divisors.length) ** 2);
    this.step = divisors.map((divisor) => scaleAndCeil(divisor, this.decimalPlaces)).reduce(getLeastCommonMultiple, 1n);
    const isEmpty = this.spec.minimum > this.spec.maximum;
    const low = isEmpty ? 1n : scaleAndCeil(this.spec.minimum, this.decimalPlaces);
    const high = isEmpty ? 0n : -scaleAndCeil(-this.spec.maximum, this.decimalPlaces);
    this.magnitudes = [
      [low > 0n ? low : 0n, high],
      [high < 0n ? -high : 1n, -low],
    ];
    budget.consume((spec.excluded.length + 20 * spec.nonDivisors.length) * (MAX_ATTEMPTS + spec.excluded.length / 64));
    this.valueCount = this.canFinish('', []) || this.canFinish('-', []) ? this.countValues(budget) : 0;
  }

  isSatisfiable(): boolean {
    return this.valueCount > 0;
  }

  has(value: unknown): boolean {
    return typeof value === 'number' && hasNumber(this.spec, value);
  }

  count(): number {
    return this.valueCount;
  }

  /** For a text that `canFinish` allows. */
  isComplete(text: string, excluded: readonly unknown[]): boolean {
    const lastCode = text.charCodeAt(text.length - 1);
    return lastCode >= 0x30 && lastCode <= 0x39 && this.isAllowed(Number(text), excluded);
  }

  /** Whether `text` is a number of the spec or a prefix of one. The empty text stands for a positive sign. */
  canFinish(text: string, excluded: readonly unknown[]): boolean {
    // Some vocabularies have a thousand tokens of digits. This decides most of them without big integers.
    if (PLAIN_DECIMAL.test(text)) {
      const value = Number(text);
      if (value > 0 ? value > this.spec.maximum : value < 0 && value < this.spec.minimum) return false;
      const pointIndex = text.indexOf('.');
      if (pointIndex >= 0 && text.length - pointIndex - 1 > this.maxFractionDigits) return false;
      if (this.isAllowed(value, excluded)) return true;
    }
    const [match, sign, integer, fraction, exponent] = NUMBER_PREFIX.exec(text) ?? [];
    if (match === undefined) return false;
    if (fraction !== undefined && Math.max(1, fraction.length) > this.maxFractionDigits) return false;
    if (exponent !== undefined)
      return this.spec.divisors.length === 0 && this.canFinishExponent(text, exponent, excluded);
    if (this.isComplete(text, excluded)) return true;
    const isNegative = sign === '-';
    const high = this.magnitudes[Number(isNegative)]![1];
    if (integer === undefined) return this.hasWitness(isNegative, 0n, high, excluded);
    const digits = (fraction ?? '').replace(/0+$/, '');
    if (digits.length > this.decimalPlaces) return false;
    let start = BigInt(integer + digits.padEnd(this.decimalPlaces, '0'));
    let width = 10n ** BigInt(Math.max(0, this.decimalPlaces - (fraction?.length ?? 0)));
    // One interval for each number of integer digits that may still follow.
    for (; start <= high; start *= 10n, width *= 10n) {
      if (this.hasWitness(isNegative, start, start + width - 1n, excluded)) return true;
      if (fraction !== undefined || integer === '0') break;
    }
    return false;
  }

  private countValues(budget: WorkBudget): number {
    const { minimum, maximum, nonDivisors, excluded } = this.spec;
    if (minimum === maximum) return 1;
    let count = 0;
    for (const [index, [low, high]] of this.magnitudes.entries()) {
      const first = roundUp(low, this.step);
      const multipleCount = first > high ? 0 : Number((high - first) / this.step) + 1;
      if (multipleCount > MAX_COUNT + excluded.length) return Infinity;
      count += multipleCount;
      if (nonDivisors.length + excluded.length === 0) continue;
      budget.consume(multipleCount * (10 + 20 * nonDivisors.length + excluded.length / 64));
      for (let units = first; units <= high; units += this.step)
        count -= Number(!this.has(this.toNumber(index === 1, units)));
    }
    return count;
  }

  private isAllowed(value: number, excluded: readonly unknown[]): boolean {
    return hasNumber(this.spec, value) && !excluded.includes(value);
  }

  private toNumber(isNegative: boolean, units: bigint): number {
    return Number(`${isNegative ? '-' : ''}${units}e-${this.decimalPlaces}`);
  }

  private canFinishExponent(text: string, exponent: string, excluded: readonly unknown[]): boolean {
    if (this.isComplete(text, excluded)) return true;
    if (/\d{3}/.test(exponent)) return false;
    return [...(exponent === '' ? '-0123456789' : '0123456789')].some((char) =>
      this.canFinishExponent(text + char, exponent + char, excluded),
    );
  }

  private hasWitness(isNegative: boolean, start: bigint, end: bigint, excluded: readonly unknown[]): boolean {
    const [low, high] = this.magnitudes[Number(isNegative)]!;
    const [first, last] = [start > low ? start : low, end < high ? end : high];
    const attemptCount = MAX_ATTEMPTS + this.spec.excluded.length + excluded.length;
    // Without a divisor, adjacent units may be the same double, so coarser steps are tried too.
    for (let step = this.step; first <= last; step *= 10n) {
      let units = roundUp(first, step);
      if (units > last) break;
      for (let attempt = 0; attempt < attemptCount && units <= last; attempt++, units += step) {
        const value = this.toNumber(isNegative, units);
        if (this.isAllowed(value, excluded)) return true;
        if (value === this.toNumber(isNegative, units + step)) break;
      }
      if (this.spec.divisors.length > 0 || step > last) break;
    }
    return false;
  }
}

function roundUp(value: bigint, step: bigint): bigint {
  return ((value + step - 1n) / step) * step;
}

function getLeastCommonMultiple(first: bigint, second: bigint): bigint {
  let [divisor, remainder] = [first, second];
  while (remainder > 0n) [divisor, remainder] = [remainder, divisor % remainder];
  return (first / divisor) * second;
}
