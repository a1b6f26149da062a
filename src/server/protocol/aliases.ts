import type { JsonFormat } from '../../generation/input/conversation.ts';
import { createFieldError } from '../http/api-error.ts';

/** Returns the value of a setting that has several names. Throws if two entries are set to different values. */
export function resolveAliases<Value>(valuesByField: Record<string, Value | null | undefined>): Value | undefined {
  const [first, ...others] = Object.entries(valuesByField).filter(([, value]) => value !== undefined && value !== null);
  const conflict = others.find(([, value]) => value !== first![1]);
  if (conflict) throw createFieldError(conflict[0], `conflicts with '${first![0]}'. Send only one of them`);
  return first?.[1] ?? undefined;
}

/** Returns the format that has a schema, or else the first. Throws if two have a schema. */
export function resolveFormats(formats: readonly JsonFormat[]): JsonFormat | undefined {
  const [first, second] = formats.filter(({ schema }) => schema);
  if (second) throw createFieldError(second.field, `conflicts with '${first!.field}'. Send only one schema`);
  return first ?? formats[0];
}
