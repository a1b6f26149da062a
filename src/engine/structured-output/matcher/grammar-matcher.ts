import { BudgetExceededError } from '../work-budget.ts';
import { advanceFrames, type Continuation, type Frame, InputBuffer, ParseStep, toByteString } from './frame.ts';
import type { MaskBuilder } from './mask-builder.ts';
import { createMask } from './token-trie.ts';

/** One choice's state in a grammar. */
export class GrammarMatcher {
  private readonly maskBuilder: MaskBuilder;
  private readonly tenant: string;
  private readonly input: InputBuffer;
  private frames: readonly Frame[];
  private position = 0;
  private hasTerminated = false;
  /** The latest mask, while it is still valid. */
  private mask: Int32Array | undefined;

  static start(maskBuilder: MaskBuilder, start: Continuation, tenant: string): GrammarMatcher {
    const step = new ParseStep(new InputBuffer(), 0);
    start(step);
    return new GrammarMatcher(maskBuilder, step.frames, step.input, tenant);
  }

  private constructor(maskBuilder: MaskBuilder, frames: readonly Frame[], input: InputBuffer, tenant: string) {
    this.maskBuilder = maskBuilder;
    this.frames = frames;
    this.input = input;
    this.tenant = tenant;
  }

  /** A copy for looking ahead. It shares the input buffer, and so is invalid once this matcher accepts more text. */
  fork(): GrammarMatcher {
    const fork = new GrammarMatcher(this.maskBuilder, this.frames, this.input, this.tenant);
    fork.position = this.position;
    fork.mask = this.mask;
    return fork;
  }

  /** Returns false, and changes nothing, if the grammar does not allow `text` next. */
  acceptText(text: string): boolean {
    return runWithinBudget(() => this.acceptBytes(toByteString(text))) ?? false;
  }

  acceptToken(token: number): boolean {
    if (!this.maskBuilder.stopTokenIds.includes(token)) {
      const bytes = this.maskBuilder.tokenTexts[token];
      return !!bytes && (runWithinBudget(() => this.acceptBytes(bytes)) ?? false);
    }
    this.hasTerminated = this.frames.some(({ canEnd }) => canEnd);
    return this.hasTerminated;
  }

  /** A bit for each token that may come next, or none if that exceeds a work budget. The caller must not change it. */
  computeMask(): Int32Array {
    if (this.mask) return this.mask;
    const { readCount } = this.input;
    const mask =
      runWithinBudget(() => this.maskBuilder.build(this.frames, this.input, this.position, this.tenant)) ??
      createMask(this.maskBuilder.tokenTexts.length);
    if (this.input.readCount === readCount) this.mask = mask;
    return mask;
  }

  isTerminated(): boolean {
    return this.hasTerminated;
  }

  private acceptBytes(bytes: string): boolean {
    let { frames } = this;
    for (let index = 0; index < bytes.length; index++) {
      frames = advanceFrames(frames, bytes.charCodeAt(index), this.input, this.position + index);
      if (frames.length === 0) return false;
    }
    const isUnchanged =
      frames.length === this.frames.length && frames.every((frame, index) => frame === this.frames[index]);
    if (!isUnchanged) this.mask = undefined;
    this.frames = frames;
    this.position += bytes.length;
    return true;
  }
}

/** Returns undefined if `action` exceeds a budget, which must fail one request and not the worker. */
function runWithinBudget<Result>(action: () => Result): Result | undefined {
  try {
    return action();
  } catch (error) {
    if (error instanceof BudgetExceededError) return undefined;
    throw error;
  }
}
