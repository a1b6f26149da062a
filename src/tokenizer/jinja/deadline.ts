/** Reading the clock costs as much as a simple step. */
const CALLS_PER_CLOCK_READ = 64;

// Rendering is synchronous, so one deadline serves the thread.
let deadlineMs = Infinity;
let activeTimeoutMs = Infinity;
let callCount = 0;

/** Makes `checkDeadline` throw once `render` has run for `timeoutMs`. */
export function runWithTimeout<Result>(timeoutMs: number, render: () => Result): Result {
  [deadlineMs, activeTimeoutMs] = [performance.now() + timeoutMs, timeoutMs];
  try {
    return render();
  } finally {
    deadlineMs = Infinity;
  }
}

/** The step limit does not bound the work within a step, so each loop or recursion over a value calls this. */
export function checkDeadline(): void {
  callCount = (callCount + 1) % CALLS_PER_CLOCK_READ;
  if (callCount === 0 && performance.now() > deadlineMs) throw new Error(`rendering takes over ${activeTimeoutMs} ms`);
}
