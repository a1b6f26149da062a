import { getPageBytes, type PageLayout } from '../../common/page-layout.ts';
import { getEntryBytes } from '../../common/storage/entry.ts';

const WASM_PAGE_BYTES = 2 ** 16;
/** Target staging size for each of saving and loading, subject to the buffer count limits. */
const STAGING_BYTES = 2 ** 27;
const [MIN_BUFFER_COUNT, MAX_BUFFER_COUNT] = [2, 16];

declare const WebAssembly: { Memory: new (limits: object) => { readonly buffer: SharedArrayBuffer } };

/** Allocates shared memory aligned for direct I/O. Only WebAssembly memory guarantees that alignment. */
export function allocateAlignedMemory(bytes: number): Uint8Array {
  const wasmPageCount = Math.ceil(bytes / WASM_PAGE_BYTES);
  return new Uint8Array(
    new WebAssembly.Memory({ initial: wasmPageCount, maximum: wasmPageCount, shared: true }).buffer,
    0,
    bytes,
  );
}

/** Allocates the staging memory for all in-flight pages, and pre-faults it because the first write is slow. */
export function allocateStaging(layout: PageLayout): Uint8Array {
  const bufferBytes = getEntryBytes(Math.max(getPageBytes(layout), ...(layout.groups?.statePageBytes ?? [])));
  const bufferCount = Math.min(MAX_BUFFER_COUNT, Math.max(MIN_BUFFER_COUNT, Math.floor(STAGING_BYTES / bufferBytes)));
  return allocateAlignedMemory(2 * bufferCount * bufferBytes).fill(0);
}

/** A buffer acquired from a `BufferPool`. The caller must `release` it. */
export class PooledBuffer {
  readonly bytes: Uint8Array;
  private readonly returnToPool: () => void;
  private readonly pendingOperations: Promise<unknown>[] = [];

  constructor(bytes: Uint8Array, returnToPool: () => void) {
    this.bytes = bytes;
    this.returnToPool = returnToPool;
  }

  /** Keeps the buffer out of the pool until `operation` settles: a timed-out read may still write to it. */
  retainUntilSettled<Result>(operation: Promise<Result>): Promise<Result> {
    this.pendingOperations.push(operation);
    return operation;
  }

  release(): void {
    void Promise.allSettled(this.pendingOperations).then(this.returnToPool);
  }
}

/** A first-fit allocator over fixed memory. Requests are served in order, so that a large one cannot starve. */
export class BufferPool {
  private readonly memory: Uint8Array;
  /** In ascending order. */
  private readonly usedRanges: { readonly start: number; readonly end: number }[] = [];
  private readonly waiters: { readonly byteLength: number; readonly resolve: (buffer: PooledBuffer) => void }[] = [];

  constructor(memory: Uint8Array) {
    this.memory = memory;
  }

  /** `byteLength` must be a multiple of `IO_BLOCK_BYTES`, so that every buffer is aligned. */
  acquire(byteLength: number): Promise<PooledBuffer> {
    return new Promise((resolve) => {
      this.waiters.push({ byteLength, resolve });
      this.serveWaiters();
    });
  }

  private serveWaiters(): void {
    while (this.waiters.length > 0) {
      const buffer = this.allocate(this.waiters[0]!.byteLength);
      if (!buffer) return;
      this.waiters.shift()!.resolve(buffer);
    }
  }

  private allocate(byteLength: number): PooledBuffer | undefined {
    const { usedRanges, memory } = this;
    let [index, start] = [0, 0];
    while (index < usedRanges.length && usedRanges[index]!.start - start < byteLength) start = usedRanges[index++]!.end;
    const range = { start, end: start + byteLength };
    if (range.end > memory.length) return undefined;
    usedRanges.splice(index, 0, range);
    return new PooledBuffer(memory.subarray(start, range.end), () => {
      usedRanges.splice(usedRanges.indexOf(range), 1);
      this.serveWaiters();
    });
  }
}
