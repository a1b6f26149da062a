import { Readable } from 'node:stream';
import { serialize } from 'node:v8';
import { yieldToEventLoop } from '../../common/threads/time-slices.ts';

/** The `getSize` total between yields to the event loop. Chunks that are ready at once would otherwise block it. */
const BYTES_PER_SLICE = 2 ** 17;

export interface MemoryAccount {
  /** Keeps the account open after its client has disconnected. */
  retain(): Disposable;
  /** Throws if `byteCount` would exceed the budget. */
  chargeResponse(byteCount: number): void;
  releaseResponseBytes(byteCount: number): void;
}

export interface InFlightResponseOptions<Chunk> {
  start(signal: AbortSignal): Promise<AsyncIterable<Chunk>>;
  /** Whether generation continues with no subscribers, so that a retry finds the response. */
  readonly outlivesSubscribers: boolean;
  readonly maxBytes: number;
  readonly memory?: MemoryAccount | undefined;
  getSize(chunk: Chunk): number;
  /** Called once no more subscribers can be added. `batches` holds the serialized chunks if the response completed. */
  onClose(batches?: Buffer[]): void;
}

/** A response that is being produced. Each subscriber receives it from the first chunk, or receives its error. */
export class InFlightResponse<Chunk> {
  private readonly options: InFlightResponseOptions<Chunk>;
  private chunks?: Chunk[] = [];
  /** The first `serializedCount` chunks. Serializing them all at the end would block the event loop. */
  private batches: Buffer[] = [];
  private serializedCount = 0;
  private chargedBytes = 0;
  private readonly subscribers = new Set<Readable>();
  private readonly controller = new AbortController();
  private readonly source: Promise<AsyncIterable<Chunk>>;

  constructor(options: InFlightResponseOptions<Chunk>) {
    this.options = options;
    this.source = options.start(this.controller.signal);
    this.record().catch((error) => {
      this.close();
      for (const subscriber of this.subscribers) subscriber.destroy(error);
    });
  }

  /** Rejects if `start` rejects. Aborting `signal` removes only this subscriber. */
  async subscribe(signal?: AbortSignal): Promise<AsyncIterable<Chunk>> {
    const subscriber = new Readable({ objectMode: true, signal, read() {} });
    // Prevents an unhandled `error` event. The subscriber still gets the error from its iterator.
    subscriber.on('error', () => {});
    subscriber.on('close', () => {
      this.subscribers.delete(subscriber);
      this.abortIfUnused();
    });
    for (const chunk of this.chunks!) subscriber.push(chunk);
    this.subscribers.add(subscriber);
    await this.source;
    return subscriber;
  }

  private async record(): Promise<void> {
    using _reference = this.options.memory?.retain();
    let sliceBytes = 0;
    for await (const chunk of await this.source) {
      for (const subscriber of this.subscribers) subscriber.push(chunk);
      const byteCount = this.options.getSize(chunk);
      if (this.chunks && this.tryCharge(byteCount)) {
        this.chunks.push(chunk);
      } else {
        this.close();
        this.abortIfUnused();
      }
      sliceBytes += byteCount;
      if (sliceBytes < BYTES_PER_SLICE) continue;
      sliceBytes = 0;
      this.serializeBatch();
      await yieldToEventLoop();
    }
    this.serializeBatch();
    this.close(this.batches);
    for (const subscriber of this.subscribers) subscriber.push(null);
  }

  private serializeBatch(): void {
    if (!this.chunks) return;
    this.batches.push(serialize(this.chunks.slice(this.serializedCount)));
    this.serializedCount = this.chunks.length;
  }

  /** Returns false if the response is too large to record. It still reaches its current subscribers. */
  private tryCharge(byteCount: number): boolean {
    if (this.chargedBytes + byteCount > this.options.maxBytes) return false;
    try {
      this.options.memory?.chargeResponse(byteCount);
    } catch {
      return false;
    }
    this.chargedBytes += byteCount;
    return true;
  }

  private abortIfUnused(): void {
    if (this.subscribers.size > 0 || (this.chunks && this.options.outlivesSubscribers)) return;
    this.close();
    this.controller.abort();
  }

  private close(batches?: Buffer[]): void {
    if (!this.chunks) return;
    this.chunks = undefined;
    this.options.memory?.releaseResponseBytes(this.chargedBytes);
    this.options.onClose(batches);
    this.batches = [];
  }
}
