// Builds dist/ for `npm pack`, and writes the tarball again with it. This cannot be `prepack` or `prepare`: if a package
// has either script, npm 11 installs it globally from a git URL as a link to a temporary clone, which it then deletes.
import { execFileSync } from 'node:child_process';
import { rmSync } from 'node:fs';
import { buildDist } from '../bin/build-dist.js';
import { resolvePackagePath } from '../src/common/package-path.ts';

const distDirectory = resolvePackagePath('dist');
const removeDist = () => rmSync(distDirectory, { recursive: true, force: true });

removeDist();
try {
  buildDist(distDirectory);
  // The environment carries the outer command's flags, such as --pack-destination.
  const args = ['pack', resolvePackagePath(''), '--ignore-scripts', '--loglevel=error'];
  execFileSync('npm', args, { cwd: process.env.INIT_CWD, stdio: ['ignore', 'ignore', 'inherit'] });
} finally {
  // A checkout runs from source, and a stale copy must not be packed later.
  removeDist();
}
