import { isJsonObject } from '../../../common/json/json-file.ts';
import type { PatternCompiler } from '../regex/pattern-compiler.ts';
import { KeywordReader, parseArray, parseNames, parseString, rejectValue } from './keyword-reader.ts';
import { ReferenceResolver } from './references.ts';
import { MAX_ADDED_SPECS, type SchemaGraph } from './schema-graph.ts';
import { TypeKeywordReader } from './type-keywords.ts';
import {
  ANY_ARRAY,
  ANY_NODE,
  ANY_OBJECT,
  ANY_VALUE,
  computeSetUnion,
  countSpecs,
  markInexact,
  NO_NODE,
  NO_VALUE,
  type ObjectSpec,
  type Scalar,
  type SchemaNode,
  type ValueSet,
} from './value-set.ts';

/** Translates one JSON Schema document to the nodes of a SchemaGraph. */
export class SchemaReader {
  readonly root: SchemaNode;
  private readonly document: unknown;
  private readonly isStrict: boolean;
  private readonly graph: SchemaGraph;
  private readonly typeKeywords: TypeKeywordReader;
  private readonly nodes = new Map<unknown, SchemaNode>();
  private references: ReferenceResolver | undefined;

  /** Unless `isStrict`, a malformed keyword is ignored. */
  constructor(document: unknown, isStrict: boolean, graph: SchemaGraph, patterns: PatternCompiler) {
    this.document = document;
    this.isStrict = isStrict;
    this.graph = graph;
    this.typeKeywords = new TypeKeywordReader(graph, patterns);
    this.root = this.getNode(document, '#');
  }

  private readonly getNode = (schema: unknown, path: string): SchemaNode => {
    if (schema === false) return NO_NODE;
    if (!isJsonObject(schema))
      return schema === true || !this.isStrict ? ANY_NODE : rejectValue(path, 'a schema', schema);
    return this.nodes.getOrInsertComputed(schema, () => {
      if (Object.keys(schema).length === 0) return ANY_NODE;
      const keywords = new KeywordReader(schema, path, this.isStrict, this.getNode);
      return this.graph.createNode({ path, computeSet: () => this.readKeywords(keywords) });
    });
  };

  /** The order of these steps is the order in which properties are generated. */
  private readKeywords(keywords: KeywordReader): ValueSet {
    const { graph } = this;
    graph.budget.consume(60);
    let set = this.applyAllOf(this.typeKeywords.read(keywords), keywords);
    const constant = keywords.read('const', (value, path) => this.readValues([value], path));
    const members = keywords.read('enum', (value, path) => this.readValues(parseArray(value, path), path));
    set = graph.intersect(graph.intersect(set, constant ?? ANY_VALUE), members ?? ANY_VALUE);
    const anyOf = keywords.readNodes('anyOf');
    if (anyOf) set = graph.intersect(set, this.computeUnion(anyOf.map((node) => graph.expand(node))));
    const oneOf = keywords.readNodes('oneOf');
    if (oneOf) set = this.applyOneOf(set, oneOf);
    set = this.applyConditions(set, keywords);
    const negated = keywords.readNode('not');
    if (negated) set = graph.subtract(set, graph.expand(negated));
    set = this.applyUnevaluated(set, keywords);
    return keywords.schema.nullable === true
      ? this.computeUnion([set, { ...NO_VALUE, literals: new Set([null]) }])
      : set;
  }

  /** `$ref` and `allOf`. Their properties come first, unless the schema has `properties` before `allOf`. */
  private applyAllOf(localSet: ValueSet, keywords: KeywordReader): ValueSet {
    const { graph } = this;
    const references = ['$ref', '$dynamicRef', '$recursiveRef'].flatMap(
      (name) => this.readReference(keywords, name) ?? [],
    );
    const base = references.reduceRight((set, node) => graph.intersect(graph.expand(node), set), localSet);
    const nodes = keywords.readNodes('allOf') ?? [];
    const isBaseFirst =
      Object.keys(keywords.schema).find((name) => name === 'properties' || name === 'allOf') !== 'allOf';
    return (isBaseFirst ? nodes : nodes.toReversed()).reduce((set, node) => {
      const branch = graph.expand(node);
      const result = isBaseFirst ? graph.intersect(set, branch) : graph.intersect(branch, set);
      return limitGrowth(set, result, Math.max(countSpecs(branch), countSpecs(base)));
    }, base);
  }

  private computeUnion(sets: readonly ValueSet[]): ValueSet {
    for (const set of sets) this.graph.budget.consume(10 + 4 * (set.literals.size + countSpecs(set)));
    return computeSetUnion(sets);
  }

  private readReference(keywords: KeywordReader, keyword: string): SchemaNode | undefined {
    return keywords.read(keyword, (reference, path) => {
      this.references ??= new ReferenceResolver(this.document);
      const target = this.references.resolve(parseString(reference, path), keywords.schema);
      return target
        ? this.getNode(target.schema, target.path)
        : rejectValue(path, 'a reference into this schema', reference);
    });
  }

  private readValues(values: readonly unknown[], path: string): ValueSet {
    this.graph.budget.consume(4 * values.length);
    const getNode = (value: unknown) =>
      this.graph.createNode({ path, computeSet: () => this.readValues([value], path) });
    return {
      ...NO_VALUE,
      literals: new Set(values.filter((value) => !(value instanceof Object)) as Scalar[]),
      arrays: values.filter(Array.isArray).map((items) => ({
        ...ANY_ARRAY,
        prefixItems: items.map(getNode),
        minItems: items.length,
        maxItems: items.length,
      })),
      objects: values.filter(isJsonObject).map((object) => ({
        ...ANY_OBJECT,
        properties: new Map(Object.entries(object).map(([name, value]) => [name, getNode(value)])),
        required: new Set(Object.keys(object)),
        maxProperties: Object.keys(object).length,
      })),
    };
  }

  private applyOneOf(base: ValueSet, nodes: readonly SchemaNode[]): ValueSet {
    const { graph } = this;
    const branches = nodes.map((node) => graph.expand(node));
    if (branches.every((branch) => countSpecs(branch) === 0)) {
      // A long list of titled constants needs no pairwise comparison.
      const literals = branches.flatMap((branch) => [...branch.literals]);
      graph.budget.consume(10 * literals.length);
      const groups = Map.groupBy(literals, (value) => value);
      return graph.intersect(base, {
        ...NO_VALUE,
        literals: new Set(literals.filter((value) => groups.get(value)!.length === 1)),
      });
    }
    const overlaps = branches.map((): ValueSet[] => []);
    for (const [index, branch] of branches.entries()) {
      for (let other = 0; other < index; other++) {
        if (graph.areSetsDisjoint(branch, branches[other]!)) continue;
        overlaps[index]!.push(branches[other]!);
        overlaps[other]!.push(branch);
      }
    }
    const exclusive = branches.map((branch, index) =>
      overlaps[index]!.reduce((set, other) => graph.subtract(set, other), graph.intersect(base, branch)),
    );
    return this.computeUnion(exclusive);
  }

  /** `if`, and the dependency keywords, each of which is an `if` on the presence of a property. */
  private applyConditions(base: ValueSet, keywords: KeywordReader): ValueSet {
    const { graph } = this;
    let set = base;
    const apply = (condition: ValueSet, consequent: ValueSet, alternative: ValueSet) => {
      const matched = graph.intersect(graph.intersect(set, condition), consequent);
      const result = this.computeUnion([matched, graph.intersect(graph.subtract(set, condition), alternative)]);
      set = limitGrowth(set, result, countSpecs(base));
    };
    const requireNames = (required: Set<string>) => ({ ...NO_VALUE, objects: [{ ...ANY_OBJECT, required }] });
    for (const keyword of ['dependencies', 'dependentRequired', 'dependentSchemas']) {
      const consequents = keywords.readMap(keyword, (value, path) =>
        Array.isArray(value) ? requireNames(parseNames(value, path)) : graph.expand(this.getNode(value, path)),
      );
      for (const [name, consequent] of consequents ?? []) apply(requireNames(new Set([name])), consequent, ANY_VALUE);
    }
    const expandKeyword = (keyword: string) => graph.expand(keywords.readNode(keyword) ?? ANY_NODE);
    if (keywords.hasAny(['if']) && keywords.hasAny(['then', 'else'])) {
      apply(expandKeyword('if'), expandKeyword('then'), expandKeyword('else'));
    }
    return set;
  }

  /** Approximate: a property or an item counts as evaluated if any applied subschema mentions it. */
  private applyUnevaluated(set: ValueSet, keywords: KeywordReader): ValueSet {
    const [properties, items] = [keywords.readNode('unevaluatedProperties'), keywords.readNode('unevaluatedItems')];
    if (!properties && !items) return set;
    this.graph.budget.consume(30 * countSpecs(set));
    const restrictKeys = (spec: ObjectSpec, value: SchemaNode) => ({
      ...spec,
      keyRules: spec.keyRules
        .map((rule) =>
          rule.isDeclared ? rule : { ...rule, value: this.graph.and(rule.value, value), isDeclared: true },
        )
        .filter((rule) => rule.value !== NO_NODE),
    });
    return {
      ...set,
      objects: set.objects.map((spec) => (properties ? restrictKeys(spec, properties) : spec)),
      arrays: set.arrays.map((spec) => {
        if (!items || spec.items !== ANY_NODE) return spec;
        const unevaluated = spec.contains.reduce(
          (rest, { node }) => this.graph.and(rest, this.graph.not(node)),
          this.graph.not(items),
        );
        return { ...spec, items: this.graph.not(unevaluated) };
      }),
    };
  }
}

/** Leaves a keyword to validation if it has multiplied the specs far beyond the `inputCount` that the schema lists. */
function limitGrowth(before: ValueSet, after: ValueSet, inputCount: number): ValueSet {
  const isTooLarge = countSpecs(after) > Math.max(MAX_ADDED_SPECS + inputCount, countSpecs(before) + 2);
  return isTooLarge ? markInexact(before) : after;
}
