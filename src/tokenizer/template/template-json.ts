import { MAX_JSON_DEPTH, type OrderedObject, parseOrderedJson } from '../../common/json/ordered-json.ts';
import { toPythonJson } from '../jinja/python-format.ts';
import type { Value } from '../jinja/values.ts';

/** The defaults of transformers' `tojson` filter. */
export const TOJSON_STYLE = { sortKeys: false, asciiOnly: false };

/** Converts plain data or the result of `parseOrderedJson`. Every string is made well formed, so none has a sentinel. */
export function toJinjaValue(data: unknown, depth = 0): Value {
  if (typeof data === 'string') return data.toWellFormed();
  if (typeof data === 'boolean' || typeof data === 'bigint') return data;
  if (typeof data === 'number') return Number.isInteger(data) && Math.abs(data) < 1e21 ? BigInt(String(data)) : data;
  if (typeof data !== 'object' || data === null) return null;
  if (data instanceof Number) return data.valueOf();
  if (depth > MAX_JSON_DEPTH) throw new Error(`a value is nested more than ${MAX_JSON_DEPTH} levels deep`);
  if (Array.isArray(data)) return data.map((item) => toJinjaValue(item, depth + 1));
  const entries = new Map<Value, Value>();
  for (const [key, item] of data instanceof Map ? data : Object.entries(data)) {
    if (item !== undefined) entries.set(key.toWellFormed(), toJinjaValue(item, depth + 1));
  }
  return entries;
}

/** Serializes `value` as a template's `tojson` filter does. Ordered JSON keeps its key order and number types. */
export function serializeTemplateJson(value: unknown): string {
  return toPythonJson(toJinjaValue(value), TOJSON_STYLE);
}

/** Undefined unless `json` is a complete, well-formed JSON object. */
export function parseToolArguments(json: string): OrderedObject | undefined {
  try {
    const value = parseOrderedJson(json);
    return value instanceof Map ? value : undefined;
  } catch {
    return undefined;
  }
}
