// Vitest evaluates this before each test file.
import { afterAll, afterEach, vi } from 'vitest';
import { fileHooks, testHooks } from './file-hooks.ts';

/** Runs them in reverse, as Vitest does. One that throws does not skip the rest, whose state would reach the next file. */
async function runHooks(hooks) {
  await using stack = new AsyncDisposableStack();
  for (const hook of hooks) stack.defer(hook);
}

afterEach(() => runHooks(testHooks));
afterAll(() => {
  vi.useRealTimers().unstubAllEnvs().unstubAllGlobals();
  return runHooks(fileHooks);
});
