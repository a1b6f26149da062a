import { validateTokenIds } from '../../engine/validate-request.ts';

/** Validates client-supplied token ids, and returns them as an `Int32Array`. */
export function packTokenIds(ids: ArrayLike<unknown>, vocabularySize: number, field: string): Int32Array {
  validateTokenIds(ids, vocabularySize, field);
  // A small view is copied, since sending it to another thread would copy all of its buffer.
  if (ids instanceof Int32Array && 2 * ids.byteLength > ids.buffer.byteLength) return ids;
  return new Int32Array(ids as readonly number[]);
}
