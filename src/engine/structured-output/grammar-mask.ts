import { RequestError } from '../../common/errors.ts';
import type { GrammarMatcherClient } from './grammar-constraint.ts';

/** How long a step may wait for masks if no other request is open. It bounds the delay for a new request. */
export const MASK_WAIT_MS = 10;
/** How long a step sleeps if every running sequence is blocked, before commands and masks are checked again. */
export const MASK_POLL_MS = 1;
/** A choice may draft one more token after this many steps whose masks were all on time. */
const STEPS_PER_DRAFT_TOKEN = 8;

/** The token masks of one choice's grammar. Errors in the grammar are thrown as `RequestError`. */
export class GrammarMask {
  /** True from the step whose deadline the next token's mask missed until that token is sampled. */
  isLate = false;
  private readonly matcher: GrammarMatcherClient;
  /** Halved when a mask misses its step, because draft rows then take the workers' time from rows that are needed. */
  private draftLimit: number;

  constructor(matcher: GrammarMatcherClient) {
    this.matcher = matcher;
    this.draftLimit = matcher.maxDraftLength;
  }

  get isTerminated(): boolean {
    return this.matcher.isTerminated();
  }

  get maxDraftLength(): number {
    return Math.floor(this.draftLimit);
  }

  /** The ids of the rows of `readMasks`. */
  get maskIds(): Float64Array {
    return this.matcher.maskIds;
  }

  /** Requests the masks of the token at `position`, and of the one after each draft token in `tokens` from there on. */
  request(tokens: Int32Array, position: number, draftLength: number): void {
    this.matcher.requestMasks(tokens, position, draftLength);
  }

  /** See `GrammarMatcherClient.wakeWorker`. */
  wakeWorker(wokenThreadIds: number[]): void {
    this.matcher.wakeWorker(wokenThreadIds);
  }

  /** Returns whether all requested masks are ready within `timeoutMs`. */
  waitForAllRows(timeoutMs: number): boolean {
    return this.matcher.waitForMasks(timeoutMs);
  }

  /** Whether the scheduler must skip the sequence. A mask that is pending but not late overlaps the forward pass. */
  isBlocked(): boolean {
    return this.isLate && !this.pollReady();
  }

  /** Returns whether the next token's mask is ready. If not, it is late. */
  pollReady(): boolean {
    const { matcher, draftLimit } = this;
    const isComplete = matcher.waitForMasks(0);
    const isReady = isComplete || matcher.hasFirstMask();
    if (!this.isLate) {
      this.draftLimit = isComplete
        ? Math.min(draftLimit + 1 / STEPS_PER_DRAFT_TOKEN, matcher.maxDraftLength)
        : draftLimit / 2;
    }
    this.isLate ||= !isReady;
    return isReady;
  }

  /** The masks that the latest wait or poll found: the next token's, and one for each draft token that can be verified. */
  readMasks(): readonly Uint32Array[] {
    try {
      return this.matcher.getMasks();
    } catch (error) {
      if (error instanceof RequestError) throw error;
      throw new RequestError('engine_failed', `The grammar failed: ${error instanceof Error ? error.message : error}`);
    }
  }

  advance(token: number): void {
    this.isLate = false;
    this.matcher.acceptToken(token);
  }
}
