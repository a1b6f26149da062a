import { isDeepStrictEqual } from 'node:util';
import type { FuncKeywordDefinition, SchemaValidateFunction } from 'ajv';
import Type, { type TProperties } from 'typebox';
import { isJsonObject } from '../../common/json/json-file.ts';

/** Maps each unimplemented field to its neutral values, which have no effect and are accepted. Null is always one. */
export type UnsupportedFields = Readonly<Record<string, readonly unknown[]>>;

const UNSUPPORTED_KEYWORD = 'x-unsupported';

/** The neutral values of a field that is disabled by default. */
export const EMPTY_VALUES: readonly unknown[] = [false, '', [], {}];

/** Gives each of the whitespace-separated `names` the same neutral values. */
export function defineUnsupportedFields(names: string, neutralValues = EMPTY_VALUES): UnsupportedFields {
  return Object.fromEntries(names.match(/\S+/g)!.map((name) => [name, neutralValues]));
}

/** An object schema that accepts `properties` and rejects the `unsupported` fields that are not among them. */
export function defineRequestObject<Properties extends TProperties>(
  properties: Properties,
  unsupported: UnsupportedFields,
) {
  const rejected = Object.entries(unsupported).filter(([name]) => !(name in properties));
  return Type.Object(properties, { [UNSUPPORTED_KEYWORD]: Object.fromEntries(rejected) });
}

const validateUnsupportedFields: SchemaValidateFunction = (
  fields: UnsupportedFields,
  data: Record<string, unknown>,
) => {
  for (const field in fields) {
    const value = data[field] ?? null;
    const neutralValues = fields[field]!;
    if (value === null || neutralValues.some((neutral) => isDeepStrictEqual(value, neutral))) continue;
    const alternative = neutralValues.length > 0 && neutralValues !== EMPTY_VALUES && JSON.stringify(neutralValues[0]);
    const message = `is not supported on this route. Omit it${alternative ? `, or send ${alternative}` : ''}`;
    validateUnsupportedFields.errors = [{ keyword: UNSUPPORTED_KEYWORD, params: { field }, message }];
    return false;
  }
  return true;
};

/** Makes Ajv enforce what `defineRequestObject` declares, so every route and the library reject the same fields. */
export const UNSUPPORTED_KEYWORD_DEFINITION: FuncKeywordDefinition = {
  keyword: UNSUPPORTED_KEYWORD,
  type: 'object',
  validate: validateUnsupportedFields,
};

/** A `JSON.stringify` replacer that rewrites the keyword as standard JSON Schema, for the OpenAPI document. */
export function expandUnsupportedFields(_key: string, value: unknown): unknown {
  if (!isJsonObject(value) || !(UNSUPPORTED_KEYWORD in value)) return value;
  const { [UNSUPPORTED_KEYWORD]: fields, properties, ...schema } = value;
  const rejected = Object.entries(fields as UnsupportedFields).map(([name, neutralValues]) => [
    name,
    { description: 'Not supported', enum: [null, ...neutralValues] },
  ]);
  return { ...schema, properties: { ...(properties as object), ...Object.fromEntries(rejected) } };
}
