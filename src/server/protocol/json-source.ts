import { type OrderedJson, parseValidJson } from '../../common/json/ordered-json.ts';
import { ApiError } from '../http/api-error.ts';

export type JsonPath = readonly (string | number)[];

/** For each parsed body, a lazy order-preserving parse of its source text. */
const orderedParsers = new WeakMap<object, () => OrderedJson | undefined>();

/** `JSON.parse` that retains the source text for `getOrderedJson`. */
export function parseJsonWithSource(text: string): unknown {
  const value: unknown = JSON.parse(text);
  let ordered: OrderedJson | undefined;
  if (typeof value === 'object' && value !== null) orderedParsers.set(value, () => (ordered ??= parseOrdered(text)));
  return value;
}

/** Lets `getOrderedJson` accept `part`, the object at `path` in `document`, as a body. */
export function inheritJsonSource(document: object, path: JsonPath, part: object): void {
  orderedParsers.set(part, () => getOrderedJson(document, ...path));
}

/**
 * Returns the value at `path` with its original key order and number literals, so that a tool renders as it does in
 * Python. Objects are Maps. A missing or null value is undefined. The first call on a body parses it a second time.
 */
export function getOrderedJson(body: object, ...path: JsonPath): OrderedJson | undefined {
  let value = orderedParsers.get(body)!();
  for (const key of path) {
    value = value instanceof Map ? value.get(String(key)) : Array.isArray(value) ? value[Number(key)] : undefined;
  }
  return value ?? undefined;
}

function parseOrdered(text: string): OrderedJson {
  try {
    return parseValidJson(text);
  } catch (error) {
    throw new ApiError('invalid_request', `The request body cannot be parsed: ${(error as Error).message}.`);
  }
}
