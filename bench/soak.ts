// Soak test: sends valid, slow, aborted and malformed requests to a server on loopback, then checks its responses, its
// page accounting and its memory growth. See docs/contributing.md.
import { mkdtempDisposableSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Command } from 'commander';
import { createArgumentParser } from '../src/server/config/flags.ts';
import { integerInRange } from '../src/server/config/value-types.ts';
import { BEHAVIOR_NAMES, createReferenceClient, runConversation, type SoakContext, TENANTS } from './soak/clients.ts';
import { createMemoryMonitor } from './soak/memory.ts';
import { createArray } from './support/arrays.ts';
import { startWorker } from './support/fleet.ts';
import { readMetrics } from './support/read-metrics.ts';
import { writeTinyModel } from './support/tiny-model.ts';
import { DIALECT_NAMES } from './support/wire-formats.ts';

const ADMIN_KEY = 'operator';
const POOL_TOKENS = 2048;
/** Small enough that the disk tier evicts too. */
const DISK_CACHE_SIZE = '32MiB';
const CONVERSATIONS_PER_BURST = 10;
/** In a shorter run, heaps and caches have not reached their steady-state size. */
const MIN_MINUTES_FOR_MEMORY_CHECK = 15;
const MAX_MEMORY_GROWTH = 0.05;
const MAX_PRINTED_FAILURES = 10;

const parsePositiveNumber = createArgumentParser({
  expected: 'a number above 0',
  parse: (text) => (Number(text) > 0 ? Number(text) : undefined),
});
const command = new Command('npm run soak --')
  .argument('[flags...]', 'flags for the server under test, after a second --')
  .option('--minutes <number>', 'the duration of the load', parsePositiveNumber, 20)
  .option('--rate <number>', 'the maximum requests per second', parsePositiveNumber, 10)
  .option('--chats <number>', 'the number of distinct conversations', createArgumentParser(integerInRange(1)), 300)
  .option('--seed <number>', 'the random seed of all requests', createArgumentParser(integerInRange(0)), 1)
  .parse();
const { minutes, rate, chats, seed } = command.opts<Record<'minutes' | 'rate' | 'chats' | 'seed', number>>();
process.once('SIGINT', () => process.exit(130));
process.once('SIGTERM', () => process.exit(143));

const model = writeTinyModel();
const keyEnv = { REPRISE_API_KEYS: String(TENANTS.map((name) => `${name}:${name}`)), REPRISE_ADMIN_KEY: ADMIN_KEY };
const dataDirectory = mkdtempDisposableSync(join(tmpdir(), 'reprise-soak-'));
process.once('exit', dataDirectory.remove);
const tierFlags = ['--data-dir', dataDirectory.path, '--disk-cache', DISK_CACHE_SIZE];
const memoryMonitor = createMemoryMonitor();
const [server, referenceServer] = await Promise.all([
  startWorker(model, ['--kv-tokens', POOL_TOKENS, ...tierFlags, ...command.args], { ...keyEnv, ...memoryMonitor.env }),
  startWorker(model, ['--kv-tokens', POOL_TOKENS, '--no-prefix-cache', '--no-speculation']),
]);
const counters = new Map<string, number>();
const getCount = (name: string) => counters.get(name) ?? 0;
let failureCount = 0;

async function applyLoad(): Promise<void> {
  const context: SoakContext = {
    url: server.url,
    requestReference: createReferenceClient(referenceServer.url),
    incrementCounters(...names) {
      for (const name of names) counters.set(name, getCount(name) + 1);
    },
    recordFailure(message) {
      if (++failureCount <= MAX_PRINTED_FAILURES) console.error(message.slice(0, 1000));
    },
  };
  const startMs = performance.now();
  let reportedMinutes = 0;
  // Conversations start in bursts, so that they overflow the pool even at a low rate.
  for (let offset = 0; performance.now() - startMs < minutes * 60_000; offset += CONVERSATIONS_PER_BURST) {
    // Keys repeat after `chats`: unique text would keep filling the server's bounded histories and resemble a leak.
    const keys = createArray(CONVERSATIONS_PER_BURST, (index) => `seed ${seed}, chat ${(offset + index) % chats}`);
    await Promise.all([sleep((3000 * keys.length) / rate), ...keys.map((key) => runConversation(key, context))]);
    if (performance.now() - startMs < (reportedMinutes + 1) * 60_000) continue;
    console.error(`minute ${++reportedMinutes}: ${getCount('compared')} responses compared`);
  }
}

/** Polls for up to 5 s until no page is active, and returns the page counts. */
async function readIdlePageCounts() {
  for (let attempt = 0; ; attempt++) {
    const metrics = await readMetrics(server.url, ADMIN_KEY);
    const getPageCount = (state: string) => metrics[`reprise_kv_pages{state="${state}"}`]!;
    const counts = { active: getPageCount('active'), cached: getPageCount('cached'), free: getPageCount('free') };
    if (counts.active === 0 || attempt === 50) return counts;
    await sleep(100);
  }
}

function reportCheck(passed: boolean, summary: string): void {
  console.log(`${passed ? 'ok    ' : 'FAILED'} ${summary}`);
  if (!passed) process.exitCode = 1;
}

function checkResponses(): void {
  const kinds = [...DIALECT_NAMES, ...BEHAVIOR_NAMES];
  reportCheck(
    kinds.every((kind) => getCount(kind) > 0),
    `requests: ${kinds.map((kind) => `${getCount(kind)} ${kind}`).join(', ')}`,
  );
  reportCheck(
    failureCount === 0 && getCount('nonEmpty') > getCount('compared') / 2,
    `responses: ${getCount('compared')} equal to the reference, ${getCount('empty')} of them empty; ` +
      `${failureCount} wrong or failed`,
  );
  reportCheck(getCount('validated') > 0, `schemas: ${getCount('validated')} complete outputs are valid`);
}

async function checkMetrics(): Promise<void> {
  const metrics = await readMetrics(server.url, ADMIN_KEY);
  const preemptionCount = metrics.reprise_preemptions_total!;
  const reusedTokens = metrics.reprise_reused_tokens_total!;
  const evictedTokens = metrics.reprise_evicted_tokens_total!;
  reportCheck(
    preemptionCount > 0 && reusedTokens > 0 && evictedTokens > 0,
    `pressure: ${preemptionCount} preemptions, ${reusedTokens} tokens reused, ${evictedTokens} evicted`,
  );
  const sumOverTiers = (name: string) =>
    Object.entries(metrics)
      .filter(([series]) => series.startsWith(`reprise_tier_${name}_total{`))
      .reduce((sum, [, value]) => sum + value, 0);
  const loadedTokens = sumOverTiers('loaded_tokens');
  const tierFailureCount = sumOverTiers('failures');
  const corruptCount = sumOverTiers('corrupt_entries');
  reportCheck(
    loadedTokens > 0 && tierFailureCount + corruptCount === 0,
    `tiers: ${loadedTokens} tokens loaded, ${tierFailureCount} failures, ${corruptCount} corrupt`,
  );
}

async function checkPageAccounting(pageCount: number): Promise<void> {
  const { active, cached, free } = await readIdlePageCounts();
  const headers = { authorization: `Bearer ${ADMIN_KEY}` };
  await fetch(`${server.url}/reset_prefix_cache`, { method: 'POST', headers });
  const freeAfterReset = (await readIdlePageCounts()).free;
  reportCheck(
    active === 0 && cached + free === pageCount && freeAfterReset === pageCount,
    `pages: ${active} active, ${cached} cached and ${free} free of ${pageCount}; ${freeAfterReset} free after a reset`,
  );
}

function checkMemory(): void {
  for (const [kind, quartersMib] of Object.entries(memoryMonitor.getQuarterMedians())) {
    const summary = `${kind} memory: ${quartersMib.map((size) => size.toFixed(1)).join(', ')} MiB, by quarter`;
    if (minutes >= MIN_MINUTES_FOR_MEMORY_CHECK) {
      reportCheck(quartersMib[3]! <= quartersMib[1]! * (1 + MAX_MEMORY_GROWTH), summary);
    } else console.log(`       ${summary}; not checked below ${MIN_MINUTES_FOR_MEMORY_CHECK} minutes`);
  }
}

const pageCount = (await readIdlePageCounts()).free;
await applyLoad();
checkResponses();
await checkMetrics();
await checkPageAccounting(pageCount);
checkMemory();
const [{ status, stderr }] = await Promise.all([server.stop(), referenceServer.stop()]);
reportCheck(status === 0 && stderr === '', `exit: status ${status} on SIGTERM, with ${stderr || 'no errors logged'}`);
