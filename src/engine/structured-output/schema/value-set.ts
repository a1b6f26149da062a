import { isMultipleOf } from '../decimal.ts';
import { ANY_TEXT } from '../regex/dfa.ts';
import type { PatternLanguage } from '../regex/pattern-compiler.ts';

export type Scalar = null | boolean | number | string;
export type JsonType = 'null' | 'boolean' | 'number' | 'string' | 'array' | 'object';

/** A set of JSON values that is computed on demand, so that schemas may recur. */
export interface SchemaNode {
  readonly id: number;
  /** The JSON Pointer that an error about this node reports. */
  readonly path: string;
  /** The nodes that this one is the intersection of. */
  readonly operands?: readonly SchemaNode[];
  /** The node that this one is the complement of. */
  readonly complement?: SchemaNode;
  readonly computeSet?: () => ValueSet;
}

export const ANY_NODE: SchemaNode = { id: 0, path: '#', computeSet: () => ANY_VALUE };
export const NO_NODE: SchemaNode = { id: 1, path: '#', computeSet: () => NO_VALUE };

/** Bounds are inclusive. An integer is a multiple of 1. */
export interface NumberSpec {
  readonly minimum: number;
  readonly maximum: number;
  readonly divisors: readonly number[];
  readonly nonDivisors: readonly number[];
  readonly excluded: readonly number[];
  /** False, in every kind of spec, if it also contains values that the schema rejects. Validation catches those. */
  readonly isExact: boolean;
}

export interface StringSpec extends PatternLanguage {
  readonly excluded: readonly string[];
}

/** Between `min` and `max` of the items from `startIndex` on are in `node`. */
export interface ContainsRule {
  readonly node: SchemaNode;
  readonly startIndex: number;
  readonly min: number;
  readonly max: number;
}

export interface ArraySpec {
  readonly prefixItems: readonly SchemaNode[];
  readonly items: SchemaNode;
  readonly minItems: number;
  readonly maxItems: number;
  readonly contains: readonly ContainsRule[];
  readonly isUnique: boolean;
  readonly isExact: boolean;
}

export interface KeyRule {
  readonly keys: SchemaNode;
  readonly value: SchemaNode;
  /** Whether a keyword declares these keys, rather than allowing them by default. */
  readonly isDeclared: boolean;
}

export interface ObjectSpec {
  readonly properties: ReadonlyMap<string, SchemaNode>;
  /** Disjoint rules for the keys that are not in `properties`. A key in none of them is forbidden. */
  readonly keyRules: readonly KeyRule[];
  readonly required: ReadonlySet<string>;
  readonly minProperties: number;
  readonly maxProperties: number;
  /** The schema has `properties` or `patternProperties`. If so, keys that are allowed only by default are not generated. */
  readonly hasPropertiesKeyword: boolean;
  readonly isExact: boolean;
}

/** A schema in disjunctive normal form: the union of its literals and specs. */
export interface ValueSet {
  readonly literals: ReadonlySet<Scalar>;
  readonly numbers: readonly NumberSpec[];
  readonly strings: readonly StringSpec[];
  readonly arrays: readonly ArraySpec[];
  readonly objects: readonly ObjectSpec[];
  /** The types that `type` names or that keywords such as `properties` suggest. */
  readonly impliedTypes: readonly JsonType[];
}

export const ANY_NUMBER: NumberSpec = {
  minimum: -Infinity,
  maximum: Infinity,
  divisors: [],
  nonDivisors: [],
  excluded: [],
  isExact: true,
};
export const ANY_STRING: StringSpec = { dfa: ANY_TEXT, minLength: 0, maxLength: Infinity, excluded: [], isExact: true };
export const ANY_ARRAY: ArraySpec = {
  prefixItems: [],
  items: ANY_NODE,
  minItems: 0,
  maxItems: Infinity,
  contains: [],
  isUnique: false,
  isExact: true,
};
export const ANY_OBJECT: ObjectSpec = {
  properties: new Map(),
  keyRules: [{ keys: ANY_NODE, value: ANY_NODE, isDeclared: false }],
  required: new Set(),
  minProperties: 0,
  maxProperties: Infinity,
  hasPropertiesKeyword: false,
  isExact: true,
};
export const NO_VALUE: ValueSet = {
  literals: new Set(),
  numbers: [],
  strings: [],
  arrays: [],
  objects: [],
  impliedTypes: [],
};
export const ANY_VALUE: ValueSet = {
  literals: new Set([null, true, false]),
  numbers: [ANY_NUMBER],
  strings: [ANY_STRING],
  arrays: [ANY_ARRAY],
  objects: [ANY_OBJECT],
  impliedTypes: [],
};

export function countSpecs({ numbers, strings, arrays, objects }: ValueSet): number {
  return numbers.length + strings.length + arrays.length + objects.length;
}

export function isEmptySet(set: ValueSet): boolean {
  return set.literals.size + countSpecs(set) === 0;
}

export function hasNumber({ minimum, maximum, divisors, nonDivisors, excluded }: NumberSpec, value: number): boolean {
  return (
    value >= minimum &&
    value <= maximum &&
    divisors.every((divisor) => isMultipleOf(value, divisor)) &&
    !nonDivisors.some((divisor) => isMultipleOf(value, divisor)) &&
    !excluded.includes(value)
  );
}

export function hasString({ dfa, minLength, maxLength, excluded }: StringSpec, value: string): boolean {
  const { length } = [...value];
  return length >= minLength && length <= maxLength && dfa.accepts(value) && !excluded.includes(value);
}

export function hasScalar(set: ValueSet, value: Scalar): boolean {
  if (set.literals.has(value)) return true;
  if (typeof value === 'number') return set.numbers.some((spec) => hasNumber(spec, value));
  return typeof value === 'string' && set.strings.some((spec) => hasString(spec, value));
}

export function getItemNode({ prefixItems, items }: ArraySpec, index: number): SchemaNode {
  return prefixItems[index] ?? items;
}

function getScalarType(value: Scalar): JsonType {
  return value === null ? 'null' : (typeof value as JsonType);
}

export function restrictTypes(set: ValueSet, types: readonly JsonType[]): ValueSet {
  return {
    literals: new Set(set.literals.values().filter((value) => types.includes(getScalarType(value)))),
    numbers: types.includes('number') ? set.numbers : [],
    strings: types.includes('string') ? set.strings : [],
    arrays: types.includes('array') ? set.arrays : [],
    objects: types.includes('object') ? set.objects : [],
    impliedTypes: set.impliedTypes,
  };
}

/** Omits the types that are valid only because the schema has no `type`. */
export function restrictToImpliedTypes(set: ValueSet): ValueSet {
  const isUntyped = set.impliedTypes.length > 0 && ANY_VALUE.literals.isSubsetOf(set.literals);
  const restricted = isUntyped ? restrictTypes(set, set.impliedTypes) : set;
  return isEmptySet(restricted) ? set : restricted;
}

export function computeSetUnion(sets: readonly ValueSet[]): ValueSet {
  const collect = <Member>(getMembers: (set: ValueSet) => Iterable<Member>) => [
    ...new Set(sets.flatMap((set) => [...getMembers(set)])),
  ];
  const hasImpliedTypes = sets.some(({ impliedTypes }) => impliedTypes.length > 0);
  return {
    literals: new Set(collect((set) => set.literals)),
    numbers: collect((set) => set.numbers),
    strings: collect((set) => set.strings),
    arrays: collect((set) => set.arrays),
    objects: collect((set) => set.objects),
    impliedTypes: hasImpliedTypes ? collect((set) => listTypes(restrictToImpliedTypes(set))) : [],
  };
}

function listTypes({ literals, numbers, strings, arrays, objects }: ValueSet): JsonType[] {
  const specs = { number: numbers, string: strings, array: arrays, object: objects };
  const specTypes = Object.entries(specs).flatMap(([type, list]) => (list.length > 0 ? [type as JsonType] : []));
  return [...literals.values().map(getScalarType), ...specTypes];
}

export function markInexact(set: ValueSet): ValueSet {
  const toInexact = <Spec>(specs: readonly Spec[]) => specs.map((spec) => ({ ...spec, isExact: false }));
  const { numbers, strings, arrays, objects } = set;
  return {
    ...set,
    numbers: toInexact(numbers),
    strings: toInexact(strings),
    arrays: toInexact(arrays),
    objects: toInexact(objects),
  };
}
