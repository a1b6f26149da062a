import type { SchemaGraph } from '../schema/schema-graph.ts';
import { type ArraySpec, type ContainsRule, getItemNode, type SchemaNode } from '../schema/value-set.ts';
import type { Domain, ValueCounter, ValuePlan } from './value-plan.ts';

/** `contains` rules that need more combinations of counts than this are left to validation. */
const MAX_COUNT_STATES = 128;
const MAX_CONTAINS_RULES = 3;
/** Arrays that may be longer than this are not counted. */
const MAX_COUNTED_ITEMS = 64;

/** A kind of item, by which `contains` rules it matches. */
interface ItemOption {
  readonly plan: ValuePlan;
  readonly matches: readonly boolean[];
}

/** A kind of item that may come next, with the counts of the `contains` rules after it. */
export interface ItemChoice {
  readonly plan: ValuePlan;
  readonly counts: readonly number[];
}

export class ArrayPlan implements Domain {
  readonly spec: ArraySpec;
  readonly initialCounts: readonly number[];
  private readonly rules: ContainsRule[] = [];
  /** For each index. The last entry stands for all later ones. */
  private readonly options: (readonly ItemOption[])[];
  private readonly viability = new Map<string, boolean>();
  private maxItems = 0;

  constructor(spec: ArraySpec, graph: SchemaGraph, getPlan: (node: SchemaNode) => ValuePlan) {
    this.spec = spec;
    let stateCount = 1;
    for (const rule of spec.contains) {
      const states = 1 + (rule.max < Infinity ? rule.max : rule.min);
      if (stateCount * states > MAX_COUNT_STATES || this.rules.length === MAX_CONTAINS_RULES) continue;
      stateCount *= states;
      this.rules.push(rule);
    }
    this.initialCounts = this.rules.map(() => 0);
    const length = 1 + Math.max(spec.prefixItems.length, ...this.rules.map(({ startIndex }) => startIndex));
    graph.budget.consume(20 + length * stateCount * stateCount * 2 ** this.rules.length);
    this.options = Array.from({ length }, (_, index) => {
      let options = [{ node: getItemNode(spec, index), matches: [] as boolean[] }];
      for (const { node: counted, startIndex } of this.rules) {
        options = options.flatMap(({ node, matches }) => {
          if (index < startIndex) return [{ node, matches: [...matches, false] }];
          return [true, false].map((isMatch) => ({
            node: graph.and(node, isMatch ? counted : graph.not(counted)),
            matches: [...matches, isMatch],
          }));
        });
      }
      return options.map(({ node, matches }) => ({ plan: getPlan(node), matches }));
    });
  }

  isSatisfiable(counter: ValueCounter): boolean {
    const { spec, options } = this;
    const firstUnsatisfiableIndex = options.findIndex((list) => !list.some(({ plan }) => plan.isProvenSatisfiable));
    this.maxItems = Math.min(spec.maxItems, firstUnsatisfiableIndex < 0 ? Infinity : firstUnsatisfiableIndex);
    this.viability.clear();
    if (spec.minItems > this.maxItems) return false;
    const tailCount = spec.minItems - (options.length - 1);
    if (spec.isUnique && tailCount > 1 && this.countItems(Infinity, counter) < tailCount) return false;
    return this.canFinish(0, this.initialCounts);
  }

  /** The plan of a mandatory item that no value satisfies. */
  findUnsatisfiableMember(): ValuePlan | undefined {
    const mandatory = this.rules.length === 0 ? this.options.slice(0, this.spec.minItems).flat() : [];
    return mandatory.find(({ plan }) => !plan.isProvenSatisfiable)?.plan;
  }

  has(value: unknown): boolean {
    if (!Array.isArray(value) || value.length < this.spec.minItems || value.length > this.maxItems) return false;
    return value.every((item, index) => this.getOptions(index).some(({ plan }) => plan.has(item)));
  }

  count(counter: ValueCounter): number {
    return this.countSuffixes(0, counter);
  }

  /** The number of ways to finish an array that has `itemCount` items. */
  countSuffixes(itemCount: number, counter: ValueCounter): number {
    const { isUnique, minItems } = this.spec;
    const isSet = isUnique && this.options.length === 1;
    const maxItems = Math.min(this.maxItems, isSet ? this.countItems(0, counter) : Infinity);
    if (maxItems > itemCount + MAX_COUNTED_ITEMS) return Infinity;
    let count = 1;
    for (let index = maxItems - 1; index >= itemCount; index--) {
      count = count * (this.countItems(index, counter) - (isSet ? index : 0)) + Number(index >= minItems);
    }
    return count;
  }

  canClose(itemCount: number, counts: readonly number[]): boolean {
    return itemCount >= this.spec.minItems && this.rules.every(({ min }, index) => counts[index]! >= min);
  }

  /** The kinds of item after which the array can still be finished. */
  listChoices(itemCount: number, counts: readonly number[]): ItemChoice[] {
    return this.listSuccessors(itemCount, counts).filter((choice) => this.canFinish(itemCount + 1, choice.counts));
  }

  private getOptions(index: number): readonly ItemOption[] {
    return this.options[index] ?? this.options.at(-1)!;
  }

  private countItems(index: number, counter: ValueCounter): number {
    return this.getOptions(index).reduce((sum, { plan }) => sum + counter.get(plan), 0);
  }

  private listSuccessors(itemCount: number, counts: readonly number[]): ItemChoice[] {
    if (itemCount >= this.maxItems) return [];
    return this.getOptions(itemCount).flatMap(({ plan, matches }) => {
      // Without a maximum, a count stops at the minimum.
      const next = this.rules.map(({ min, max }, index) =>
        Math.min(counts[index]! + Number(matches[index]), max < Infinity ? Infinity : min),
      );
      return plan.isProvenSatisfiable && this.rules.every(({ max }, index) => next[index]! <= max)
        ? { plan, counts: next }
        : [];
    });
  }

  private canFinish(itemCount: number, counts: readonly number[]): boolean {
    if (this.rules.length === 0 || this.canClose(itemCount, counts)) return true;
    return this.viability.getOrInsertComputed(`${itemCount} ${counts}`, () =>
      this.listSuccessors(itemCount, counts).some((choice) => {
        // An item that changes no count only pads the array, which can wait until the counts are met.
        const isPadding = itemCount >= this.options.length - 1 && `${choice.counts}` === `${counts}`;
        return isPadding ? this.canClose(Infinity, counts) : this.canFinish(itemCount + 1, choice.counts);
      }),
    );
  }
}
