import { isJsonObject } from '../../../common/json/json-file.ts';
import { appendPath, runAtPath, SchemaCycleError, SchemaError } from './schema-error.ts';
import type { SchemaNode } from './value-set.ts';

/** The keys under these are names, not keywords. */
export const SCHEMA_MAP_KEYWORDS = 'properties patternProperties dependentSchemas dependencies $defs definitions'.split(
  ' ',
);

export type NodeFactory = (schema: unknown, path: string) => SchemaNode;

/** Typed access to the keywords of one schema object. An absent keyword gives undefined. */
export class KeywordReader {
  readonly schema: Readonly<Record<string, unknown>>;
  readonly path: string;
  private readonly isStrict: boolean;
  private readonly getNode: NodeFactory;

  /** Unless `isStrict`, a keyword that is malformed or over the budget counts as absent. */
  constructor(schema: Record<string, unknown>, path: string, isStrict: boolean, getNode: NodeFactory) {
    this.schema = schema;
    this.path = path;
    this.isStrict = isStrict;
    this.getNode = getNode;
  }

  hasAny(keywords: readonly string[]): boolean {
    return keywords.some((keyword) => this.schema[keyword] !== undefined && this.schema[keyword] !== null);
  }

  read<Result>(keyword: string, parse: (value: unknown, path: string) => Result): Result | undefined {
    const value = this.schema[keyword];
    if (value === undefined || isUnsetKeyword(keyword, value)) return undefined;
    const path = appendPath(this.path, keyword);
    try {
      return runAtPath(path, () => parse(value, path));
    } catch (error) {
      if (this.isStrict || !(error instanceof SchemaError) || error instanceof SchemaCycleError) throw error;
      return undefined;
    }
  }

  readNumber(keyword: string, expected = 'a number', isValid = (_value: number) => true): number | undefined {
    return this.read(keyword, (value, path) =>
      typeof value === 'number' && isValid(value) ? value : rejectValue(path, expected, value),
    );
  }

  readCount(keyword: string): number | undefined {
    return this.readNumber(keyword, 'a non-negative integer', (value) => Number.isInteger(value) && value >= 0);
  }

  readNode(keyword: string): SchemaNode | undefined {
    return this.read(keyword, this.getNode);
  }

  readNodes(keyword: string): SchemaNode[] | undefined {
    return this.read(keyword, (value, path) =>
      parseArray(value, path).map((schema, index) => this.getNode(schema, appendPath(path, index))),
    );
  }

  readNodeMap(keyword: string): Map<string, SchemaNode> | undefined {
    return this.readMap(keyword, this.getNode);
  }

  readMap<Member>(keyword: string, parse: (value: unknown, path: string, key: string) => Member) {
    return this.read(keyword, (value, path) => {
      if (!isJsonObject(value)) return rejectValue(path, 'an object', value);
      return new Map(Object.entries(value).map(([key, member]) => [key, parse(member, appendPath(path, key), key)]));
    });
  }
}

/** Whether `value` is what serializers write for an unset keyword, or draft 3's `required: true`. */
export function isUnsetKeyword(keyword: string, value: unknown): boolean {
  if (value === null) return keyword !== 'const';
  if (keyword === 'required') return !Array.isArray(value);
  if (keyword === 'format') return typeof value !== 'string';
  return SCHEMA_MAP_KEYWORDS.includes(keyword) && !isJsonObject(value);
}

export function rejectValue(path: string, expected: string, value: unknown): never {
  throw new SchemaError(path, `must be ${expected}, got ${JSON.stringify(value).slice(0, 60)}`);
}

export function parseArray(value: unknown, path: string): unknown[] {
  return Array.isArray(value) ? value : rejectValue(path, 'an array', value);
}

export function parseString(value: unknown, path: string): string {
  return typeof value === 'string' ? value : rejectValue(path, 'a string', value);
}

export function parseNames(value: unknown, path: string): Set<string> {
  return new Set(parseArray(value, path).map((name, index) => parseString(name, appendPath(path, index))));
}
