import { isJsonObject } from '../../../common/json/json-file.ts';
import type { SchemaGraph } from '../schema/schema-graph.ts';
import { ANY_STRING, NO_VALUE, type ObjectSpec, type SchemaNode } from '../schema/value-set.ts';
import { type Domain, VALUE_COUNTS, type ValueCounter, type ValuePlan } from './value-plan.ts';

export interface PropertyPlan {
  readonly name: string;
  readonly value: ValuePlan;
  readonly isRequired: boolean;
}

export interface KeyPlan {
  readonly keys: ValuePlan;
  readonly value: ValuePlan;
  readonly isDeclared: boolean;
}

/** Named properties are generated in order, and any other keys after them. */
export class ObjectPlan implements Domain {
  /** The satisfiable properties, as of the latest `isSatisfiable`. */
  properties: readonly PropertyPlan[] = [];
  otherKeys: readonly KeyPlan[] = [];
  private readonly spec: ObjectSpec;
  private readonly allProperties: readonly PropertyPlan[];
  private readonly allOtherKeys: readonly KeyPlan[];
  /** How many properties from each index on are required. */
  private requiredCounts: number[] = [];

  /** If `sortsKeys`, the named properties are in the order of Jinja's `dictsort`, instead of the schema's. */
  constructor(spec: ObjectSpec, graph: SchemaGraph, getPlan: (node: SchemaNode) => ValuePlan, sortsKeys = false) {
    this.spec = spec;
    const names = new Set([...spec.properties.keys(), ...spec.required]);
    graph.budget.consume(40 + 10 * names.size);
    this.allProperties = (sortsKeys ? sortIgnoringCase(names) : [...names]).map((name) => ({
      name,
      value: getPlan(graph.getPropertyNode(spec, name)),
      isRequired: spec.required.has(name),
    }));
    const rules = spec.keyRules.filter(
      ({ isDeclared }) => isDeclared || !spec.hasPropertiesKeyword || spec.minProperties > spec.required.size,
    );
    const otherNames = { ...NO_VALUE, strings: [{ ...ANY_STRING, excluded: [...names] }] };
    this.allOtherKeys = rules.map(({ keys, value, isDeclared }) => ({
      keys: getPlan(graph.and(keys, graph.createNode({ path: keys.path, computeSet: () => otherNames }))),
      value: getPlan(value),
      isDeclared,
    }));
  }

  isSatisfiable(counter: ValueCounter): boolean {
    const { minProperties, maxProperties, hasPropertiesKeyword, required } = this.spec;
    if (this.findUnsatisfiableMember() || Math.max(required.size, minProperties) > maxProperties) return false;
    this.properties = this.allProperties.filter(({ value }) => value.isProvenSatisfiable);
    const needsOtherKeys = this.properties.length < minProperties;
    this.otherKeys = this.allOtherKeys.filter(
      ({ keys, value, isDeclared }) =>
        keys.isProvenSatisfiable &&
        value.isProvenSatisfiable &&
        (isDeclared || !hasPropertiesKeyword || needsOtherKeys),
    );
    let requiredCount = required.size;
    this.requiredCounts = [
      requiredCount,
      ...this.properties.map(({ isRequired }) => (requiredCount -= Number(isRequired))),
    ];
    return !needsOtherKeys || this.properties.length + this.countOtherKeys(counter) >= minProperties;
  }

  /** The plan of a required property that no value satisfies. */
  findUnsatisfiableMember(): ValuePlan | undefined {
    return this.allProperties.find(({ value, isRequired }) => isRequired && !value.isProvenSatisfiable)?.value;
  }

  has(value: unknown): boolean {
    if (!isJsonObject(value) || !this.spec.required.isSubsetOf(new Set(Object.keys(value)))) return false;
    return Object.entries(value).every(([key, member]) => {
      const rule = this.properties.find(({ name }) => name === key) ?? this.otherKeys.find(({ keys }) => keys.has(key));
      return rule?.value.has(member);
    });
  }

  count(counter: ValueCounter): number {
    return this.countSuffixes(0, 0, counter);
  }

  /** The number of ways to finish an object that has `size` keys and is past the first `nextIndex` properties. */
  countSuffixes(nextIndex: number, size: number, counter: ValueCounter): number {
    const hasOptionalKeys = size + this.requiredCounts[nextIndex]! < this.spec.maxProperties;
    let count = hasOptionalKeys && this.otherKeys.length > 0 ? Infinity : 1;
    for (const { value, isRequired } of this.properties.slice(nextIndex)) {
      if (isRequired || hasOptionalKeys) count *= counter.get(value) + Number(!isRequired);
    }
    return count;
  }

  canClose(nextIndex: number, size: number): boolean {
    return this.requiredCounts[nextIndex] === 0 && size >= this.spec.minProperties;
  }

  /** The indices of the properties that may come next. */
  listNextProperties(nextIndex: number, size: number): number[] {
    const { minProperties, maxProperties } = this.spec;
    const otherKeyCount = minProperties > size ? this.countOtherKeys(VALUE_COUNTS) : 0;
    const indices: number[] = [];
    for (let index = nextIndex; index < this.properties.length; index++) {
      if (size + this.properties.length - index + otherKeyCount < minProperties) break;
      if (size + 1 + this.requiredCounts[index + 1]! <= maxProperties) indices.push(index);
      if (this.properties[index]!.isRequired) break;
    }
    return indices;
  }

  /** The rules whose keys may come next. */
  listNextOtherKeys(nextIndex: number, size: number, usedKeys: readonly string[]): KeyPlan[] {
    const { minProperties, maxProperties } = this.spec;
    if (this.requiredCounts[nextIndex]! > 0 || size >= maxProperties) return [];
    if (size < minProperties && size - usedKeys.length + this.countOtherKeys(VALUE_COUNTS) < minProperties) return [];
    return this.otherKeys.filter(({ keys }) => keys.hasValueOutside(usedKeys));
  }

  private countOtherKeys(counter: ValueCounter): number {
    return this.otherKeys.reduce((sum, { keys }) => sum + counter.get(keys), 0);
  }
}

/** The order of UTF-8 bytes is that of code points, by which Python compares. */
function sortIgnoringCase(names: Iterable<string>): string[] {
  return Array.from(names, (name) => ({ name, key: Buffer.from(name.toLowerCase()) }))
    .sort((left, right) => left.key.compare(right.key))
    .map(({ name }) => name);
}
