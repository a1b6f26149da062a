import { pathToFileURL } from 'node:url';
import { spawnWorker } from '../common/threads/worker-thread.ts';
import type { KvCacheOptions } from '../kv-cache/kv-cache-manager.ts';
import type { StoredLease } from '../kv-cache/offload/stored-leases.ts';
import type { TierConfig } from '../kv-cache/offload/tier.ts';
import type { LoadProgress, RunnerDescription, RunnerOptions } from '../runner/runner-options.ts';
import type { CacheAdmin, Engine } from './engine.ts';
import { EngineClient } from './engine-client.ts';
import type { EngineCoreOptions } from './engine-core.ts';
import type { EngineWorkerConfig, WorkerCommand, WorkerReadyMessage } from './engine-worker.ts';
import { type LeaseFilter, restoreLeases } from './kv-connector/restore-leases.ts';
import { OutputBackpressure } from './output-backpressure.ts';
import type { EngineOutputs } from './protocol.ts';

export interface EngineOptions extends EngineCoreOptions, KvCacheOptions {
  readonly runner: RunnerOptions;
  /** The caller holds the lock on the data directory. */
  readonly tiers?: Omit<TierConfig, 'maxRetentionMs'>;
  /**
   * The path or file URL of a module that exports `loadRunner`, instead of the default one. For tests and benchmarks.
   */
  readonly runnerModule?: string;
  /** The maximum number of requests that have not started. */
  readonly maxQueue: number;
  readonly onLoadProgress?: (progress: LoadProgress) => void;
}

export interface StartedEngine {
  readonly engine: Engine & CacheAdmin;
  readonly description: RunnerDescription;
  /** Grants the stored leases that `filter` selects and that fit. Resolves to all stored leases. */
  restoreLeases?(filter: LeaseFilter): Promise<readonly StoredLease[]>;
}

/** Starts a worker thread that loads the model and runs an `EngineCore`. */
export async function startEngine(options: EngineOptions): Promise<StartedEngine> {
  // A worker's process.env is a copy, which native libraries do not see.
  process.env.ORT_DISABLE_TELEMETRY = '1';
  const { runner, prefixCache, eviction, speculation, maxBatchTokens, leaseShare, tenantLeaseShare, maxQueue } =
    options;
  const runnerModule = options.runnerModule ?? new URL('../runner/load-runner.ts', import.meta.url).href;
  const runnerUrl = runnerModule.startsWith('file:') ? runnerModule : pathToFileURL(runnerModule).href;
  const backpressure = new OutputBackpressure();
  const coreOptions = { prefixCache, eviction, speculation, maxBatchTokens, leaseShare, tenantLeaseShare };
  const { tiers = {}, maxRetentionMs, maxBatchSequences, admission } = options;
  const workerData: EngineWorkerConfig = {
    runner,
    runnerUrl,
    backpressureBuffer: backpressure.sharedBuffer,
    tiers,
    maxRetentionMs,
    maxBatchSequences,
    admission,
    ...coreOptions,
  };
  const workerUrl = new URL('./engine-worker.ts', import.meta.url);
  const { worker, ready, stopCause, exited } = spawnWorker<WorkerReadyMessage, never, LoadProgress>(workerUrl, {
    workerData,
    onStartupProgress: options.onLoadProgress,
  });
  const { limits, initialOutputs, description, storedLeases } = await ready;

  const send = (command: WorkerCommand) => worker.postMessage(command);
  const close = async () => {
    send({ type: 'close' });
    await exited;
  };
  const engine = new EngineClient(limits, maxQueue, { send, close }, initialOutputs, maxRetentionMs);
  worker.on('message', (outputs: EngineOutputs) => {
    backpressure.onReceived(outputs);
    engine.handleOutputs(outputs);
  });
  void stopCause.then((error) => engine.handleWorkerExit(error));
  return { engine, description, restoreLeases: (filter) => restoreLeases(engine, storedLeases.splice(0), filter) };
}
