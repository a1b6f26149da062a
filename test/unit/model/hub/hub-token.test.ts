import { mkdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeEach, expect, test } from 'vitest';
import { locateModel } from '../../../../src/model/locate-model.ts';
import { MOCK_ID, startMockHub } from '../../../support/mock-hub.ts';
import { getSetupErrorMessage } from '../../../support/setup-error.ts';
import { writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const checkpoint = writeTinyCheckpoint('qwen3');
let hub;
let tokenPath;
beforeEach(async () => {
  hub = await startMockHub(checkpoint);
  tokenPath = join(hub.env.HF_HOME, 'token');
  writeFileSync(tokenPath, 'saved-secret\r\n');
  writeFileSync(join(hub.env.HF_HOME, 'other-token'), 'other-secret');
  writeFileSync(join(hub.env.HF_HOME, 'stored_tokens'), '[oauth-work]\nhf_token = profile-secret\nexpires_at = 1\n');
});

const locateMockModel = (env) => locateModel(MOCK_ID, { env: { ...hub.env, ...env } });

function listSentTokens() {
  const hubRequests = hub.requests.filter(({ path }) => !path.startsWith('/storage/'));
  return [...new Set(hubRequests.map(({ authorization }) => authorization?.replace('Bearer ', '')))];
}

test.each([
  [{}, 'saved-secret'],
  [{ HF_TOKEN: 'new', HUGGING_FACE_HUB_TOKEN: 'old' }, 'new'],
  [{ HF_TOKEN: '', HUGGING_FACE_HUB_TOKEN: 'old\n' }, 'old'],
  [{ HF_TOKEN: ' ' }, 'saved-secret'],
  [{ HF_TOKEN_PATH: '$HF_HOME/other-token' }, 'other-secret'],
  [{ HF_PROFILE: 'work', HF_TOKEN: 'new' }, 'profile-secret'],
  [{ HF_PROFILE: 'unknown', HF_TOKEN: 'new' }, undefined],
  [{ HF_HUB_DISABLE_IMPLICIT_TOKEN: '1' }, undefined],
  [{ HF_HUB_DISABLE_IMPLICIT_TOKEN: 'True', HF_TOKEN: 'new', HF_PROFILE: 'work' }, undefined],
  [{ HF_HUB_DISABLE_IMPLICIT_TOKEN: '0' }, 'saved-secret'],
])('with %j, the token sent is %s', async (env, expectedToken) => {
  await locateMockModel(env);
  expect(listSentTokens()).toEqual([expectedToken]);
});

test.each([
  [401, {}],
  [403, {}],
  [401, { HF_TOKEN: 'revoked' }],
])('a token that gets HTTP %i does not block a public model, with %j', async (status, env) => {
  hub.intercept = (request, response) => request.headers.authorization && response.writeHead(status).end();
  expect((await locateMockModel(env)).name).toBe(MOCK_ID);
});

test.each([
  ['corrupt', () => writeFileSync(tokenPath, 'saved\0secret')],
  ['unreadable', () => mkdirSync(tokenPath)],
])('a token file that is %s does not block a public model', async (_, createTokenFile) => {
  rmSync(tokenPath);
  createTokenFile();
  await locateMockModel();
  expect(listSentTokens()).toEqual([undefined]);
});

test.each([
  [401, {}, /is gated.*the token from \S+\/token\. That token was rejected/],
  [403, { HUGGING_FACE_HUB_TOKEN: 'secret' }, /is gated.*the token from HUGGING_FACE_HUB_TOKEN\.$/],
  [401, { HF_HUB_DISABLE_IMPLICIT_TOKEN: '1' }, /is gated.*unset HF_HUB_DISABLE_IMPLICIT_TOKEN/],
])("a gated model's HTTP %i with %j names the token's source", async (status, env, expectedMessage) => {
  hub.intercept = ({ url, headers }, response) =>
    url.includes('/resolve/') &&
    response.writeHead(headers.authorization ? status : 401, { 'x-error-code': 'GatedRepo' }).end();
  const message = await getSetupErrorMessage(() => locateMockModel(env));
  expect(message).toMatch(expectedMessage);
  expect(message).not.toContain('secret');
});
