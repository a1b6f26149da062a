import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { getKeySource, readClientKey, readKeys, readLoopbackKey } from '../../../src/server/config/api-keys.ts';
import { runNode, runServe } from '../../support/serve-process.ts';
import { createTestClient } from '../../support/test-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const apiKeys = [
  { tenant: 'ann', key: 'sk-1' },
  { tenant: 'bob', key: 'sk:2#==' },
];

function readKeysFromFile(content) {
  const path = join(createTempDirectory(), 'keys');
  writeFileSync(path, content);
  return readKeys(path, { REPRISE_API_KEYS: 'overridden:key' });
}

it('reads the keys from environment variables', () => {
  const env = { REPRISE_API_KEYS: 'ann:sk-1, bob:sk:2#==,\r', REPRISE_ADMIN_KEY: 'root\r' };
  expect(readKeys(undefined, env)).toEqual({ apiKeys, adminKey: 'root' });
});

it.each([
  'ann:sk-1\nbob:sk:2#==',
  '\uFEFF# Ours, all\r\nann: sk-1  # first\r\n\r\n\tbob:sk:2#== \r\n',
  'ann:sk-1\rbob:sk:2#==\r',
])('reads the key file %j', (content) => expect(readKeysFromFile(content)).toEqual({ apiKeys }));

it.each([
  [() => readKeysFromFile('ann:sk-1\nSECRET\n'), /line 2: write each key as tenant:key/],
  [() => readKeysFromFile('ann:SECRET\nbob:SECRET'), /line 2: another tenant/],
  [() => readKeysFromFile('ann:"SECRET"'), /quotes/],
  [() => readKeysFromFile('ann:SECRET bob:sk-2'), /spaces/],
  [() => readKeysFromFile('# None yet\n'), /contains no keys/],
  [() => readKeysFromFile(Buffer.from('\uFEFFann:SECRET', 'utf16le')), /UTF-8/],
  [() => readKeys(undefined, { VLLM_API_KEY: 'SECRET KEY' }), /^VLLM_API_KEY: a key must be/],
  [() => readKeys('ann:SECRET', {}), /path of a file/],
  [() => readKeys(undefined, { REPRISE_API_KEYS: 'ann:sk-1,:SECRET' }), /^REPRISE_API_KEYS, entry 2: a tenant's name/],
  [() => readKeys(undefined, { REPRISE_API_KEYS: 'ann:SECRET', REPRISE_ADMIN_KEY: 'SECRET' }), /not be a tenant's/],
])('reports the error without quoting the key, case %#', (read, expectedMessage) => {
  expect(read).toThrow(expectedMessage);
  expect(read).not.toThrow('SECRET');
});

it('authenticates requests, and prints no key', async () => {
  const env = { REPRISE_API_KEYS: 'ann:SECRET-1', REPRISE_ADMIN_KEY: 'SECRET-2' };
  const run = runServe([writeTinyCheckpoint('llama'), '--port', '0', '--kv-tokens', '1024'], env);
  const { url } = await run.waitUntilReady();
  const getStatus = async (key) =>
    (await createTestClient(url, key).post('/v1/completions', { prompt: 'SECRET' })).status;
  expect([await getStatus('SECRET-1'), await getStatus('SECRET-3')]).toEqual([200, 401]);
  run.child.kill('SIGTERM');
  expect(JSON.stringify(await run.exited)).not.toContain('SECRET');
});

const createSingleKeyConfig = (key, adminKey = key) => ({ apiKeys: [{ tenant: '', key }], adminKey });
const keyListConfig = { apiKeys: [{ tenant: 'ann', key: 'a' }] };

it.each([
  [{ REPRISE_API_KEY: 'a,b' }, createSingleKeyConfig('a,b'), 'REPRISE_API_KEY', []],
  [{ VLLM_API_KEY: 'b', REPRISE_API_KEY: '' }, createSingleKeyConfig('b'), 'VLLM_API_KEY', []],
  [{ VLLM_API_KEY: 'b', REPRISE_ADMIN_KEY: 'root' }, createSingleKeyConfig('b', 'root'), 'VLLM_API_KEY', []],
  [
    { VLLM_API_KEY: 'b', REPRISE_API_KEY: 'a' },
    createSingleKeyConfig('a'),
    'REPRISE_API_KEY',
    [/VLLM_API_KEY is not accepted/],
  ],
  [{ REPRISE_API_KEYS: 'ann:a', REPRISE_API_KEY: 'a' }, keyListConfig, 'REPRISE_API_KEYS', []],
  [
    { REPRISE_API_KEYS: 'ann:a', REPRISE_API_KEY: 'b' },
    keyListConfig,
    'REPRISE_API_KEYS',
    [/REPRISE_API_KEY is not accepted/],
  ],
  [{ REPRISE_API_KEY: ' ' }, {}, undefined, [/REPRISE_API_KEY is empty, so authentication is off/]],
  [{}, {}, undefined, []],
])('applies precedence to the variables %j', (env, keys, name, notes) => {
  expect(readKeys(undefined, env)).toEqual(keys);
  expect(getKeySource(undefined, env, keys)).toMatchObject({
    name,
    notes: notes.map((note) => expect.stringMatching(note)),
  });
});

it('uses the single key in client commands, and in the benchmark only for a loopback URL', () => {
  const env = { VLLM_API_KEY: 'b' };
  expect([readClientKey(env), readClientKey({ ...env, REPRISE_ADMIN_KEY: 'root' })]).toEqual(['b', 'root']);
  expect(readLoopbackKey('http://127.0.0.1:8000', env)).toBe('b');
  expect(readLoopbackKey('https://peer.example', env)).toBeUndefined();
});

it('enables authentication with VLLM_API_KEY, and keeps responses that were stored without a key', async () => {
  const flags = [
    writeTinyCheckpoint('llama'),
    '--port',
    '0',
    '--kv-tokens',
    '1024',
    '--data-dir',
    createTempDirectory(),
  ];
  const keylessRun = runServe(flags);
  const { id } = await (await keylessRun.waitUntilReady()).postJson('/v1/responses', {
    input: 'Hi',
    max_output_tokens: 1,
  });
  keylessRun.child.kill('SIGTERM');
  await keylessRun.exited;

  const env = { VLLM_API_KEY: 'SECRET-1' };
  const run = runServe(flags, env);
  const { url } = await run.waitUntilReady();
  const getStatus = async (key, path) => (await createTestClient(url, key).request('GET', path)).status;
  for (const path of [`/v1/responses/${id}`, '/metrics']) {
    expect([await getStatus('SECRET-1', path), await getStatus('SECRET-2', path)]).toEqual([200, 401]);
  }
  const command = await runNode([resolvePackagePath('src/cli/main.ts'), 'cache', 'ls', '--url', url], env).exited;
  expect(command).toMatchObject({ status: 0, stderr: '' });
  run.child.kill('SIGTERM');
  const { stdout, stderr } = await run.exited;
  expect(stdout).toContain("Keys     required, from VLLM_API_KEY, which is also the operator's key");
  expect(stdout.match(/"outcome":"refused","status":401/g)).toHaveLength(2);
  expect(stdout + stderr).not.toContain('SECRET');
});
