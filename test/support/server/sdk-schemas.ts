import { API, SymbolFlags, TypeFlags } from 'typescript/sync';
import { resolvePackagePath } from '../../../src/common/package-path.ts';

/**
 * Translates types that the installed SDKs declare to JSON Schema, through TypeScript's own checker. `entryPath` is a
 * declaration file whose exported aliases name them. Returns `{ $defs }`, with one definition for each alias.
 */
export function readSdkSchemas(entryPath) {
  using api = new API({ cwd: resolvePackagePath('.') });
  const options = { strict: true, module: 'nodenext', target: 'esnext', types: [], skipLibCheck: true };
  const config = { compilerOptions: options, files: [entryPath] };
  const parsed = api.parseJsonConfigFileContent(config, { configDirectory: resolvePackagePath('.') });
  const { checker } = api.createProgram([entryPath], parsed.options).getProject();
  const $defs = {};

  function toSchema(type) {
    if (type.flags & (TypeFlags.Any | TypeFlags.Unknown)) return {};
    if (type.flags & (TypeFlags.Undefined | TypeFlags.Never)) return false;
    if (type.flags & TypeFlags.Null) return { type: 'null' };
    if (type.flags & TypeFlags.Literal) return { const: type.value };
    if (type.flags & TypeFlags.Boolean) return { type: 'boolean' };
    if (type.flags & TypeFlags.StringLike) return { type: 'string' };
    if (type.flags & TypeFlags.NumberLike) return { type: 'number' };
    if (type.flags & TypeFlags.Union) return { anyOf: type.getTypes().map(toSchema).filter(Boolean) };
    // `string & {}` keeps a union of literals open.
    if (type.flags & TypeFlags.Intersection && type.getTypes()[0].flags & TypeFlags.String) return { type: 'string' };
    if (checker.isArrayType(type)) return { type: 'array', items: toSchema(checker.getTypeArguments(type)[0]) };
    const name = `type${type.id}`;
    if (!(name in $defs)) {
      $defs[name] = {};
      $defs[name] = toObjectSchema(type);
    }
    return { $ref: `#/$defs/${name}` };
  }

  function toObjectSchema(type) {
    const symbols = checker.getPropertiesOfType(type);
    const types = symbols.length > 0 ? checker.getTypeOfSymbol(symbols) : [];
    return {
      type: 'object',
      properties: Object.fromEntries(symbols.map(({ name }, index) => [name, toSchema(types[index])])),
      required: symbols.filter(({ flags }) => !(flags & SymbolFlags.Optional)).map(({ name }) => name),
    };
  }

  for (const alias of checker.getExportsOfModule(checker.getSymbolOfSourceFile(entryPath))) {
    $defs[alias.name] = toSchema(checker.getDeclaredTypeOfSymbol(alias));
  }
  return { $defs };
}

/** Returns the members of a union, with references resolved. */
export function listVariants(schema, $defs) {
  if (schema.$ref) return listVariants($defs[schema.$ref.split('/').at(-1)], $defs);
  return schema.anyOf ? schema.anyOf.flatMap((variant) => listVariants(variant, $defs)) : [schema];
}

const getJsonType = (value) => (value === null ? 'null' : Array.isArray(value) ? 'array' : typeof value);

/**
 * Lists violations of a schema from `readSdkSchemas`. For a union it reports the closest member with the same `type`,
 * where ajv would report all of several hundred.
 */
export function findViolations(value, schema, $defs, path = '') {
  const acceptsValue = (variant, item) =>
    variant && ('const' in variant ? variant.const === item : [undefined, getJsonType(item)].includes(variant.type));
  const hasSameTag = ({ properties }) =>
    !properties?.type ||
    !value.type ||
    listVariants(properties.type, $defs).some((tag) => acceptsValue(tag, value.type));
  const candidates = listVariants(schema, $defs).filter(
    (variant) => acceptsValue(variant, value) && hasSameTag(variant),
  );
  if (candidates.length === 0) return [`${path} cannot be ${JSON.stringify(value).slice(0, 60)}`];
  const violationLists = candidates.map(({ items, properties = {}, required = [] }) => {
    if (items) return value.flatMap((item) => findViolations(item, items, $defs, `${path}[]`));
    return Object.entries(properties).flatMap(([name, property]) => {
      if (name in value) return findViolations(value[name], property, $defs, `${path}.${name}`);
      return required.includes(name) ? `${path}.${name} is missing` : [];
    });
  });
  return violationLists.reduce((best, list) => (list.length < best.length ? list : best));
}
