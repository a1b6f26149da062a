export const MAX_DRAFT_TOKENS = 15;
/** Caps the estimated acceptance rates, which also disables drafting in the largest batches. */
export const MAX_ACCEPTANCE_RATE = 0.95;
/** The weight of one verified token in an acceptance rate's moving average. */
export const LEARNING_RATE = 0.12;

/**
 * The draft tokens that a proposer offers for one sequence, valid until its next proposal. `OutputProcessor` verifies
 * draft tokens, so they never change the output.
 */
export class DraftProposal {
  /** For each of the first `length` tokens, the probability that it and all before it are accepted. */
  readonly probabilities = new Float64Array(MAX_DRAFT_TOKENS);
  length = 0;
  /** True if the runner's MTP head produces the tokens. */
  readonly isFromModel: boolean;

  constructor(isFromModel: boolean) {
    this.isFromModel = isFromModel;
  }

  get expectedTokens(): number {
    let sum = 0;
    for (let index = 0; index < this.length; index++) sum += this.probabilities[index]!;
    return sum;
  }
}
