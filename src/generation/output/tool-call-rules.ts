import { toPlainJson } from '../../common/json/ordered-json.ts';
import { isUnparsedJson, MAX_INLINE_JSON_LENGTH } from '../../common/json/unparsed-json.ts';
import { deserializeBatches } from '../../common/threads/batched-clone.ts';
import type { TaskRunner } from '../../common/threads/task-pool.ts';
import { runInSlices } from '../../common/threads/time-slices.ts';
import type { GrammarSpec } from '../../engine/structured-output/grammar-source.ts';
import { inferParameterTypes, type ParameterTypes } from './parameter-types.ts';
import type { ToolCallRules } from './tool-call-parser.ts';

const REQUIRED_KEYWORD_JSON = '"required":["';

/**
 * Returns undefined if no tool may be called. A schema is read only once its tool is called, except that `runTask` reads
 * the large ones in advance.
 */
export async function createToolCallRules(
  { syntax, tools }: NonNullable<GrammarSpec['calls']>,
  runTask?: TaskRunner,
): Promise<ToolCallRules | undefined> {
  if (tools.length === 0) return undefined;
  const typesBySchema = new Map<unknown, ParameterTypes>();
  const { call } = syntax;
  const readsTypes =
    call.kind === 'tagged' || call.kind === 'pythonic' || (call.kind === 'delimited' && call.delimitsAllValues);
  const largeSchemas = readsTypes ? tools.map(({ schema }) => schema).filter(isLargeSchema) : [];
  if (runTask && largeSchemas.length > 0) {
    const batches = await runTask(new URL('./parameter-types.ts', import.meta.url).href, largeSchemas);
    const results = await runInSlices(deserializeBatches<ParameterTypes[]>(batches));
    for (const [index, types] of results.entries()) typesBySchema.set(largeSchemas[index], types);
  }
  const findSchema = (name: string) => tools.find((tool) => tool.name === name)?.schema;
  return {
    syntax,
    names: new Set(tools.map(({ name }) => name)),
    requiresArguments: (name) => hasRequiredProperties(findSchema(name)),
    getParameterTypes: (name) => typesBySchema.getOrInsertComputed(findSchema(name), inferParameterTypes),
  };
}

function isLargeSchema(schema: unknown): boolean {
  return isUnparsedJson(schema) && schema.length > MAX_INLINE_JSON_LENGTH;
}

function hasRequiredProperties(schema: unknown): boolean {
  // A nested `required` matches too, which at worst reports a call with no arguments as malformed.
  if (isLargeSchema(schema)) return String(schema).includes(REQUIRED_KEYWORD_JSON);
  const plainSchema = (toPlainJson(schema) ?? {}) as Record<string, unknown>;
  if (Array.isArray(plainSchema.required) && plainSchema.required.length > 0) return true;
  const isComposed = ['$ref', 'allOf', 'anyOf', 'oneOf'].some((keyword) => plainSchema[keyword]);
  return isComposed && JSON.stringify(plainSchema).includes(REQUIRED_KEYWORD_JSON);
}
