import { countPackedTokens, readTokenLogprobs } from '../../src/common/packed-logprobs.ts';
import { GREEDY_SAMPLING } from '../../src/common/sampling-options.ts';
import { EngineClient } from '../../src/engine/engine-client.ts';
import { EngineCore } from '../../src/engine/engine-core.ts';
import { createKvConnector } from '../../src/engine/kv-connector/create-kv-connector.ts';
import { HostTier } from '../../src/kv-cache/host-tier/host-tier.ts';
import { KvCacheManager } from '../../src/kv-cache/kv-cache-manager.ts';

/**
 * An `EngineClient` and an `EngineCore` on the calling thread. It steps once per iteration of the event loop or, with
 * `manual: true`, only when `engine.step()` is called. `engine.core` and `engine.kvCache` are exposed for inspection.
 * `wallMs()` is the clock for lease expiry. `transferChannel` and `hostCacheBytes` enable offloading; `connector` is
 * any other `KvConnector`.
 */
export function startLocalEngine(runner, options = {}) {
  const { prefixCache = true, speculation = false, maxQueue = 1024, nowMs, wallMs, manual = false } = options;
  const { transferChannel, hostCacheBytes, maxRetentionMs } = options;
  const kvCache = new KvCacheManager(runner.limits, { ...options, prefixCache }, wallMs);
  const hostPool = hostCacheBytes && runner.transfer.createHostPool(hostCacheBytes);
  const hostTier = hostPool && new HostTier(kvCache, hostPool, options, wallMs);
  const connector = options.connector ?? createKvConnector(runner, kvCache, hostTier, transferChannel);
  const core = new EngineCore(runner, kvCache, { ...options, speculation }, connector, nowMs);
  let isClosed = false;
  let timer;
  let holdTimer;

  function step() {
    core.step();
    engine.handleOutputs(core.takeOutputs());
  }

  function scheduleStep() {
    if (manual || isClosed) return;
    timer ??= setImmediate(() => {
      timer = undefined;
      try {
        step();
        clearTimeout(holdTimer);
        if (core.hasWork) scheduleStep();
        else if (core.scheduler.waiting.heldCount > 0) holdTimer = setTimeout(scheduleStep, core.getWakeDelayMs());
      } catch (error) {
        engine.handleWorkerExit(error);
      }
    });
  }

  const transport = {
    send(command) {
      core.handleCommand(command);
      scheduleStep();
    },
    async close() {
      clearImmediate(timer);
      if (!isClosed) runner.close();
      isClosed = true;
    },
  };
  const engine = new EngineClient(runner.limits, maxQueue, transport, core.takeOutputs(), maxRetentionMs);
  return Object.assign(engine, { core, kvCache, hostPool, hostTier, step });
}

/** A greedy `EngineRequest`. `sampling` overrides individual options. */
export function createEngineRequest(promptTokenIds, { sampling, ...overrides } = {}) {
  return {
    promptTokenIds: Int32Array.from(promptTokenIds),
    cacheScope: '',
    choiceCount: 1,
    maxTokens: 8,
    minTokens: 0,
    stopTokenIds: [],
    sampling: { ...GREEDY_SAMPLING, ...sampling },
    ...overrides,
  };
}

/** Submits a request and returns a result that is updated by each event. `done` resolves to it after the last event. */
export function trackRequest(engine, request) {
  const createChoiceLists = () => Array.from({ length: request.choiceCount }, () => []);
  const result = { request, events: [], tokens: createChoiceLists(), logprobs: createChoiceLists(), reasons: [] };
  let openChoiceCount = request.choiceCount;
  const { promise, resolve } = Promise.withResolvers();
  result.done = promise;
  result.handle = engine.submit(request, (event) => {
    result.events.push(event);
    if (event.type === 'started') Object.assign(result, { cachedTokens: event.cachedTokens, started: event });
    if (event.type === 'promptLogprobs')
      result.promptLogprobs = Array.from({ length: countPackedTokens(event.logprobs) - 1 }, (_, index) =>
        readTokenLogprobs(event.logprobs, index + 1),
      );
    if (event.type === 'token') result.tokens[event.choice].push(event.token);
    if (event.logprobs && event.type === 'token') result.logprobs[event.choice].push(event.logprobs);
    if (event.type === 'finished') result.reasons[event.choice] = event.reason;
    if (event.type === 'failed') Object.assign(result, { failure: event.message, failureCode: event.code });
    if (event.type === 'failed' || (event.type === 'finished' && --openChoiceCount === 0)) resolve(result);
  });
  return result;
}
