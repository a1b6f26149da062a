import { parseValidJson } from './ordered-json.ts';

/**
 * A client's JSON value as compact text, so that cloning it costs one copy regardless of its structure. It is a boxed
 * string, which survives a structured clone and which `JSON.parse` never returns.
 */
export type UnparsedJson = InstanceType<StringConstructor>;

/** Unparsed JSON up to this length takes a few tens of milliseconds to parse, at worst. */
export const MAX_INLINE_JSON_LENGTH = 2 ** 17;

export function isUnparsedJson(value: unknown): value is UnparsedJson {
  return value instanceof String;
}

/** Takes plain or ordered JSON. `undefined` is returned as it is. */
export function toUnparsedJson(value: unknown): UnparsedJson | undefined {
  return value === undefined ? undefined : Object(stringifyOrderedJson(value));
}

/** Ordered JSON if `value` is unparsed, and otherwise `value` itself. */
export function parseIfUnparsed(value: unknown): unknown {
  return isUnparsedJson(value) ? parseValidJson(value.valueOf()) : value;
}

/** The inverse of `parseOrderedJson`. It also takes plain objects, and unparsed JSON at any depth. */
export function stringifyOrderedJson(value: unknown): string {
  if (isUnparsedJson(value) || typeof value === 'bigint') return String(value);
  if (typeof value === 'number') return Number.isFinite(value) ? String(value) : `${Math.sign(value)}e999`;
  if (typeof value !== 'object' || value === null) return JSON.stringify(value ?? null);
  if (value instanceof Number) return Object.is(+value, -0) ? '-0.0' : String(value).replace(/^-?\d+$/, '$&.0');
  if (Array.isArray(value)) return `[${value.map(stringifyOrderedJson).join()}]`;
  const members: string[] = [];
  for (const [key, item] of value instanceof Map ? value : Object.entries(value)) {
    if (item !== undefined) members.push(`${JSON.stringify(key)}:${stringifyOrderedJson(item)}`);
  }
  return `{${members.join()}}`;
}
