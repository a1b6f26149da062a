import { SetupError } from '../../../src/common/errors.ts';
import { createFakeRunner } from '../fake-runner.ts';

/** Injects `fault` on the engine thread, where `process.exit` ends only the thread. */
export function loadRunner({ fault, exitFlag }) {
  if (exitFlag) {
    process.once('exit', () => {
      Atomics.store(exitFlag, 0, 1);
      Atomics.notify(exitFlag, 0);
    });
  }
  if (fault === 'setup') throw new SetupError('The weights are missing.');
  if (fault === 'bug') throw new TypeError('Unexpected failure.');
  if (fault === 'exit') process.exit(3);
  return { runner: createFakeRunner({ onStep: () => process.exit(3) }), description: { device: 'cpu', notes: [] } };
}
