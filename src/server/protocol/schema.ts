import { Ajv, type ValidateFunction } from 'ajv';
import Type, { type Static, type TObject, type TProperties, type TSchema } from 'typebox';
import { UNSUPPORTED_KEYWORD_DEFINITION } from './unsupported-fields.ts';

/** Fastify's default Ajv instance coerces types: it would turn `prompt: [42]` into "42", and null into 0. */
const ajv = new Ajv({ allowUnionTypes: true, keywords: [UNSUPPORTED_KEYWORD_DEFINITION] });

/** Ajv caches the compiled validator of each schema object. */
export function getValidator(schema: object): ValidateFunction {
  return ajv.compile(schema);
}

interface JsonSchema {
  readonly type?: string | readonly string[];
  readonly enum?: readonly unknown[];
}

/** A union of distinct JSON types as one schema. Unlike `anyOf`, it reports only the error of the matching type. */
export function typeUnion<A extends TSchema, B extends TSchema>(first: A, second: B) {
  const type = [(first as JsonSchema).type, (second as JsonSchema).type].flat();
  return Type.Unsafe<Static<A> | Static<B>>({ ...first, ...second, type });
}

/** An optional, nullable field. Null is equivalent to omitting it. */
export function optional<T extends TSchema>(schema: T) {
  const values = (schema as JsonSchema).enum;
  return Type.Optional(typeUnion(schema, Type.Null(values && { enum: [...values, null] })));
}

/**
 * An object schema whose `conditionalProperties` are not validated if its `type` matches `exemptTypePattern`. Hosted
 * tools reuse those names for values of other shapes, which are never read.
 */
export function objectWithExemptTypes<Common extends TProperties, Conditional extends TProperties>(
  commonProperties: Common,
  conditionalProperties: Conditional,
  exemptTypePattern: RegExp,
) {
  return Type.Unsafe<Static<TObject<Common>> & Static<TObject<Conditional>>>({
    ...Type.Object(commonProperties),
    if: Type.Object({ type: Type.String({ pattern: exemptTypePattern.source }) }),
    else: Type.Object(conditionalProperties),
  });
}

/** Includes the conditional properties of `objectWithExemptTypes`. */
export function getDeclaredProperties(schema: object): Readonly<Record<string, object>> | undefined {
  const { properties, else: conditional } = schema as { properties?: TProperties; else?: TObject };
  return conditional ? { ...properties, ...conditional.properties } : properties;
}

export function stringEnum<const T extends string>(values: readonly T[]) {
  return Type.Unsafe<T>({ type: 'string', enum: values });
}

export function numberInRange(minimum: number, maximum: number) {
  return Type.Number({ minimum, maximum });
}

export const OptionalString = optional(Type.String());
export const OptionalBoolean = optional(Type.Boolean());
/** Its items are validated by the code that reads them. */
export const AnyArray = Type.Unsafe<unknown[]>({ type: 'array' });
export const AnyObject = Type.Unsafe<Record<string, unknown>>({ type: 'object' });
