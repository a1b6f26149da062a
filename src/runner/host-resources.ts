import { existsSync, readdirSync } from 'node:fs';
import { availableParallelism, freemem, totalmem } from 'node:os';
import { readCgroupCpuQuota, readCgroupMemory } from './cgroup.ts';

export interface HostMemory {
  /** The machine's memory, or the container's limit. */
  readonly limitBytes: number;
  /** How much more the process can allocate within `limitBytes`. Outside a container, other programs do not count. */
  readonly headroomBytes: number;
  /** The part of `headroomBytes` that is free now. */
  readonly freeBytes: number;
}

/** Tests pass another `rootDirectory`. */
export function getHostMemory(rootDirectory?: string): HostMemory {
  const machine = { limitBytes: totalmem(), usedBytes: process.memoryUsage.rss() };
  const cgroups = readCgroupMemory(rootDirectory).filter(({ limitBytes }) => limitBytes < machine.limitBytes);
  // Only a fallback, since under cgroup v1 it may be a soft limit.
  const runtime = { ...machine, limitBytes: process.constrainedMemory() || Infinity };
  const limits = [machine, ...(cgroups.length > 0 ? cgroups : [runtime])];
  const headroomBytes = Math.min(...limits.map(({ limitBytes, usedBytes }) => limitBytes - usedBytes));
  const limitBytes = Math.min(...limits.map((limit) => limit.limitBytes));
  return { limitBytes, headroomBytes, freeBytes: Math.min(freemem(), headroomBytes) };
}

/** The machine's memory for each NVIDIA GPU that the driver lists, each of which may have its own server. */
export function getMemoryPerGpu(): number {
  const directory = '/proc/driver/nvidia/gpus';
  return totalmem() / Math.max(1, existsSync(directory) ? readdirSync(directory).length : 1);
}

/** Rounds a CPU quota down, since threads beyond it would be throttled in the middle of a step. */
export function getCoreCount(rootDirectory?: string): number {
  return Math.max(1, Math.min(availableParallelism(), Math.floor(readCgroupCpuQuota(rootDirectory))));
}
