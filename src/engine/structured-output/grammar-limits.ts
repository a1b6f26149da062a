import { availableParallelism } from 'node:os';

export const DEFAULT_LIMITS = {
  maxThreads: 12,
  /** The part of `maxThreads` that is reserved for sessions migrating away from a slow operation. */
  reservedThreadCount: 2,
  maxThreadsPerTenant: 6,
  /** Once this many threads are in use, a tenant's new schema shares one of the tenant's threads. */
  threadSharingThreshold: 4,
  /** Below `spreadThreadCount`, a schema gets another thread once each of its threads serves this many choices. */
  spreadChoiceCount: 16,
  /** Threads beyond the cores would only add wake-ups, and each indexes the vocabulary again. */
  spreadThreadCount: Math.min(4, availableParallelism()),
  /** Whether any session starts `spreadThreadCount` threads, so that a later burst does not wait for them to start. */
  prestartsThreads: false,
  compileTimeoutMs: 15_000,
  /** For one mask or one validation. */
  operationTimeoutMs: 5000,
  /** For each thread. */
  maxHeapBytes: 2 ** 29,
};

export type GrammarLimits = typeof DEFAULT_LIMITS;
