import { parentPort, receiveMessageOnPort, workerData } from 'node:worker_threads';
import { reportSetupError, sendReadyMessage, sendStartupProgress } from '../common/threads/worker-thread.ts';
import { HostTier } from '../kv-cache/host-tier/host-tier.ts';
import { tryCreateHostPool } from '../kv-cache/host-tier/try-create-host-pool.ts';
import { KvCacheManager, type KvCacheOptions } from '../kv-cache/kv-cache-manager.ts';
import { startTransferWorker } from '../kv-cache/offload/start-transfer-worker.ts';
import type { StoredLease } from '../kv-cache/offload/stored-leases.ts';
import { hasPersistentTier, type TierConfig } from '../kv-cache/offload/tier.ts';
import type { RunnerLimits } from '../runner/runner.ts';
import type { LoadedRunner, RunnerDescription, RunnerOptions } from '../runner/runner-options.ts';
import { EngineCore, type EngineCoreOptions } from './engine-core.ts';
import { createKvConnector } from './kv-connector/create-kv-connector.ts';
import { OutputBackpressure } from './output-backpressure.ts';
import type { EngineCommand, EngineOutputs } from './protocol.ts';

/** How long shutdown waits for pending saves to the tiers. */
const CLOSE_TIMEOUT_MS = 20_000;
/** How much the stats may lag while steps only generate tokens. */
const MAX_STATS_AGE_MS = 50;

export interface EngineWorkerConfig extends EngineCoreOptions, KvCacheOptions {
  readonly runner: RunnerOptions;
  readonly tiers: TierConfig;
  readonly runnerUrl: string;
  readonly backpressureBuffer: SharedArrayBuffer;
}

/** The worker's first message. Every later message is an `EngineOutputs`. */
export interface WorkerReadyMessage {
  readonly limits: RunnerLimits;
  readonly description: RunnerDescription;
  readonly initialOutputs: EngineOutputs;
  readonly storedLeases: StoredLease[];
}

export type WorkerCommand = EngineCommand | { readonly type: 'close' };

const port = parentPort!;
const config = workerData as EngineWorkerConfig;

async function runEngine({ runner, description, fingerprint = '', hostCache }: LoadedRunner): Promise<void> {
  const tierConfig = { ...config.tiers, maxRetentionMs: config.maxRetentionMs };
  const channel = hasPersistentTier(tierConfig)
    ? await startTransferWorker(tierConfig, runner.transfer!, fingerprint, () => runBusyLoop())
    : undefined;
  const kvCache = new KvCacheManager(runner.limits, config);
  const hostCacheBytes = hostCache ? hostCache.capacityBytes : tierConfig.hostCacheBytes;
  const { hostPool, notes } = tryCreateHostPool(runner.transfer!, hostCacheBytes);
  const hostTier = hostPool && new HostTier(kvCache, hostPool, { ...config, ...hostCache });
  const connector = createKvConnector(runner, kvCache, hostTier, channel);
  const core = new EngineCore(runner, kvCache, config, connector);
  sendReadyMessage<WorkerReadyMessage>({
    limits: runner.limits,
    description: { ...description, notes: [...description.notes, ...notes, ...(channel?.notes ?? [])] },
    initialOutputs: core.takeOutputs(),
    storedLeases: [...(channel?.storedLeases ?? [])],
  });

  const exitThread = () => {
    runner.close();
    hostPool?.close();
    // In a worker, this ends only this thread and its transfer worker.
    process.exit();
  };
  const pollCommand = () => receiveMessageOnPort(port)?.message as WorkerCommand | undefined;
  const backpressure = new OutputBackpressure(config.backpressureBuffer);
  let wakeTimer: NodeJS.Timeout | undefined;
  const sleepFlag = new Int32Array(new SharedArrayBuffer(Int32Array.BYTES_PER_ELEMENT));
  let statsDueMs = 0;
  const sendOutputs = () => {
    const nowMs = performance.now();
    const outputs = core.takeOutputs(nowMs >= statsDueMs || !core.hasWork);
    if (outputs.stats) statsDueMs = nowMs + MAX_STATS_AGE_MS;
    else if (outputs.events.length === 0) return;
    port.postMessage(outputs);
    backpressure.onSent(outputs);
  };
  // While there is work, the thread stays in this loop and polls for commands between steps.
  const runBusyLoop = (firstCommand?: WorkerCommand) => {
    clearTimeout(wakeTimer);
    let command = firstCommand;
    do {
      for (let delayMs = core.getDeferralMs(); delayMs > 0; delayMs = core.getDeferralMs()) {
        Atomics.wait(sleepFlag, 0, 0, delayMs);
      }
      for (command ??= pollCommand(); command; command = pollCommand()) {
        statsDueMs = 0;
        if (command.type === 'close') {
          core.close(exitThread);
          setTimeout(exitThread, CLOSE_TIMEOUT_MS);
        } else {
          core.handleCommand(command);
        }
      }
      core.step();
      sendOutputs();
    } while (core.hasWork);
    const delayMs = Math.min(connector.getPollDelayMs() ?? Infinity, core.getWakeDelayMs() ?? Infinity);
    if (delayMs < Infinity) wakeTimer = setTimeout(runBusyLoop, delayMs);
  };
  port.on('message', runBusyLoop);
}

try {
  const { loadRunner } = (await import(config.runnerUrl)) as {
    loadRunner(options: RunnerOptions, onLoadProgress: RunnerOptions['onLoadProgress']): LoadedRunner;
  };
  const { runner, maxBatchTokens, tiers } = config;
  const computesFingerprint = hasPersistentTier(tiers);
  const hostCacheBytes = config.prefixCache ? tiers.hostCacheBytes : 0;
  const runnerOptions = {
    ...runner,
    computesFingerprint,
    speculation: config.speculation,
    ...(maxBatchTokens !== undefined && { maxBatchTokens }),
  };
  await runEngine(
    loadRunner({ ...runnerOptions, hasTransferWorker: computesFingerprint, hostCacheBytes }, sendStartupProgress),
  );
} catch (error) {
  reportSetupError(error);
}
