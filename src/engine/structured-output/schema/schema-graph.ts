import type { WorkBudget } from '../work-budget.ts';
import { runAtPath, SchemaCycleError, SchemaError } from './schema-error.ts';
import { ARRAY_ALGEBRA, NUMBER_ALGEBRA, OBJECT_ALGEBRA, type SpecAlgebra, STRING_ALGEBRA } from './spec-algebra.ts';
import {
  ANY_NODE,
  ANY_VALUE,
  hasScalar,
  isEmptySet,
  NO_NODE,
  type ObjectSpec,
  type Scalar,
  type SchemaNode,
  type ValueSet,
} from './value-set.ts';

/** Levels of `$ref` and combinators that apply to one value. */
export const MAX_SCHEMA_DEPTH = 128;
/** A keyword that would add more specs than this to a set is left to validation. */
export const MAX_ADDED_SPECS = 128;
/** How many levels of properties and items are searched for a proof that two schemas are disjoint. */
const MAX_PROOF_DEPTH = 3;

/** The nodes of one schema, and the set operations on them. Every result is exact or a superset. */
export class SchemaGraph {
  readonly budget: WorkBudget;
  private nodeCount = 2;
  private proofDepth = 0;
  private readonly derivedNodes = new Map<string, SchemaNode>();
  private readonly sets = new Map<SchemaNode, ValueSet>();
  private readonly expanding = new Set<SchemaNode>();

  constructor(budget: WorkBudget) {
    this.budget = budget;
  }

  createNode(definition: Omit<SchemaNode, 'id'>): SchemaNode {
    this.budget.consume(20);
    return { id: this.nodeCount++, ...definition };
  }

  and(first: SchemaNode, second: SchemaNode): SchemaNode {
    this.budget.consume(2);
    if (first === ANY_NODE || second === NO_NODE || first === second) return second;
    if (second === ANY_NODE || first === NO_NODE) return first;
    const operands = new Set([first, second].flatMap((node) => node.operands ?? [node]));
    this.budget.consume(10 * operands.size);
    if (operands.values().some(({ complement }) => complement && operands.has(complement))) return NO_NODE;
    // Starting from `first` keeps a chain of conditions on one property linear.
    const computeSet = () => {
      const cachedSet = first.complement ? undefined : this.sets.get(first);
      return cachedSet ? this.combine(cachedSet, second.operands ?? [second]) : this.combine(ANY_VALUE, [...operands]);
    };
    const key = Int32Array.from(operands, ({ id }) => id)
      .sort()
      .join();
    return this.derivedNodes.getOrInsertComputed(key, () =>
      this.createNode({ path: first.path, operands: [...operands], computeSet }),
    );
  }

  not(node: SchemaNode): SchemaNode {
    if (node === ANY_NODE || node === NO_NODE) return node === ANY_NODE ? NO_NODE : ANY_NODE;
    const create = () => this.createNode({ path: node.path, complement: node });
    return node.complement ?? this.derivedNodes.getOrInsertComputed(`!${node.id}`, create);
  }

  expand(node: SchemaNode): ValueSet {
    let set = this.sets.get(node);
    if (set) return set;
    if (this.expanding.has(node)) throw new SchemaCycleError(node.path, 'refers to itself for the same value');
    if (this.expanding.size >= MAX_SCHEMA_DEPTH) {
      throw new SchemaError(node.path, `is nested in more than ${MAX_SCHEMA_DEPTH} references and combinators`);
    }
    this.expanding.add(node);
    try {
      set = runAtPath(node.path, () => node.computeSet?.() ?? this.combine(ANY_VALUE, [node]));
    } finally {
      this.expanding.delete(node);
    }
    this.sets.set(node, set);
    return set;
  }

  intersect(first: ValueSet, second: ValueSet): ValueSet {
    if (first === ANY_VALUE || second === ANY_VALUE) return first === ANY_VALUE ? second : first;
    this.budget.consume(20);
    return {
      literals: new Set([...this.filterScalars(first.literals, second), ...this.filterScalars(second.literals, first)]),
      numbers: this.intersectSpecs(NUMBER_ALGEBRA, first.numbers, second.numbers),
      strings: this.intersectSpecs(STRING_ALGEBRA, first.strings, second.strings),
      arrays: this.intersectSpecs(ARRAY_ALGEBRA, first.arrays, second.arrays),
      objects: this.intersectSpecs(OBJECT_ALGEBRA, first.objects, second.objects),
      impliedTypes: [...new Set([...first.impliedTypes, ...second.impliedTypes])],
    };
  }

  subtract(set: ValueSet, removed: ValueSet): ValueSet {
    if (this.areSetsDisjoint(set, removed)) return set;
    const isExact = ({ isExact }: { isExact: boolean }) => isExact;
    const exact = { ...removed, numbers: removed.numbers.filter(isExact), strings: removed.strings.filter(isExact) };
    // The values that a removed spec excludes stay in the difference.
    const exceptions = [...removed.numbers, ...removed.strings].flatMap(({ excluded }): readonly Scalar[] => excluded);
    const candidates = new Set([...set.literals, ...this.filterScalars(new Set(exceptions), set)]);
    const numbers = [...removed.literals].filter((value) => typeof value === 'number');
    const strings = [...removed.literals].filter((value) => typeof value === 'string');
    const keptNumbers = this.intersectSpecs(NUMBER_ALGEBRA, set.numbers, [
      { ...NUMBER_ALGEBRA.universe, excluded: numbers },
    ]);
    const keptStrings = this.intersectSpecs(STRING_ALGEBRA, set.strings, [
      { ...STRING_ALGEBRA.universe, excluded: strings },
    ]);
    return {
      literals: candidates.difference(new Set(this.filterScalars(candidates, exact))),
      numbers: this.subtractSpecs(NUMBER_ALGEBRA, keptNumbers, removed.numbers),
      strings: this.subtractSpecs(STRING_ALGEBRA, keptStrings, removed.strings),
      arrays: this.subtractSpecs(ARRAY_ALGEBRA, set.arrays, removed.arrays),
      objects: this.subtractSpecs(OBJECT_ALGEBRA, set.objects, removed.objects),
      impliedTypes: set.impliedTypes,
    };
  }

  getPropertyNode({ properties, keyRules }: ObjectSpec, name: string): SchemaNode {
    const isMatch = (keys: SchemaNode) => keys === ANY_NODE || this.filterScalars([name], this.expand(keys)).length > 0;
    return properties.get(name) ?? keyRules.find(({ keys }) => isMatch(keys))?.value ?? NO_NODE;
  }

  hasStrings(node: SchemaNode): boolean {
    const { strings, literals } = this.expand(node);
    return strings.length > 0 || literals.values().some((value) => typeof value === 'string');
  }

  /** Conservative: false if it cannot be proven. */
  areDisjoint(first: SchemaNode, second: SchemaNode): boolean {
    if (first === NO_NODE || second === NO_NODE) return true;
    return this.tryProof(() => this.areSetsDisjoint(this.expand(first), this.expand(second)));
  }

  /** Conservative: false if it cannot be proven. */
  isSubset(subset: SchemaNode, superset: SchemaNode): boolean {
    return this.isEmpty(this.and(subset, this.not(superset)));
  }

  /** Conservative: false if it cannot be proven. */
  isEmpty(node: SchemaNode): boolean {
    return node === NO_NODE || this.tryProof(() => isEmptySet(this.expand(node)));
  }

  /** A proof fails where it needs a node whose expansion is in progress. */
  private tryProof(runProof: () => boolean): boolean {
    if (this.proofDepth >= MAX_PROOF_DEPTH) return false;
    this.proofDepth++;
    try {
      return runProof();
    } catch (error) {
      if (!(error instanceof SchemaCycleError)) throw error;
      this.budget.consume(400);
      return false;
    } finally {
      this.proofDepth--;
    }
  }

  private combine(initial: ValueSet, operands: readonly SchemaNode[]): ValueSet {
    let set = initial;
    for (const node of operands) if (!node.complement) set = this.intersect(set, this.expand(node));
    for (const { complement } of operands) if (complement) set = this.subtract(set, this.expand(complement));
    return set;
  }

  /** Conservative: false if it cannot be proven. */
  areSetsDisjoint(first: ValueSet, second: ValueSet): boolean {
    this.budget.consume(4);
    const areSpecsDisjoint = <Spec>(
      algebra: SpecAlgebra<Spec>,
      leftSpecs: readonly Spec[],
      rightSpecs: readonly Spec[],
    ) => {
      this.budget.consume(leftSpecs.length * rightSpecs.length);
      return leftSpecs.every((left) => rightSpecs.every((right) => algebra.areDisjoint(left, right, this)));
    };
    return (
      this.filterScalars(first.literals, second).length + this.filterScalars(second.literals, first).length === 0 &&
      areSpecsDisjoint(NUMBER_ALGEBRA, first.numbers, second.numbers) &&
      areSpecsDisjoint(STRING_ALGEBRA, first.strings, second.strings) &&
      areSpecsDisjoint(ARRAY_ALGEBRA, first.arrays, second.arrays) &&
      areSpecsDisjoint(OBJECT_ALGEBRA, first.objects, second.objects)
    );
  }

  private filterScalars(values: Iterable<Scalar>, set: ValueSet): Scalar[] {
    return [...values].filter((value) => {
      let units = 1;
      for (const spec of set.strings) units += String(value).length + spec.excluded.length / 8;
      for (const spec of set.numbers)
        units += 1 + 20 * (spec.divisors.length + spec.nonDivisors.length) + spec.excluded.length / 8;
      this.budget.consume(units);
      return hasScalar(set, value);
    });
  }

  private intersectSpecs<Spec>(
    algebra: SpecAlgebra<Spec>,
    leftSpecs: readonly Spec[],
    rightSpecs: readonly Spec[],
  ): Spec[] {
    return leftSpecs.flatMap((left) =>
      rightSpecs.flatMap((right) => {
        this.budget.consume(4);
        if (left === algebra.universe || right === algebra.universe) return [left === algebra.universe ? right : left];
        this.budget.consume(30);
        return algebra.intersect(left, right, this) ?? [];
      }),
    );
  }

  private subtractSpecs<Spec extends { readonly isExact: boolean }>(
    algebra: SpecAlgebra<Spec>,
    specs: readonly Spec[],
    removedSpecs: readonly Spec[],
  ): readonly Spec[] {
    let remaining = specs;
    for (const removed of removedSpecs) {
      const toInexact = (spec: Spec) => ({ ...spec, isExact: false });
      const difference = remaining.flatMap((spec) => {
        this.budget.consume(10);
        if (algebra.areDisjoint(spec, removed, this)) return [spec];
        if (!removed.isExact) return [toInexact(spec)];
        const violations = algebra
          .listViolations(removed, spec, this)
          .map((violation) => ({ ...algebra.universe, ...violation }));
        return this.intersectSpecs(algebra, [spec], violations);
      });
      if (difference.length > Math.max(MAX_ADDED_SPECS, specs.length)) return remaining.map(toInexact);
      remaining = difference;
    }
    return remaining;
  }
}
