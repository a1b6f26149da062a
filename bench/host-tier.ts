// The host tier's costs on the host, for an 8B model's 128 KiB of KV per token: node bench/host-tier.ts
// The GPU and its bus are estimates on a virtual clock. The CPU times and the commit rate are measured.
import { setTimeout } from 'node:timers/promises';
import type { HostPool, PageCopy } from '../src/common/page-layout.ts';
import { EngineCore } from '../src/engine/engine-core.ts';
import { createKvConnector } from '../src/engine/kv-connector/create-kv-connector.ts';
import { forEachEvent } from '../src/engine/protocol.ts';
import { HostTier } from '../src/kv-cache/host-tier/host-tier.ts';
import { KvCacheManager } from '../src/kv-cache/kv-cache-manager.ts';
import { requireAddon } from '../src/native/addon.ts';
import type { Runner } from '../src/runner/runner.ts';
import { createArray } from './support/arrays.ts';
import { createEngineRequest, createRandomTokens } from './support/engine-requests.ts';
import { loadRunner } from './support/null-runner.ts';
import { computeMedian } from './support/timing.ts';

const [PAGE_SIZE, PAGE_BYTES] = [64, 2 ** 23];
const [POOL_PAGES, TIER_PAGES] = [6400, 16_384];
const HISTORY_TOKENS = 100_000;
/** A step takes `STEP_MS`, and prefill runs at 30,000 tokens/s. The bus moves 50 GB/s. */
const [STEP_MS, TOKEN_MS, PAGE_COPY_MS] = [6, 1 / 30, PAGE_BYTES / 50e6];
/** Four idle cores commit memory at an assumed 8 GB/s. */
const PAGE_COMMIT_MS = PAGE_BYTES / 8e6;

function createTimedHostPool(clock: { nowMs: number }): HostPool {
  const changes: { slot: number; isCommitted: boolean; endMs: number }[] = [];
  let busEndMs = 0;
  const copyPages = (copies: readonly PageCopy[]) => {
    busEndMs = Math.max(busEndMs, clock.nowMs) + copies.length * PAGE_COPY_MS;
  };
  return {
    pageCount: TIER_PAGES,
    pageBytes: PAGE_BYTES,
    save: copyPages,
    load: copyPages,
    createFence() {
      const endMs = busEndMs;
      return { isComplete: () => clock.nowMs >= endMs };
    },
    submit: (slot, isCommitted) =>
      changes.push({ slot, isCommitted, endMs: Math.max(changes.at(-1)?.endMs ?? 0, clock.nowMs) + PAGE_COMMIT_MS }),
    takeResults: () => changes.splice(0, changes.findLastIndex(({ endMs }) => endMs <= clock.nowMs) + 1),
    close() {},
  };
}

/** An asynchronous runner whose `collect` advances `clock` to the step's end. */
function createTimedRunner(clock: { nowMs: number }): Runner {
  const limits = { pageSize: PAGE_SIZE, pageCount: POOL_PAGES, maxModelLength: 2 ** 17, maxBatchTokens: 8192 };
  const { runner } = loadRunner(limits);
  const steps: { input: Parameters<Runner['submit']>[0]; endMs: number }[] = [];
  let deviceEndMs = 0;
  return {
    ...runner,
    limits: { ...runner.limits, isAsynchronous: true },
    submit(input) {
      const tokenCount = input.sequences.reduce((sum, { tokens }) => sum + tokens.length, 0);
      deviceEndMs = Math.max(deviceEndMs, clock.nowMs) + Math.max(STEP_MS, tokenCount * TOKEN_MS);
      steps.push({ input, endMs: deviceEndMs });
    },
    isBusy: () => clock.nowMs < deviceEndMs,
    sample(requests) {
      runner.submit(steps[0]!.input);
      runner.sample(requests);
    },
    collect() {
      clock.nowMs = Math.max(clock.nowMs, steps.shift()!.endMs);
      return runner.collect();
    },
    copyPages() {},
  };
}

function startEngine(hasHostTier: boolean) {
  const clock = { nowMs: 0 };
  const getTimeMs = () => clock.nowMs;
  const runner = createTimedRunner(clock);
  const kvCache = new KvCacheManager(runner.limits, { prefixCache: true }, getTimeMs);
  const tier = hasHostTier ? new HostTier(kvCache, createTimedHostPool(clock), {}, getTimeMs) : undefined;
  const connector = createKvConnector(runner, kvCache, tier, undefined);
  const core = new EngineCore(runner, kvCache, { speculation: false, admission: 'arrival' }, connector, getTimeMs);
  let nextId = 0;
  function submit(tokens: Int32Array, maxTokens: number): number {
    core.handleCommand({ type: 'submit', id: nextId, request: createEngineRequest(tokens, maxTokens) });
    return nextId++;
  }
  /** Submits `prompts` together, and steps until they have finished. */
  function runRequests(prompts: readonly Int32Array[], maxTokens: number) {
    const [startMs, startCpu] = [clock.nowMs, process.threadCpuUsage()];
    const openIds = new Set(prompts.map((tokens) => submit(tokens, maxTokens)));
    let [stepCount, cachedTokens] = [0, 0];
    for (; openIds.size > 0; stepCount++) {
      clock.nowMs += core.hasWork ? core.getDeferralMs() : 1;
      core.step();
      forEachEvent(core.takeOutputs(), (id, event) => {
        if (event.type === 'started' && openIds.has(id)) cachedTokens += event.cachedTokens;
        if (event.type === 'finished') openIds.delete(id);
      });
    }
    const { user, system } = process.threadCpuUsage(startCpu);
    return { elapsedMs: clock.nowMs - startMs, cpuMs: (user + system) / 1000, stepCount, cachedTokens };
  }
  return { kvCache, tier, submit, runRequests };
}

function reportMissOverhead(): void {
  const engines = [startEngine(false), startEngine(true)];
  const prefix = createRandomTokens(4096);
  const rounds = createArray(21, () => {
    const prompts = createArray(64, () => Int32Array.from([...prefix, ...createRandomTokens(256)]));
    return engines.map((engine) => engine.runRequests(prompts, 128));
  });
  console.log('64 requests of 4,096 shared and 256 new tokens, with 128 output tokens each:');
  for (const [index, name] of ['without the tier', 'with it'].entries()) {
    const { elapsedMs, stepCount } = rounds.at(-1)![index]!;
    const stepUs = computeMedian(rounds.map((round) => (1000 * round[index]!.cpuMs) / round[index]!.stepCount));
    console.log(`  ${name}: ${elapsedMs.toFixed(0)} ms, ${stepCount} steps, ${stepUs.toFixed(0)} µs of CPU per step`);
  }
}

function reportHistories(): void {
  const engine = startEngine(true);
  const histories = createArray(9, () => createRandomTokens(HISTORY_TOKENS));
  const tier = engine.tier!;
  const savePages = tier.savePages.bind(tier);
  let lateBytes = 0;
  tier.savePages = (pages) => {
    lateBytes -= tier.getStats().savedBytes;
    savePages(pages);
    lateBytes += tier.getStats().savedBytes;
  };
  const prefill = engine.runRequests(histories, 1);
  const tokensPerSecond = (1000 * histories.length * HISTORY_TOKENS) / prefill.elapsedMs;
  const [savedCount, lateCount] = [tier.getStats().savedBytes / PAGE_BYTES, lateBytes / PAGE_BYTES];
  const evictedCount = histories.length * Math.ceil(HISTORY_TOKENS / PAGE_SIZE) - engine.kvCache.getStats().cachedPages;
  console.log(
    `A prefill of ${tokensPerSecond.toFixed(0)} tokens/s evicts ${evictedCount} pages. ` +
      `${savedCount} are saved, and a step waits for ${lateCount} of them.`,
  );
  console.log('Time to the first token of an evicted history:');
  const reportLoad = (name: string, index: number) => {
    const { elapsedMs, cpuMs, cachedTokens: hitTokens } = engine.runRequests([histories[index]!], 1);
    console.log(`  ${name}: ${elapsedMs.toFixed(0)} ms, ${cpuMs.toFixed(0)} ms of CPU, ${hitTokens} tokens hit`);
  };
  reportLoad('on an idle server', 1);
  for (let count = 0; count < 16; count++) engine.submit(createRandomTokens(100), 4096);
  reportLoad('beside 16 decoding requests', 2);
}

async function reportCommitRate(): Promise<void> {
  const pageCount = 256;
  const arena = new (requireAddon().HostArena)(pageCount, PAGE_BYTES);
  const [startMs, startCpu] = [performance.now(), process.cpuUsage()];
  for (let page = 0; page < pageCount; page++) arena.submit(page, true);
  for (let count = 0; count < pageCount; count += arena.takeResults().length) await setTimeout(5);
  const { user, system } = process.cpuUsage(startCpu);
  const getRate = (ms: number) => ((pageCount * PAGE_BYTES) / ms / 1e6).toFixed(1);
  console.log(
    `Committing memory: ${getRate(performance.now() - startMs)} GB/s, ${getRate((user + system) / 1000)} GB/s per core`,
  );
  arena.close();
}

reportMissOverhead();
reportHistories();
await reportCommitRate();
