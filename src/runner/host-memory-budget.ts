import { SetupError } from '../common/errors.ts';
import type { HostMemory } from './host-resources.ts';
import { formatGibibytes, type KvMemoryBudget } from './kv-memory-budget.ts';

// Divides the host's memory between the weights, the process, the CPU's KV pool and the host tier. The pool and the
// tier commit memory only as they fill, so a size that does not fit would end in an OOM kill long after start-up.

/** The steady-state size of the threads' heaps, the histories and the open requests. See docs/limits.md. */
const PROCESS_BYTES = 2 ** 30;
/** The peak size of the task threads and the schema threads, which start on demand. */
const ON_DEMAND_THREAD_BYTES = 2 * 2 ** 30;
/** The minimum for the threads and the first requests. */
const MIN_PROCESS_BYTES = 2 ** 28;
/** The remaining free memory is left to other programs. */
const MAX_FREE_MEMORY_FRACTION = 0.5;
/** The default host tier takes at most this much of the available memory, or of each GPU's share of the machine's. */
const DEFAULT_HOST_CACHE_FRACTION = 0.75;
/** A smaller tier would add little more than the pages that it keeps free in the pool. */
const MIN_HOST_CACHE_POOL_RATIO = 1 / 8;
/** Bounds the default host tier's index, which is on the engine thread's heap, for a model with very small pages. */
const MAX_HOST_CACHE_PAGES = 2 ** 17;
/** The default host tier leaves this fraction of the memory limit free, and at least what the process can grow by. */
const FREE_RESERVE_FRACTION = 0.1;
/** It releases memory only below this part of the reserve, so that small changes do not pin and unpin pages. */
const RELEASE_RESERVE_FRACTION = 0.8;
/** The embedding model's thread, at its maximum input length. */
export const EMBEDDER_BYTES = 160 * 2 ** 20;
/** The KV transfer worker and its staging buffers. */
export const TIER_OVERHEAD_BYTES = 320 * 2 ** 20;

/** Host memory that is not resident yet. */
export interface HostMemoryDemand {
  readonly weightBytes?: number;
  /** Allocated only while the weights load. */
  readonly loadBufferBytes?: number;
  /** For the largest step. */
  readonly activationBytes?: number;
  /** For the optional components that are enabled. */
  readonly reservedBytes?: number;
}

/** The memory left for the KV pool and the host tier when the process is at its steady-state size. May be negative. */
export function getAvailableBytes(memory: HostMemory, demand: HostMemoryDemand): number {
  const { weightBytes = 0, activationBytes = 0, reservedBytes = 0 } = demand;
  return memory.headroomBytes - weightBytes - activationBytes - reservedBytes - PROCESS_BYTES;
}

/** Throws if the server cannot start within `memory`. Otherwise returns the bytes that remain after a minimal start. */
export function checkMinimumMemory(memory: HostMemory, demand: HostMemoryDemand): number {
  const { weightBytes = 0, loadBufferBytes = 0, reservedBytes = 0 } = demand;
  const remainingBytes = memory.headroomBytes - weightBytes - MIN_PROCESS_BYTES - reservedBytes;
  const missingBytes = Math.max(-remainingBytes, weightBytes + loadBufferBytes - memory.headroomBytes);
  if (missingBytes < 0) return remainingBytes;
  const [limit, required] = [memory.limitBytes, memory.limitBytes + missingBytes].map(formatGibibytes);
  const hint =
    weightBytes > 0
      ? `, or use --quantize or a smaller model: the weights would take ${formatGibibytes(weightBytes)}`
      : '';
  throw new SetupError(
    `The memory limit is ${limit}, and the server needs over ${required} to start. Raise it${hint}.`,
  );
}

/** The default and the maximum size of a pool in host memory. */
export function getHostPoolBounds(
  memory: HostMemory,
  demand: HostMemoryDemand,
  hostCacheBytes = 0,
): Pick<KvMemoryBudget, 'defaultBytes' | 'limitBytes' | 'hint'> {
  const limitBytes = checkMinimumMemory(memory, demand);
  const availableBytes = getAvailableBytes(memory, demand);
  const freeMemoryCapBytes = (memory.freeBytes - (demand.weightBytes ?? 0)) * MAX_FREE_MEMORY_FRACTION;
  // Capped, so that the pool keeps at least half. `clampHostCache` later reduces a host tier that is too large.
  const otherUseBytes = Math.min(hostCacheBytes + ON_DEMAND_THREAD_BYTES, availableBytes / 2);
  const defaultBytes = Math.min(freeMemoryCapBytes, availableBytes - otherUseBytes);
  if (availableBytes > freeMemoryCapBytes) return { defaultBytes, limitBytes };
  const [limit, required] = [memory.limitBytes, memory.limitBytes - availableBytes].map(formatGibibytes);
  const hint =
    `The memory limit is ${limit}, and the weights and the process need ${required}. Raise the limit, use a smaller ` +
    `model or --quantize, or for light traffic set --kv-memory below ${formatGibibytes(limitBytes)}.`;
  return { defaultBytes, limitBytes, hint };
}

/** A warning if `availableBytes` is negative, as it can be with an explicit pool size or on a GPU. */
export function listShortfallNotes(memory: HostMemory, availableBytes: number): string[] {
  if (availableBytes >= 0) return [];
  const [limit, required] = [memory.limitBytes, memory.limitBytes - availableBytes].map(formatGibibytes);
  return [`The memory limit is ${limit}, and under sustained load the server can need ${required}.`];
}

/** Reduces the host tier to fit in `availableBytes`. `hostCacheBytes` is undefined if the tier gets no memory. */
export function clampHostCache(requestedBytes: number | undefined, memory: HostMemory, availableBytes: number) {
  if (requestedBytes === undefined || requestedBytes <= availableBytes)
    return { hostCacheBytes: requestedBytes, notes: [] };
  const capacityBytes = Math.floor(Math.min(availableBytes, memory.freeBytes * MAX_FREE_MEMORY_FRACTION));
  const [requested, limit] = [requestedBytes, memory.limitBytes].map(formatGibibytes);
  const outcome = capacityBytes > 0 ? `gets ${formatGibibytes(capacityBytes)}` : 'is off';
  return {
    hostCacheBytes: capacityBytes > 0 ? capacityBytes : undefined,
    notes: [`--host-cache ${requested} does not fit in the memory limit of ${limit}, so the host tier ${outcome}.`],
  };
}

/** How much more memory the default host tier may take, or how much it must release as a negative number. */
export function getSpareHostBytes({ limitBytes, freeBytes }: HostMemory): number {
  const reserveBytes = Math.max(FREE_RESERVE_FRACTION * limitBytes, PROCESS_BYTES + ON_DEMAND_THREAD_BYTES);
  return freeBytes < RELEASE_RESERVE_FRACTION * reserveBytes
    ? freeBytes - reserveBytes
    : Math.max(0, freeBytes - reserveBytes);
}

/** The default host tier beside `pool`. `gpuShareBytes` is the machine's memory divided by its GPUs. */
export function sizeDefaultHostCache(
  memory: HostMemory,
  reservedBytes: number,
  gpuShareBytes: number,
  pool: { readonly bytes: number; readonly pageCount: number },
) {
  const minBytes = MIN_HOST_CACHE_POOL_RATIO * pool.bytes;
  const maxBytes = Math.min(
    DEFAULT_HOST_CACHE_FRACTION * Math.min(memory.freeBytes, gpuShareBytes),
    Math.max(minBytes, (MAX_HOST_CACHE_PAGES * pool.bytes) / pool.pageCount),
  );
  const capacityBytes = Math.floor(Math.min(maxBytes, getSpareHostBytes(memory) - reservedBytes));
  if (capacityBytes >= minBytes) return { hostCacheBytes: capacityBytes, notes: [] };
  const [available, required] = [capacityBytes, minBytes].map(formatGibibytes);
  return {
    hostCacheBytes: undefined,
    notes: [`The host tier is off: it could get ${available} of memory, and needs ${required} to add to the cache.`],
  };
}
