import { expect } from 'vitest';
import { SetupError } from '../../src/common/errors.ts';

/** Asserts that `action` throws or rejects with a one-line `SetupError`, and returns its message. */
export async function getSetupErrorMessage(action) {
  const error = await Promise.resolve()
    .then(action)
    .then(
      () => undefined,
      (thrown) => thrown,
    );
  expect(error).toBeInstanceOf(SetupError);
  expect(error.message).not.toContain('\n');
  return error.message;
}
