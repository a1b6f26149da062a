import {
  clampHostCache,
  getAvailableBytes,
  getSpareHostBytes,
  listShortfallNotes,
  sizeDefaultHostCache,
  TIER_OVERHEAD_BYTES,
} from './host-memory-budget.ts';
import { getHostMemory, getMemoryPerGpu } from './host-resources.ts';
import type { LoadedRunner, RunnerOptions } from './runner-options.ts';

export interface DeviceLoadResult extends Omit<LoadedRunner, 'hostCache'> {
  /** Host memory left for the host tier. Present if the KV pool is in host memory, where it is not resident yet. */
  readonly availableHostBytes?: number;
  /** True if the device has its own memory, and copies pages while it computes. */
  readonly hasDefaultHostCache?: boolean;
}

/** Calls `load` with host memory reserved for the tiers, and sizes the host tier within what is left. */
export function loadWithHostCache(
  load: (options: RunnerOptions) => DeviceLoadResult,
  options: RunnerOptions,
): LoadedRunner {
  const reservedBytes = (options.reservedHostBytes ?? 0) + (options.hasTransferWorker ? TIER_OVERHEAD_BYTES : 0);
  const { description, availableHostBytes, hasDefaultHostCache, ...loaded } = load({
    ...options,
    reservedHostBytes: reservedBytes,
  });
  const memory = getHostMemory();
  const availableBytes = availableHostBytes ?? getAvailableBytes(memory, { reservedBytes });
  const isDefault = hasDefaultHostCache && options.hostCacheBytes === undefined;
  const { hostCacheBytes, notes } = isDefault
    ? sizeDefaultHostCache(memory, reservedBytes, getMemoryPerGpu(), {
        bytes: description.kvBytes,
        pageCount: loaded.runner.limits.pageCount,
      })
    : clampHostCache(options.hostCacheBytes || undefined, memory, availableBytes);
  const getSpareBytes = isDefault ? () => getSpareHostBytes(getHostMemory()) : undefined;
  const allNotes = [...description.notes, ...listShortfallNotes(memory, availableBytes), ...notes];
  return {
    ...loaded,
    description: { ...description, notes: allNotes },
    hostCache: { capacityBytes: hostCacheBytes, getSpareBytes },
  };
}
