export const TIMED_OUT = Symbol('timed out');

/** Resolves to `TIMED_OUT` after `timeoutMs`. It does not cancel `operation`. */
export async function raceTimeout<Result>(
  timeoutMs: number,
  operation: Promise<Result>,
): Promise<Result | typeof TIMED_OUT> {
  let timer: NodeJS.Timeout | undefined;
  const timeout = new Promise<typeof TIMED_OUT>((resolve) => {
    timer = setTimeout(resolve, timeoutMs, TIMED_OUT);
  });
  try {
    return await Promise.race([operation, timeout]);
  } finally {
    clearTimeout(timer);
  }
}

/** Rejects, after calling `onTimeout`, if `operation` takes longer than `timeoutMs`. */
export async function withTimeout<Result>(timeoutMs: number, operation: Promise<Result>, onTimeout?: () => void) {
  const result = await raceTimeout(timeoutMs, operation);
  if (result !== TIMED_OUT) return result;
  onTimeout?.();
  throw new Error(`timed out after ${timeoutMs} ms`);
}
