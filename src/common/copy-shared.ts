/**
 * `target.set(source, index)` for arrays in shared memory, where `set` copies byte by byte unless both
 * addresses are multiples of 8, and takes six times as long.
 */
export function copySharedWords(source: Int32Array | Uint32Array, target: Int32Array | Uint32Array, index = 0): void {
  const targetBytes = new Uint8Array(target.buffer, target.byteOffset + 4 * index, source.byteLength);
  Buffer.from(source.buffer, source.byteOffset, source.byteLength).copy(targetBytes);
}
