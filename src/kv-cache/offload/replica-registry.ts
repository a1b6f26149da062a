import { randomUUID } from 'node:crypto';
import type { KeySpace } from './deletion.ts';
import type { SeenKeySpace } from './deletion-log.ts';
import type { RedisConnection } from './redis-connection.ts';
import { SYNC_NAMESPACE } from './redis-tier.ts';

const REPLICAS_KEY = `${SYNC_NAMESPACE}replicas`;
/** A replica whose heartbeat is older is presumed down. It reads the log before it next uses Redis. */
const LIVENESS_TIMEOUT_MS = 3000;
const HEARTBEAT_RETENTION_MS = 60_000;

/** Stored format: do not rename the fields. */
interface Heartbeat {
  readonly seenAtMs: number;
  /** The latest version of the deletion log that the replica has applied in full. */
  readonly appliedVersion?: string;
}

/** A Redis hash with a heartbeat for each running replica, and each key space that a replica has used. */
export class ReplicaRegistry {
  private readonly connection: RedisConnection;
  private readonly keySpace: KeySpace;
  private readonly ownField = `replica:${randomUUID()}`;

  constructor(connection: RedisConnection, keySpace: KeySpace) {
    this.connection = connection;
    this.keySpace = keySpace;
  }

  async sendHeartbeat(appliedVersion: string | undefined): Promise<void> {
    const seenAtMs = Date.now();
    await this.connection.send('HSET', REPLICAS_KEY, [
      ...[this.ownField, JSON.stringify({ seenAtMs, appliedVersion })],
      ...[`keyspace:${this.keySpace.fingerprint}`, JSON.stringify({ ...this.keySpace, seenAtMs })],
    ]);
  }

  /** Returns the other live replicas and every key space, and removes stale heartbeats. */
  async read(): Promise<{ peers: Heartbeat[]; keySpaces: SeenKeySpace[] }> {
    const fieldsAndValues = await this.connection.send<string[]>('HGETALL', REPLICAS_KEY);
    const [peers, keySpaces, staleFields]: [Heartbeat[], SeenKeySpace[], string[]] = [[], [], []];
    for (let index = 0; index < fieldsAndValues.length; index += 2) {
      const field = fieldsAndValues[index]!;
      const { seenAtMs = 0, appliedVersion, fingerprint, pageTokens = 0 } = parseValue(fieldsAndValues[index + 1]!);
      const ageMs = Date.now() - seenAtMs;
      if (typeof fingerprint === 'string' && pageTokens >= 1) keySpaces.push({ fingerprint, pageTokens, seenAtMs });
      else if (ageMs > HEARTBEAT_RETENTION_MS) staleFields.push(field);
      else if (ageMs < LIVENESS_TIMEOUT_MS && field !== this.ownField) peers.push({ seenAtMs, appliedVersion });
    }
    if (staleFields.length > 0) await this.connection.send('HDEL', REPLICAS_KEY, staleFields);
    return { peers, keySpaces };
  }

  async unregister(): Promise<void> {
    await this.connection.send('HDEL', REPLICAS_KEY, [this.ownField]);
  }
}

function parseValue(json: string): Partial<Heartbeat & SeenKeySpace> {
  try {
    return JSON.parse(json) ?? {};
  } catch {
    return {};
  }
}
