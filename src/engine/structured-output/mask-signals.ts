const RESPONSE_COUNT = 0;
/** The id of the thread whose response the engine last waited for. */
const AWAITED_THREAD = 1;
const FIRST_WORKER_WORD = 2;
/** Workers whose thread ids are congruent modulo this share a word, which only causes spurious wake-ups. */
const WORKER_WORD_COUNT = 255;
/** The low bit of a worker's word. The other bits count wake-ups. */
const MAY_BE_SLEEPING = 1;

/** Wake-ups between the engine and the workers of one `GrammarPool`. One wake-up serves any number of channels. */
export class MaskSignals {
  readonly memory: SharedArrayBuffer;
  private readonly words: Int32Array;

  constructor(memory = new SharedArrayBuffer(4 * (FIRST_WORKER_WORD + WORKER_WORD_COUNT))) {
    this.memory = memory;
    this.words = new Int32Array(memory);
  }

  /** Costs one load if the worker has already been woken. */
  wakeWorker(threadId: number): void {
    const index = getWorkerIndex(threadId);
    const word = Atomics.load(this.words, index);
    if (word & MAY_BE_SLEEPING && Atomics.compareExchange(this.words, index, word, word + 1) === word) {
      Atomics.notify(this.words, index);
    }
  }

  /** A worker calls this before it checks its channels, and passes the result to `waitForWakeUp`. */
  prepareWait(threadId: number): number {
    return Atomics.or(this.words, getWorkerIndex(threadId), MAY_BE_SLEEPING) | MAY_BE_SLEEPING;
  }

  /** Undefined if `wakeWorker` has been called since the `prepareWait` that returned `word`. */
  waitForWakeUp(threadId: number, word: number): Promise<unknown> | undefined {
    const result = Atomics.waitAsync(this.words, getWorkerIndex(threadId), word);
    return result.async ? result.value : undefined;
  }

  /** The engine reads this before it checks a channel, and passes it to `waitForResponse`. */
  getResponseCount(): number {
    return Atomics.load(this.words, RESPONSE_COUNT);
  }

  waitForResponse(threadId: number, responseCount: number, timeoutMs: number): void {
    Atomics.store(this.words, AWAITED_THREAD, threadId);
    Atomics.wait(this.words, RESPONSE_COUNT, responseCount, timeoutMs);
  }

  /** With the `threadId` of a worker that has responded, an engine that waits for another worker keeps sleeping. */
  wakeEngine(threadId?: number): void {
    Atomics.add(this.words, RESPONSE_COUNT, 1);
    if (threadId !== undefined && threadId !== Atomics.load(this.words, AWAITED_THREAD)) return;
    Atomics.notify(this.words, RESPONSE_COUNT);
  }
}

function getWorkerIndex(threadId: number): number {
  return FIRST_WORKER_WORD + (threadId % WORKER_WORD_COUNT);
}
