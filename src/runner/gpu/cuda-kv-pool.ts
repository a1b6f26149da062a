import type { CopyFence, PageCopy } from '../../common/page-layout.ts';
import type { CudaStream, DeviceBuffer } from '../../native/addon.ts';
import type { PoolSpan } from '../page-transfer.ts';
import { DeviceLostError, type ModelRunnerInput } from '../runner.ts';
import { listStepAccesses } from '../step-accesses.ts';
import { type GpuKvPool, type KvPoolShape, withFaultCheck } from './gpu-device.ts';
import { PageAccessTracker } from './page-access-tracker.ts';

export function sliceBuffer(
  { address, byteLength }: DeviceBuffer,
  offset: number,
  bytes = byteLength - offset,
): DeviceBuffer {
  if (offset < 0 || offset + bytes > byteLength) {
    throw new RangeError(`The range [${offset}, ${offset + bytes}) exceeds a device buffer of ${byteLength} bytes`);
  }
  return { address: address + offset, byteLength: bytes };
}

/**
 * The caches are contiguous, so that one strided copy moves a page of every layer. Copies to and from the host run on
 * `copyStream`, concurrently with the steps that do not use their pages.
 */
export class CudaKvPool implements GpuKvPool {
  readonly buffer: DeviceBuffer;
  readonly caches: readonly DeviceBuffer[];
  readonly canCopySlots: boolean;
  readonly cudaRuntimeLibrary: string | undefined;
  private readonly computeStream: CudaStream;
  private readonly copyStream: CudaStream;
  private readonly shape: KvPoolShape;
  private readonly cacheBytes: number;
  private readonly pitch: number;
  /** Absent without tiers, so that steps do not pay for them. */
  private trackers: { readonly compute: PageAccessTracker; readonly copy: PageAccessTracker } | undefined;

  constructor(computeStream: CudaStream, copyStream: CudaStream, shape: KvPoolShape, cudaRuntimeLibrary?: string) {
    const { cacheCount, pageCount, pageBytes } = shape;
    this.computeStream = computeStream;
    this.copyStream = copyStream;
    this.shape = shape;
    this.canCopySlots = shape.rowSlotBytes !== undefined;
    this.cudaRuntimeLibrary = cudaRuntimeLibrary;
    this.cacheBytes = pageCount * pageBytes;
    // An arena may exceed the maximum pitch, and its pages are one row each.
    this.pitch = cacheCount > 1 ? this.cacheBytes : pageBytes;
    this.buffer = computeStream.allocate(cacheCount * this.cacheBytes);
    this.caches = Array.from({ length: cacheCount }, (_, index) =>
      sliceBuffer(this.buffer, index * this.cacheBytes, this.cacheBytes),
    );
  }

  queueStep(input: ModelRunnerInput, launchForwardPass: () => void): void {
    const { trackers } = this;
    const { pageCount, pageSize } = this.shape;
    let areCopiesQueued = false;
    const queueWork = () => {
      for (const pageCopy of input.pageCopies) this.queuePageCopy(pageCopy);
      areCopiesQueued = true;
      launchForwardPass();
    };
    try {
      const scratchPages = this.canCopySlots ? [pageCount - 1] : [];
      if (!trackers) queueWork();
      else trackers.compute.queueOperation(listStepAccesses(input, pageSize, scratchPages), trackers.copy, queueWork);
    } catch (cause) {
      if (areCopiesQueued || !input.pageCopies.some(({ slots }) => slots)) throw cause;
      throw new DeviceLostError(`The GPU failed to move cached KV (${(cause as Error).message})`, { cause });
    }
  }

  prepare(staging?: Uint8Array): void {
    const { computeStream, copyStream, shape } = this;
    if (staging) copyStream.pinHostMemory(staging);
    this.trackers ??= {
      compute: new PageAccessTracker(computeStream, shape.pageCount),
      copy: new PageAccessTracker(copyStream, shape.pageCount),
    };
  }

  read(spans: readonly PoolSpan[], to: Uint8Array): void {
    this.queueCopy(spans, to, 'toHost');
  }

  write(spans: readonly PoolSpan[], from: Uint8Array): void {
    this.queueCopy(spans, from, 'toDevice');
  }

  createFence(): CopyFence {
    const { copy } = this.trackers!;
    const operation = copy.operationCount;
    return { isComplete: () => withFaultCheck(this.copyStream, () => copy.isComplete(operation)) };
  }

  /** Each call of `copyRows` copies the same bytes of every cache. A 16-bit cache has one row, so a copy is one call. */
  private queuePageCopy({ from, to, slots }: PageCopy): void {
    const { buffer, pitch } = this;
    const { cacheCount, pageBytes, pageSize, rowSlotBytes } = this.shape;
    const copyBytes = (targetOffset: number, sourceOffset: number, byteCount: number) => {
      const target = sliceBuffer(buffer, to * pageBytes + targetOffset);
      const source = sliceBuffer(buffer, from * pageBytes + sourceOffset);
      this.computeStream.copyRows(target, source, byteCount, cacheCount, pitch, pitch);
    };
    if (!slots || slots.count === pageSize) {
      copyBytes(0, 0, pageBytes);
      return;
    }
    let rowOffset = 0;
    for (const slotBytes of rowSlotBytes!) {
      copyBytes(rowOffset + slots.to * slotBytes, rowOffset + slots.from * slotBytes, slots.count * slotBytes);
      rowOffset += pageSize * slotBytes;
    }
  }

  private queueCopy(spans: readonly PoolSpan[], host: Uint8Array, direction: 'toHost' | 'toDevice'): void {
    const { copyStream, pitch } = this;
    const { compute, copy } = this.trackers!;
    const pages = [spans.map(({ page }) => page)];
    const accesses = direction === 'toHost' ? { reads: pages, writes: [] } : { reads: [], writes: pages };
    const queueWork = () => {
      for (const { page, firstTensorIndex, tensorCount, byteOffset, byteLength, hostOffset } of spans) {
        const offset = firstTensorIndex * this.cacheBytes + page * this.shape.pageBytes + byteOffset;
        const [hostRows, deviceRows] = [host.subarray(hostOffset), sliceBuffer(this.buffer, offset)];
        if (direction === 'toHost')
          copyStream.copyRows(hostRows, deviceRows, byteLength, tensorCount, byteLength, pitch);
        else copyStream.copyRows(deviceRows, hostRows, byteLength, tensorCount, pitch, byteLength);
      }
    };
    withFaultCheck(copyStream, () => copy.queueOperation(accesses, compute, queueWork));
  }
}
