import * as fs from 'node:fs';
import { dirname, join, relative } from 'node:path';
import { transpile } from '../src/common/transpile.js';
import { PACKAGE_ROOT, SetupError } from './bootstrap.js';

const SOURCE_DIRECTORY = join(PACKAGE_ROOT, 'src');

/** @param {string} outputDirectory */
function writeModules(outputDirectory) {
  for (const entry of fs.readdirSync(SOURCE_DIRECTORY, { recursive: true, withFileTypes: true })) {
    if (!entry.isFile() || entry.name.endsWith('.d.ts') || entry.name === 'tsconfig.json') continue;
    const sourcePath = join(entry.parentPath, entry.name);
    const outputPath = join(outputDirectory, relative(SOURCE_DIRECTORY, sourcePath)).replace(/\.ts$/, '.js');
    fs.mkdirSync(dirname(outputPath), { recursive: true });
    if (entry.name.endsWith('.ts')) fs.writeFileSync(outputPath, transpile(fs.readFileSync(sourcePath, 'utf8')));
    else fs.copyFileSync(sourcePath, outputPath);
  }
}

/**
 * Writes src/ as JavaScript to `outputDirectory`, which appears atomically. Of concurrent builds, the first one wins.
 * @param {string} outputDirectory
 */
export function buildDist(outputDirectory) {
  try {
    fs.accessSync(dirname(outputDirectory), fs.constants.W_OK);
  } catch {
    throw new SetupError(
      `Reprise compiles itself on first use, and cannot write to ${PACKAGE_ROOT}. Run "reprise doctor" once as that directory's owner.`,
    );
  }
  using staging = fs.mkdtempDisposableSync(`${outputDirectory}-`);
  // A subdirectory, because `mkdtemp` makes its own private to the user.
  const stagedDirectory = join(staging.path, 'dist');
  writeModules(stagedDirectory);
  try {
    fs.renameSync(stagedDirectory, outputDirectory);
  } catch (error) {
    if (!fs.existsSync(outputDirectory)) throw error;
  }
}
