import type { FastifyRequest } from 'fastify';
import type { Static, TSchema } from 'typebox';
import { deserializeBatches } from '../../common/threads/batched-clone.ts';
import { runInSlices, runToCompletion } from '../../common/threads/time-slices.ts';
import { computeFingerprint } from '../../generation/response-cache/request-fingerprint.ts';
import { ApiError } from './api-error.ts';
import type { AppState } from './app-state.ts';
import { type JsonCounts, parseJsonBody, scanJsonBody } from './json-body.ts';
import { validateModelName } from './model-name.ts';
import { validateBody } from './validate-body.ts';

/** A body over either limit is read on a task thread. A smaller one blocks the event loop for under 100 ms. */
export const MAX_INLINE_BYTES = 2 ** 20;
export const MAX_INLINE_ELEMENTS = 32_768;
const MAX_INLINE_TOKEN_IDS = 100_000;
/** The approximate heap size of a parsed object, array or key, whose JSON text may be only two bytes. */
export const BYTES_PER_NODE = 64;

declare module 'fastify' {
  interface FastifyRequest {
    /** Set by `readBody` if the request has an `Idempotency-Key`. */
    bodyFingerprint?: string;
  }
}

/** Converts a route's body to plain data. It may run on a task thread, so read-body-task.ts must list it. */
export interface RouteBodyReader<Schema extends TSchema, Value, Context = undefined> {
  readonly name: string;
  readonly schema: Schema;
  /** If set, up to `MAX_INLINE_TOKEN_IDS` array items are exempt from `MAX_INLINE_ELEMENTS`: they are cheap to read. */
  readonly acceptsTokenIds?: boolean;
  /** The names that the body's `model` may have, if the route does not use the language model. */
  readonly modelNames?: readonly string[];
  /** Runs before validation. */
  normalize?(body: unknown): unknown;
  read(body: Static<Schema>, context: Context): Value;
  /** Runs only on a task thread. Flattens the unbounded structures in `value`, so that it is cheap to deserialize. */
  compact?(value: Value, vocabularySize: number): Value;
}

/** The declared fields of a body that are not arrays, at any depth. */
export type ScalarFields<Body> = Body extends object
  ? { [Key in keyof Body as [Extract<Body[Key], unknown[]>] extends [never] ? Key : never]: ScalarFields<Body[Key]> }
  : Body;

export interface ReadResult<Body, Value> {
  readonly fields: ScalarFields<Body>;
  /** The result of `RouteBodyReader.read`. */
  readonly value: Value;
  readonly fingerprint?: string;
}

interface BodyInput<Context> {
  readonly bytes: Buffer;
  readonly context: Context;
  readonly needsFingerprint: boolean;
}

export interface BodyTaskInput extends BodyInput<unknown> {
  readonly readerName: string;
  readonly vocabularySize: number;
}

export type BodyTaskResult<Body, Value> =
  | (ReadResult<Body, Value> & Pick<JsonCounts, 'nodeCount'>)
  | { readonly error: Pick<ApiError, 'code' | 'message' | 'field'> };

/** Parses, validates and reads `request.body`, which is a Buffer, without blocking the event loop for long. */
export async function readBody<Schema extends TSchema, Value, Context>(
  request: FastifyRequest,
  appState: Pick<AppState, 'model' | 'engine' | 'strictModelName'>,
  reader: RouteBodyReader<Schema, Value, Context>,
  context: Context,
): Promise<ReadResult<Static<Schema>, Value>> {
  const result = await readInlineOrInTask(request, appState, reader, context);
  const declaresModel = (reader.schema as { properties?: { model?: object } }).properties?.model !== undefined;
  if (declaresModel)
    validateModelName(request, appState, Reflect.get(result.fields as object, 'model'), reader.modelNames);
  return result;
}

async function readInlineOrInTask<Schema extends TSchema, Value, Context>(
  request: FastifyRequest,
  { model, engine }: Pick<AppState, 'model' | 'engine'>,
  reader: RouteBodyReader<Schema, Value, Context>,
  context: Context,
): Promise<ReadResult<Static<Schema>, Value>> {
  const bytes = (request.body as Buffer | undefined) ?? Buffer.alloc(0);
  request.body = undefined;
  const input = { bytes, context, needsFingerprint: 'idempotency-key' in request.headers };
  const counts = bytes.length <= MAX_INLINE_BYTES ? scanJsonBody(bytes) : undefined;
  const tokenIdCount = reader.acceptsTokenIds ? Math.min(counts?.commaCount ?? 0, MAX_INLINE_TOKEN_IDS) : 0;
  if (counts && counts.elementCount - tokenIdCount <= MAX_INLINE_ELEMENTS) {
    request.memory.chargeInput(counts.nodeCount * BYTES_PER_NODE);
    const result = readBodySync(reader, input);
    request.bodyFingerprint = result.fingerprint;
    return result;
  }
  const runTask = model.taskPool.getTaskRunner(request.tenant);
  const taskInput: BodyTaskInput = { ...input, readerName: reader.name, vocabularySize: engine.limits.vocabularySize };
  const output = await runTask(new URL('./read-body-task.ts', import.meta.url).href, taskInput);
  const result = await runInSlices(deserializeBatches<BodyTaskResult<Static<Schema>, Value>>(output));
  if ('error' in result) throw new ApiError(result.error.code, result.error.message, result.error.field);
  request.memory.chargeInput(result.nodeCount * BYTES_PER_NODE);
  request.bodyFingerprint = result.fingerprint;
  return result;
}

/** `bytes` must have passed `scanJsonBody`. The result's `fields` is the entire body. */
export function readBodySync<Schema extends TSchema, Value, Context>(
  reader: RouteBodyReader<Schema, Value, Context>,
  { bytes, context, needsFingerprint }: BodyInput<Context>,
): ReadResult<Static<Schema>, Value> {
  const parsed = parseJsonBody(bytes);
  const body = reader.normalize ? reader.normalize(parsed) : parsed;
  validateBody(reader.schema, body);
  return {
    fields: body as ScalarFields<Static<Schema>>,
    value: reader.read(body as Static<Schema>, context),
    fingerprint: needsFingerprint ? runToCompletion(computeFingerprint(body)) : undefined,
  };
}
