import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  rmSync,
  utimesSync,
  writeFileSync,
} from 'node:fs';
import { request as forwardRequest } from 'node:http';
import { basename, join } from 'node:path';
import { beforeEach, describe, expect, test, vi } from 'vitest';
import { locateModel } from '../../../../src/model/locate-model.ts';
import { readModelSpec } from '../../../../src/model/read-model-spec.ts';
import { startHttpServer } from '../../../support/http-server.ts';
import { MOCK_COMMIT, MOCK_ID, startMockHub } from '../../../support/mock-hub.ts';
import { getSetupErrorMessage } from '../../../support/setup-error.ts';
import { createTempDirectory, TINY_MODELS, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

vi.mock('node:timers/promises', () => import('../../../support/fast-timers.ts'));

const WEIGHTS_FILE = 'model.safetensors';
let hub;
beforeEach(async () => {
  hub = await startMockHub(writeTinyCheckpoint('qwen3'));
});

const locateMockModel = (env, options) => locateModel(MOCK_ID, { env: { ...hub.env, ...env }, ...options });
const getCachePath = (...parts) => join(hub.env.HF_HOME, 'hub/models--owner--tiny', ...parts);
const getSnapshotPath = (file = '') => getCachePath('snapshots', MOCK_COMMIT, file);
const listWeightRequests = () => hub.requests.filter(({ path }) => path.startsWith('/storage/'));
const hasCompleteWeights = () => readFileSync(getSnapshotPath(WEIGHTS_FILE)).equals(hub.files.get(WEIGHTS_FILE));

function interceptRequests(pathPart, respond) {
  hub.intercept = (request, response) => request.url.includes(pathPart) && respond(response, request);
}

/** Replaces a completed download with a partial file that holds `bytes`. Returns the blob's name. */
async function createPartialDownload(bytes) {
  await locateMockModel();
  const blob = basename(readlinkSync(getSnapshotPath(WEIGHTS_FILE)));
  rmSync(getCachePath('blobs', blob));
  writeFileSync(getCachePath('blobs', `${blob}.reprise.incomplete`), bytes);
  hub.requests.length = 0;
  return blob;
}

describe('the cache', () => {
  test('stores only the required files, in the standard layout, and then makes no requests', async () => {
    const expectedFiles = [...hub.files.keys()].sort();
    for (const extra of ['pytorch_model.bin', 'consolidated.safetensors']) hub.files.set(extra, Buffer.from(extra));
    const model = await locateMockModel();
    expect(model).toEqual({ name: MOCK_ID, directory: getSnapshotPath() });
    expect(readdirSync(model.directory).sort()).toEqual(expectedFiles);
    expect(readlinkSync(getSnapshotPath(WEIGHTS_FILE))).toMatch(/^\.\.\/\.\.\/blobs\/[0-9a-f]{64}$/);
    expect(readFileSync(getCachePath('refs/main'), 'utf8')).toBe(MOCK_COMMIT);
    hub.requests.length = 0;
    expect(await locateMockModel()).toEqual(model);
    expect(hub.requests).toEqual([]);
  });

  test('stores vocab.json and merges.txt if there is no tokenizer.json, and then makes no requests', async () => {
    hub.files.delete('tokenizer.json');
    for (const file of ['vocab.json', 'merges.txt', 'added_tokens.json']) hub.files.set(file, Buffer.from(file));
    expect(readdirSync((await locateMockModel()).directory).sort()).toEqual([...hub.files.keys()].sort());
    hub.requests.length = 0;
    await locateMockModel();
    expect(hub.requests).toEqual([]);
  });

  test("makes no request for ModelOpt's config if the cached weights are floats", async () => {
    await locateMockModel();
    rmSync(getCachePath('.no_exist', MOCK_COMMIT, 'hf_quant_config.json'));
    hub.requests.length = 0;
    await locateMockModel();
    expect(hub.requests).toEqual([]);
  });

  test('stores shards, and reports monotonic progress over all files', async () => {
    hub = await startMockHub(writeTinyCheckpoint('mistral'));
    const events = [];
    const { directory } = await locateMockModel({}, { onProgress: (event) => events.push(event) });
    expect(readModelSpec(directory).architecture).toBe('mistral');
    const doneByteCounts = events.map(({ doneBytes }) => doneBytes);
    expect(doneByteCounts).toEqual(doneByteCounts.toSorted((a, b) => a - b));
    const reportedFiles = new Set(events.map(({ file }) => file));
    expect([...reportedFiles]).toEqual(expect.arrayContaining(listWeightRequests().map(({ path }) => basename(path))));
    const totalBytes = [...reportedFiles].reduce((sum, file) => sum + hub.files.get(file).length, 0);
    expect(new Set([doneByteCounts.at(-1), ...events.map((event) => event.totalBytes)])).toEqual(new Set([totalBytes]));
  });

  test('stores a tokenizer without weights, and adds the weights later', async () => {
    await locateMockModel({}, { includeWeights: false });
    expect(['tokenizer.json', WEIGHTS_FILE].map((file) => existsSync(getSnapshotPath(file)))).toEqual([true, false]);
    expect(await getSetupErrorMessage(() => locateMockModel({ HF_HUB_OFFLINE: '1' }))).toContain(
      'HF_HUB_OFFLINE is set',
    );
    await locateMockModel();
    expect(hasCompleteWeights()).toBe(true);
  });

  test("completes another tool's download if the Hub is reachable, and uses it unchanged otherwise", async () => {
    await locateMockModel();
    rmSync(getSnapshotPath('tokenizer_config.json'));
    interceptRequests('/', (response) => response.writeHead(503).end());
    expect((await locateMockModel()).directory).toBe(getSnapshotPath());
    hub.intercept = () => false;
    await locateMockModel();
    expect(existsSync(getSnapshotPath('tokenizer_config.json'))).toBe(true);
    expect(listWeightRequests()).toHaveLength(1);
  });

  test("uses huggingface_hub's cached file listing", async () => {
    await locateMockModel();
    rmSync(getCachePath('.no_exist'), { recursive: true });
    mkdirSync(getCachePath('trees'));
    const files = Object.fromEntries([...hub.files.keys()].map((file) => [file, {}]));
    writeFileSync(getCachePath('trees', `${MOCK_COMMIT}.json`), JSON.stringify({ files }));
    hub.requests.length = 0;
    await locateMockModel();
    expect(hub.requests).toEqual([]);
  });

  test('expands variables in its path', async () => {
    const ROOT = createTempDirectory();
    const { directory } = await locateMockModel({ ROOT, NAME: 'hf', HF_HOME: `$ROOT/$\{NAME}/$UNSET` });
    expect(directory).toContain(join(ROOT, 'hf/$UNSET/hub'));
  });

  test('is relocated by HF_HUB_CACHE, and reports a write failure', async () => {
    const cacheDirectory = createTempDirectory();
    expect((await locateMockModel({ HF_HUB_CACHE: cacheDirectory })).directory).toContain(
      join(cacheDirectory, 'models--owner--tiny'),
    );
    writeFileSync(join(cacheDirectory, 'file'), '');
    expect(await getSetupErrorMessage(() => locateMockModel({ HF_HUB_CACHE: join(cacheDirectory, 'file') }))).toContain(
      'Cannot store',
    );
  });
});

describe('a download', () => {
  test('resumes when the connection drops', async () => {
    let dropConnection;
    interceptRequests('/storage/', (response, request) => {
      if (request.headers.range) return false;
      response.write(hub.files.get(WEIGHTS_FILE).subarray(0, 5000));
      dropConnection = () => response.destroy();
      return true;
    });
    await locateMockModel({}, { onProgress: () => dropConnection?.() });
    expect(listWeightRequests().at(-1).range).toMatch(/^bytes=[1-9]\d*-$/);
    expect(hasCompleteWeights()).toBe(true);
  });

  test('resumes after a killed process, whose lock is stale', async () => {
    const blob = await createPartialDownload(hub.files.get(WEIGHTS_FILE).subarray(0, 7000));
    const lock = join(hub.env.HF_HOME, 'hub/.locks/models--owner--tiny', `${blob}.reprise.lock`);
    mkdirSync(lock);
    utimesSync(lock, 0, 0);
    await locateMockModel();
    expect(listWeightRequests().map(({ range }) => range)).toEqual(['bytes=7000-']);
    expect(hasCompleteWeights()).toBe(true);
  });

  test('restarts when the server ignores ranges', async () => {
    await createPartialDownload(hub.files.get(WEIGHTS_FILE).subarray(0, 7000));
    interceptRequests('/storage/', (response) => response.end(hub.files.get(WEIGHTS_FILE)));
    await locateMockModel();
    expect(listWeightRequests()).toHaveLength(1);
    expect(hasCompleteWeights()).toBe(true);
  });

  test('restarts when the partial file is corrupt', async () => {
    await createPartialDownload(Buffer.alloc(7000));
    await locateMockModel();
    expect(listWeightRequests().map(({ range }) => range)).toEqual(['bytes=7000-', undefined]);
    expect(hasCompleteWeights()).toBe(true);
  });

  test.each([WEIGHTS_FILE, 'tokenizer.json'])('of %s with the wrong checksum is discarded', async (file) => {
    interceptRequests(file, (response) => response.end(Buffer.alloc(hub.files.get(file).length)));
    expect(await getSetupErrorMessage(locateMockModel)).toContain(`${file} does not match its checksum`);
    expect(readdirSync(getCachePath('blobs'))).toHaveLength(readdirSync(getSnapshotPath()).length);
    expect([getSnapshotPath(file), getCachePath('refs/main')].some(existsSync)).toBe(false);
  });

  test('is retried after a transient server error', async () => {
    interceptRequests('/storage/', (response) => listWeightRequests().length === 1 && response.writeHead(503).end());
    await locateMockModel();
    expect(listWeightRequests()).toHaveLength(2);
    expect(hasCompleteWeights()).toBe(true);
  });

  test('runs once for three concurrent callers', async () => {
    await Promise.all([locateMockModel(), locateMockModel(), locateMockModel()]);
    expect(listWeightRequests()).toHaveLength(1);
    expect(hasCompleteWeights()).toBe(true);
  });

  test.each(['variable', 'login file'])('sends the token from the %s only to the Hub origin', async (tokenSource) => {
    writeFileSync(join(hub.env.HF_HOME, 'token'), tokenSource === 'variable' ? 'other' : 'secret\n');
    await locateMockModel(tokenSource === 'variable' ? { HF_TOKEN: 'secret' } : {});
    const authorizations = hub.requests.map(
      ({ path, authorization }) => `${path.startsWith('/storage/')} ${authorization}`,
    );
    expect(new Set(authorizations)).toEqual(new Set(['false Bearer secret', 'true undefined']));
  });

  test('goes through the proxy, unless NO_PROXY excludes the host', async () => {
    const origins = [];
    const proxy = await startHttpServer((request, response) => {
      origins.push(new URL(request.url).origin);
      const relayResponse = (upstreamResponse) =>
        upstreamResponse.pipe(response.writeHead(upstreamResponse.statusCode, upstreamResponse.headers));
      request.pipe(forwardRequest(request.url, { method: request.method, headers: request.headers }, relayResponse));
    });
    await locateMockModel({ HTTP_PROXY: proxy.url, NO_PROXY: '127.0.0.1' }, { includeWeights: false });
    expect(origins).toEqual([]);
    await locateMockModel({ http_proxy: proxy.url.replace('http://', '') });
    expect(origins).toContain(hub.url);
    origins.length = 0;
    await locateMockModel({ ALL_PROXY: proxy.url.replace('http', 'socks5'), HF_HOME: createTempDirectory() });
    expect(origins).toEqual([]);
    await locateMockModel({ ALL_PROXY: proxy.url, HF_HOME: createTempDirectory() });
    expect(origins).toContain(hub.url);
  });

  test('opens a CONNECT tunnel through the proxy for an https endpoint', async () => {
    const proxy = await startHttpServer();
    const tunnels = [];
    proxy.server.on('connect', (request, socket) => {
      tunnels.push(`http://${request.url}`);
      socket.end('HTTP/1.1 403 Forbidden\r\n\r\n');
    });
    const env = { HTTPS_PROXY: proxy.url, HF_ENDPOINT: hub.url.replace('http', 'https') };
    await expect(locateMockModel(env)).rejects.toThrow(/Cannot reach https:/);
    expect(tunnels).toContain(hub.url);
  });
});

describe('the error', () => {
  const gateModel = () =>
    interceptRequests('/resolve/', (response) => response.writeHead(401, { 'x-error-code': 'GatedRepo' }).end());
  const setFile = (file, json) => hub.files.set(file, Buffer.from(JSON.stringify(json)));

  test.each([
    ['a gated model', gateModel, /is gated\. Accept its terms at http.*owner\/tiny and set HF_TOKEN/],
    ['a missing model', () => interceptRequests('/', (response) => response.writeHead(401).end()), /has no such model/],
    ['a lost connection', () => interceptRequests('/', (response) => response.destroy()), /Cannot reach http:\/\/127/],
    ['a rate limit', () => interceptRequests('/', (response) => response.writeHead(429).end()), /HTTP 429/],
    ['a sign-in page', () => interceptRequests('/', (response) => response.end('<html>')), /Check HF_ENDPOINT/],
    [
      'an invalid commit hash',
      () => interceptRequests('/', (response) => response.end('{"sha":"../x"}')),
      /Check HF_ENDPOINT/,
    ],
    [
      'an unsupported architecture',
      () => setFile('config.json', { ...TINY_MODELS.qwen3, model_type: 'mixtral' }),
      /"mixtral" is not/,
    ],
    ['no safetensors', () => hub.files.delete(WEIGHTS_FILE), /has no model\.safetensors/],
    ['no tokenizer', () => hub.files.delete('tokenizer.json'), /has no tokenizer\.json/],
  ])('for %s is thrown before any weights are requested', async (_, arrange, message) => {
    arrange();
    expect(await getSetupErrorMessage(locateMockModel)).toMatch(message);
    expect(listWeightRequests()).toEqual([]);
  });

  test.each([
    ['HF_HUB_OFFLINE', 'true'],
    ['HF_TOKEN', 'secret\nsecret'],
    ['HUGGING_FACE_HUB_TOKEN', 'secret secret'],
    ['HF_ENDPOINT', 'secret'],
    ['HTTPS_PROXY', 'ftp://user:secret@127.0.0.1'],
  ])('for %s names the variable, omits its value and sends no request', async (variable, value) => {
    const message = await getSetupErrorMessage(() => locateMockModel({ [variable]: value }));
    expect(message).toContain(variable);
    expect(message).not.toContain('secret');
    expect(hub.requests).toEqual([]);
  });
});

describe('a revision', () => {
  const commit = 'ab'.repeat(20);

  test.each(['v1.0', 'refs/pr/7', commit])('%s has its own snapshot, which then loads offline', async (revision) => {
    await locateMockModel();
    hub.commitsByRef.set(revision === commit ? 'dev' : revision, commit);
    hub.files.set('generation_config.json', Buffer.from('{"temperature": 0.5}'));
    const offline = { HF_HUB_OFFLINE: '1' };
    await expect(locateMockModel(offline, { revision })).rejects.toThrow(`Revision ${revision} of ${MOCK_ID} is not`);

    const expected = { name: MOCK_ID, directory: getCachePath('snapshots', commit), commit };
    expect(await locateMockModel({}, { revision })).toEqual(expected);
    expect(readFileSync(join(expected.directory, 'generation_config.json'), 'utf8')).toContain('0.5');
    expect(listWeightRequests()).toHaveLength(1);
    expect(await locateMockModel(offline, { revision })).toEqual(expected);
    expect(await locateMockModel(offline, { revision: commit.toUpperCase() })).toEqual(expected);
    expect(await locateMockModel(offline, { revision: 'main' })).toEqual({
      name: MOCK_ID,
      directory: getSnapshotPath(),
    });
  });

  test('is rejected if the Hub lacks it, or if the model is a directory', async () => {
    await expect(locateMockModel({}, { revision: 'a/b' })).rejects.toThrow('has no branch, tag or commit "a/b"');
    await expect(locateModel(writeTinyCheckpoint('llama'), { revision: 'v1' })).rejects.toThrow('needs a Hub model');
  });
});
