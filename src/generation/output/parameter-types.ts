import { isJsonObject } from '../../common/json/json-file.ts';
import { toPlainJson } from '../../common/json/ordered-json.ts';
import { ReferenceResolver } from '../../engine/structured-output/schema/references.ts';

/** JSON Schema's type names. `number` implies `integer`. */
export type TypeSet = ReadonlySet<string>;

/** The types that a tool's schema allows for each argument, which determine how unquoted text is parsed. */
export interface ParameterTypes {
  readonly byName: ReadonlyMap<string, TypeSet>;
  /** For the names that the schema does not list. */
  readonly other: TypeSet;
}

type Schema = Readonly<Record<string, unknown>>;

export const ALL_TYPES: TypeSet = new Set(['string', 'number', 'integer', 'boolean', 'null', 'array', 'object']);
const STRING_KEYWORDS = ['pattern', 'format', 'minLength', 'maxLength'];
const MAX_COMPOSITION_DEPTH = 64;

/** A name that several branches of a union declare gets the types of all of them. */
export function inferParameterTypes(parameters: unknown): ParameterTypes {
  const root = toPlainJson(parameters);
  const references = new ReferenceResolver(root);
  const resolveReference = (schema: Schema) =>
    typeof schema.$ref === 'string' ? references.resolve(schema.$ref, schema)?.schema : undefined;
  const typesBySchema = new Map<Schema, TypeSet>();

  function inferTypes(schema: unknown, depth = 0): TypeSet {
    if (!isJsonObject(schema) || depth > MAX_COMPOSITION_DEPTH) return schema === false ? new Set() : ALL_TYPES;
    if (typesBySchema.has(schema)) return typesBySchema.get(schema)!;
    // A schema that refers to itself adds no restriction through that reference.
    typesBySchema.set(schema, ALL_TYPES);
    const inferAll = (schemas: unknown) => toList(schemas).map((member) => inferTypes(member, depth + 1));
    const unions = [schema.anyOf, schema.oneOf].filter(Array.isArray).map((branches) => unite(inferAll(branches)));
    const restrictions = [...inferAll(resolveReference(schema)), ...inferAll(schema.allOf), ...unions];
    const types = restrictions.reduce((left, right) => left.intersection(right), readDeclaredTypes(schema));
    const isImpliedString = types.size === ALL_TYPES.size && STRING_KEYWORDS.some((keyword) => keyword in schema);
    const result = new Set([...(isImpliedString ? ['string'] : types), ...(schema.nullable === true ? ['null'] : [])]);
    typesBySchema.set(schema, result);
    return result;
  }

  const [byName, other] = [new Map<string, TypeSet[]>(), [] as TypeSet[]];
  const branches = new Set([root]);
  for (const schema of branches) {
    if (!isJsonObject(schema)) continue;
    for (const [name, property] of listMembers(schema.properties))
      byName.getOrInsert(name, []).push(inferTypes(property));
    const patternSchemas = listMembers(schema.patternProperties).map(([, member]) => member);
    for (const member of [...patternSchemas, schema.additionalProperties, schema.unevaluatedProperties]) {
      if (isJsonObject(member)) other.push(inferTypes(member));
    }
    const dependentSchemas = listMembers(schema.dependentSchemas).map(([, member]) => member);
    const { allOf, anyOf, oneOf } = schema;
    for (const branch of [
      resolveReference(schema),
      allOf,
      anyOf,
      oneOf,
      schema.then,
      schema.else,
      dependentSchemas,
    ].flat())
      branches.add(branch);
  }
  return {
    byName: new Map(byName.entries().map(([name, sets]) => [name, uniteRestrictions(sets)])),
    other: uniteRestrictions(other),
  };
}

/** The entry point on a task thread, for schemas that are too large to parse on the event loop. */
export const runTask = (schemas: readonly unknown[]) => schemas.map(inferParameterTypes);

function readDeclaredTypes(schema: Schema): TypeSet {
  const values = 'const' in schema ? [schema.const] : schema.enum;
  const names = Array.isArray(values) ? values.map(getTypeName) : toList(schema.type);
  const types = ALL_TYPES.intersection(new Set(names.map((name) => String(name).toLowerCase())));
  if (types.has('number')) types.add('integer');
  return types.size > 0 ? types : ALL_TYPES;
}

export function getTypeName(value: unknown): string {
  if (Number.isInteger(value)) return 'integer';
  return value === null ? 'null' : Array.isArray(value) ? 'array' : typeof value;
}

/** Ignores the sets that allow every type, such as that of a branch that only adds a bound. */
function uniteRestrictions(sets: readonly TypeSet[]): TypeSet {
  const types = unite(sets.filter(({ size }) => size < ALL_TYPES.size));
  return types.size > 0 ? types : ALL_TYPES;
}

const unite = (sets: readonly TypeSet[]): TypeSet => new Set(sets.flatMap((types) => [...types]));
const toList = (value: unknown): readonly unknown[] => (value === undefined ? [] : [value].flat());
const listMembers = (value: unknown) => (isJsonObject(value) ? Object.entries(value) : []);
