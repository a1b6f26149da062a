import { hostname } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { encode } from '@msgpack/msgpack';
import type { XPublisher } from 'zeromq';
import { SetupError } from '../../common/errors.ts';
import type { CacheAdmin, Engine } from '../../engine/engine.ts';
import type { KvPageEvent } from '../../kv-cache/kv-event-log.ts';
import { BlockIndex } from './block-index.ts';

/** A subscriber that falls this many messages behind loses the next ones, and sees a gap in the sequence numbers. */
const MAX_QUEUED_MESSAGES = 10_000;
/** Rate-limits snapshots of the entire cache, regardless of how often peers subscribe. */
const MIN_SNAPSHOT_INTERVAL_MS = 1000;
const MAX_SUBSCRIPTION_BYTES = 4096;
const SUBSCRIBE = 1;

export interface KvEventSettings {
  /** The ZeroMQ address at which subscribers connect. */
  readonly kvEvents?: string;
  /** The ZeroMQ address of a subscriber that listens. */
  readonly kvEventsTo?: string;
  /** This server's name in the topic. */
  readonly kvEventsPod?: string;
}

/** Publishes the engine's KV cache events in vLLM's format. Without an address, it does not load ZeroMQ. */
export async function publishKvEvents(
  engine: Engine & CacheAdmin,
  modelName: string,
  { kvEvents, kvEventsTo, kvEventsPod = hostname() }: KvEventSettings,
): Promise<KvEventPublisher | undefined> {
  if (!kvEvents && !kvEventsTo) return undefined;
  const { XPublisher } = await import('zeromq');
  const socket = new XPublisher({
    verbosity: 'allSubs',
    sendHighWaterMark: MAX_QUEUED_MESSAGES,
    maxMessageSize: MAX_SUBSCRIPTION_BYTES,
    ipv6: [kvEvents, kvEventsTo].some((address) => address?.includes('[')),
    linger: 0,
  });
  try {
    if (kvEvents) await socket.bind(kvEvents);
    if (kvEventsTo) socket.connect(kvEventsTo);
  } catch (error) {
    socket.close();
    const { address = kvEventsTo, message } = error as Error & { address?: string };
    throw new SetupError(`Cannot publish KV events at ${address}: ${message}`);
  }
  return new KvEventPublisher(socket, engine, `kv@${kvEventsPod}@${modelName}`);
}

export class KvEventPublisher {
  private readonly socket: XPublisher;
  private readonly engine: Engine & CacheAdmin;
  private readonly topic: string;
  private readonly blockIndex: BlockIndex;
  private sequenceNumber = 0n;
  private sendQueue: Promise<void> = Promise.resolve();
  private isSnapshotPending = false;
  private snapshotQueue: Promise<void> = Promise.resolve();

  constructor(socket: XPublisher, engine: Engine & CacheAdmin, topic: string) {
    this.socket = socket;
    this.engine = engine;
    this.topic = topic;
    this.blockIndex = new BlockIndex(engine.limits.pageSize, engine.limits.cacheGroups);
    void this.handleSubscriptions();
  }

  async close(): Promise<void> {
    await this.sendQueue;
    this.socket.close();
  }

  /** Sends a snapshot of the cache on each subscription, since a subscriber cannot use a block without its parent. */
  private async handleSubscriptions(): Promise<void> {
    for await (const [frame] of this.socket) {
      if (frame?.[0] !== SUBSCRIBE || this.isSnapshotPending) continue;
      this.isSnapshotPending = true;
      this.snapshotQueue = this.snapshotQueue.then(() => {
        this.isSnapshotPending = false;
        this.engine.subscribeToPageEvents((pageEvents) => this.publish(pageEvents));
        return sleep(MIN_SNAPSHOT_INTERVAL_MS, undefined, { ref: false });
      });
    }
  }

  private publish(pageEvents: readonly KvPageEvent[]): void {
    const events = pageEvents.flatMap((pageEvent) => this.blockIndex.toKvEvents(pageEvent));
    if (events.length === 0) return;
    const sequenceFrame = Buffer.alloc(8);
    sequenceFrame.writeBigUInt64BE(this.sequenceNumber++);
    // The null is the data-parallel rank.
    const frames = [this.topic, sequenceFrame, encode([Date.now() / 1000, events, null])];
    // The socket allows one pending send. It never blocks on a subscriber.
    this.sendQueue = this.sendQueue.then(() => (this.socket.closed ? undefined : this.socket.send(frames)));
  }
}
