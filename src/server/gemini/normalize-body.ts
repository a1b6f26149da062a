import { getOrderedJson, type JsonPath } from '../protocol/json-source.ts';

/** These contain client-defined JSON, whose keys must not be converted. */
const USER_JSON_FIELDS = new Set([
  'args',
  'response',
  'parameters',
  'parametersJsonSchema',
  'responseSchema',
  'responseJsonSchema',
  'schema',
]);
const LIST_FIELDS = new Set(['contents', 'parts', 'tools', 'functionDeclarations', 'responseFormat']);
/** No field of the API is nested deeper. */
const MAX_DEPTH = 8;

export function toCamelCase(name: string): string {
  return name.replace(/_([a-z])/g, (_match, letter: string) => letter.toUpperCase());
}

/**
 * Gemini also accepts snake_case names, and a single item in place of a list. This converts a body to camelCase and
 * lists, and replaces each of `USER_JSON_FIELDS` with its ordered JSON.
 */
export function normalizeBody(body: unknown): unknown {
  function normalizeValue(value: unknown, path: JsonPath): unknown {
    if (typeof value !== 'object' || value === null || path.length > MAX_DEPTH) return value;
    if (Array.isArray(value)) return value.map((item, index) => normalizeValue(item, [...path, index]));
    const fields = Object.entries(value).map(([key, field]) => {
      const name = toCamelCase(key);
      if (USER_JSON_FIELDS.has(name) && typeof field === 'object')
        return [name, getOrderedJson(body as object, ...path, key)];
      const normalized = normalizeValue(field, [...path, key]);
      return [
        name,
        LIST_FIELDS.has(name) && normalized !== null && !Array.isArray(normalized) ? [normalized] : normalized,
      ];
    });
    return Object.fromEntries(fields);
  }
  return normalizeValue(body, []);
}
