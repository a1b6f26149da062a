import type { SamplingOptions } from '../../common/sampling-options.ts';

/** Tokens whose scaled logit is this far below the maximum are together too unlikely for a 32-bit random number. */
const MIN_SCALED_LOGIT = -36;

export function isTokenAllowed(mask: Uint32Array, token: number): boolean {
  return ((mask[token >>> 5]! >>> (token & 31)) & 1) === 1;
}

/** The tokens of a full logits row that pass the sampling filters, unordered, with their unnormalized probabilities. */
export class TokenDistribution {
  /** A buffer for callers that modify a row before they pass it to `loadTokens`. */
  readonly logits: Float32Array;
  private readonly ids: Int32Array;
  private readonly weights: Float64Array;
  private count = 0;

  constructor(vocabularySize: number) {
    this.logits = new Float32Array(vocabularySize);
    this.ids = new Int32Array(vocabularySize);
    this.weights = new Float64Array(vocabularySize);
  }

  /** Starts over with the tokens that `mask` allows. Returns the most likely, or undefined if all are -Infinity. */
  loadTokens(logits: Float32Array, mask?: Uint32Array): number | undefined {
    const { ids } = this;
    let count = 0;
    let maxToken = -1;
    let maxLogit = -Infinity;
    // A grammar often allows few tokens, so only the set bits are visited.
    for (let firstToken = 0; firstToken < logits.length; firstToken += 32) {
      for (let bits = mask ? mask[firstToken >>> 5]! | 0 : -1; bits !== 0; bits &= bits - 1) {
        const token = firstToken + 31 - Math.clz32(bits & -bits);
        if (token >= logits.length) break;
        ids[count++] = token;
        if (logits[token]! > maxLogit) {
          maxToken = token;
          maxLogit = logits[token]!;
        }
      }
    }
    this.count = count;
    return maxToken < 0 ? undefined : maxToken;
  }

  /** Applies temperature, top-k, top-p and min-p, in that order. `maxToken` is the result of `loadTokens`. */
  applyFilters(logits: Float32Array, maxToken: number, { temperature, topK, topP, minP }: SamplingOptions): void {
    const { ids, weights, count: loadedCount } = this;
    const maxLogit = logits[maxToken]!;
    let count = 0;
    for (let index = 0; index < loadedCount; index++) {
      const token = ids[index]!;
      const scaledLogit = token === maxToken ? 0 : (logits[token]! - maxLogit) / temperature;
      if (!(scaledLogit > MIN_SCALED_LOGIT)) continue;
      ids[count] = token;
      weights[count++] = Math.exp(scaledLogit);
    }
    this.count = count;
    if (topK > 0 && topK < count) this.selectTop(topK, 'count');
    if (topP < 1) this.selectTop(topP * this.sumWeights(), 'weight');
    if (minP > 0) this.count = this.partition(0, this.count, minP, Infinity);
  }

  sumWeights(): number {
    return this.sumWeightRange(0, this.count);
  }

  /**
   * The inverse CDF over the tokens that are not `excluded`. Undefined if `targetWeight` exceeds their total weight.
   */
  findToken(targetWeight: number, excluded?: ReadonlySet<number>): number | undefined {
    let sum = 0;
    for (let index = 0; index < this.count; index++) {
      if (excluded?.has(this.ids[index]!)) continue;
      sum += this.weights[index]!;
      if (targetWeight < sum) return this.ids[index];
    }
    return undefined;
  }

  /**
   * Retains the smallest set of most likely tokens whose count or weight reaches `target`. Quickselect: linear time.
   */
  private selectTop(target: number, measure: 'count' | 'weight'): void {
    let low = 0;
    let high = this.count;
    let remaining = target;
    while (high - low > 1) {
      this.swap((low + high) >>> 1, high - 1);
      const splitIndex = this.partition(low, high - 1, this.weights[high - 1]!, this.ids[high - 1]!);
      this.swap(splitIndex, high - 1);
      // The pivot goes to the more likely side unless that would leave the other side empty.
      const middle = Math.min(splitIndex + 1, high - 1);
      const upperTotal = measure === 'count' ? middle - low : this.sumWeightRange(low, middle);
      if (upperTotal >= remaining) {
        high = middle;
      } else {
        remaining -= upperTotal;
        low = middle;
      }
    }
    this.count = high;
  }

  /**
   * Moves the entries that rank before (`weight`, `id`) to the start of `[low, high)`, and returns the index after
   * them.
   */
  private partition(low: number, high: number, weight: number, id: number): number {
    const { ids, weights } = this;
    let splitIndex = low;
    for (let index = low; index < high; index++) {
      if (weights[index]! > weight || (weights[index] === weight && ids[index]! < id)) this.swap(index, splitIndex++);
    }
    return splitIndex;
  }

  private sumWeightRange(low: number, high: number): number {
    let sum = 0;
    for (let index = low; index < high; index++) sum += this.weights[index]!;
    return sum;
  }

  private swap(first: number, second: number): void {
    const { ids, weights } = this;
    const id = ids[first]!;
    const weight = weights[first]!;
    ids[first] = ids[second]!;
    weights[first] = weights[second]!;
    ids[second] = id;
    weights[second] = weight;
  }
}
