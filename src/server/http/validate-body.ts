import { getValidator } from '../protocol/schema.ts';
import { createValidationError } from './api-error.ts';

/** Throws an `ApiError` that names the first field of `body` that `schema` rejects. */
export function validateBody(schema: object, body: unknown): void {
  const validate = getValidator(schema);
  if (!validate(body)) throw createValidationError(validate.errors![0]!);
}
