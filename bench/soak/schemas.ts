// Schemas that are hard to enforce with a grammar, and that a random model can complete in a short output.
import { Ajv2020 } from 'ajv/dist/2020.js';
import addFormats from 'ajv-formats';

const VALUE_SCHEMAS = [
  { type: 'string' },
  { type: 'string', pattern: '^[а-я]{3,8}$' },
  { type: 'string', pattern: '^SKU-', maxLength: 9 },
  { type: 'string', format: 'date' },
  { type: 'integer', minimum: 10, maximum: 500, multipleOf: 7 },
  { type: 'array', items: { enum: ['a', 'b', 'c'] }, uniqueItems: true },
  {
    oneOf: [
      { type: 'integer', minimum: 0, maximum: 9 },
      { type: 'integer', minimum: 5, maximum: 14 },
    ],
  },
  { enum: [1, 'two', 3], type: 'integer' },
];

export const SCHEMAS = VALUE_SCHEMAS.map((value) => ({
  type: 'object',
  properties: { value },
  required: ['value'],
  additionalProperties: false,
}));

const ajv = addFormats(new Ajv2020());

/** Returns false if `text` is truncated. Throws if it is complete JSON that violates `schema`. */
export function validateOutput(schema: object, text: string): boolean {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch {
    return false;
  }
  if (!ajv.validate(schema, value)) throw new Error(`${text} violates its schema: ${ajv.errorsText()}`);
  return true;
}
