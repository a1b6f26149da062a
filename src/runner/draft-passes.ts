// The host's part of drafting with an MTP head. See graph/mtp-graph.ts.
import { MAX_MODEL_DRAFT_LENGTH } from './mtp-head.ts';
import type { ScheduledSequence } from './runner.ts';
import type { StepLimits, StepTensors } from './step-tensors.ts';

/** In `tokenIndices`, a padding row. */
const NO_TOKEN_INDEX = -1;

/** One sequence's row in one draft pass. */
export interface DraftRow extends ScheduledSequence {
  /** The index of its input among the step's packed tokens. Its draft token goes to the next index. */
  readonly tokenIndex: number;
}

const PLACEHOLDER_TOKENS = new Int32Array(1);

/** A draft pass has one token for each sequence, and a sequence with a draft has at least two logits rows in its step. */
export function getDraftPassLimits(limits: StepLimits): StepLimits {
  const rowCount = Math.min(limits.maxBatchSequences, Math.ceil(limits.maxLogitsRows / 2));
  return { ...limits, maxBatchTokens: rowCount, maxBatchSequences: rowCount, maxLogitsRows: rowCount };
}

/** The draft passes of one step. */
export class DraftPlan {
  /** Pass `i` has a row for each sequence whose draft is longer than `i`, in batch order. */
  readonly passes: DraftRow[][] = [];
  /** The indices of the draft tokens among the step's packed tokens, in the order of `Runner.readDraftTokens`. */
  private readonly draftIndices: number[] = [];
  /** By the index of a draft token, its row in the pass that computes it. */
  private readonly rowsByTokenIndex = new Map<number, number>();

  /** `batch` is `sequences` in packed order, with any padding. */
  constructor(sequences: readonly ScheduledSequence[], batch: readonly ScheduledSequence[]) {
    const firstTokenIndices = new Map<ScheduledSequence, number>();
    let tokenCount = 0;
    for (const sequence of batch) {
      if (sequence.modelDraftLength) firstTokenIndices.set(sequence, tokenCount);
      tokenCount += sequence.tokens.length;
    }
    for (const [sequence, firstTokenIndex] of firstTokenIndices) this.addRows(sequence, firstTokenIndex);
    for (const sequence of sequences) {
      for (let offset = 1; offset <= (sequence.modelDraftLength ?? 0); offset++)
        this.draftIndices.push(firstTokenIndices.get(sequence)! + offset);
    }
  }

  /**
   * Completes a pass's inputs, which `StepTensors.fill` has begun. `batch` is the pass in packed order, with any padding.
   * Passes must be filled in order.
   */
  fill(batch: readonly ScheduledSequence[], { previousRows, tokenIndices }: StepTensors['arrays']): void {
    for (const [row, sequence] of batch.entries()) {
      const { tokenIndex = NO_TOKEN_INDEX } = sequence as Partial<DraftRow>;
      tokenIndices[row] = tokenIndex;
      if (tokenIndex === NO_TOKEN_INDEX) continue;
      if (this.rowsByTokenIndex.has(tokenIndex)) previousRows![row] = this.rowsByTokenIndex.get(tokenIndex)!;
      this.rowsByTokenIndex.set(tokenIndex + 1, row);
    }
  }

  /** Selects the drafts from the step's packed tokens, once the passes have run. */
  selectDraftTokens(stepTokens: Int32Array): Int32Array {
    return Int32Array.from(this.draftIndices, (index) => stepTokens[index]!);
  }

  private addRows(sequence: ScheduledSequence, firstTokenIndex: number): void {
    const { tokens, modelDraftLength = 0, position, pages, recurrent, logitsRowCount } = sequence;
    if (modelDraftLength > MAX_MODEL_DRAFT_LENGTH || modelDraftLength !== tokens.length - 1) {
      const expected = `${tokens.length - 1} and at most ${MAX_MODEL_DRAFT_LENGTH}`;
      throw new RangeError(`modelDraftLength is ${modelDraftLength} for ${tokens.length} tokens, expected ${expected}`);
    }
    if (logitsRowCount !== tokens.length)
      throw new RangeError(`logitsRowCount is ${logitsRowCount} for a draft's ${tokens.length} tokens, expected all`);
    for (let depth = 0; depth < modelDraftLength; depth++) {
      this.passes[depth] ??= [];
      this.passes[depth]!.push({
        tokens: PLACEHOLDER_TOKENS,
        tokenIndex: firstTokenIndex + depth,
        position: position + depth,
        pages,
        recurrent: depth === 0 ? { initialPages: recurrent!.initialPages, outputs: [] } : undefined,
        logitsRowCount: 0,
        temperature: 1,
      });
    }
  }
}
