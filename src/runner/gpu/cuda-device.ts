import { SetupError } from '../../common/errors.ts';
import {
  type Addon,
  type CudaStream,
  type DeviceBuffer,
  getErrorSummary,
  type HostData,
  type Session,
  type SessionOptions,
} from '../../native/addon.ts';
import { formatGibibytes } from '../kv-memory-budget.ts';
import { CudaEvent } from './cuda-event.ts';
import { CudaKvPool, sliceBuffer } from './cuda-kv-pool.ts';
import { createGpuSessionOptions, type GpuDevice, type GpuKvPool, type KvPoolShape } from './gpu-device.ts';

export const isCudnnEnabled = () => process.env.ORT_ENABLE_CUDNN_FLASH_ATTENTION === '1';

/** A step's copies and the provider's kernels share one stream, which the provider never synchronizes. */
export class CudaDevice implements GpuDevice {
  private readonly addon: Addon;
  private readonly runtimeLibrary: string;
  readonly stream: CudaStream;
  readonly session: Session;
  private readonly sessionOptions: SessionOptions;
  private readonly sessions: Session[] = [];
  private readonly copyStream: CudaStream;
  private pool: CudaKvPool | undefined;

  constructor(addon: Addon, runtimeLibrary: string, model: Uint8Array, capturesCudaGraphs: boolean) {
    this.addon = addon;
    this.runtimeLibrary = runtimeLibrary;
    this.stream = new addon.CudaStream(runtimeLibrary);
    this.copyStream = new addon.CudaStream(runtimeLibrary);
    const options = {
      has_user_compute_stream: '1',
      user_compute_stream: String(this.stream.address),
      enable_cuda_graph: capturesCudaGraphs ? '1' : '0',
      // Otherwise the attention kernel would depend on whether cuDNN happens to be installed.
      enable_cudnn: isCudnnEnabled() ? '1' : '0',
    };
    this.sessionOptions = createGpuSessionOptions({ name: 'CUDA', memoryName: 'Cuda', options });
    this.session = this.openSession(model);
  }

  openSession(model: Uint8Array): Session {
    const session = new this.addon.Session(model, this.sessionOptions);
    session.setRunConfigEntry('disable_synchronize_execution_providers', '1');
    this.sessions.push(session);
    return session;
  }

  allocate(bytes: number): DeviceBuffer {
    return this.stream.allocate(bytes);
  }

  allocateStaging(bytes: number): ArrayBuffer {
    const memory = this.addon.allocate(bytes);
    this.stream.pinHostMemory(new Uint8Array(memory));
    return memory;
  }

  allocateMapped(bytes: number): { host: Uint8Array; buffer: DeviceBuffer } {
    const host = new Uint8Array(this.addon.allocate(bytes));
    try {
      return { host, buffer: this.stream.mapHostMemory(host) };
    } catch (error) {
      // Otherwise `withGpuErrorContext` would report CUDA's "out of memory" as a lack of device memory.
      const summary = `CUDA cannot pin ${formatGibibytes(bytes)} of host memory: ${getErrorSummary(error)}.`;
      throw new SetupError(`${summary} Free host memory, or use --device cpu.`, { cause: error });
    }
  }

  /** Frees any previous pool. */
  allocatePool(shape: KvPoolShape): GpuKvPool {
    if (this.pool) this.stream.free(this.pool.buffer);
    this.pool = new CudaKvPool(this.stream, this.copyStream, shape, this.runtimeLibrary);
    return this.pool;
  }

  upload(to: DeviceBuffer, from: HostData): void {
    this.stream.copy(to, from);
  }

  download(to: HostData, from: DeviceBuffer, row: number): void {
    this.stream.copy(to, sliceBuffer(from, row * to.byteLength, to.byteLength));
  }

  synchronize(): void {
    this.stream.synchronize();
  }

  createEvent({ isTimed = false } = {}): CudaEvent {
    return new CudaEvent(this.stream, isTimed);
  }

  close(): void {
    // Closing a stream waits for its work, so nothing uses the pool when `stream` frees it.
    this.copyStream.close();
    for (const session of this.sessions) session.close();
    this.stream.close();
  }
}
