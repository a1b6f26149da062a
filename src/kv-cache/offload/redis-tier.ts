import { asBuffer } from '../../common/storage/entry.ts';
import { RedisConnection } from './redis-connection.ts';
import type { Tier } from './tier.ts';

const NAMESPACE = 'reprise:';
/** The namespace of replica coordination keys, which are not tier entries. */
export const SYNC_NAMESPACE = `${NAMESPACE}sync:`;
/** Without a TTL, a server that has no eviction policy would stay full. */
const DEFAULT_RETENTION_MS = 24 * 3_600_000;
const KEYS_PER_PIPELINE = 1000;

/** A Redis or Valkey server shared by replicas. Its `maxmemory` setting is the capacity. */
export class RedisTier implements Tier {
  private readonly retentionMs: number;
  readonly name = 'remote';
  readonly capacityBytes = Infinity;
  readonly connection: RedisConnection;

  constructor(url: string, retentionMs = DEFAULT_RETENTION_MS) {
    this.retentionMs = retentionMs;
    this.connection = new RedisConnection(url);
  }

  /** Resolves after the first connection attempt, to an error message if it failed. */
  getConnectionError(): Promise<string | undefined> {
    return this.connection.firstAttempt;
  }

  async touch(keys: readonly string[]): Promise<boolean[]> {
    const args = [String(Math.ceil(this.retentionMs))];
    const results = keys.toReversed().map((key) => this.connection.send('PEXPIRE', NAMESPACE + key, args));
    return (await Promise.all(results)).map(Boolean).reverse();
  }

  async read(key: string, target: Uint8Array): Promise<number> {
    return (await this.connection.send<Buffer | null>('GET', NAMESPACE + key, [], true))?.copy(target) ?? 0;
  }

  async write(key: string, bytes: Uint8Array, ageMs = 0): Promise<void> {
    const ttlMs = Math.max(1, Math.ceil(this.retentionMs - ageMs));
    await this.connection.send('SET', NAMESPACE + key, [asBuffer(bytes), 'PX', String(ttlMs)]);
  }

  async listKeys(prefix: string, infix = ''): Promise<string[]> {
    const keys = await this.connection.scan(`${NAMESPACE}${prefix}*${infix && `${infix}*`}`);
    return keys.filter((key) => !key.startsWith(SYNC_NAMESPACE)).map((key) => key.slice(NAMESPACE.length));
  }

  /** One key for each command: a cluster rejects a command whose keys are in different slots. */
  async remove(keys: readonly string[]): Promise<void> {
    for (let start = 0; start < keys.length; start += KEYS_PER_PIPELINE) {
      const batch = keys.slice(start, start + KEYS_PER_PIPELINE);
      await Promise.all(batch.map((key) => this.connection.send('UNLINK', NAMESPACE + key)));
    }
  }

  interrupt(): void {
    this.connection.interrupt();
  }

  async close(): Promise<void> {
    this.connection.close();
  }
}
