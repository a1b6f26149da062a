import { setTimeout } from 'node:timers';

/** The delay in milliseconds of each call to `sleep`. */
export const requestedDelays = [];

/** For `vi.mock('node:timers/promises')`: records the delay and returns almost at once. */
function sleep(delayMs) {
  requestedDelays.push(delayMs);
  return new Promise((resolve) => setTimeout(resolve, 1));
}

export { sleep as setTimeout };
