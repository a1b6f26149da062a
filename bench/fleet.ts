// The hit rate of a fleet behind a cache-aware router, compared with round robin and with one cache of the total size:
// node bench/fleet.ts [smg|sglang-router] [router flags...]
import { formatPercent } from '../src/common/format.ts';
import { type ChatMessage, StreamingClient } from '../src/tools/bench/client.ts';
import { createSeededFractions, createSeededText } from '../src/tools/bench/seeded-random.ts';
import { createArray } from './support/arrays.ts';
import { MODEL_NAME, ROUTER_FLAGS, type RouterName, startRouter, startWorker } from './support/fleet.ts';
import { killProcesses } from './support/subprocess.ts';
import { printMarkdownRow } from './support/tables.ts';
import { writeTinyModel } from './support/tiny-model.ts';

interface FleetWorkload {
  readonly name: string;
  readonly activeChatCount: number;
  readonly systemPromptCount: number;
}

const WORKER_COUNT = 4;
const WORKER_KV_TOKENS = 16_384;
const REQUEST_COUNT = 800;
const CONCURRENCY = 8;
const TURNS_PER_CHAT = 8;
const SYSTEM_PROMPT_TOKENS = 512;
const TURN_TOKENS = 192;
const OUTPUT_TOKENS = 8;
const WORKLOADS: readonly FleetWorkload[] = [
  { name: 'A document each', activeChatCount: 32, systemPromptCount: Infinity },
  { name: 'Eight system prompts', activeChatCount: 48, systemPromptCount: 8 },
  { name: 'One system prompt', activeChatCount: 48, systemPromptCount: 1 },
  { name: 'Too many chats for the fleet', activeChatCount: 64, systemPromptCount: Infinity },
];

const routerName = (process.argv[2] ?? 'smg') as RouterName;
const routerFlags = process.argv.slice(3);

/** The tiny model's tokenizer has one token per byte. */
const createText = (key: string, tokenCount: number) => createSeededText(key, tokenCount).slice(0, tokenCount);

/** Sends turns of the active chats in seeded random order. A finished chat is replaced by a new one. */
async function runWorkload(url: string, { name, activeChatCount, systemPromptCount }: FleetWorkload): Promise<number> {
  const client = new StreamingClient({ url, model: MODEL_NAME });
  let chatCount = 0;
  function createChat(): { id: number; messages: ChatMessage[] } {
    const id = chatCount++;
    const content = createText(`${name} opening ${id % systemPromptCount}`, SYSTEM_PROMPT_TOKENS);
    return { id, messages: [{ role: 'system', content }] };
  }
  const idleChats = createArray(activeChatCount, createChat);
  const randomFractions = createSeededFractions(name, REQUEST_COUNT);
  const totals = { cachedTokens: 0, promptTokens: 0 };
  async function sendTurns(): Promise<void> {
    while (randomFractions.length > 0) {
      const { id, messages } = idleChats.splice(Math.floor(randomFractions.pop()! * idleChats.length), 1)[0]!;
      messages.push({ role: 'user', content: createText(`${name} ${id} ${messages.length}`, TURN_TOKENS) });
      const { text, cachedTokens, promptTokens } = await client.complete({ messages }, OUTPUT_TOKENS);
      messages.push({ role: 'assistant', content: text });
      totals.cachedTokens += cachedTokens!;
      totals.promptTokens += promptTokens!;
      idleChats.push(messages.length > 2 * TURNS_PER_CHAT ? createChat() : { id, messages });
    }
  }
  await Promise.all(createArray(CONCURRENCY, sendTurns));
  await client.close();
  return totals.cachedTokens / totals.promptTokens;
}

/** Starts from empty caches and a new router. Without a routing `policy`, requests go directly to `workers[0]`. */
async function measureHitRate(workers: readonly { url: string }[], workload: FleetWorkload, policy?: string) {
  await Promise.all(workers.map(({ url }) => fetch(`${url}/reset_prefix_cache`, { method: 'POST' })));
  if (!policy) return runWorkload(workers[0]!.url, workload);
  const flags = ['--policy', policy, ...ROUTER_FLAGS[routerName], ...routerFlags];
  const router = await startRouter(routerName, workers, flags);
  return runWorkload(router.url, workload).finally(router.kill);
}

const minimalShape = { hidden_size: 64, intermediate_size: 64, num_attention_heads: 1, num_hidden_layers: 1 };
const model = writeTinyModel({ ...minimalShape, max_position_embeddings: 4096 });
const [largeWorker, ...fleet] = await Promise.all([
  startWorker(model, ['--kv-tokens', WORKER_COUNT * WORKER_KV_TOKENS]),
  ...createArray(WORKER_COUNT, () => startWorker(model, ['--kv-tokens', WORKER_KV_TOKENS])),
]);
console.log(`${WORKER_COUNT} workers of ${WORKER_KV_TOKENS} tokens behind ${routerName}; ${REQUEST_COUNT} requests per cell
| Traffic | One worker | One cache of the total size | Round robin | Cache-aware | Cache-aware / one cache (target: 90%) |
|---|--:|--:|--:|--:|--:|`);
for (const workload of WORKLOADS) {
  const oneWorker = await measureHitRate(fleet.slice(0, 1), workload);
  const oneCache = await measureHitRate([largeWorker], workload);
  const roundRobin = await measureHitRate(fleet, workload, 'round_robin');
  const cacheAware = await measureHitRate(fleet, workload, 'cache_aware');
  const fractions = [oneWorker, oneCache, roundRobin, cacheAware, cacheAware / oneCache];
  printMarkdownRow([workload.name, ...fractions.map(formatPercent)]);
}
killProcesses();
