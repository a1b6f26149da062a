import type { TSchema } from 'typebox';
import { isJsonObject } from '../../common/json/json-file.ts';
import { COUNT_TOKENS_READER, MESSAGES_READER } from '../anthropic/dialect.ts';
import { CREATE_CACHE_READER, UPDATE_CACHE_READER } from '../gemini/cached-contents.ts';
import { MODEL_METHOD_READER } from '../gemini/model-methods.ts';
import { OLLAMA_CHAT_READER } from '../ollama/chat-request.ts';
import { OLLAMA_EMBED_READER, OLLAMA_LEGACY_EMBEDDING_READER } from '../ollama/embedding-routes.ts';
import { OLLAMA_GENERATE_READER } from '../ollama/generate-request.ts';
import { OLLAMA_MODEL_READER } from '../ollama/model-routes.ts';
import { CHAT_READER } from '../openai/chat-completions.ts';
import { INFILL_READER } from '../openai/infill-request.ts';
import { RESPONSES_READER } from '../openai/responses/request.ts';
import { COMPLETIONS_READER } from '../openai/text-completions.ts';
import { DETOKENIZE_READER, TOKENIZE_READER } from '../openai/tokenizer-routes.ts';
import { WARM_READER } from '../routes/cache-routes.ts';
import { EMBEDDINGS_READER } from '../routes/embedding-routes.ts';
import { ApiError } from './api-error.ts';
import { scanJsonBody } from './json-body.ts';
import { type BodyTaskInput, type BodyTaskResult, type RouteBodyReader, readBodySync } from './read-body.ts';

const READERS: readonly RouteBodyReader<TSchema, unknown, unknown>[] = [
  CHAT_READER,
  COMPLETIONS_READER,
  INFILL_READER,
  RESPONSES_READER,
  TOKENIZE_READER,
  DETOKENIZE_READER,
  MESSAGES_READER,
  COUNT_TOKENS_READER,
  MODEL_METHOD_READER,
  CREATE_CACHE_READER,
  UPDATE_CACHE_READER,
  OLLAMA_CHAT_READER,
  OLLAMA_GENERATE_READER,
  OLLAMA_MODEL_READER,
  OLLAMA_EMBED_READER,
  OLLAMA_LEGACY_EMBEDDING_READER,
  EMBEDDINGS_READER,
  WARM_READER,
];

/** The part of `readBody` that runs on a task thread. */
export function runTask(input: BodyTaskInput): BodyTaskResult<unknown, unknown> {
  const reader = READERS.find(({ name }) => name === input.readerName)!;
  try {
    const { nodeCount } = scanJsonBody(input.bytes);
    const { fields, value, fingerprint } = readBodySync(reader, input);
    const compacted = reader.compact ? reader.compact(value, input.vocabularySize) : value;
    return { fields: pickScalarFields(fields, reader.schema), value: compacted, fingerprint, nodeCount };
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    return { error: { code: error.code, message: error.message, field: error.field } };
  }
}

function pickScalarFields(value: unknown, schema: object): unknown {
  if (!isJsonObject(value)) return Array.isArray(value) ? undefined : value;
  const { properties = {} } = schema as { readonly properties?: Record<string, object> };
  const declared = Object.entries(properties).filter(([key]) => Object.hasOwn(value, key));
  return Object.fromEntries(declared.map(([key, property]) => [key, pickScalarFields(value[key], property)]));
}
