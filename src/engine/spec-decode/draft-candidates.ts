import { type DraftProposal, MAX_DRAFT_TOKENS } from './draft-proposal.ts';

/** Probabilities closer than the inverse of this may rank in either order. */
const BUCKET_COUNT = 256;

/** The proposed draft tokens of one step. There can be thousands, so each field is an array that every step reuses. */
export class DraftCandidates {
  /** The index of each token's entry in the batch. */
  readonly entryIndices: Int32Array;
  readonly probabilities: Float64Array;
  /** What each token adds to the expected tokens per step, if a rejection wastes the next step's draft too. */
  readonly overlappedGains: Float64Array;
  /** By entry index, 1 if the runner's MTP head produces the tokens. */
  readonly modelFlags: Uint8Array;
  count = 0;
  private readonly ranking: Int32Array;
  private readonly bucketOffsets = new Int32Array(BUCKET_COUNT + 1);

  constructor(maxEntryCount: number) {
    const capacity = maxEntryCount * MAX_DRAFT_TOKENS;
    this.entryIndices = new Int32Array(capacity);
    this.probabilities = new Float64Array(capacity);
    this.overlappedGains = new Float64Array(capacity);
    this.modelFlags = new Uint8Array(maxEntryCount);
    this.ranking = new Int32Array(capacity);
  }

  clear(): void {
    this.count = 0;
  }

  /** Adds up to `maxLength` tokens of `proposal`. */
  addProposal(entryIndex: number, proposal: DraftProposal, maxLength: number): void {
    this.modelFlags[entryIndex] = Number(proposal.isFromModel);
    let expectedTokens = 0;
    let previousOverlappedTokens = 0;
    for (let index = 0; index < Math.min(proposal.length, maxLength); index++) {
      const probability = proposal.probabilities[index]!;
      expectedTokens += probability;
      const overlappedTokens = expectedTokens / (2 - probability);
      this.entryIndices[this.count] = entryIndex;
      this.probabilities[this.count] = probability;
      this.overlappedGains[this.count++] = overlappedTokens - previousOverlappedTokens;
      previousOverlappedTokens = overlappedTokens;
    }
  }

  /** The indices of the `maxCount` likeliest tokens, by a counting sort, which keeps each entry's tokens in order. */
  rankTokens(maxCount: number): Int32Array {
    const { count, probabilities, ranking } = this;
    const offsets = this.bucketOffsets.fill(0);
    for (let index = 0; index < count; index++) offsets[getBucket(probabilities[index]!) + 1]!++;
    for (let bucket = 1; bucket < BUCKET_COUNT; bucket++) offsets[bucket]! += offsets[bucket - 1]!;
    for (let index = 0; index < count; index++) ranking[offsets[getBucket(probabilities[index]!)]!++] = index;
    return ranking.subarray(0, Math.min(count, maxCount));
  }
}

function getBucket(probability: number): number {
  return ((1 - probability) * (BUCKET_COUNT - 1)) | 0;
}
