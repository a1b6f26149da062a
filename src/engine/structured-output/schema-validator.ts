import { randomUUID } from 'node:crypto';
import type { AnySchema, ErrorObject, ValidateFunction } from 'ajv';
import { Ajv2020 } from 'ajv/dist/2020.js';
import { RequestError } from '../../common/errors.ts';
import { isMultipleOf } from './decimal.ts';
import type { OutputDocument, ValidationSchema, Violation } from './grammar-protocol.ts';
import { compilePattern } from './pattern-syntax.ts';
import { addFormats } from './string-formats.ts';
import { upgradeSchema } from './upgrade-schema.ts';

const MAX_QUOTED_LENGTH = 300;
/** In a union, errors with these keywords mostly come from branches other than the intended one. */
const BRANCH_KEYWORDS = new Set(['type', 'const', 'enum', 'required', 'additionalProperties', 'anyOf', 'oneOf']);

/**
 * Validates completed output against the client's schemas. It can block indefinitely, so use it only on a grammar
 * worker.
 */
export class SchemaValidator {
  private readonly schemas: readonly ValidationSchema[];
  private readonly validators = new Map<ValidationSchema, ValidateFunction>();

  /** Throws a RequestError if a strict schema is malformed. The others are compiled on first use. */
  constructor(schemas: readonly ValidationSchema[]) {
    this.schemas = schemas;
    for (const schema of schemas) if (schema.strict) this.validators.set(schema, compileValidator(schema));
  }

  findViolation(documents: readonly OutputDocument[]): Violation | undefined {
    for (const [documentIndex, { schemaIndex, json }] of documents.entries()) {
      const validate = this.validators.getOrInsertComputed(this.schemas[schemaIndex]!, compileValidator);
      const description = describeViolation(validate, json);
      if (description !== undefined) return { documentIndex, description };
    }
    return undefined;
  }
}

function compileValidator({ json, field, strict }: ValidationSchema): ValidateFunction {
  try {
    return createAjv().compile(upgradeSchema(JSON.parse(json)) as AnySchema);
  } catch (error) {
    if (!strict) return createAjv().compile(true);
    const reason = (error as Error).message.slice(0, MAX_QUOTED_LENGTH);
    throw new RequestError('invalid_request', `The schema in '${field}' is not valid: ${reason}.`, field);
  }
}

/** One for each schema, because an instance keeps everything that it has compiled. */
function createAjv(): Ajv2020 {
  const ajv = new Ajv2020({
    strict: false,
    logger: false,
    meta: false,
    validateSchema: false,
    ownProperties: true,
    // Otherwise each property nests the generated code one level deeper, and a wide schema overflows the stack.
    allErrors: true,
    inlineRefs: false,
    code: {
      optimize: false,
      regExp: Object.assign((pattern: string) => compilePattern(pattern), { code: '' }),
      // V8 caches compiled code by its text, so a hit would reveal that another tenant has used the schema.
      process: (code) => `${code}\n// ${randomUUID()}`,
    },
  });
  // Ajv divides in binary floating point, in which 19.99 is not a multiple of 0.01.
  ajv.removeKeyword('multipleOf').addKeyword({
    keyword: 'multipleOf',
    type: 'number',
    schemaType: 'number',
    errors: false,
    error: { message: ({ schema }) => `must be multiple of ${schema}` },
    validate: (divisor: number, value: number) => isMultipleOf(value, divisor),
  });
  return addFormats(ajv);
}

function describeViolation(validate: ValidateFunction, json: string): string | undefined {
  try {
    if (validate(JSON.parse(json))) return undefined;
  } catch (error) {
    if (error instanceof SyntaxError) return 'it is not complete, well-formed JSON';
    if (error instanceof RangeError) return "keyword '$ref' recurses too deeply to validate it";
    throw error;
  }
  const { keyword, instancePath, message = '' } = selectError(validate.errors!);
  const path = `#${instancePath}`.slice(0, MAX_QUOTED_LENGTH);
  return `keyword '${keyword}' fails at ${path} (${message.slice(0, MAX_QUOTED_LENGTH)})`;
}

function selectError(errors: readonly ErrorObject[]): ErrorObject {
  const ambiguous = errors.find(({ keyword, params }) => keyword === 'oneOf' && params.passingSchemas);
  return ambiguous ?? errors.find(({ keyword }) => !BRANCH_KEYWORDS.has(keyword)) ?? errors[0]!;
}
