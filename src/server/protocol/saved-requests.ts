import { isJsonObject } from '../../common/json/json-file.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import { DIALECTS } from '../dialects.ts';
import { ApiError, createFieldError } from '../http/api-error.ts';
import { validateBody } from '../http/validate-body.ts';
import type { ReaderOptions } from './dialect.ts';
import { inheritJsonSource } from './json-source.ts';

export interface SavedRequest {
  /** `request.tenant` is the entry's `tenant`, if any. The caller must authorize it. */
  readonly request: GenerationRequest;
  /** An error message prefix such as `item 2: `. Empty if the document is a single entry. */
  readonly location: string;
}

/**
 * Reads a document from `parseJsonWithSource` that contains one entry or a list of them. An entry is a request body
 * in any dialect, or `{body, dialect?, tenant?}`.
 */
export function readSavedRequests(document: unknown, options: ReaderOptions): SavedRequest[] {
  if (!Array.isArray(document)) return [{ request: readEntry(document, options), location: '' }];
  return document.map((entry, index) => {
    const location = `item ${index + 1}: `;
    if (isJsonObject(entry)) inheritJsonSource(document, [index], entry);
    try {
      return { request: readEntry(entry, options), location };
    } catch (error) {
      throw error instanceof ApiError ? new ApiError(error.code, location + error.message, error.field) : error;
    }
  });
}

function readEntry(entry: unknown, options: ReaderOptions): GenerationRequest {
  if (!isJsonObject(entry)) throw new ApiError('invalid_request', 'A request body must be a JSON object.');
  const { tenant, dialect: name } = entry;
  const body = isJsonObject(entry.body) ? entry.body : entry;
  if (body !== entry) inheritJsonSource(entry, ['body'], body);
  if (tenant !== undefined && typeof tenant !== 'string') throw createFieldError('tenant', 'must be of type string');
  const dialects = DIALECTS.filter((dialect) => dialect.name === (name ?? dialect.name));
  if (dialects.length === 0)
    throw createFieldError('dialect', `must be one of: ${DIALECTS.map((dialect) => dialect.name).join(', ')}`);
  const readers = dialects.flatMap(({ savedRequestReaders }) => savedRequestReaders);
  const reader = readers.find(({ matchesBody }) => matchesBody(body)) ?? (name ? readers[0] : undefined);
  if (!reader)
    throw new ApiError('invalid_request', "A request body needs 'messages', 'input', 'contents' or 'prompt'.");
  validateBody(reader.schema, body);
  return { ...reader.read(body as never, options), tenant };
}
