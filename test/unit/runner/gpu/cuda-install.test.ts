import { createHash } from 'node:crypto';
import { existsSync, readFileSync, truncateSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { expect, test, vi } from 'vitest';
import { getUserCacheDirectory } from '../../../../src/common/cache-directory.ts';
import { CUDA_WHEELS, isWheelInstalled } from '../../../../src/runner/gpu/cuda/cuda-wheels.ts';
import { downloadWheel } from '../../../../src/runner/gpu/cuda-install/install-wheels.ts';
import { readPipSettings } from '../../../../src/runner/gpu/cuda-install/pip-settings.ts';
import { requestedDelays } from '../../../support/fast-timers.ts';
import { startHttpServer } from '../../../support/http-server.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

vi.mock('node:timers/promises', () => import('../../../support/fast-timers.ts'));

const BYTES = Buffer.from('the bytes of a wheel');
const sha256 = createHash('sha256').update(BYTES).digest('hex');
const WHEEL = { project: 'demo', fileName: 'demo-1-py3-none-any.whl', byteCount: BYTES.length, sha256 };

async function startIndex({ link = `../../files/${WHEEL.fileName}`, send = (response) => response.end(BYTES) } = {}) {
  const requests = [];
  const { url } = await startHttpServer((request, response) => {
    requests.push(request);
    if (request.url === '/simple/demo/') response.end(`<a href="other.whl">x</a><a href="${link}#sha256=0">x</a>`);
    else send(response, request);
  });
  return { url, requests };
}

async function downloadTestWheel(indexUrl) {
  const path = join(createTempDirectory(), WHEEL.fileName);
  const env = { PIP_CONFIG_FILE: '/dev/null', PIP_INDEX_URL: indexUrl };
  const error = await downloadWheel(WHEEL, path, env, () => {}).catch((caught) => caught);
  const bytes = existsSync(path) ? readFileSync(path) : undefined;
  return { message: error?.message, bytes: bytes?.length ? bytes : undefined };
}

test("the provider's version is onnxruntime-node's", () => {
  expect(CUDA_WHEELS.provider.fileName.split('-')[1]).toBe(
    createRequire(import.meta.url)('../../../../package.json').dependencies['onnxruntime-node'],
  );
});

test('a provider installed by an earlier release, with the stamp wheel.sha256, stays valid', () => {
  const { provider } = CUDA_WHEELS;
  const directory = createTempDirectory();
  for (const { name, byteCount } of provider.files) {
    writeFileSync(join(directory, name), '');
    truncateSync(join(directory, name), byteCount);
  }
  writeFileSync(join(directory, 'wheel.sha256'), sha256);
  expect(isWheelInstalled(provider, directory)).toBe(false);
  writeFileSync(join(directory, 'wheel.sha256'), provider.sha256);
  expect(isWheelInstalled(provider, directory)).toBe(true);
});

test.each([
  ['/var/cache', '/var/cache/reprise'],
  [undefined, '/home/user/.cache/reprise'],
  ['relative', '/home/user/.cache/reprise'],
])('with XDG_CACHE_HOME=%s, the user cache is %s', (XDG_CACHE_HOME, expected) => {
  expect(getUserCacheDirectory({ HOME: '/home/user', XDG_CACHE_HOME })).toBe(expected);
});

test.each([
  ['plain', '[global]\nindex-url = http://mirror.test/simple\nproxy = proxy.test:3128\n'],
  ['a BOM and CRLF', '\uFEFF[global]\r\nindex-url = http://mirror.test/simple\r\nproxy = proxy.test:3128\r\n'],
  ['a continuation line', '[global]\nindex-url =\n  # old\n  http://mirror.test/simple\nproxy = proxy.test:3128\n'],
  ['indents and capitals', '[global] # all\n  Index_URL: http://mirror.test/simple\n  proxy = proxy.test:3128\n'],
  ['other key forms', '[install]\nindex_url: http://mirror.test/simple\n[global]\nindex-url=x\nproxy=proxy.test:3128'],
])('pip.conf is read, and the environment overrides it: %s', (_, text) => {
  const env = { PIP_CONFIG_FILE: join(createTempDirectory(), 'pip.conf') };
  writeFileSync(env.PIP_CONFIG_FILE, text);
  expect(readPipSettings(env)).toEqual({
    indexUrl: 'http://mirror.test/simple',
    proxy: 'proxy.test:3128',
    noIndex: false,
  });
  expect(readPipSettings({ ...env, PIP_INDEX_URL: 'http://other.test' }).indexUrl).toBe('http://other.test');
});

test('a download that is interrupted resumes', async () => {
  const index = await startIndex({
    send(response, { headers }) {
      if (headers.range === 'bytes=8-') response.writeHead(206).end(BYTES.subarray(8));
      else response.end(BYTES.subarray(0, 8));
    },
  });
  expect(await downloadTestWheel(`${index.url}/simple/`)).toEqual({ bytes: BYTES });
});

test("the index's 429 and 5xx are retried, after the delay that it requests", async () => {
  const failures = [[429, { 'retry-after': '2' }], [502], [503]];
  const index = await startIndex({
    send: (response) => (failures.length > 0 ? response.writeHead(...failures.shift()).end() : response.end(BYTES)),
  });
  requestedDelays.length = 0;
  expect(await downloadTestWheel(`${index.url}/simple/`)).toEqual({ bytes: BYTES });
  expect(requestedDelays).toEqual([3000, 2000, 4000]);
});

test("the index's credentials are sent only to the index", async () => {
  const storage = await startIndex();
  const index = await startIndex({ link: `${storage.url}/${WHEEL.fileName}` });
  expect(await downloadTestWheel(`${index.url.replace('//', '//me:p%40ss@')}/simple`)).toEqual({ bytes: BYTES });
  expect(index.requests[0].headers.authorization).toBe(`Basic ${btoa('me:p@ss')}`);
  expect(storage.requests[0].headers.authorization).toBeUndefined();
});

test('credentials in a link do not fail the download', async () => {
  const storage = await startIndex();
  const index = await startIndex({ link: `${storage.url.replace('//', '//me:secret@')}/${WHEEL.fileName}` });
  expect(await downloadTestWheel(`${index.url}/simple`)).toEqual({ bytes: BYTES });
});

test.each([
  ['other bytes', { send: (response) => response.end(Buffer.alloc(BYTES.length)) }, /does not match its checksum/],
  ['no such wheel', { link: 'demo-2.whl' }, /does not list demo-1/],
])('an index with %s leaves no data and shows no password', async (_, indexOptions, reason) => {
  const index = await startIndex(indexOptions);
  const outcome = await downloadTestWheel(`${index.url.replace('//', '//me:secret@')}/simple`);
  expect(outcome).toEqual({ message: expect.stringMatching(reason) });
  expect(outcome.message).not.toContain('secret');
});

test('a semicolon, a hash or a percent sign in a pip.conf value is part of the value', () => {
  const env = { PIP_CONFIG_FILE: join(createTempDirectory(), 'pip.conf') };
  writeFileSync(env.PIP_CONFIG_FILE, '[global]\nproxy = http://user:a;b#c%z@proxy.test\n');
  expect(readPipSettings(env).proxy).toBe('http://user:a;b#c%z@proxy.test');
});

test('a proxy gets a password that has a stray percent sign', async () => {
  const credentials = [];
  const proxy = await startHttpServer((request, response) => {
    credentials.push(request.headers['proxy-authorization']);
    response.writeHead(403).end();
  });
  const env = {
    PIP_CONFIG_FILE: '/dev/null',
    PIP_INDEX_URL: `${proxy.url}/simple`,
    PIP_PROXY: proxy.url.replace('//', '//user:p%zz%40@'),
  };
  await expect(downloadWheel(WHEEL, join(createTempDirectory(), 'wheel'), env, () => {})).rejects.toThrow('HTTP 403');
  expect(credentials).toEqual([`Basic ${btoa('user:p%zz@')}`]);
});
