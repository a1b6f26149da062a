import { readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { beforeEach, describe, expect, test, vi } from 'vitest';
import { readTimeoutMs } from '../../../../src/model/hub/hub-environment.ts';
import { locateModel } from '../../../../src/model/locate-model.ts';
import { requestedDelays } from '../../../support/fast-timers.ts';
import { MOCK_ID, startMockHub } from '../../../support/mock-hub.ts';
import { getSetupErrorMessage } from '../../../support/setup-error.ts';
import { writeTinyCheckpoint } from '../../../support/tiny-models.ts';

vi.mock('node:timers/promises', () => import('../../../support/fast-timers.ts'));

const checkpoint = writeTinyCheckpoint('qwen3');
const emitWarning = vi.spyOn(process, 'emitWarning').mockImplementation(() => {});
let hub;
beforeEach(async () => {
  hub = Object.assign(await startMockHub(checkpoint), { entriesPerPage: 2 });
  requestedDelays.length = 0;
  emitWarning.mockClear();
});

const locateMockModel = (env) => locateModel(MOCK_ID, { env: { ...hub.env, ...env } });
const sendStatus = (status, headers) => (response) => response.writeHead(status, headers).end();

/** Each of `failures` handles one request whose URL contains `urlPart`. */
function failRequests(urlPart, failures) {
  const remaining = [...failures];
  hub.intercept = (request, response) => {
    if (!request.url.includes(urlPart) || remaining.length === 0) return false;
    remaining.shift()(response);
    return true;
  };
}

async function expectFullDownload(env) {
  const { directory } = await locateMockModel(env);
  expect(readdirSync(directory).sort()).toEqual([...hub.files.keys()].sort());
}

describe.each([
  ['the revision', '/revision/'],
  ['the listing', '/tree/'],
  ['a later page of the listing', 'cursor='],
  ['a small file', '/tokenizer.json'],
  ['the storage host', '/storage/'],
])('a request for %s', (_, urlPart) => {
  test('is retried five times with exponential backoff', async () => {
    failRequests(
      urlPart,
      [429, 500, 503, 408, 529].map((status) => sendStatus(status)),
    );
    await expectFullDownload();
    expect(requestedDelays).toEqual([1000, 2000, 4000, 8000, 8000]);
  });

  test('waits for Retry-After', async () => {
    failRequests(urlPart, [sendStatus(429, { 'retry-after': '120' })]);
    await expectFullDownload();
    expect(requestedDelays).toEqual([121_000]);
    expect(emitWarning.mock.calls).toEqual([[expect.stringMatching(/^Retrying in 121 s: .*HTTP 429/)]]);
  });

  test('is retried after a lost connection and a truncated body', async () => {
    const truncate = (response) =>
      response.writeHead(200, { 'content-length': 99 }).write('', () => response.destroy());
    failRequests(urlPart, [(response) => response.destroy(), truncate]);
    await expectFullDownload();
    expect(requestedDelays).toEqual([250, 1000]);
  });

  test('fails after the sixth attempt', async () => {
    failRequests(urlPart, Array(6).fill(sendStatus(503)));
    expect(await getSetupErrorMessage(locateMockModel)).toContain('HTTP 503');
    expect(requestedDelays).toHaveLength(5);
  });
});

test.each([
  [429, { ratelimit: '"api";r=0;t=55', 'retry-after': '2' }, 56_000],
  [429, { ratelimit: '"api";r=7;t=55', 'retry-after': '2' }, 3000],
  [429, { ratelimit: '"api";r=7;t=9, "resolvers"; r=0; t=30' }, 31_000],
  [503, { ratelimit: '"api";r=0;t=55' }, 1000],
  [503, { 'retry-after': '9' }, 10_000],
  [503, { 'retry-after': 'Mon, 01 Jan 2001 00:00:30 GMT', date: 'Mon, 01 Jan 2001 00:00:00 GMT' }, 31_000],
  [429, { 'retry-after': '0' }, 1000],
  [429, { 'retry-after': '-5' }, 1000],
  [429, { 'retry-after': 'soon' }, 1000],
])('HTTP %i with %j is retried after %i ms', async (status, headers, expectedDelayMs) => {
  failRequests('/revision/', [sendStatus(status, headers)]);
  await expectFullDownload();
  expect(requestedDelays).toEqual([expectedDelayMs]);
});

test.each([
  [400, {}, /HTTP 400/],
  [404, { 'retry-after': '1' }, /no such model/],
  [429, { 'retry-after': '86400' }, /HTTP 429.*a delay of 86400 s/],
])('HTTP %i with %j is not retried', async (status, headers, expectedMessage) => {
  failRequests('/revision/', [sendStatus(status, headers)]);
  expect(await getSetupErrorMessage(locateMockModel)).toMatch(expectedMessage);
  expect(hub.requests).toHaveLength(1);
});

test('a usable snapshot is retried briefly, and does not wait for a long rate limit', async () => {
  const { directory } = await locateMockModel();
  rmSync(join(directory, 'tokenizer_config.json'));
  failRequests('/revision/', [sendStatus(429, { 'retry-after': '300' }), sendStatus(503)]);
  expect((await locateMockModel()).directory).toBe(directory);
  expect(requestedDelays).toEqual([]);
  await expectFullDownload();
  expect(requestedDelays).toEqual([1000]);
});

test.each([
  ['HF_HUB_ETAG_TIMEOUT', '/tree/'],
  ['HF_HUB_DOWNLOAD_TIMEOUT', '/storage/'],
])('%s ends a request that gets no response', async (variable, urlPart) => {
  expect(await getSetupErrorMessage(() => locateMockModel({ [variable]: '1m' }))).toContain(
    `${variable} must be an integer`,
  );
  failRequests(urlPart, [() => {}]);
  await expectFullDownload({ [variable]: '1' });
  expect(requestedDelays).toContain(250);
});

test.each([
  ['0', undefined],
  ['300', 300_000],
  ['1500000000', 2 ** 31 - 1],
])('a timeout of %s seconds is read as %s ms, within the maximum timer delay', (seconds, expected) => {
  expect(readTimeoutMs({ HF_HUB_ETAG_TIMEOUT: seconds }, 'HF_HUB_ETAG_TIMEOUT')).toBe(expected);
});
