/** The learned policy tracks prompts as a sequence of hashes, one per block of a quarter of a page. */
export const HASH_BLOCKS_PER_PAGE = 4;

/**
 * Hashes each block of the first `length` tokens, including a partial last block. A weak hash suffices: hashes are
 * compared only within a scope, and a collision can only cause a wrong estimate.
 */
export function hashBlocks(tokens: Int32Array, length: number, hashBlockSize: number): Int32Array {
  const blockHashes = new Int32Array(Math.ceil(length / hashBlockSize));
  for (let blockIndex = 0, position = 0; blockIndex < blockHashes.length; blockIndex++) {
    let hash = 1;
    const end = Math.min(length, position + hashBlockSize);
    // Two tokens per iteration halve the chain of dependent multiplications.
    for (; position + 1 < end; position += 2) {
      hash = Math.imul(hash ^ tokens[position]!, 0x9e3779b1) + Math.imul(tokens[position + 1]!, 0x85ebca6b);
      hash ^= hash >>> 15;
    }
    if (position < end) hash = Math.imul(hash ^ tokens[position++]!, 0xc2b2ae35);
    blockHashes[blockIndex] = hash;
  }
  return blockHashes;
}
