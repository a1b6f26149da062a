// The files in bin/ are JavaScript: they run before Node.js's version is known, and under node_modules, where Node.js
// does not strip types.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const PACKAGE_ROOT = fileURLToPath(new URL('..', import.meta.url));

/** The counterpart of the class in src/common/errors.ts, which cannot be imported yet. `runMain` matches both by name. */
export class SetupError extends Error {}

/** npm only warns about `engines`, and an older Node.js would fail later with a syntax error. */
export function checkNodeVersion() {
  const { engines } = JSON.parse(readFileSync(join(PACKAGE_ROOT, 'package.json'), 'utf8'));
  const minVersion = Number(engines.node.replace('>=', ''));
  if (Number.parseInt(process.versions.node, 10) < minVersion) {
    throw new SetupError(`Reprise needs Node.js ${minVersion} or later, and this is ${process.version}.`);
  }
}

/**
 * Runs an entry point, and exits with status 1 if it fails.
 * @param {() => Promise<unknown>} main
 */
export async function runMain(main) {
  try {
    await main();
  } catch (error) {
    console.error(
      error instanceof Error && error.constructor.name === 'SetupError' ? `error: ${error.message}` : error,
    );
    process.exit(1);
  }
}
