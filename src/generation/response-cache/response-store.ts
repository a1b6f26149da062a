import { deserialize, serialize } from 'node:v8';
import { LRUCache } from 'lru-cache';
import { InFlightResponse, type InFlightResponseOptions } from './in-flight-response.ts';
import { computeSimilarity, type SemanticKey } from './semantic-key.ts';

/** The approximate memory of the key, the metadata and their objects. */
const ENTRY_OVERHEAD_BYTES = 1024;

/** The lookup criteria of a response, in addition to its key. */
export interface LookupMetadata {
  /** A hash of the request fields that must be equal for a hit. */
  readonly fingerprint: string;
  readonly semanticKey?: SemanticKey;
}

export interface CachedResponse<Chunk> extends LookupMetadata {
  subscribe(signal?: AbortSignal): Promise<AsyncIterable<Chunk>>;
}

export interface ResponseStoreOptions {
  readonly maxBytes: number;
  readonly ttlMs: number;
  now(): number;
}

/** One tenant's in-flight responses, and its completed ones until they expire or are evicted in LRU order. */
export class ResponseStore {
  private readonly options: ResponseStoreOptions;
  private readonly inFlight = new Map<string, CachedResponse<unknown>>();
  private readonly completed: LRUCache<string, CachedResponse<unknown>>;

  constructor(options: ResponseStoreOptions) {
    this.options = options;
    const { maxBytes, ttlMs, now } = options;
    this.completed = new LRUCache({ maxSize: maxBytes, ttl: ttlMs, ttlResolution: 0, perf: { now } });
  }

  get byteCount(): number {
    return this.completed.calculatedSize;
  }

  deleteExpired(): void {
    this.completed.purgeStale();
  }

  /** The caller determines `Chunk` from `key`: each layer has its own key space. */
  find<Chunk>(key: string): CachedResponse<Chunk> | undefined {
    return (this.inFlight.get(key) ?? this.completed.get(key)) as CachedResponse<Chunk> | undefined;
  }

  /** Finds the completed response with `fingerprint` whose question is the most similar, if any reaches `threshold`. */
  findNearest(
    { fingerprint, semanticKey }: Required<LookupMetadata>,
    threshold: number,
  ): { key: string; similarity: number } | undefined {
    let nearest: { key: string; similarity: number } | undefined;
    this.completed.forEach((entry, key) => {
      if (entry.fingerprint !== fingerprint || !entry.semanticKey) return;
      const similarity = computeSimilarity(semanticKey, entry.semanticKey, nearest?.similarity ?? threshold);
      if (similarity !== undefined) nearest = { key, similarity };
    });
    return nearest;
  }

  /** Starts a response, which is stored only if it completes. */
  add<Chunk>(
    key: string,
    metadata: LookupMetadata,
    producer: Omit<InFlightResponseOptions<Chunk>, 'maxBytes' | 'onClose'>,
  ): CachedResponse<Chunk> {
    const response = new InFlightResponse<Chunk>({
      ...producer,
      maxBytes: this.options.maxBytes,
      onClose: (batches) => {
        if (this.inFlight.get(key) !== entry) return;
        this.inFlight.delete(key);
        if (batches) this.storeCompleted(key, metadata, batches);
      },
    });
    const entry: CachedResponse<Chunk> = { ...metadata, subscribe: (signal) => response.subscribe(signal) };
    this.inFlight.set(key, entry);
    return entry;
  }

  /** Serialized `batches` have an exact size and stay off the JavaScript heap. */
  private storeCompleted(key: string, metadata: LookupMetadata, batches: readonly Buffer[]): void {
    async function* replay() {
      for (const batch of batches) yield* deserialize(batch);
    }
    const byteCount = batches.reduce((sum, { length }) => sum + length, 0);
    const size = byteCount + (metadata.semanticKey ? serialize(metadata.semanticKey).length : 0) + ENTRY_OVERHEAD_BYTES;
    this.completed.set(key, { ...metadata, subscribe: async () => replay() }, { size });
  }
}
