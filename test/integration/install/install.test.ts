// Follows docs/install.md and docs/library.md in empty directories, with nothing but the npm registry.
import { execFile } from 'node:child_process';
import * as fs from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { beforeAll, describe, expect, test } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { expectCommandToServe } from '../../support/packaging/expect-to-serve.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

/** Node.js bundles an older npm. */
const LATEST_NPM_VERSION = 12;
const NOBODY_UID = 65_534;
const [repository, project, prefix, toolDirectory] = Array.from({ length: 4 }, createTempDirectory);
const model = writeTinyCheckpoint('llama');
const packageDirectory = join(project, 'node_modules/reprise');

// "npm run" passes its settings in variables, and a user's shell has none of the project's.
const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !/^(npm_|INIT_CWD$)/.test(name)));
const latestNpmEnv = { ...env, PATH: [join(toolDirectory, 'node_modules/.bin'), env.PATH].join(':') };
const runShell = (line, cwd, options) => promisify(execFile)('sh', ['-c', line], { cwd, env, ...options });
const readDocs = (page) => fs.readFileSync(resolvePackagePath(`docs/${page}.md`), 'utf8');
const [tarballCommand, gitCommand] = readDocs('install').match(/^npm install .*/gm);

/** Commits the working tree to a new repository, so that the tests cannot depend on ignored files. */
async function commitWorkingTree() {
  const { stdout } = await runShell('git ls-files -z --cached --others --exclude-standard', resolvePackagePath(''));
  const paths = stdout.split('\0').filter((path) => path && fs.existsSync(resolvePackagePath(path)));
  for (const path of paths) fs.cpSync(resolvePackagePath(path), join(repository, path));
  await runShell(
    'git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm all',
    repository,
  );
}

async function installFromTarball() {
  await runShell(`npm pack --pack-destination ${project}`, repository);
  fs.writeFileSync(join(project, 'package.json'), '{"type":"module"}');
  await runShell(`${tarballCommand} --engine-strict`, project);
}

async function installFromGit() {
  await runShell(`npm install --prefix ${toolDirectory} --ignore-scripts npm@${LATEST_NPM_VERSION}`, toolDirectory, {
    env: latestNpmEnv,
  });
  await runShell(`${gitCommand.replace('/path/to/reprise', repository)} --global --prefix ${prefix}`, prefix, {
    env: latestNpmEnv,
  });
}

const expectToServe = (command, env) => expectCommandToServe(command, model, { env, cwd: toolDirectory });

beforeAll(async () => {
  await commitWorkingTree();
  await installFromTarball();
});

describe('from a tarball', () => {
  const command = join(project, 'node_modules/.bin/reprise');

  test('the package is built at pack time, and does not depend on typescript', () => {
    expect(fs.existsSync(join(packageDirectory, 'dist/cli/main.js'))).toBe(true);
    expect(fs.existsSync(join(project, 'node_modules/typescript'))).toBe(false);
    expect(fs.existsSync(join(repository, 'dist'))).toBe(false);
  });

  test('a user who cannot write to the package gets an error with the remedy', async () => {
    const isRoot = process.getuid() === 0;
    fs.chmodSync(project, 0o755);
    fs.chmodSync(packageDirectory, 0o555);
    const result = runShell(`${command} doctor`, project, isRoot && { uid: NOBODY_UID, gid: NOBODY_UID });
    await expect(result).rejects.toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/^error: .*cannot write.*\n$/),
    });
    fs.chmodSync(packageDirectory, 0o755);
  });

  test('without a compiler, help works and serving fails with a one-line error', async () => {
    expect((await runShell(`CXX=absent ${command} serve --help`, project)).stdout).toContain('--kv-memory');
    await expect(runShell(`CXX=absent ${command} serve`, project)).rejects.toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/^error: Reprise needs a C\+\+ compiler, and "absent" was not found\..*\n$/),
    });
  });

  test('an older Node.js gets a one-line error', async () => {
    const versionOverride = "data:text/javascript,Object.defineProperty(process.versions, 'node', { value: '24.0.0' })";
    await expect(runShell(`node --import "${versionOverride}" ${command} serve`, project)).rejects.toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/^error: Reprise needs Node\.js 26 or later.*\n$/),
    });
  });

  test('two servers that start together compile once, and both reuse a prefix', async () => {
    const logs = await Promise.all([expectToServe(command, env), expectToServe(command, env)]);
    expect(logs.join('').match(/Compiling/g)).toHaveLength(1);
  });

  test('the package has every file that its code references', () => {
    const code = fs
      .readdirSync(join(packageDirectory, 'src'), { recursive: true })
      .filter((path) => path.endsWith('.ts'));
    const referencedPaths = code
      .flatMap((path) => [
        ...fs.readFileSync(join(packageDirectory, 'src', path), 'utf8').matchAll(/resolvePackagePath\(['`]([^'`$]+)/g),
      ])
      .map(([, path]) => path)
      .filter((path) => !path.startsWith('build/cuda'));
    expect(referencedPaths).toContain('models/catalogue.json');
    // The absence of the lock file is what distinguishes an installed package from a clone.
    expect(referencedPaths.filter((path) => !fs.existsSync(join(packageDirectory, path)))).toEqual([
      'package-lock.json',
    ]);
  });

  test("the library's examples pass a strict tsc, then run and exit", async () => {
    const examples = [...readDocs('library').matchAll(/```ts\n(.*?)```/gs)].map(([, code]) => code);
    const misuse = "import { loadModel } from 'reprise';\n// @ts-expect-error\nloadModel({ threads: 'two' });";
    for (const [index, code] of [...examples, misuse].entries()) {
      fs.writeFileSync(join(project, `${index}.ts`), code.replace(/HuggingFaceTB\/[\w-]+/, model));
    }
    const tsc = resolvePackagePath('node_modules/.bin/tsc');
    await runShell(`${tsc} --noEmit --strict --module nodenext --target es2025 0.ts 1.ts 2.ts`, project);
    const { stdout, stderr } = await runShell('node 0.ts && node 1.ts', project);
    expect(stdout).toMatch(/^0 of \d+ prompt tokens.*^[1-9]\d+ of \d+ prompt tokens.*"object":"list"/ms);
    expect(stderr).toBe('');
  });
});

test(`from a git URL, globally, with npm ${LATEST_NPM_VERSION}`, async () => {
  await installFromGit();
  expect((await runShell('npm --version', toolDirectory, { env: latestNpmEnv })).stdout).toMatch(
    new RegExp(`^${LATEST_NPM_VERSION}\\.`),
  );
  // The two packages hold the same files, so they can share one compiled addon.
  await runShell(
    `diff -r -x node_modules -x dist -x build ${packageDirectory} ${prefix}/lib/node_modules/reprise`,
    toolDirectory,
  );
  await expectToServe(join(prefix, 'bin/reprise'), {
    ...latestNpmEnv,
    REPRISE_ADDON: join(packageDirectory, 'build/reprise.node'),
  });
  // The first use builds the same modules as `npm pack`.
  await runShell(`diff -r ${packageDirectory}/dist ${prefix}/lib/node_modules/reprise/dist`, toolDirectory);
});

test("from a git URL, globally, with Node.js's own npm", async () => {
  const otherPrefix = createTempDirectory();
  await runShell(`${gitCommand.replace('/path/to/reprise', repository)} --global --prefix ${otherPrefix}`, otherPrefix);
  const { stdout } = await runShell(`${otherPrefix}/bin/reprise serve --help`, otherPrefix);
  expect(stdout).toContain('--kv-memory');
});

test('no page installs the package by its name', () => {
  const pages = fs.globSync('{*,docs/*}.md', { cwd: repository });
  const installByNamePattern = /\b(npx|npm (i|install|add|exec))( -\S+)* reprise\b/;
  expect(pages.filter((path) => installByNamePattern.test(fs.readFileSync(join(repository, path), 'utf8')))).toEqual(
    [],
  );
});
