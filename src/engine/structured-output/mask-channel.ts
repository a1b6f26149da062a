import { threadId } from 'node:worker_threads';
import { copySharedWords } from '../../common/copy-shared.ts';
import { MaskSignals } from './mask-signals.ts';

/** The masks of one request: one for the next token, and one after each draft token. */
export const MAX_MASK_ROWS = 16;
const WINDOW_TOKENS = 256;

// The header has an id for each row, and then these words. The engine writes a request under a seqlock, so that it never waits for a worker.
/** Odd while the engine writes. Request 0 is implicit, and is for the first mask. */
const VERSION = 0;
const TOKEN_COUNT = 1;
const WINDOW_START = 2;
const DRAFT_LENGTH = 3;
/** `version << VERSION_SHIFT | status | rowCount`. */
const RESPONSE = 4;
const REPLAY_START = 5;
/** The id of the thread that is writing a response, or 0. Two workers may serve a choice while it migrates. */
const LOCK = 6;
/** The id of the thread that should serve the choice. */
const OWNER = 7;
const IS_CLOSED = 8;
/** Sampled tokens from `WINDOW_START` on, then the draft tokens. */
const TOKENS = 9;
const ID_BYTES = 8 * MAX_MASK_ROWS;
export const HEADER_BYTES = ID_BYTES + 4 * (TOKENS + WINDOW_TOKENS + MAX_MASK_ROWS);

export const ROW_COUNT_MASK = 0x1f;
/** A status: no more rows will follow. */
export const COMPLETE = 0x20;
/** A status: the worker needs the tokens from `REPLAY_START` on, because the choice has migrated to it. */
const REPLAY = 0x40;
const VERSION_SHIFT = 7;
const MAX_VERSION = 0xff_fffe;

/** The shared memory of one `MaskChannel`. */
export interface ChannelMemory {
  readonly header: SharedArrayBuffer;
  readonly signals: SharedArrayBuffer;
  /** `rowCount` masks of equal length. */
  readonly masks: Uint32Array;
  readonly rowCount: number;
}

export interface MaskRequest {
  /** The sampled tokens that the worker has not seen. */
  readonly tokens: readonly number[];
  /** Undefined if more sampled tokens follow `tokens`, which the worker must request. */
  readonly draftTokens: readonly number[] | undefined;
}

/** A shared-memory channel for one choice: the engine writes tokens, and a grammar worker writes the masks after them. */
export class MaskChannel {
  readonly signals: MaskSignals;
  readonly rows: readonly Uint32Array[];
  /** See `SamplingRequest.maskIds`. */
  readonly maskIds: Float64Array;
  private readonly header: Int32Array;
  /** The engine's latest request. */
  private version = 0;

  constructor({ header, signals, masks, rowCount }: ChannelMemory) {
    const wordCount = masks.length / rowCount;
    this.maskIds = new Float64Array(header, 0, MAX_MASK_ROWS);
    this.header = new Int32Array(header, ID_BYTES);
    this.signals = new MaskSignals(signals);
    this.rows = Array.from({ length: rowCount }, (_, row) => masks.subarray(row * wordCount, (row + 1) * wordCount));
  }

  /** How many tokens the engine had sampled at its latest request. */
  get tokenCount(): number {
    return Atomics.load(this.header, TOKEN_COUNT);
  }

  get ownerThreadId(): number {
    return Atomics.load(this.header, OWNER);
  }

  isClosed(): boolean {
    return Atomics.load(this.header, IS_CLOSED) === 1;
  }

  close(): void {
    Atomics.store(this.header, IS_CLOSED, 1);
    this.signals.wakeEngine();
  }

  // The pool's side.

  setOwner(ownerThreadId: number): void {
    Atomics.store(this.header, OWNER, ownerThreadId);
    // The engine may be waiting for the previous owner.
    this.signals.wakeEngine();
  }

  /** Gives up the rows of a closed channel for reuse. Returns false if a worker is still writing one. */
  releaseRows(): boolean {
    if (Atomics.load(this.header, LOCK) !== 0) return false;
    this.maskIds.fill(Number.NaN);
    return true;
  }

  /** Recovers the channel if a thread was terminated while it held the lock. */
  breakLock(terminatedThreadId: number): void {
    Atomics.compareExchange(this.header, LOCK, terminatedThreadId, 0);
  }

  // The engine's side. `tokens` has the `tokenCount` sampled tokens, then `draftLength` draft tokens.

  /** Replaces any earlier request. The worker is expected to have the tokens before `windowStart`. */
  writeRequest(tokens: readonly number[], tokenCount: number, draftLength: number, windowStart: number): void {
    const { header } = this;
    const end = getWindowEnd(tokenCount, draftLength, windowStart);
    // Unlike a store, an exchange also orders the plain stores after it.
    Atomics.exchange(header, VERSION, this.version + 1);
    header[TOKEN_COUNT] = tokenCount;
    header[WINDOW_START] = windowStart;
    header[DRAFT_LENGTH] = draftLength;
    for (let index = windowStart; index < end; index++) header[TOKENS + index - windowStart] = tokens[index]!;
    this.version = (this.version % MAX_VERSION) + 2;
    Atomics.store(header, VERSION, this.version);
  }

  wakeWorker(wokenThreadIds?: number[]): void {
    const { ownerThreadId } = this;
    if (wokenThreadIds?.includes(ownerThreadId)) return;
    wokenThreadIds?.push(ownerThreadId);
    this.signals.wakeWorker(ownerThreadId);
  }

  /** The number of ready rows of the latest request, plus `COMPLETE` if it is final. Serves the worker's replays. */
  readResponse(tokens: readonly number[]): number {
    const { header } = this;
    const response = Atomics.load(header, RESPONSE);
    if (response >>> VERSION_SHIFT !== this.version) return 0;
    if (!(response & REPLAY)) return response & (COMPLETE | ROW_COUNT_MASK);
    this.writeRequest(tokens, header[TOKEN_COUNT]!, header[DRAFT_LENGTH]!, Atomics.load(header, REPLAY_START));
    this.wakeWorker();
    return 0;
  }

  // The worker's side.

  /** The version of the request that this thread must serve, if any. */
  getPendingVersion(): number | undefined {
    const { header } = this;
    const version = Atomics.load(header, VERSION);
    const response = Atomics.load(header, RESPONSE);
    if (version & 1 || (response >>> VERSION_SHIFT === version && response & (COMPLETE | REPLAY))) return undefined;
    return this.ownerThreadId === threadId && !this.isClosed() ? version : undefined;
  }

  /** For a worker that has the first `knownTokenCount` tokens. Undefined if the engine has replaced the request. */
  readRequest(version: number, knownTokenCount: number): MaskRequest | undefined {
    const { header, tokenCount } = this;
    const windowStart = Atomics.load(header, WINDOW_START);
    const end = getWindowEnd(tokenCount, Atomics.load(header, DRAFT_LENGTH), windowStart);
    const tokens: number[] = [];
    const draftTokens: number[] = [];
    for (let index = knownTokenCount; index >= windowStart && index < end; index++) {
      (index < tokenCount ? tokens : draftTokens).push(Atomics.load(header, TOKENS + index - windowStart));
    }
    if (Atomics.load(header, VERSION) !== version) return undefined;
    return { tokens, draftTokens: knownTokenCount + tokens.length === tokenCount ? draftTokens : undefined };
  }

  /** Publishes `row`, after all earlier rows. Returns false if the request is no longer pending. */
  sendMask(version: number, row: number, mask: Int32Array, maskId: number, isLast: boolean): boolean {
    return this.respond(version, (isLast ? COMPLETE : 0) | (row + 1), () => {
      if (this.maskIds[row] === maskId) return;
      copySharedWords(mask, this.rows[row]!);
      this.maskIds[row] = maskId;
    });
  }

  /** Ends the response after `rowCount` published rows. */
  sendEnd(version: number, rowCount: number): void {
    this.respond(version, COMPLETE | rowCount);
  }

  requestReplay(version: number, start: number): void {
    this.respond(version, REPLAY, () => Atomics.store(this.header, REPLAY_START, start));
  }

  private respond(version: number, response: number, write?: () => void): boolean {
    const { header } = this;
    // The lock is held for one copy, or until the pool has terminated its holder.
    while (Atomics.compareExchange(header, LOCK, 0, threadId) !== 0) {
      if (this.isClosed()) return false;
      Atomics.wait(header, IS_CLOSED, 0, 1);
    }
    const isPending = this.getPendingVersion() === version;
    if (isPending) {
      write?.();
      Atomics.store(header, RESPONSE, (version << VERSION_SHIFT) | response);
    }
    Atomics.store(header, LOCK, 0);
    return isPending;
  }
}

/** The draft tokens are sent only with the last sampled token. */
function getWindowEnd(tokenCount: number, draftLength: number, windowStart: number): number {
  return tokenCount - windowStart > WINDOW_TOKENS ? windowStart + WINDOW_TOKENS : tokenCount + draftLength;
}
