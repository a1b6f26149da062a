import { mkdtempDisposableSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/** Creates the directory of cache-self-tests.js, and returns the function that removes it. */
export function setup(project) {
  const directory = mkdtempDisposableSync(join(tmpdir(), 'reprise-self-tests-'));
  project.provide('selfTestCacheDirectory', directory.path);
  return () => directory.remove();
}
