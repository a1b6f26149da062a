import { getNextDouble } from '../decimal.ts';
import { ANY_TEXT, complementDfa, intersectDfas } from '../regex/dfa.ts';
import type { SchemaGraph } from './schema-graph.ts';
import {
  ANY_ARRAY,
  ANY_NODE,
  ANY_NUMBER,
  ANY_OBJECT,
  ANY_STRING,
  type ArraySpec,
  getItemNode,
  NO_NODE,
  type NumberSpec,
  type ObjectSpec,
  type StringSpec,
} from './value-set.ts';

/** The set operations on one kind of spec. */
export interface SpecAlgebra<Spec> {
  readonly universe: Spec;
  /** Undefined if the intersection is evidently empty. */
  intersect(first: Spec, second: Spec, graph: SchemaGraph): Spec | undefined;
  /** True only if no value is in both. */
  areDisjoint(first: Spec, second: Spec, graph: SchemaGraph): boolean;
  /** Returns overrides of `universe`, one for each way in which a value of `candidate` can violate `spec`. */
  listViolations(spec: Spec, candidate: Spec, graph: SchemaGraph): Partial<Spec>[];
}

const computeUnion = <Member>(first: readonly Member[], second: readonly Member[]) => [
  ...new Set([...first, ...second]),
];
const includeIf = <Member>(condition: boolean, member: Member) => (condition ? [member] : []);
const getMinSize = ({ minProperties, required }: ObjectSpec) => Math.max(minProperties, required.size);

export const NUMBER_ALGEBRA: SpecAlgebra<NumberSpec> = {
  universe: ANY_NUMBER,
  intersect(first, second, { budget }) {
    const spec = {
      minimum: Math.max(first.minimum, second.minimum),
      maximum: Math.min(first.maximum, second.maximum),
      divisors: computeUnion(first.divisors, second.divisors),
      nonDivisors: computeUnion(first.nonDivisors, second.nonDivisors),
      excluded: computeUnion(first.excluded, second.excluded),
      isExact: first.isExact && second.isExact,
    };
    budget.consume(
      spec.divisors.length * (1 + spec.nonDivisors.length) + spec.nonDivisors.length + spec.excluded.length,
    );
    const isContradictory = spec.divisors.some((divisor) => spec.nonDivisors.includes(divisor));
    return spec.minimum > spec.maximum || isContradictory ? undefined : spec;
  },
  areDisjoint: (first, second, graph) => !NUMBER_ALGEBRA.intersect(first, second, graph),
  listViolations: ({ minimum, maximum, divisors, nonDivisors }) => [
    ...includeIf(minimum > -Infinity, { maximum: -getNextDouble(-minimum) }),
    ...includeIf(maximum < Infinity, { minimum: getNextDouble(maximum) }),
    ...divisors.map((divisor) => ({ nonDivisors: [divisor] })),
    ...nonDivisors.map((divisor) => ({ divisors: [divisor] })),
  ],
};

export const STRING_ALGEBRA: SpecAlgebra<StringSpec> = {
  universe: ANY_STRING,
  intersect(first, second, { budget }) {
    const minLength = Math.max(first.minLength, second.minLength);
    const maxLength = Math.min(first.maxLength, second.maxLength);
    if (minLength > maxLength) return undefined;
    const dfa = intersectDfas(first.dfa, second.dfa, budget);
    if (dfa.distances[0] === Infinity || dfa.distances[0]! > maxLength) return undefined;
    const excluded = computeUnion(first.excluded, second.excluded);
    budget.consume(excluded.length);
    return { dfa, minLength, maxLength, excluded, isExact: first.isExact && second.isExact };
  },
  areDisjoint: (first, second, graph) => !STRING_ALGEBRA.intersect(first, second, graph),
  listViolations: ({ dfa, minLength, maxLength }, _candidate, { budget }) => [
    ...includeIf(minLength > 0, { maxLength: minLength - 1 }),
    ...includeIf(maxLength < Infinity, { minLength: maxLength + 1 }),
    ...(dfa === ANY_TEXT ? [] : [{ dfa: complementDfa(dfa, budget) }]),
  ],
};

export const ARRAY_ALGEBRA: SpecAlgebra<ArraySpec> = {
  universe: ANY_ARRAY,
  intersect(first, second, graph) {
    const length = Math.max(first.prefixItems.length, second.prefixItems.length);
    const intersectItems = (index: number) => graph.and(getItemNode(first, index), getItemNode(second, index));
    const spec = {
      prefixItems: Array.from({ length }, (_, index) => intersectItems(index)),
      items: intersectItems(length),
      minItems: Math.max(first.minItems, second.minItems),
      maxItems: Math.min(first.maxItems, second.maxItems),
      contains: computeUnion(first.contains, second.contains),
      isUnique: first.isUnique || second.isUnique,
      isExact: first.isExact && second.isExact,
    };
    graph.budget.consume(spec.contains.length);
    return spec.minItems > spec.maxItems ? undefined : spec;
  },
  areDisjoint(first, second, graph) {
    const minItems = Math.max(first.minItems, second.minItems);
    if (minItems > Math.min(first.maxItems, second.maxItems)) return true;
    const length = Math.min(minItems, Math.max(first.prefixItems.length, second.prefixItems.length) + 1);
    for (let index = 0; index < length; index++) {
      if (graph.areDisjoint(getItemNode(first, index), getItemNode(second, index))) return true;
    }
    return false;
  },
  listViolations({ prefixItems, items, minItems, maxItems, contains, isUnique }, candidate, graph) {
    graph.budget.consume(prefixItems.length ** 2);
    const otherItem = { node: graph.not(items), startIndex: prefixItems.length, min: 1, max: Infinity };
    return [
      ...includeIf(minItems > 0, { maxItems: minItems - 1 }),
      ...includeIf(maxItems < Infinity, { minItems: maxItems + 1 }),
      ...prefixItems.flatMap((node, index) =>
        includeIf(!graph.isSubset(getItemNode(candidate, index), node), {
          prefixItems: [...Array(index).fill(ANY_NODE), graph.not(node)],
          minItems: index + 1,
        }),
      ),
      ...includeIf(items !== ANY_NODE, { contains: [otherItem] }),
      ...contains.flatMap((rule) => [
        ...includeIf(rule.min > 0, { contains: [{ ...rule, min: 0, max: rule.min - 1 }] }),
        ...includeIf(rule.max < Infinity, { contains: [{ ...rule, min: rule.max + 1, max: Infinity }] }),
      ]),
      ...includeIf(isUnique && !candidate.isUnique, { minItems: 2, isExact: false }),
    ];
  },
};

export const OBJECT_ALGEBRA: SpecAlgebra<ObjectSpec> = {
  universe: ANY_OBJECT,
  intersect(first, second, graph) {
    const names = new Set([...first.properties.keys(), ...second.properties.keys()]);
    const intersectValues = (name: string) =>
      graph.and(graph.getPropertyNode(first, name), graph.getPropertyNode(second, name));
    const keyRules = first.keyRules.flatMap((left) =>
      second.keyRules.map((right) => ({
        keys: graph.and(left.keys, right.keys),
        value: graph.and(left.value, right.value),
        isDeclared: left.isDeclared || right.isDeclared,
      })),
    );
    const spec = {
      properties: new Map(names.values().map((name) => [name, intersectValues(name)])),
      keyRules: keyRules.filter(({ keys, value }) => value !== NO_NODE && graph.hasStrings(keys)),
      required: first.required.union(second.required),
      minProperties: Math.max(first.minProperties, second.minProperties),
      maxProperties: Math.min(first.maxProperties, second.maxProperties),
      hasPropertiesKeyword: first.hasPropertiesKeyword || second.hasPropertiesKeyword,
      isExact: first.isExact && second.isExact,
    };
    graph.budget.consume(4 * (names.size + spec.required.size));
    const forbidsRequired = spec.required.values().some((name) => {
      const node = spec.properties.get(name);
      return node === NO_NODE || (node?.operands !== undefined && graph.isEmpty(node));
    });
    return forbidsRequired || getMinSize(spec) > spec.maxProperties ? undefined : spec;
  },
  areDisjoint(first, second, graph) {
    if (getMinSize(first) > second.maxProperties || getMinSize(second) > first.maxProperties) return true;
    const isConflicting = (name: string) =>
      graph.areDisjoint(graph.getPropertyNode(first, name), graph.getPropertyNode(second, name));
    return first.required.values().some(isConflicting) || second.required.values().some(isConflicting);
  },
  listViolations(spec, candidate, graph) {
    const { required, minProperties, maxProperties, keyRules } = spec;
    const omit = (name: string) => ({ properties: new Map([[name, NO_NODE]]) });
    const candidateNames = new Set([...candidate.properties.keys(), ...candidate.required]);
    const generatesOtherKeys = candidate.keyRules.some(
      ({ isDeclared }) => isDeclared || !candidate.hasPropertiesKeyword,
    );
    // A required key that `candidate` never generates makes every other violation redundant.
    const [missingName] = generatesOtherKeys ? [] : required.difference(candidateNames);
    if (missingName !== undefined) return [omit(missingName)];
    const allowsOtherKeys = keyRules.some(({ keys, value }) => keys === ANY_NODE && value === ANY_NODE);
    return [
      ...includeIf(minProperties > 0, { maxProperties: minProperties - 1 }),
      ...includeIf(maxProperties < Infinity, { minProperties: maxProperties + 1 }),
      ...required.difference(candidate.required).values().map(omit),
      ...[...candidateNames.union(spec.properties)].flatMap((name) => {
        const node = graph.getPropertyNode(spec, name);
        if (graph.isSubset(graph.getPropertyNode(candidate, name), node)) return [];
        return [{ properties: new Map([[name, graph.not(node)]]), required: new Set([name]) }];
      }),
      ...includeIf(generatesOtherKeys && !allowsOtherKeys, { minProperties: 1, isExact: false }),
    ];
  },
};
