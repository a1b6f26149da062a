import type { CudaStream } from '../../native/addon.ts';
import type { GpuEvent } from './gpu-device.ts';

/** A CUDA event that is always recorded on one stream. */
export class CudaEvent implements GpuEvent {
  private readonly stream: CudaStream;
  readonly handle: number;

  constructor(stream: CudaStream, isTimed = false) {
    this.stream = stream;
    this.handle = stream.createEvent(isTimed);
  }

  record(): void {
    this.stream.recordEvent(this.handle);
  }

  isComplete(): boolean {
    return this.stream.isEventComplete(this.handle);
  }

  synchronize(): void {
    this.stream.synchronizeEvent(this.handle);
  }

  getElapsedMs(start: this): number {
    return this.stream.getElapsedMs(start.handle, this.handle);
  }
}
