import type { OrderedJson, OrderedObject } from '../../common/json/ordered-json.ts';
import { toCamelCase } from './normalize-body.ts';

/** These are 64-bit integers, which the API encodes as strings. */
const COUNT_KEYWORD_PATTERN = /^(min|max)(Items|Length|Properties)$/;
/** Formats that add no constraint beyond `type` and `enum`. */
const REDUNDANT_FORMATS = new Set<OrderedJson>(['enum', 'int32', 'int64', 'float', 'double']);
/** Vertex AI writes these without the dollar sign. */
const RENAMED_KEYWORDS = new Map([
  ['ref', '$ref'],
  ['defs', '$defs'],
]);
/** Clients send JSON Schema's keywords too, with Gemini's types inside. */
const SUBSCHEMA_KEYWORDS = new Set(['items', 'prefixItems', 'additionalProperties', 'anyOf', 'oneOf', 'allOf']);

/** Converts Gemini's `Schema`, a subset of OpenAPI's, to JSON Schema. Key order is preserved. */
export function toJsonSchema(schema: OrderedJson): OrderedJson {
  if (!(schema instanceof Map)) return schema;
  const source: OrderedObject = new Map([...schema].map(([key, value]) => [toCamelCase(key), value]));
  const converted: OrderedObject = new Map();
  for (const [key, value] of source) {
    if (key === 'nullable' || key === 'propertyOrdering' || (key === 'format' && REDUNDANT_FORMATS.has(value)))
      continue;
    if (key === 'type' && value === 'TYPE_UNSPECIFIED') continue;
    if (key === 'example') converted.set('examples', [value]);
    else converted.set(RENAMED_KEYWORDS.get(key) ?? key, convertKeyword(key, value, source));
  }
  return source.get('nullable') === true ? new Map([['anyOf', [converted, new Map([['type', 'null']])]]]) : converted;
}

function convertKeyword(key: string, value: OrderedJson, schema: OrderedObject): OrderedJson {
  if (key === 'type' && typeof value === 'string') return value.toLowerCase();
  if (key === 'ref' && typeof value === 'string') return value.replace(/^#\/defs\//, () => '#/$defs/');
  if (SUBSCHEMA_KEYWORDS.has(key)) return Array.isArray(value) ? value.map(toJsonSchema) : toJsonSchema(value);
  if ((key === 'defs' || key === '$defs') && value instanceof Map) {
    return new Map([...value].map(([name, definition]) => [name, toJsonSchema(definition)]));
  }
  if (key === 'enum' && Array.isArray(value) && /^(integer|number)$/i.test(String(schema.get('type')))) {
    return value.map(parseNumericString);
  }
  if (key === 'properties' && value instanceof Map) {
    const ordering = [schema.get('propertyOrdering')].flat().filter((name) => value.has(name as string));
    const names = new Set([...(ordering as string[]), ...value.keys()]);
    return new Map([...names].map((name) => [name, toJsonSchema(value.get(name)!)]));
  }
  return COUNT_KEYWORD_PATTERN.test(key) ? parseNumericString(value) : value;
}

function parseNumericString(value: OrderedJson): OrderedJson {
  return typeof value === 'string' && /^-?\d+(\.\d+)?$/.test(value) ? Number(value) : value;
}
