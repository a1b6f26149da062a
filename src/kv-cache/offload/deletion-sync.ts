import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { DeletedKeyFinder } from './deleted-key-finder.ts';
import { parseDeletion } from './deletion.ts';
import type { DeletionLog, LogEntry } from './deletion-log.ts';
import { type RedisTier, SYNC_NAMESPACE } from './redis-tier.ts';
import { ReplicaRegistry } from './replica-registry.ts';
import { withTimeout } from './timeout.ts';

/** A hash of deletions by id. Each write also sets the field `version` to a new random value. */
const DELETIONS_KEY = `${SYNC_NAMESPACE}deletions`;
const VERSION_FIELD = 'version';
const POLL_INTERVAL_MS = 250;
/** Pages are read and written only within this time after a poll. It must be below `LIVENESS_TIMEOUT_MS`. */
const POLL_VALIDITY_MS = 1000;
const HEARTBEAT_INTERVAL_MS = 1000;
const RETRY_INTERVAL_MS = 1000;
const ACK_POLL_INTERVAL_MS = 20;
const ACK_TIMEOUT_MS = 5000;
const COMMAND_TIMEOUT_MS = 2000;
const DELETE_TIMEOUT_MS = 30_000;

/**
 * Synchronizes the local `DeletionLog` with the log in Redis by set union, so a deletion reaches a replica that was
 * offline and is restored to a Redis that lost it. It polls because pub/sub drops messages during a disconnect.
 */
export class DeletionSync {
  readonly tier: RedisTier;
  private readonly log: DeletionLog;
  /** Called with other replicas' deletions, which the listener applies. */
  onReceive: (entries: readonly LogEntry[]) => void = () => {};
  private readonly registry: ReplicaRegistry;
  private readonly keyFinder: DeletedKeyFinder;
  private version: string | undefined;
  /** Redis may lose a new entry before the next poll, and then shows the version that the last poll saw. */
  private hasPublishedSinceMerge = false;
  private appliedVersion: string | undefined;
  private polling: Promise<void> | undefined;
  private publishing: Promise<void> = Promise.resolve();
  private timer: NodeJS.Timeout | undefined;
  /** These three are `performance.now()` times. */
  private polledAtMs = -Infinity;
  private heartbeatAtMs = -Infinity;
  private retryAtMs = 0;

  constructor(tier: RedisTier, log: DeletionLog) {
    this.tier = tier;
    this.log = log;
    this.registry = new ReplicaRegistry(tier.connection, log.keySpace);
    this.keyFinder = new DeletedKeyFinder(tier);
  }

  /** Resolves after the first poll, to an error message if it failed. */
  async start(): Promise<string | undefined> {
    this.timer = setInterval(() => this.runPeriodicWork(), POLL_INTERVAL_MS);
    try {
      await this.poll();
      await this.publishPending();
      return undefined;
    } catch (error) {
      return (error as Error).message;
    }
  }

  /** Whether `key` may be read from or written to Redis. Rejects if the log cannot be read. */
  async isKeyUsable(key: string): Promise<boolean> {
    if (performance.now() - this.polledAtMs > POLL_VALIDITY_MS) await this.poll();
    return !this.log.isKeyPending(key);
  }

  /** Resolves after one attempt. Entries that it fails to publish stay pending, and are retried. */
  publishPending(): Promise<void> {
    this.retryAtMs = Infinity;
    this.publishing = this.publishing.then(async () => {
      await this.publish().catch(() => {});
      this.retryAtMs = performance.now() + RETRY_INTERVAL_MS;
    });
    return this.publishing;
  }

  /** Notifies waiting replicas that the entries from `onReceive` have been applied. */
  acknowledge(): void {
    this.poll().catch(() => {});
  }

  async close(): Promise<void> {
    clearInterval(this.timer);
    await this.polling?.catch(() => {});
    await this.runWithTimeout(this.registry.unregister()).catch(() => {});
  }

  private runPeriodicWork(): void {
    this.poll().then(
      () => {
        if (performance.now() >= this.retryAtMs && this.getUnpublished().length > 0) void this.publishPending();
      },
      () => {},
    );
  }

  private getUnpublished(): LogEntry[] {
    return this.log.pending.filter(({ isApplied }) => isApplied);
  }

  private poll(): Promise<void> {
    this.polling ??= this.readLog()
      .catch((error) => {
        [this.version, this.polledAtMs, this.heartbeatAtMs] = [undefined, -Infinity, -Infinity];
        throw error;
      })
      .finally(() => {
        this.polling = undefined;
      });
    return this.polling;
  }

  private async readLog(): Promise<void> {
    const startMs = performance.now();
    const version = await this.readVersion();
    if (version !== this.version || this.hasPublishedSinceMerge) await this.merge();
    this.version = version;
    const isNewlyApplied = version !== this.appliedVersion && this.log.pending.every(({ isApplied }) => isApplied);
    if (isNewlyApplied) this.appliedVersion = version;
    if (isNewlyApplied || startMs - this.heartbeatAtMs >= HEARTBEAT_INTERVAL_MS) {
      this.heartbeatAtMs = startMs;
      // A full server rejects writes and still serves reads.
      await this.runWithTimeout(this.registry.sendHeartbeat(this.appliedVersion).catch(() => {}));
      await this.readPeers();
    }
    this.polledAtMs = startMs;
  }

  private async merge(): Promise<void> {
    const { log } = this;
    this.hasPublishedSinceMerge = false;
    const published = [...log.entries.values()].filter(({ isApplied, isPublished }) => isApplied && isPublished);
    const ids = new Set(await this.send<string[]>('HKEYS'));
    const newIds = [...ids].filter((id) => id !== VERSION_FIELD && !log.entries.has(id));
    const values = newIds.length > 0 ? await this.send<(string | null)[]>('HMGET', newIds) : [];
    const deletions = newIds.flatMap((id, index) => parseDeletion(id, values[index] ?? '') ?? []);
    if (deletions.length > 0) this.onReceive(log.addRemote(deletions));
    const obsoleteIds = log.trim().filter((id) => ids.has(id));
    if (obsoleteIds.length > 0) await this.send('HDEL', obsoleteIds);
    // A server that lost a deletion may have been restored from a snapshot that contains its pages.
    for (const entry of published) if (!ids.has(entry.deletion.id)) void log.update(entry, { isPublished: false });
  }

  private async publish(): Promise<void> {
    const entries = this.getUnpublished();
    if (entries.length === 0) return;
    await this.poll();
    // Delete first, so that a new replica finds no page of a logged deletion and a full server can store the log.
    await this.deletePages(entries);
    const version = randomUUID();
    const fields = entries.flatMap(({ deletion }) => [deletion.id, JSON.stringify(deletion)]);
    await this.send('HSET', [...fields, VERSION_FIELD, version]);
    await this.waitForPeers(version);
    // Other replicas may have saved those pages again before they applied the deletion.
    await this.deletePages(entries);
    this.hasPublishedSinceMerge = true;
    await Promise.all(entries.map((entry) => this.log.update(entry, { isPublished: true })));
  }

  private async deletePages(entries: readonly LogEntry[]): Promise<void> {
    const keys = this.keyFinder.findKeys(entries.map(({ deletion }) => deletion));
    await this.runWithTimeout(
      keys.then((found) => this.tier.remove(found)),
      DELETE_TIMEOUT_MS,
    );
  }

  /** Waits until every running replica has applied `version` or a later one. */
  private async waitForPeers(version: string): Promise<void> {
    const versions = new Set<string | undefined>([version]);
    const deadlineMs = performance.now() + ACK_TIMEOUT_MS;
    while (performance.now() < deadlineMs) {
      if ((await this.readPeers()).every(({ appliedVersion }) => versions.has(appliedVersion))) return;
      await sleep(ACK_POLL_INTERVAL_MS);
      versions.add(await this.readVersion());
    }
  }

  private async readPeers() {
    const { peers, keySpaces } = await this.runWithTimeout(this.registry.read());
    this.log.addKeySpaces(keySpaces);
    return peers;
  }

  private async readVersion(): Promise<string> {
    return (await this.send<string | null>('HGET', [VERSION_FIELD])) ?? '';
  }

  private send<Result>(command: string, args: string[] = []): Promise<Result> {
    return this.runWithTimeout(this.tier.connection.send<Result>(command, DELETIONS_KEY, args));
  }

  private runWithTimeout<Result>(operation: Promise<Result>, timeoutMs = COMMAND_TIMEOUT_MS): Promise<Result> {
    return withTimeout(timeoutMs, operation, () => this.tier.interrupt());
  }
}
