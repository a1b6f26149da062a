import { execFileSync, spawnSync } from 'node:child_process';
import { beforeAll, expect, it } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { runServe } from '../../support/serve-process.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const VENV_DIRECTORY = resolvePackagePath('build/clients-venv');
const PYTHON = `${VENV_DIRECTORY}/bin/python`;
const KEY = 'key-for-the-python-tests';
const cwd = resolvePackagePath('test/integration/clients');
let url;

beforeAll(async () => {
  execFileSync('python3', ['-m', 'venv', VENV_DIRECTORY]);
  execFileSync(PYTHON, ['-m', 'pip', 'install', '--quiet', '--requirement', 'requirements.txt'], { cwd });
  ({ url } = await runServe([writeTinyCheckpoint('llama'), '--port', '0'], {
    REPRISE_API_KEYS: `python:${KEY}`,
  }).waitUntilReady());
});

it.each(['anthropic', 'genai', 'openai'])("serves Python's %s package", (name) => {
  // No other variable is inherited, so no proxy, key or base URL of the developer's can reach the SDK.
  const env = { REPRISE_URL: url, REPRISE_API_KEY: KEY };
  const { status, stderr } = spawnSync(PYTHON, ['-m', 'unittest', `test_${name}`], { cwd, env, encoding: 'utf8' });
  expect(status, stderr).toBe(0);
  expect(stderr).toMatch(/^Ran [1-9]\d* tests/m);
});
