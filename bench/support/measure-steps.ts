import type { CacheAdmin, Engine, EngineEvent, EngineRequest } from '../../src/engine/engine.ts';

/** Until then, the JIT compiler is busy and grammar workers may still be starting. */
export const WARM_UP_STEP_COUNT = 1000;

/**
 * Runs `requests` until `stepCount` steps have followed the warm-up with all of them running. Returns how much each of
 * the counters that `readCounters` gives increased per step.
 */
export async function measurePerStep<Counter extends string>(
  engine: Engine & CacheAdmin,
  requests: readonly EngineRequest[],
  stepCount: number,
  readCounters: () => Promise<Record<Counter, number>>,
): Promise<Record<Counter, number>> {
  const { promise, resolve, reject } = Promise.withResolvers<void>();
  const readings: { step: number; counters: Promise<Record<Counter, number>> }[] = [];
  let nextReadingStep: number | undefined;
  const onEvent = (event: EngineEvent) => {
    if (event.type === 'failed' || event.type === 'finished') {
      reject(new Error(`A stream ended early: ${JSON.stringify(event)}`));
    }
    const { steps, runningSequences } = engine.getStats();
    if (runningSequences < requests.length) return;
    nextReadingStep ??= steps + WARM_UP_STEP_COUNT;
    if (steps < nextReadingStep) return;
    nextReadingStep = steps + stepCount;
    if (readings.push({ step: steps, counters: readCounters() }) === 2) resolve();
  };
  const handles = requests.map((request) => engine.submit(request, onEvent));
  await promise;
  const [first, last] = [await readings[0]!.counters, await readings[1]!.counters];
  for (const handle of handles) handle.cancel();
  await engine.resetCache();
  const elapsedStepCount = readings[1]!.step - readings[0]!.step;
  for (const name of Object.keys(last) as Counter[]) last[name] = (last[name] - first[name]) / elapsedStepCount;
  return last;
}
