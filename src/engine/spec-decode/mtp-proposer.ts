import type { Sequence } from '../sequence.ts';
import { DraftProposal, LEARNING_RATE, MAX_ACCEPTANCE_RATE, MAX_DRAFT_TOKENS } from './draft-proposal.ts';

const PRIOR_ACCEPTANCE_RATE = 0.75;
/** The head predicts only when it drafts, so an unused estimate returns to the prior at this rate per step. */
const RECOVERY_RATE = 0.02;

interface AcceptanceEstimate {
  rate: number;
  /** The last draft, which is unverified if `draftLength` is above 0. */
  draftStart: number;
  draftLength: number;
}

/** Estimates how many tokens of the runner's multi-token prediction (MTP) head a sequence will accept. */
export class MtpProposer {
  private readonly maxDraftLength: number;
  private readonly proposal = new DraftProposal(true);
  private readonly estimates = new WeakMap<Sequence, AcceptanceEstimate>();

  constructor(maxDraftLength: number) {
    this.maxDraftLength = Math.min(maxDraftLength, MAX_DRAFT_TOKENS);
  }

  propose(sequence: Sequence, minProbability: number): DraftProposal {
    const estimate = this.estimates.getOrInsertComputed(sequence, createEstimate);
    updateRate(estimate, sequence.length);
    const rate = Math.min(estimate.rate, MAX_ACCEPTANCE_RATE);
    const { proposal } = this;
    proposal.length = 0;
    for (let probability = rate; probability >= minProbability; probability *= rate) {
      proposal.probabilities[proposal.length++] = probability;
      if (proposal.length === this.maxDraftLength) break;
    }
    return proposal;
  }

  /** To be called with the part of a proposal that was scheduled. */
  recordDraft(sequence: Sequence, draftStart: number, draftLength: number): void {
    Object.assign(this.estimates.get(sequence)!, { draftStart, draftLength });
  }
}

function createEstimate(): AcceptanceEstimate {
  return { rate: PRIOR_ACCEPTANCE_RATE, draftStart: 0, draftLength: 0 };
}

/** A verified step appends its accepted draft tokens and one more, so `length` shows how many it accepted. */
function updateRate(estimate: AcceptanceEstimate, length: number): void {
  const { draftStart, draftLength } = estimate;
  const acceptedCount = length - draftStart - 1;
  if (draftLength === 0) estimate.rate += RECOVERY_RATE * (PRIOR_ACCEPTANCE_RATE - estimate.rate);
  for (let index = 0; index < Math.min(draftLength, acceptedCount + 1); index++) {
    estimate.rate += LEARNING_RATE * (Number(index < acceptedCount) - estimate.rate);
  }
  estimate.draftLength = 0;
}
