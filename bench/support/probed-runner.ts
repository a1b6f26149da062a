import type { ModelRunnerInput } from '../../src/runner/runner.ts';
import type { LoadedRunner } from '../../src/runner/runner-options.ts';
import { recordBlockingTime } from './blocking-probe.ts';
import { loadRunner as loadNullRunner, type NullRunnerOptions } from './null-runner.ts';

/** A null runner that samples the blocking probe at each step, because a busy engine thread runs no timers. */
export function loadRunner(overrides: NullRunnerOptions): LoadedRunner {
  const { runner, description } = loadNullRunner(overrides);
  function submit(batch: ModelRunnerInput) {
    recordBlockingTime();
    runner.submit(batch);
  }
  return { runner: { ...runner, submit }, description };
}
