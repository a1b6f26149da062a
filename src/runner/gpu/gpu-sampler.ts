import type { DeviceBuffer } from '../../native/addon.ts';
import type { SamplerOutput, SamplingRequest } from '../runner.ts';
import type { StepShape } from '../step-tensors.ts';
import type { GpuDevice } from './gpu-device.ts';

/** Samples from the logits that the last forward pass left on the device. */
export interface GpuSampler {
  /** Binds the graph outputs that the sampler reads in addition to the logits. */
  bindOutputs?(stepShape: StepShape): void;
  /** Queues the work on the device. A sampler without `resolveTokens` may wait for it. */
  sample(requests: readonly SamplingRequest[]): void;
  /** Requires that the work queued by `sample` is complete. */
  readOutput(): SamplerOutput;
  /**
   * Queues a copy of `tokenCount` token ids from `sources` to `tokens`, in which a source of `-1 - i` is replaced by
   * sample `i` of the last `sample` call. Present if the samples stay on the device, which lets steps overlap.
   */
  resolveTokens?(tokens: DeviceBuffer, sources: DeviceBuffer, tokenCount: number): void;
}

/** A step's logits in device memory, as f32 rows. */
export class DeviceLogits {
  readonly buffer: DeviceBuffer;
  private readonly device: GpuDevice;
  private readonly hostRow: Float32Array;

  constructor(device: GpuDevice, maxRowCount: number, vocabularySize: number) {
    const rowBytes = vocabularySize * Float32Array.BYTES_PER_ELEMENT;
    this.device = device;
    this.buffer = device.allocate(maxRowCount * rowBytes);
    this.hostRow = new Float32Array(device.allocateStaging(rowBytes));
  }

  /** Synchronizes the device. The next call overwrites the result. */
  readRow(row: number): Float32Array {
    this.device.download(this.hostRow, this.buffer, row);
    this.device.synchronize();
    return this.hostRow;
  }
}
