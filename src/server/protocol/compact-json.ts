import { estimateJsonBytes } from '../../common/json/json-chunks.ts';
import { stringifyOrderedJson, toUnparsedJson } from '../../common/json/unparsed-json.ts';
import { getDeclaredProperties } from './schema.ts';

const MAX_VERBATIM_BYTES = 1024;

/**
 * Compacts a validated value that is both read and echoed or stored. Properties that `schema` declares stay parsed and
 * the rest become JSON text, so no object has many keys. The output of `serializeJson` changes only in key order.
 */
export function compactJson<Value>(value: Value, schema: object): Value {
  if (typeof value !== 'object' || value === null) return value;
  if (estimateJsonBytes(value, MAX_VERBATIM_BYTES) <= MAX_VERBATIM_BYTES) return value;
  const [{ items }, properties] = [schema as { readonly items?: object }, getDeclaredProperties(schema)];
  if (Array.isArray(value))
    return (items ? value.map((item) => compactJson(item, items)) : toUnparsedJson(value)) as Value;
  return (properties ? compactObject(value, properties) : toUnparsedJson(value)) as Value;
}

function compactObject(object: object, properties: Readonly<Record<string, object>>): object {
  const { declared = [], undeclared = [] } = Object.groupBy(Object.entries(object), ([key]) =>
    Object.hasOwn(properties, key) ? 'declared' : 'undeclared',
  );
  const members = declared.map(([key, member]) => [key, compactJson(member, properties[key]!)]);
  const [firstKey] = undeclared[0] ?? [];
  if (firstKey !== undefined) {
    // A serializer writes this text after `"firstKey":`, so it can include the other undeclared members.
    const text = stringifyOrderedJson(new Map(undeclared));
    members.push([firstKey, Object(text.slice(`{${JSON.stringify(firstKey)}:`.length, -1))]);
  }
  return Object.fromEntries(members);
}
