import { RequestError } from '../../common/errors.ts';
import { type ChannelMemory, COMPLETE, MaskChannel, ROW_COUNT_MASK } from './mask-channel.ts';

/**
 * The grammar that constrains one prompt's choices, as plain data for `postMessage`. A compiled grammar cannot leave
 * the worker that compiled it, so each choice communicates with that worker through shared memory.
 */
export interface GrammarConstraint {
  /** One for each choice. */
  readonly channels: readonly ChannelMemory[];
  /** The grammar allows these only where the output is complete. */
  readonly stopTokenIds: readonly number[];
}

/**
 * The engine's handle on one choice's `GrammarMatcher`. It must outlive a preemption, and needs no disposal.
 *
 * Row 0 is the mask of the next token, and row `i` is the mask after `i` draft tokens. The rows end at the first draft
 * token that the grammar rejects. Bit `t & 31` of word `t >>> 5` allows token `t`.
 */
export interface GrammarMatcherClient {
  readonly maxDraftLength: number;
  /** By row. See `SamplingRequest.maskIds`. */
  readonly maskIds: Float64Array;
  /** Replaces the previous request. The draft tokens are `draftLength` of `tokens`, from `start` on. */
  requestMasks(tokens: Int32Array, start: number, draftLength: number): void;
  /** Call it after the last `requestMasks` of a step. It skips a worker in `wokenThreadIds`, and otherwise adds it. */
  wakeWorker(wokenThreadIds?: number[]): void;
  /**
   * Blocks for up to `timeoutMs`, and returns whether every requested row is ready or the channel is closed. Without a
   * request since the last token, it requests row 0.
   */
  waitForMasks(timeoutMs: number): boolean;
  /** Whether the latest `waitForMasks` found row 0, or the channel closed. */
  hasFirstMask(): boolean;
  /**
   * The rows that the latest `waitForMasks` found, in shared memory that the next request overwrites. Throws a
   * `RequestError`, which fails only this request, if there is none because the channel is closed.
   */
  getMasks(): readonly Uint32Array[];
  /** Call it once with each sampled token. */
  acceptToken(token: number): void;
  /** True once a stop token has been accepted. */
  isTerminated(): boolean;
}

/** Call it once for each choice. */
export function createMatcherClient(
  { channels, stopTokenIds }: GrammarConstraint,
  choiceIndex: number,
): GrammarMatcherClient {
  return new ChannelClient(new MaskChannel(channels[choiceIndex]!), stopTokenIds);
}

class ChannelClient implements GrammarMatcherClient {
  readonly maxDraftLength: number;
  readonly maskIds: Float64Array;
  private readonly channel: MaskChannel;
  private readonly firstRow: readonly Uint32Array[];
  private readonly stopTokenIds: readonly number[];
  /** The first `tokenCount` were sampled, and the requested draft tokens follow. */
  private readonly tokens: number[] = [];
  private tokenCount = 0;
  private draftLength = 0;
  /** The worker has the tokens before this index, unless the choice has migrated. */
  private windowStart = 0;
  private isRequested = true;
  private isComplete = false;
  private isClosed = false;
  private readyRowCount = 0;
  private hasTerminated = false;

  constructor(channel: MaskChannel, stopTokenIds: readonly number[]) {
    this.channel = channel;
    this.firstRow = channel.rows.slice(0, 1);
    this.maskIds = channel.maskIds;
    this.stopTokenIds = stopTokenIds;
    this.maxDraftLength = channel.rows.length - 1;
    // The first mask is ready before a request reaches the engine.
    this.pollResponse();
  }

  requestMasks(tokens: Int32Array, start: number, draftLength: number): void {
    // Row 0 does not depend on the draft tokens, so it stays ready.
    if (this.isRequested) this.pollResponse();
    this.readyRowCount = Math.min(1, this.readyRowCount);
    this.draftLength = Math.min(draftLength, this.maxDraftLength);
    this.isComplete = this.readyRowCount > this.draftLength;
    for (let index = 0; index < this.draftLength; index++)
      this.tokens[this.tokenCount + index] = tokens[start + index]!;
    if (!this.isRequested || this.draftLength > 0) this.writeRequest();
  }

  wakeWorker(wokenThreadIds?: number[]): void {
    if (!this.isComplete) this.channel.wakeWorker(wokenThreadIds);
  }

  waitForMasks(timeoutMs: number): boolean {
    if (!this.isRequested) {
      this.writeRequest();
      this.wakeWorker();
    }
    if (this.pollResponse()) return true;
    if (timeoutMs <= 0) return false;
    const { signals } = this.channel;
    const deadlineMs = performance.now() + timeoutMs;
    for (let remainingMs = timeoutMs; ; remainingMs = deadlineMs - performance.now()) {
      const responseCount = signals.getResponseCount();
      if (this.pollResponse()) return true;
      if (remainingMs <= 0) return false;
      signals.waitForResponse(this.channel.ownerThreadId, responseCount, remainingMs);
    }
  }

  hasFirstMask(): boolean {
    return this.readyRowCount > 0 || this.isClosed;
  }

  getMasks(): readonly Uint32Array[] {
    if (this.readyRowCount === 0) {
      const message = `The schema or grammar could not be enforced after ${this.tokenCount} tokens: it allows no next token, or its mask exceeded the time or work limit.`;
      throw new RequestError('invalid_request', message);
    }
    return this.readyRowCount === 1 ? this.firstRow : this.channel.rows.slice(0, this.readyRowCount);
  }

  acceptToken(token: number): void {
    if (this.isRequested) this.windowStart = this.tokenCount;
    this.hasTerminated = this.stopTokenIds.includes(token);
    this.tokens[this.tokenCount++] = token;
    this.isRequested = false;
    this.isComplete = false;
    this.draftLength = 0;
    this.readyRowCount = 0;
  }

  isTerminated(): boolean {
    return this.hasTerminated;
  }

  private writeRequest(): void {
    this.channel.writeRequest(this.tokens, this.tokenCount, this.draftLength, this.windowStart);
    this.isRequested = true;
  }

  private pollResponse(): boolean {
    if (this.isComplete) return true;
    const response = this.channel.readResponse(this.tokens);
    // The response may be to an earlier request with more draft tokens, or restart because the choice has migrated.
    const rowCount = Math.min(response & ROW_COUNT_MASK, this.draftLength + 1);
    this.readyRowCount = Math.max(this.readyRowCount, rowCount);
    this.isComplete = (response & COMPLETE) !== 0 || rowCount > this.draftLength;
    this.isClosed = !this.isComplete && this.channel.isClosed();
    return this.isComplete || this.isClosed;
  }
}
