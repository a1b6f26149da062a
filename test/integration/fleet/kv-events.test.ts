import { execFileSync, spawn } from 'node:child_process';
import { globSync } from 'node:fs';
import { createInterface } from 'node:readline';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { installFleetPackages, startWorker } from '../../../bench/support/fleet.ts';
import { findFreePort, killProcesses } from '../../../bench/support/subprocess.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { buildFleetRequest, createFirstTurn, PAGE_SIZE } from '../../support/fleet/chats.ts';
import { createTestClient, waitUntil } from '../../support/test-server.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const VLLM_VERSION = '0.36.0';
const WHEEL_DIRECTORY = resolvePackagePath('build/vllm-wheel');
const findVllmWheel = () => globSync(`${WHEEL_DIRECTORY}/vllm-${VLLM_VERSION}-*.whl`)[0];

beforeAll(() => {
  if (findVllmWheel()) return;
  // Only two source files are read from it, so this host's Python and platform do not matter.
  const flags = ['--no-deps', '--ignore-requires-python', '--only-binary=:all:', '--platform=manylinux_2_28_x86_64'];
  const args = ['download', ...flags, `--dest=${WHEEL_DIRECTORY}`, `vllm==${VLLM_VERSION}`];
  execFileSync(`${installFleetPackages()}/pip`, args, { stdio: 'pipe' });
});
afterAll(killProcesses);

/** The result's `prefixes` holds one `[salt, tokens]` for each cached block, with all tokens through that block. */
function subscribe(address) {
  const args = ['-B', resolvePackagePath('test/support/fleet/subscriber.py'), findVllmWheel(), address];
  const child = spawn(`${installFleetPackages()}/python`, args, { stdio: ['ignore', 'pipe', 'inherit'] });
  onTestFinished(() => child.kill());
  const state = {};
  createInterface(child.stdout).on('line', (line) => Object.assign(state, { prefixes: JSON.parse(line) }));
  return state;
}

function predictCachedTokens({ prefixes }, salt, tokens) {
  const matching = prefixes.filter(
    ([prefixSalt, ids]) => prefixSalt === salt && ids.every((id, index) => id === tokens[index]),
  );
  return Math.max(0, ...matching.map(([, ids]) => ids.length));
}

test("a subscriber with vLLM's decoder rebuilds the cache, and predicts each request's hit length in full pages", async () => {
  const address = `tcp://127.0.0.1:${await findFreePort()}`;
  const { url } = await startWorker(writeTinyCheckpoint('llama'), ['--kv-tokens', 2048, '--kv-events', address]);
  const server = createTestClient(url);
  const earlySubscriber = subscribe(address);
  await waitUntil(() => expect(earlySubscriber.prefixes).toEqual([]));

  const hitLengths = [];
  for (let index = 0; index < 40; index++) {
    // Nine chats of different lengths, under two salts, overflow the pool. Their reuse distances differ.
    const id = (index * index) % 17;
    const messages = [...createFirstTurn(`chat ${id}`, 30 + 6 * id), { role: 'user', content: `Question ${index}` }];
    const cache_salt = index % 5 === 0 ? 'pepper' : '';
    const body = buildFleetRequest(messages, { cache_salt, max_tokens: 1 });
    const { token_ids: tokens } = await server.postJson('/v1/chat/completions/render', body);
    const roundDownToPage = (count) => count - (count % PAGE_SIZE);
    const predicted = predictCachedTokens(earlySubscriber, cache_salt, tokens.slice(0, -1));
    const { usage } = await server.postJson('/v1/chat/completions', body);
    expect(predicted).toBe(roundDownToPage(usage.prompt_tokens_details.cached_tokens));
    hitLengths.push(predicted);
    await waitUntil(() =>
      expect(predictCachedTokens(earlySubscriber, cache_salt, tokens)).toBe(roundDownToPage(tokens.length)),
    );
  }
  expect(new Set(hitLengths).size).toBeGreaterThan(2);
  expect((await server.readMetrics()).reprise_evicted_tokens_total).toBeGreaterThan(0);

  const sortPrefixes = ({ prefixes }) => prefixes.map(String).sort();
  const expectedPrefixes = sortPrefixes(earlySubscriber);
  const lateSubscriber = subscribe(address);
  await waitUntil(() => expect(sortPrefixes(lateSubscriber)).toEqual(expectedPrefixes));
  await server.postJson('/reset_prefix_cache', {});
  await waitUntil(() => expect([earlySubscriber.prefixes, lateSubscriber.prefixes]).toEqual([[], []]));
});
