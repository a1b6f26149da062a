import type { ModelRunnerInput } from '../../src/runner/runner.ts';
import type { LoadedRunner } from '../../src/runner/runner-options.ts';
import { loadRunner as loadNullRunner } from './null-runner.ts';

const STEP_LATENCY_MS = 40;
const TOKEN_LATENCY_MS = 0.25;

/** A null runner that sleeps for a typical forward pass, which leaves the CPU cores to the load generator. */
export function loadRunner(): LoadedRunner {
  const { runner, description } = loadNullRunner();
  const sleepFutex = new Int32Array(new SharedArrayBuffer(4));
  function submit(batch: ModelRunnerInput) {
    const tokenCount = batch.sequences.reduce((sum, { tokens }) => sum + tokens.length, 0);
    Atomics.wait(sleepFutex, 0, 0, STEP_LATENCY_MS + TOKEN_LATENCY_MS * tokenCount);
    runner.submit(batch);
  }
  return { runner: { ...runner, submit }, description };
}
