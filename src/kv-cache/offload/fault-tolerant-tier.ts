import { decodeEntry } from '../../common/storage/entry.ts';
import type { PooledBuffer } from './buffer-pool.ts';
import { LatencyWindow } from './latency-window.ts';
import type { Tier, TierStats } from './tier.ts';
import { raceTimeout, TIMED_OUT } from './timeout.ts';

const CALL_TIMEOUT_MS = 2000;
const DELETE_TIMEOUT_MS = 10_000;
const DELETE_RETRY_DELAY_MS = 1000;

/** Resolves to the keys that a delete covers. */
export type KeyFinder = (tier: Tier) => Promise<string[]>;

/** Wraps a `Tier` with timeouts and checksum validation. Every failure becomes a cache miss and is counted. */
export class FaultTolerantTier {
  readonly tier: Tier;
  private readonly isKeyUsable?: (key: string) => Promise<boolean>;
  readonly lookupLatency = new LatencyWindow();
  /** By the kind of entry, because their sizes differ. */
  readonly readLatency = { block: new LatencyWindow(), full: new LatencyWindow(), state: new LatencyWindow() };
  readonly totals = {
    hits: 0,
    loadedTokens: 0,
    savedBytes: 0,
    loadedBytes: 0,
    failures: 0,
    corruptEntries: 0,
    declinedLoads: 0,
  };
  /** Deletes that have not succeeded yet. The tier serves no reads or writes until they do. */
  private readonly pendingDeletes: { readonly findKeys: KeyFinder; readonly onDeleted: () => void }[] = [];
  private deleteQueue: Promise<void> = Promise.resolve();
  private retryTimer: NodeJS.Timeout | undefined;
  /** Calls that timed out and have not settled. While there are any, new calls fail at once instead of queueing. */
  private stalledCallCount = 0;

  /** A call is a miss if `isKeyUsable` resolves to false for its key. */
  constructor(tier: Tier, isKeyUsable?: (key: string) => Promise<boolean>) {
    this.tier = tier;
    this.isKeyUsable = isKeyUsable;
  }

  get stats(): TierStats {
    const { name, usedBytes, capacityBytes } = this.tier;
    const sizes = { usedBytes, capacityBytes: capacityBytes === Infinity ? undefined : capacityBytes };
    return { name, ...sizes, pendingDeleteCount: this.pendingDeletes.length, ...this.totals };
  }

  /** Like `Tier.touch`, but resolves to `undefined` if the tier is unavailable. */
  async touch(keys: readonly string[]): Promise<boolean[] | undefined> {
    const startMs = performance.now();
    const presence = await this.runIfAvailable(keys[0], () => this.tier.touch(keys));
    if (presence) this.lookupLatency.recordLatency(startMs);
    return presence;
  }

  /** Reads an entry into `buffer` and returns its payload. A corrupt entry is removed, so that it is saved again. */
  async read(key: string, buffer: PooledBuffer): Promise<Uint8Array | undefined> {
    const length = await this.runIfAvailable(key, () => buffer.retainUntilSettled(this.tier.read(key, buffer.bytes)));
    if (!length) return undefined;
    const payload = decodeEntry(key, buffer.bytes.subarray(0, length));
    if (payload) {
      this.totals.loadedBytes += length;
    } else {
      this.totals.corruptEntries++;
      await this.discard([key]);
    }
    return payload;
  }

  async write(key: string, entry: Uint8Array, buffer: PooledBuffer, ageMs?: number): Promise<boolean> {
    const written = await this.runIfAvailable(key, () =>
      buffer.retainUntilSettled(this.tier.write(key, entry, ageMs).then(() => true)),
    );
    if (written) this.totals.savedBytes += entry.length;
    return written ?? false;
  }

  /** Best-effort removal, with no retry. */
  async discard(keys: readonly string[]): Promise<void> {
    await this.runIfAvailable(keys[0], () => this.tier.remove(keys).then(() => true));
  }

  /** Resolves after the first attempt. Retries until the delete succeeds, then calls `onDeleted`. */
  deleteWithRetry(findKeys: KeyFinder, onDeleted: () => void): Promise<void> {
    this.pendingDeletes.push({ findKeys, onDeleted });
    return this.runPendingDeletes();
  }

  async close(): Promise<void> {
    clearTimeout(this.retryTimer);
    await raceTimeout(CALL_TIMEOUT_MS, this.tier.close());
  }

  private runPendingDeletes(): Promise<void> {
    this.deleteQueue = this.deleteQueue.then(async () => {
      clearTimeout(this.retryTimer);
      const runFirstDelete = async () =>
        this.tier.remove(await this.pendingDeletes[0]!.findKeys(this.tier)).then(() => true);
      while (this.pendingDeletes.length > 0 && (await this.runWithTimeout(runFirstDelete, DELETE_TIMEOUT_MS)))
        this.pendingDeletes.shift()!.onDeleted();
      if (this.pendingDeletes.length > 0)
        this.retryTimer = setTimeout(() => this.runPendingDeletes(), DELETE_RETRY_DELAY_MS).unref();
    });
    return this.deleteQueue;
  }

  private async runIfAvailable<Result>(
    key: string | undefined,
    operation: () => Promise<Result>,
  ): Promise<Result | undefined> {
    const { isKeyUsable } = this;
    if (this.pendingDeletes.length > 0) return undefined;
    if (isKeyUsable && key && !(await this.runWithTimeout(() => isKeyUsable(key), CALL_TIMEOUT_MS))) return undefined;
    return this.runWithTimeout(operation, CALL_TIMEOUT_MS);
  }

  private async runWithTimeout<Result>(
    operation: () => Promise<Result>,
    timeoutMs: number,
  ): Promise<Result | undefined> {
    if (this.stalledCallCount === 0) {
      const promise = operation();
      const result = await raceTimeout(timeoutMs, promise).catch(() => undefined);
      if (result === TIMED_OUT) this.trackStalledCall(promise);
      else if (result !== undefined) return result;
    }
    this.totals.failures++;
    return undefined;
  }

  private trackStalledCall(promise: Promise<unknown>): void {
    if (this.stalledCallCount++ === 0) this.tier.interrupt?.();
    void Promise.allSettled([promise]).then(() => this.stalledCallCount--);
  }
}
