// `npm run setup`: installs a checkout's dependencies and compiles the addon, if they are out of date.
// With --dependencies-only, it needs no C++ compiler.
import { spawnSync } from 'node:child_process';
import { statSync } from 'node:fs';
import { join } from 'node:path';
import { checkNodeVersion, PACKAGE_ROOT, runMain } from './bootstrap.js';
import { importModule } from './import-module.js';

/** @param {string} path */
const getModifiedTimeMs = (path) => statSync(join(PACKAGE_ROOT, path), { throwIfNoEntry: false })?.mtimeMs ?? 0;

function installDependencies() {
  console.error('Installing dependencies');
  const args = ['ci', '--include=dev', '--ignore-scripts', '--no-audit', '--no-fund', '--loglevel=error'];
  // Standard output is left to the command that follows, which may be printing JSON.
  const { status } = spawnSync('npm', args, { cwd: PACKAGE_ROOT, stdio: ['ignore', 2, 2] });
  if (status !== 0) process.exit(status ?? 1);
}

await runMain(async () => {
  checkNodeVersion();
  // An installed package has no lock file: npm manages its dependencies.
  if (getModifiedTimeMs('package-lock.json') > getModifiedTimeMs('node_modules/.package-lock.json')) {
    installDependencies();
  }
  if (!process.argv.includes('--dependencies-only')) await (await importModule('native/build-addon')).buildAddon();
});
