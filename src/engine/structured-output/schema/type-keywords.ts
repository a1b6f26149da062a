import { getNextDouble } from '../decimal.ts';
import type { PatternCompiler } from '../regex/pattern-compiler.ts';
import { type KeywordReader, parseNames, parseString, rejectValue } from './keyword-reader.ts';
import type { SchemaGraph } from './schema-graph.ts';
import {
  ANY_ARRAY,
  ANY_NODE,
  ANY_NUMBER,
  ANY_OBJECT,
  ANY_STRING,
  ANY_VALUE,
  type JsonType,
  type KeyRule,
  NO_NODE,
  NO_VALUE,
  type NumberSpec,
  type ObjectSpec,
  restrictTypes,
  type StringSpec,
  type ValueSet,
} from './value-set.ts';

const TYPE_NAMES = ['null', 'boolean', 'integer', 'number', 'string', 'array', 'object'];
const NUMBER_KEYWORDS = ['minimum', 'maximum', 'exclusiveMinimum', 'exclusiveMaximum', 'multipleOf'];
const STRING_KEYWORDS = ['minLength', 'maxLength', 'pattern'];
const ARRAY_KEYWORDS = ['items', 'prefixItems', 'minItems', 'maxItems', 'contains', 'uniqueItems'];
const OBJECT_KEYWORDS =
  'properties required additionalProperties patternProperties propertyNames minProperties maxProperties'.split(' ');
const NUMBER_FORMATS = new Map<unknown, NumberSpec>([
  ['int32', { ...ANY_NUMBER, divisors: [1], minimum: -(2 ** 31), maximum: 2 ** 31 - 1 }],
  // The doubles next to ±2 ** 63, since a text that rounds to that bound may lie beyond it.
  ['int64', { ...ANY_NUMBER, divisors: [1], minimum: 1024 - 2 ** 63, maximum: 2 ** 63 - 1024 }],
]);

/** Reads `type` and the keywords that constrain values of one type. */
export class TypeKeywordReader {
  private readonly graph: SchemaGraph;
  private readonly patterns: PatternCompiler;

  constructor(graph: SchemaGraph, patterns: PatternCompiler) {
    this.graph = graph;
    this.patterns = patterns;
  }

  read(keywords: KeywordReader): ValueSet {
    const typeSet = keywords.read('type', parseType) ?? ANY_VALUE;
    let set = typeSet;
    const apply = (type: JsonType, specs: Partial<ValueSet>) => {
      set = this.graph.intersect(set, { ...ANY_VALUE, ...specs, impliedTypes: [type] });
    };
    const { format } = keywords.schema;
    if (typeSet.numbers.length > 0) {
      if (keywords.hasAny(NUMBER_KEYWORDS)) apply('number', { numbers: [readNumberSpec(keywords)] });
      if (NUMBER_FORMATS.has(format)) apply('number', { numbers: [NUMBER_FORMATS.get(format)!] });
    }
    if (typeSet.strings.length > 0) {
      if (keywords.hasAny(STRING_KEYWORDS)) {
        const lengths = {
          minLength: keywords.readCount('minLength') ?? 0,
          maxLength: keywords.readCount('maxLength') ?? Infinity,
        };
        apply('string', { strings: [{ ...ANY_STRING, ...lengths }] });
      }
      const language = typeof format === 'string' ? this.patterns.compileFormat(format) : undefined;
      if (language) apply('string', { strings: [{ ...ANY_STRING, ...language }] });
      keywords.read('pattern', (pattern, path) => apply('string', { strings: [this.parsePattern(pattern, path)] }));
    }
    if (typeSet.arrays.length > 0 && keywords.hasAny(ARRAY_KEYWORDS))
      apply('array', { arrays: [readArraySpec(keywords)] });
    if (typeSet.objects.length > 0 && keywords.hasAny(OBJECT_KEYWORDS)) {
      for (const spec of this.readObjectSpecs(keywords)) apply('object', { objects: [spec] });
    }
    return set;
  }

  private parsePattern(pattern: unknown, path: string): StringSpec {
    try {
      return { ...ANY_STRING, ...this.patterns.compile(parseString(pattern, path)) };
    } catch (error) {
      if (error instanceof SyntaxError) rejectValue(path, 'a regular expression', pattern);
      throw error;
    }
  }

  /** The object keywords, as specs to intersect. */
  private readObjectSpecs(keywords: KeywordReader): ObjectSpec[] {
    const { graph } = this;
    const properties = keywords.readNodeMap('properties');
    const additional = keywords.readNode('additionalProperties');
    const values = keywords.readNodeMap('patternProperties');
    const patternRules = keywords.readMap('patternProperties', (_schema, path, pattern): KeyRule => {
      const set = { ...NO_VALUE, strings: [this.parsePattern(pattern, path)] };
      const keys = graph.createNode({ path, computeSet: () => set });
      return { keys, value: values?.get(pattern) ?? ANY_NODE, isDeclared: true };
    });
    const patterns = [...(patternRules?.values() ?? [])];
    const unmatchedKeys = patterns.reduce((keys, rule) => graph.and(keys, graph.not(rule.keys)), ANY_NODE);
    const createPermissiveRule = (keys = ANY_NODE) => ({ keys, value: ANY_NODE, isDeclared: false });
    const keyRules = [{ keys: unmatchedKeys, value: additional ?? ANY_NODE, isDeclared: additional !== undefined }];
    if (patterns.length > 0) keyRules.push(createPermissiveRule(graph.not(unmatchedKeys)));
    const main = {
      ...ANY_OBJECT,
      properties: properties ?? ANY_OBJECT.properties,
      keyRules: keyRules.filter(({ value }) => value !== NO_NODE),
      required: keywords.read('required', parseNames) ?? ANY_OBJECT.required,
      minProperties: keywords.readCount('minProperties') ?? 0,
      maxProperties: keywords.readCount('maxProperties') ?? Infinity,
      hasPropertiesKeyword: properties !== undefined || patterns.length > 0,
    };
    const names = keywords.readNode('propertyNames');
    return [
      main,
      ...patterns.map((rule) => ({ ...ANY_OBJECT, keyRules: [rule, createPermissiveRule(graph.not(rule.keys))] })),
      ...(names ? [{ ...ANY_OBJECT, keyRules: [createPermissiveRule(names)] }] : []),
    ];
  }
}

function parseType(value: unknown, path: string): ValueSet {
  const names = [value].flat().map((name) => {
    const lowerCase = parseString(name, path).toLowerCase();
    return TYPE_NAMES.includes(lowerCase) ? lowerCase : rejectValue(path, `one of ${TYPE_NAMES.join(', ')}`, name);
  });
  const impliedTypes = names.map((name) => (name === 'integer' ? 'number' : name)) as JsonType[];
  const set = { ...restrictTypes(ANY_VALUE, impliedTypes), impliedTypes };
  const isInteger = names.includes('integer') && !names.includes('number');
  return isInteger ? { ...set, numbers: [{ ...ANY_NUMBER, divisors: [1] }] } : set;
}

function readNumberSpec(keywords: KeywordReader): NumberSpec {
  /** With `sign` -1, an upper bound is read as the lower bound of the negated value. */
  function readBound(inclusiveKeyword: string, exclusiveKeyword: string, sign: number): number {
    const inclusive = sign * (keywords.readNumber(inclusiveKeyword) ?? -sign * Infinity);
    // In draft 4 and OpenAPI 3.0, the exclusive keyword is a flag on the inclusive one.
    const flag = keywords.schema[exclusiveKeyword];
    if (typeof flag === 'boolean') return sign * (flag ? getNextDouble(inclusive) : inclusive);
    return (
      sign * Math.max(inclusive, getNextDouble(sign * (keywords.readNumber(exclusiveKeyword) ?? -sign * Infinity)))
    );
  }
  const divisor = keywords.readNumber('multipleOf', 'a number greater than 0', (value) => value > 0);
  return {
    ...ANY_NUMBER,
    minimum: readBound('minimum', 'exclusiveMinimum', 1),
    maximum: readBound('maximum', 'exclusiveMaximum', -1),
    divisors: divisor === undefined ? [] : [divisor],
  };
}

function readArraySpec(keywords: KeywordReader) {
  // The first pair is draft 7's, which the Vercel AI SDK sends.
  const [prefix, rest] = Array.isArray(keywords.schema.items) ? ['items', 'additionalItems'] : ['prefixItems', 'items'];
  const node = keywords.readNode('contains');
  const counts = { min: keywords.readCount('minContains') ?? 1, max: keywords.readCount('maxContains') ?? Infinity };
  return {
    ...ANY_ARRAY,
    prefixItems: keywords.readNodes(prefix) ?? [],
    items: keywords.readNode(rest) ?? ANY_NODE,
    minItems: keywords.readCount('minItems') ?? 0,
    maxItems: keywords.readCount('maxItems') ?? Infinity,
    contains: node ? [{ node, startIndex: 0, ...counts }] : [],
    isUnique: keywords.schema.uniqueItems === true,
  };
}
