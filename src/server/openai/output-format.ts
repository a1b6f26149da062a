import Type, { type Static } from 'typebox';
import { isJsonObject } from '../../common/json/json-file.ts';
import type { JsonFormat, TextFormat } from '../../generation/input/conversation.ts';
import { createFieldError } from '../http/api-error.ts';
import { parseJsonBody, scanJsonBody } from '../http/json-body.ts';
import { resolveFormats } from '../protocol/aliases.ts';
import { getOrderedJson } from '../protocol/json-source.ts';
import { AnyObject, OptionalBoolean, OptionalString, optional, stringEnum, typeUnion } from '../protocol/schema.ts';
import { defineRequestObject, defineUnsupportedFields } from '../protocol/unsupported-fields.ts';

export const FORMAT_TYPES = ['text', 'json_object', 'json_schema'] as const;

/** A schema in a string may be parsed on the event loop. A larger one can be sent as an object. */
const MAX_SCHEMA_TEXT_LENGTH = 2 ** 17;

/** SGLang and vLLM also accept a schema as JSON text. */
const SchemaOrText = optional(typeUnion(AnyObject, Type.String({ maxLength: MAX_SCHEMA_TEXT_LENGTH })));

const ChoiceList = optional(Type.Array(Type.String()));

/** The fields that constrain the output: OpenAI's, then those of llama.cpp and SGLang, then vLLM's. */
export const OutputFormatFields = Type.Object({
  response_format: optional(
    Type.Object({
      type: stringEnum(FORMAT_TYPES),
      json_schema: optional(Type.Object({ schema: optional(AnyObject) })),
      schema: optional(AnyObject),
    }),
  ),
  json_schema: SchemaOrText,
  grammar: OptionalString,
  regex: OptionalString,
  ebnf: OptionalString,
  guided_json: SchemaOrText,
  guided_choice: ChoiceList,
  guided_regex: OptionalString,
  guided_grammar: OptionalString,
  structured_outputs: optional(
    defineRequestObject(
      {
        json: SchemaOrText,
        json_object: OptionalBoolean,
        choice: ChoiceList,
        regex: OptionalString,
        grammar: OptionalString,
        disable_any_whitespace: OptionalBoolean,
        // No effect: a key that a schema with `properties` does not declare is never generated.
        disable_additional_properties: OptionalBoolean,
        // No effect, as in vLLM.
        whitespace_pattern: OptionalString,
      },
      defineUnsupportedFields('structural_tag'),
    ),
  ),
});
type OutputFormatFields = Static<typeof OutputFormatFields>;

/** `responsesFormat` is the Responses API's `text.format`. Throws if the request has two constraints. */
export function readOutputFormat(
  body: OutputFormatFields,
  responsesFormat?: OutputFormatFields['response_format'],
): { jsonFormat?: JsonFormat; textFormat?: TextFormat } {
  const jsonFormat = readJsonFormat(body, responsesFormat);
  const textFormats = listTextFormats(body);
  const [first, second] = jsonFormat ? [jsonFormat, ...textFormats] : textFormats;
  if (second) {
    // Without a schema, `field` may name a key that the request does not have.
    const firstField =
      jsonFormat && !jsonFormat.schema ? first!.field.replace(/(\.json_schema)?\.schema$/, '') : first!.field;
    throw createFieldError(second.field, `conflicts with '${firstField}'. Send only one constraint`);
  }
  const isCompact = jsonFormat && body.structured_outputs?.disable_any_whitespace;
  return { jsonFormat: isCompact ? { ...jsonFormat, isCompact } : jsonFormat, textFormat: textFormats[0] };
}

/** Clients send an empty string or list for no constraint. */
function listTextFormats(body: OutputFormatFields): TextFormat[] {
  const { choice, regex, grammar } = body.structured_outputs ?? {};
  const entries = [
    ['choice', 'structured_outputs.choice', choice],
    ['regex', 'structured_outputs.regex', regex],
    ['grammar', 'structured_outputs.grammar', grammar],
    ['choice', 'guided_choice', body.guided_choice],
    ['regex', 'guided_regex', body.guided_regex],
    ['grammar', 'guided_grammar', body.guided_grammar],
    ['grammar', 'grammar', body.grammar],
    ['regex', 'regex', body.regex],
    ['grammar', 'ebnf', body.ebnf],
  ] as const;
  return entries.flatMap(([syntax, field, value]) =>
    value?.length ? { syntax, field, definition: typeof value === 'string' ? value : JSON.stringify(value) } : [],
  );
}

function readJsonFormat(body: OutputFormatFields, responsesFormat: OutputFormatFields['response_format']) {
  return resolveFormats([
    ...readTypedFormat(body, responsesFormat, 'text.format', 'text.format.schema'),
    ...readTypedFormat(body, body.response_format, 'response_format', 'response_format.json_schema.schema'),
    ...readSchema(body, body.json_schema, 'json_schema'),
    ...readSchema(body, body.guided_json, 'guided_json'),
    ...readSchema(body, body.structured_outputs?.json, 'structured_outputs.json'),
    ...(body.structured_outputs?.json_object ? [{ field: 'structured_outputs.json_object' }] : []),
  ]);
}

function readTypedFormat(
  body: object,
  format: OutputFormatFields['response_format'],
  field: string,
  schemaField: string,
): JsonFormat[] {
  if (!format || format.type === 'text') return [];
  const formats = [
    ...readSchema(body, format.json_schema?.schema, `${field}.json_schema.schema`),
    ...readSchema(body, format.schema, `${field}.schema`),
  ];
  if (formats.length === 0 && format.type === 'json_schema') throw createFieldError(schemaField, 'is required');
  return formats.length > 0 ? formats : [{ field: schemaField }];
}

/** `JSON.parse` has rounded the large integers in `schema` and moved its integer keys, so the source text is used. */
function readSchema(body: object, schema: OutputFormatFields['json_schema'], field: string): JsonFormat[] {
  if (!schema) return [];
  const orderedSchema =
    typeof schema === 'string' ? getOrderedJson(parseSchema(schema, field)) : getOrderedJson(body, ...field.split('.'));
  return [{ schema: orderedSchema, field }];
}

function parseSchema(text: string, field: string): object {
  const bytes = Buffer.from(text);
  try {
    scanJsonBody(bytes);
    const schema = parseJsonBody(bytes);
    if (isJsonObject(schema)) return schema;
  } catch {}
  throw createFieldError(field, 'must be a JSON Schema object, or one as JSON text');
}
