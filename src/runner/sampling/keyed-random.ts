const GOLDEN_RATIO_INCREMENT = 0x9e3779b9 | 0;

/** The key of one choice's random stream. */
export function createStreamKey(seed: number, choice: number): number {
  const seedKey = hashInt32(hashInt32((seed | 0) + GOLDEN_RATIO_INCREMENT) ^ Math.floor(seed / 2 ** 32));
  return hashInt32(seedKey + Math.imul(choice + 1, GOLDEN_RATIO_INCREMENT));
}

/** A counter-based random number in [0, 1). It has no state, so batching, preemption and drafts cannot change it. */
export function getKeyedUniform(key: number, position: number, attempt: 0 | 1): number {
  const counterHash = hashInt32(2 * position + attempt + GOLDEN_RATIO_INCREMENT);
  return (hashInt32(hashInt32(key ^ counterHash) + key) >>> 0) / 2 ** 32;
}

/** A bijection on 32 bits with full avalanche. */
function hashInt32(value: number): number {
  let bits = Math.imul(value ^ (value >>> 16), 0x7feb352d);
  bits = Math.imul(bits ^ (bits >>> 15), 0x846ca68b);
  return bits ^ (bits >>> 16);
}
