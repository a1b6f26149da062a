import { setImmediate } from 'node:timers/promises';

/** A coroutine that yields wherever it may be suspended. Shared scratch memory must not be in use across a yield. */
export type Coroutine<Result = void> = Generator<void, Result, void>;

const SLICE_MS = 2;
const ITEMS_PER_YIELD = 256;

let lastYield: Promise<void> = Promise.resolve();

/**
 * Resumes one waiter per event loop iteration, so that an iteration stays short regardless of the number of waiters.
 */
export function yieldToEventLoop(): Promise<void> {
  lastYield = lastYield.then(() => setImmediate());
  return lastYield;
}

/** Runs `coroutine` to completion, and yields to the event loop after each time slice of `SLICE_MS`. */
export async function runInSlices<Result>(coroutine: Coroutine<Result>): Promise<Result> {
  let sliceEndMs = performance.now() + SLICE_MS;
  for (;;) {
    const iteration = coroutine.next();
    if (iteration.done) return iteration.value;
    if (performance.now() < sliceEndMs) continue;
    await yieldToEventLoop();
    sliceEndMs = performance.now() + SLICE_MS;
  }
}

/** Runs `coroutine` synchronously. Use it only on a thread that has no latency-sensitive work. */
export function runToCompletion<Result>(coroutine: Coroutine<Result>): Result {
  for (;;) {
    const iteration = coroutine.next();
    if (iteration.done) return iteration.value;
  }
}

export function mapInSlices<Item, Result>(items: Iterable<Item>, transform: (item: Item) => Result): Promise<Result[]> {
  function* mapItems(): Coroutine<Result[]> {
    const results: Result[] = [];
    for (const item of items) if (results.push(transform(item)) % ITEMS_PER_YIELD === 0) yield;
    return results;
  }
  return runInSlices(mapItems());
}
