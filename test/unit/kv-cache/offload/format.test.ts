import { cpSync, existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import { DIRECTORY_VERSION } from '../../../../src/common/storage/data-directory.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { corruptEntry } from '../../../support/tiers/corrupt-entry.ts';
import { createPrompt } from '../../../support/tiers/tiered-engine.ts';
import {
  createNamedCache,
  createResponse,
  FAKE_MODEL,
  getJson,
  listLeases,
  sendCompletion,
  startTieredServer,
} from '../../../support/tiers/tiered-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const FIXTURES = resolvePackagePath('test/fixtures/tiers');
const CENTURY_S = 100 * 365 * 86_400;
const model = writeTinyCheckpoint('llama');
const prompt = createPrompt(1, 40);

/** Each format version's fixture is written once. Later releases must open it unchanged. */
async function writeFixture(directory) {
  const now = () => Date.now() + CENTURY_S * 1000;
  const options = { ...FAKE_MODEL, dataDirectory: join(directory, 'data') };
  const server = await startTieredServer(model, { ...options, now });
  await sendCompletion(server, prompt);
  await server.postJson('/cache/pin', { prompt: prompt.slice(0, 20) });
  const expected = {
    response: await createResponse(server),
    cache: await createNamedCache(server, `${CENTURY_S}s`),
  };
  writeFileSync(join(directory, 'expected.json'), JSON.stringify({ ...expected, leases: await listLeases(server) }));
  await server.close();
}

async function expectSameAsColdRun(server, cachedTokens) {
  const cold = await sendCompletion(server, prompt, { cache_salt: 'cold' });
  expect([cold.cachedTokens, await sendCompletion(server, prompt)]).toEqual([0, { ...cold, cachedTokens }]);
}

function copyFixture(name) {
  const dataDirectory = createTempDirectory();
  cpSync(join(FIXTURES, name, 'data'), dataDirectory, { recursive: true });
  return { dataDirectory, ...JSON.parse(readFileSync(join(FIXTURES, name, 'expected.json'))) };
}

test('the current format has a fixture. REPRISE_WRITE_FIXTURE=1 writes a missing one', async () => {
  const directory = join(FIXTURES, `format-${DIRECTORY_VERSION}`);
  if (!existsSync(directory) && process.env.REPRISE_WRITE_FIXTURE) await writeFixture(directory);
  expect(readFileSync(join(directory, 'data', 'reprise-format'), 'utf8')).toBe(`${DIRECTORY_VERSION}\n`);
});

test.each(readdirSync(FIXTURES))('the pages and records of %s are opened', async (name) => {
  const { dataDirectory, response, cache, leases } = copyFixture(name);
  const server = await startTieredServer(model, { ...FAKE_MODEL, dataDirectory });
  expect(readFileSync(join(dataDirectory, 'reprise-format'), 'utf8')).toBe(`${DIRECTORY_VERSION}\n`);
  expect(await listLeases(server)).toEqual(leases);
  await expectSameAsColdRun(server, prompt.length - 1);
  expect(await getJson(server, `/v1/responses/${response.id}`)).toMatchObject({
    id: response.id,
    output: response.output,
  });
  expect(await getJson(server, `/v1beta/${cache.name}`)).toMatchObject({
    name: cache.name,
    expireTime: cache.expireTime,
  });
});

test('a server starts and returns correct output when every file is corrupt', async () => {
  const { dataDirectory, response } = copyFixture('format-1');
  const random = createSeededRandom(1);
  rmSync(join(dataDirectory, 'reprise-format'));
  const paths = readdirSync(dataDirectory, { recursive: true }).map((name) => join(dataDirectory, name));
  for (const path of paths.filter((other) => statSync(other).isFile()))
    writeFileSync(path, corruptEntry(readFileSync(path), random));
  writeFileSync(join(dataDirectory, 'reprise-format'), '');
  const server = await startTieredServer(model, { ...FAKE_MODEL, dataDirectory });
  await expectSameAsColdRun(server, 0);
  expect((await server.request('GET', `/v1/responses/${response.id}`)).status).toBe(404);
  expect((await server.readMetrics())['reprise_tier_failures_total{tier="disk"}']).toBe(4);
});
