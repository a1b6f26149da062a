import { createClient } from '@redis/client';
import { afterAll, expect, onTestFinished, test } from 'vitest';
import { MODEL_NAME, ROUTER_FLAGS, ROUTERS, startRouter, startWorker } from '../../../bench/support/fleet.ts';
import { startRedis } from '../../../bench/support/redis-server.ts';
import { killProcesses } from '../../../bench/support/subprocess.ts';
import { buildFleetRequest, createFirstTurn, mapBelowOverloadThreshold, PAGE_SIZE } from '../../support/fleet/chats.ts';
import { selectSweep } from '../../support/sweep.ts';
import { createTestClient, waitUntil } from '../../support/test-server.ts';
import { startTieredServer } from '../../support/tiers/tiered-server.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const CHAT_PATH = '/v1/chat/completions';
const [CHAT_COUNT, LONG_OUTPUT_TOKENS] = [16, 300];
const RUNNING_METRIC = `vllm:num_requests_running{model_name="${MODEL_NAME}",engine="0"}`;
/** Without speculation, all first turns together take fewer steps, and one long output takes more. */
const STALL_ENV = {
  NODE_OPTIONS: `--import=${new URL('../../support/fleet/stall-runner.ts', import.meta.url)}`,
  STALL_AT_STEP: String(LONG_OUTPUT_TOKENS / 2),
};
afterAll(killProcesses);

async function waitUntilSaved({ url }, responses) {
  const pageCount = responses.reduce((sum, { usage }) => sum + Math.ceil((usage.total_tokens - 1) / PAGE_SIZE), 0);
  const redis = await createClient({ url }).connect();
  onTestFinished(() => redis.destroy());
  await waitUntil(async () => {
    const keys = await redis.keys('*');
    expect(keys.filter((key) => !key.endsWith('branches') && !key.startsWith('reprise:sync:'))).toHaveLength(pageCount);
  });
}

test.each(selectSweep(['smg'], Object.keys(ROUTERS)))(
  "behind %s, a killed worker's requests fail over, and hit in the remote tier",
  async (name) => {
    const redis = await startRedis();
    onTestFinished(redis.stop);
    const model = writeTinyCheckpoint('llama');
    // `startTieredServer` always loads from a tier. The cost model might prefer recomputing on this tiny model.
    const settings = {
      remoteCacheUrl: redis.url,
      servedModelName: MODEL_NAME,
      runner: { kvTokens: 32_768, threads: 1 },
    };
    const [failingWorker, survivingWorker] = await Promise.all([
      startWorker(model, ['--kv-tokens', 32_768, '--remote-cache', redis.url, '--no-speculation'], STALL_ENV),
      startTieredServer(model, settings),
    ]);
    const router = await startRouter(
      name,
      [failingWorker, survivingWorker],
      ['--policy', 'cache_aware', ...ROUTER_FLAGS[name]],
    );
    onTestFinished(router.kill);
    const client = createTestClient(router.url);
    const sendAll = (bodies, fields) =>
      Promise.all(bodies.map((body) => client.postJson(CHAT_PATH, { ...body, ...fields })));

    const bodies = Array.from({ length: CHAT_COUNT }, (_, index) =>
      buildFleetRequest(createFirstTurn(`failover ${index}`)),
    );
    const firstResponses = await mapBelowOverloadThreshold(bodies, (body) => client.postJson(CHAT_PATH, body));
    await waitUntilSaved(redis, firstResponses);

    const inFlight = sendAll(bodies, { max_tokens: LONG_OUTPUT_TOKENS });
    await waitUntil(async () =>
      expect((await createTestClient(failingWorker.url).readMetrics())[RUNNING_METRIC]).toBeGreaterThan(0),
    );
    await failingWorker.kill();
    const [retried, later] = await Promise.all([inFlight, sendAll(bodies)]);

    for (const [index, { usage, choices }] of firstResponses.entries()) {
      const fullPageTokens = usage.prompt_tokens - 1 - ((usage.prompt_tokens - 1) % PAGE_SIZE);
      for (const response of [retried[index], later[index]]) {
        expect(response.usage.prompt_tokens_details.cached_tokens).toBeGreaterThanOrEqual(fullPageTokens);
      }
      expect(retried[index].usage.completion_tokens).toBe(LONG_OUTPUT_TOKENS);
      expect(later[index].choices).toEqual(choices);
    }
    expect((await survivingWorker.readMetrics())['reprise_tier_loaded_tokens_total{tier="remote"}']).toBeGreaterThan(0);
  },
);
