// Preloaded into each server thread. Records the maximum CPU time that the thread spends between two timer ticks.
import { getEnvironmentData } from 'node:worker_threads';

interface ProbeConfig {
  /** Shared between threads. This thread writes only element `threadIndex`. */
  readonly maxBlockingUs: Int32Array;
  readonly threadIndex: number;
}

let config: ProbeConfig;
let previousUsage: NodeJS.CpuUsage;

export function startBlockingProbe(probeConfig: ProbeConfig): void {
  config = probeConfig;
  previousUsage = process.threadCpuUsage();
  setInterval(recordBlockingTime, 1).unref();
}

/** Records the CPU time since the previous call, if it is a new maximum. */
export function recordBlockingTime(): void {
  const { maxBlockingUs, threadIndex } = config;
  const usage = process.threadCpuUsage();
  const elapsedUs = usage.user + usage.system - previousUsage.user - previousUsage.system;
  if (elapsedUs > Atomics.load(maxBlockingUs, threadIndex)) Atomics.store(maxBlockingUs, threadIndex, elapsedUs);
  previousUsage = usage;
}

const inheritedConfig = getEnvironmentData('blockingProbe') as ProbeConfig | undefined;
if (inheritedConfig) startBlockingProbe(inheritedConfig);
