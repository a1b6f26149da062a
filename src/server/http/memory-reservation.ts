import { ApiError } from './api-error.ts';

/** The rest of a budget is headroom for the responses of admitted requests. */
const MAX_INPUT_FRACTION = 7 / 8;
/** Rejecting a response of this size would save nothing, because the error response is about as large. */
const UNCHECKED_RESPONSE_BYTES = 4096;

export interface MemoryBudget {
  readonly limitBytes: number;
  usedBytes: number;
}

/** One request's charges against a budget. All are refunded when the last reference is released. */
export class MemoryReservation {
  private readonly budget: MemoryBudget;
  private refCount = 1;
  private inputBytes = 0;
  private responseBytes = 0;

  constructor(budget: MemoryBudget) {
    this.budget = budget;
  }

  get isReleased(): boolean {
    return this.refCount === 0;
  }

  /** Charges for a request body or data derived from it. Throws if `byteCount` exceeds the remaining budget. */
  chargeInput(byteCount: number): void {
    if (this.isReleased) return;
    this.assertCapacity(byteCount, Math.floor(this.budget.limitBytes * MAX_INPUT_FRACTION));
    this.inputBytes += byteCount;
    this.budget.usedBytes += byteCount;
  }

  /** Charges for an incomplete or unread response. Throws if `byteCount` exceeds the remaining budget. */
  chargeResponse(byteCount: number): void {
    if (this.isReleased) return;
    if (this.responseBytes + byteCount > UNCHECKED_RESPONSE_BYTES)
      this.assertCapacity(byteCount, this.budget.limitBytes);
    this.responseBytes += byteCount;
    this.budget.usedBytes += byteCount;
  }

  releaseResponseBytes(byteCount: number): void {
    if (this.isReleased) return;
    this.responseBytes -= byteCount;
    this.budget.usedBytes -= byteCount;
  }

  /** Adds a reference, for work that may continue after the connection has closed. */
  retain(): Disposable {
    if (!this.isReleased) this.refCount++;
    return { [Symbol.dispose]: () => this.release() };
  }

  release(): void {
    if (!this.isReleased && --this.refCount === 0) this.budget.usedBytes -= this.inputBytes + this.responseBytes;
  }

  private assertCapacity(byteCount: number, limitBytes: number): void {
    if (this.budget.usedBytes + byteCount <= limitBytes) return;
    const limitMessage = `A tenant's in-flight requests may use at most ${this.budget.limitBytes} bytes`;
    // After a 429, clients would retry a request that can never fit.
    if (this.inputBytes + this.responseBytes + byteCount > limitBytes) {
      const advice = "Request fewer choices, tokens or logprobs, or omit 'echo'.";
      throw new ApiError('invalid_request', `${limitMessage}, and this request alone needs more. ${advice}`);
    }
    throw new ApiError(
      'queue_full',
      `${limitMessage}. Retry after some have finished and their responses have been read.`,
    );
  }
}
