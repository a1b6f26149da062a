// A quick substitute for install.test.ts, with the checkout's own dependencies and addon.
import { execSync } from 'node:child_process';
import { cpSync, existsSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { expectCommandToServe } from '../../support/packaging/expect-to-serve.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

test('the files that npm packs build dist/ on first use, and serve from it', async () => {
  const packageDirectory = join(createTempDirectory(), 'node_modules/reprise');
  const packOutput = execSync('npm pack --dry-run --ignore-scripts --json', { cwd: resolvePackagePath('') });
  const [{ files }] = Object.values(JSON.parse(packOutput));
  for (const { path } of files) cpSync(resolvePackagePath(path), join(packageDirectory, path));
  symlinkSync(resolvePackagePath('node_modules'), join(packageDirectory, 'node_modules'));

  const env = { ...process.env, REPRISE_ADDON: resolvePackagePath('build/reprise.node') };
  await expectCommandToServe(join(packageDirectory, 'bin/reprise.js'), writeTinyCheckpoint('llama'), { env });
  expect(existsSync(join(packageDirectory, 'dist/cli/main.js'))).toBe(true);
});
