import { beforeEach, expect, it } from 'vitest';
import { loadLetterEmbedder, ROUTES, sendRequest } from '../../../support/server/route-requests.ts';
import { startTestServer } from '../../../support/test-server.ts';

const cacheOptions = { responseCache: true, semanticCache: true, loadEmbedder: loadLetterEmbedder };
const server = await startTestServer({ scripted: true, ...cacheOptions });
beforeEach(() => server.post('/reset_prefix_cache', {}));

/** The model outputs `§` for the first question, and would output other text for the second. */
async function expectReplay({ path, buildBody }, [first, second], layer, headers) {
  server.setScriptedOutput('§');
  const original = await sendRequest(server, path, buildBody(first), headers);
  const submittedCount = server.submitted.length;
  server.setScriptedOutput('other');
  const replay = await sendRequest(server, path, buildBody(second), headers);
  expect([original.layer, replay.layer, server.submitted.length]).toEqual(['miss', layer, submittedCount]);
  expect(replay.text).toContain('"§"');
  const listEventNames = ({ text }) => text.match(/^(event: .*|data: )/gm);
  expect(listEventNames(replay)).toEqual(listEventNames(original));
}

it.each(ROUTES)('replays an identical request to $name', (route) => expectReplay(route, ['Hi', 'Hi'], 'exact'));

it.each(ROUTES.filter(({ path }) => path !== '/v1/completions'))('replays a similar request to $name', (route) =>
  expectReplay(route, ['silent', 'listen'], 'semantic', { 'x-reprise-semantic-cache': 'on' }),
);
