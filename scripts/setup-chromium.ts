// Installs Debian's headless Chromium for the browser tests, unless the executable at CHROMIUM_PATH exists.
import { spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { CHROMIUM_PATH, DEBIAN_PACKAGE } from '../test/support/browser/chromium.ts';

const INSTALL_COMMAND = `apt-get update -qq && apt-get install -qq --no-install-recommends ${DEBIAN_PACKAGE} fonts-dejavu-core`;

if (!existsSync(CHROMIUM_PATH)) {
  console.error('Installing Chromium');
  process.exitCode = spawnSync(INSTALL_COMMAND, { shell: true, stdio: ['ignore', 'ignore', 'inherit'] }).status ?? 1;
  if (process.exitCode)
    console.error(
      'Installing Chromium failed: it requires Debian and root. Elsewhere, set CHROMIUM_PATH to Chromium or Chrome.',
    );
}
