import type { DeviceBuffer, ExecutionProvider, HostData, Session, SessionOptions } from '../../native/addon.ts';
import type { PoolMemory } from '../page-transfer.ts';
import { DeviceLostError, type ModelRunnerInput } from '../runner.ts';

/** A GPU with the model's session. Operations run in order, and may be incomplete until `synchronize` returns. */
export interface GpuDevice {
  readonly session: Session;
  /** Opens another session, whose work is in order with the first's and which `close` closes. Absent on WebGPU. */
  openSession?(model: Uint8Array): Session;
  /** Zeroed device memory, which is freed by `close`. */
  allocate(bytes: number): DeviceBuffer;
  /** Zeroed host memory for transfers, pinned where the device supports it. */
  allocateStaging(bytes: number): ArrayBuffer;
  /** Zeroed host memory that kernels can read. Absent if they cannot. */
  allocateMapped?(bytes: number): { readonly host: Uint8Array; readonly buffer: DeviceBuffer };
  allocatePool(shape: KvPoolShape): GpuKvPool;
  /** Fills the start of `to`. `from` must be a multiple of 4 bytes, and must not change until the copy ends. */
  upload(to: DeviceBuffer, from: HostData): void;
  /** Copies row `row` of `from`, where the row size is `to.byteLength`. */
  download(to: HostData, from: DeviceBuffer, row: number): void;
  synchronize(): void;
  /** `close` destroys the event. */
  createEvent(options?: { readonly isTimed?: boolean }): GpuEvent;
  close(): void;
}

/** A position in a device's queue of operations. It is complete until it is first recorded. */
export interface GpuEvent {
  /** Moves the event to the end of the operations queued so far. */
  record(): void;
  /** Never blocks. */
  isComplete(): boolean;
  /** Blocks until the event is complete, without waiting for later operations. */
  synchronize(): void;
  /** The device time from `start` to this event. Both must be timed and complete. */
  getElapsedMs(start: this): number;
}

export interface KvPoolShape {
  readonly cacheCount: number;
  readonly pageCount: number;
  /** Tokens per page. */
  readonly pageSize: number;
  /** One page of one cache. */
  readonly pageBytes: number;
  /** The slot size of each row in one page of one cache. Absent if the caches differ, or if the model has cache groups. */
  readonly rowSlotBytes?: readonly number[];
}

export interface GpuKvPool extends PoolMemory {
  readonly caches: readonly DeviceBuffer[];
  /** See `RunnerLimits.canCopySlots`. The scratch page is the last one. */
  readonly canCopySlots?: boolean;
  /** Queues `input.pageCopies` and calls `launchForwardPass`, both ordered against the pool's reads and writes. */
  queueStep(input: ModelRunnerInput, launchForwardPass: () => void): void;
}

/**
 * Runs `callback`, and throws a `DeviceLostError` if it failed because of a kernel fault. A fault is sticky: every call
 * fails until the process exits. A failed allocation is not.
 */
export function withFaultCheck<Result>(device: Pick<GpuDevice, 'synchronize'>, callback: () => Result): Result {
  try {
    return callback();
  } catch (error) {
    try {
      device.synchronize();
    } catch (fault) {
      throw new DeviceLostError(`The GPU has failed (${(fault as Error).message})`);
    }
    throw error;
  }
}

/** A node that the provider cannot run fails the load, instead of silently falling back to the CPU. */
export function createGpuSessionOptions(provider: ExecutionProvider): SessionOptions {
  return { threads: 1, config: { 'session.disable_cpu_ep_fallback': '1' }, provider };
}
