import { readFileSync } from 'node:fs';
import { SetupError } from '../errors.ts';

export type JsonObject = Record<string, unknown>;

export function isJsonObject(value: unknown): value is JsonObject {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** Reads a file that holds one JSON object. With `optional`, a file that does not exist reads as `{}`. */
export function readJsonFile(path: string, { optional = false } = {}): JsonObject {
  let bytes: Uint8Array;
  try {
    bytes = readFileSync(path);
  } catch (error) {
    if (optional && (error as NodeJS.ErrnoException).code === 'ENOENT') return {};
    throw createFileReadError(path, error);
  }
  assertNotLfsPointer(path, bytes);
  return parseJsonObject(bytes, path);
}

/** `source` names the bytes in errors. */
export function parseJsonObject(bytes: Uint8Array, source: string): JsonObject {
  let text: string;
  try {
    text = new TextDecoder('utf-8', { fatal: true }).decode(bytes);
  } catch {
    throw new SetupError(`${source} is not UTF-8 text. Save it as UTF-8.`);
  }
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (error) {
    // The parser's message quotes the text, including its line breaks.
    throw new SetupError(`${source} is not valid JSON: ${(error as Error).message.replace(/[\s\p{Cc}]+/gu, ' ')}`);
  }
  if (!isJsonObject(value)) throw new SetupError(`${source} must hold a JSON object.`);
  return value;
}

/** Reads UTF-8 text and strips a byte order mark. Throws a `SetupError`. */
export function readTextFile(path: string): string {
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(readFileSync(path));
  } catch (error) {
    throw error instanceof TypeError
      ? new SetupError(`Cannot read ${path} as UTF-8 text.`)
      : createFileReadError(path, error);
  }
}

export function createFileReadError(path: string, cause: unknown): SetupError {
  const { code } = cause as NodeJS.ErrnoException;
  return new SetupError(code === 'ENOENT' ? `${path} is missing.` : `Cannot read ${path} (${code}).`, { cause });
}

export const LFS_POINTER_PREFIX = 'version https://git-lfs';

/** A clone made without Git LFS has short text files in place of the large ones. */
export function assertNotLfsPointer(path: string, firstBytes: Uint8Array): void {
  if (String.fromCharCode(...firstBytes.subarray(0, LFS_POINTER_PREFIX.length)) === LFS_POINTER_PREFIX) {
    throw new SetupError(`${path} is a Git LFS pointer, not the file itself. Run "git lfs pull" in its directory.`);
  }
}

/** Merges nested objects. Any other value in `overrides` replaces the one in `base`. */
export function mergeJsonObjects(base: JsonObject, overrides: JsonObject): JsonObject {
  const entries = Object.entries(overrides).map(([key, value]) => {
    const baseValue = Object.hasOwn(base, key) && base[key];
    return [key, isJsonObject(baseValue) && isJsonObject(value) ? mergeJsonObjects(baseValue, value) : value];
  });
  return { ...base, ...Object.fromEntries(entries) };
}
