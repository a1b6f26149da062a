import Type, { type Static, type TProperties, type TSchema, type TUnsafe } from 'typebox';

// Response schemas document the routes and type their handlers. They are not applied at run time: see `createApp`.

export const Count = Type.Integer({ minimum: 0 });
export const DateTime = Type.String({ description: 'RFC 3339' });
export const SuccessResponse = Type.Object({ success: Type.Literal(true) });
/** `serializeJson` writes a typed array as a JSON array. */
export const TokenIds = Type.Unsafe<ArrayLike<number>>(Type.Array(Count));

export function nullable<Schema extends TSchema>(schema: Schema) {
  return Type.Union([schema, Type.Null()]);
}

/** A member of a union that is discriminated by `type`. */
export function tagged<const Tag extends string, Properties extends TProperties>(tag: Tag, properties: Properties) {
  return Type.Object({ type: Type.Literal(tag), ...properties });
}

/** A response that is JSON or, if the request sets streaming, server-sent events whose data match `eventSchema`. */
export function describeStreamableResponse(bodySchema: TSchema, eventSchema: TSchema) {
  return {
    description: 'A JSON body, or server-sent events. The event stream schema describes the data of one event.',
    content: { 'application/json': { schema: bodySchema }, 'text/event-stream': { schema: eventSchema } },
  };
}

export function describeTextResponse(mediaType: string, description: string) {
  return { description, content: { [mediaType]: { schema: Type.String() } } };
}

/** `T` with every property required and mutable, so that a comparison also covers the optional ones. */
type Normalized<T> = T extends readonly (infer Item)[]
  ? Normalized<Item>[]
  : T extends object
    ? { -readonly [Key in keyof T]-?: Normalized<Exclude<T[Key], undefined>> }
    : T;

/** `unknown` if `Actual` and `Expected` have the same fields. Otherwise a type that shows both in the compile error. */
type AssertSameFields<Actual, Expected> = [Actual, Expected] extends [Expected, Actual]
  ? unknown
  : { schemaType: Actual; internalType: Expected };

/**
 * Ties a schema to an internal type that is sent as is: `bindSchema<T>()(schema)` compiles only if both have the same
 * fields. Adding or renaming a field of `T` is then a compile error, not a silent change to the API.
 */
export function bindSchema<T>() {
  return <Schema extends TSchema>(schema: Schema & AssertSameFields<Normalized<Static<Schema>>, Normalized<T>>) =>
    schema as unknown as TUnsafe<T>;
}
