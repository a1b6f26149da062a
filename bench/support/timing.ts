import { computeMedian } from '../../src/common/quantile.ts';

export { computeMedian };

/** Calls `action` once untimed, then for about `durationMs` and at least three times. Returns the median time. */
export async function measureMedianMs(action: () => unknown, durationMs = 1000): Promise<number> {
  await action();
  const timesMs: number[] = [];
  const endMs = performance.now() + durationMs;
  while (timesMs.length < 3 || performance.now() < endMs) {
    const startMs = performance.now();
    await action();
    timesMs.push(performance.now() - startMs);
  }
  return computeMedian(timesMs);
}

export const toCpuMs = ({ user, system }: NodeJS.CpuUsage) => (user + system) / 1000;
