import { describeTopKOutputs } from '../../graph/decoder-graph.ts';
import { ONNX_DATA_TYPES } from '../../graph/onnx/data-types.ts';
import type { SamplerOutput, SamplingRequest } from '../../runner.ts';
import type { HostLogits } from '../../sampling/host-logits.ts';
import { HostSampler } from '../../sampling/host-sampler.ts';
import { resolveShape, type StepLimits, type StepShape } from '../../step-tensors.ts';
import type { GpuDevice } from '../gpu-device.ts';
import type { DeviceLogits, GpuSampler } from '../gpu-sampler.ts';

/** Samples on the host, from the graph's top-k outputs and from whole logits rows where those do not suffice. */
export class TopKSampler implements GpuSampler {
  private readonly device: GpuDevice;
  private readonly sampler: HostSampler;
  private readonly hostLogits: HostLogits;
  private readonly graphOutputs;
  private output: SamplerOutput | undefined;

  constructor(device: GpuDevice, logits: DeviceLogits, limits: StepLimits, candidateCount: number) {
    const allocateColumns = (columnCount: number) =>
      device.allocateStaging(limits.maxLogitsRows * columnCount * Int32Array.BYTES_PER_ELEMENT);
    this.device = device;
    this.sampler = new HostSampler(limits.vocabularySize);
    this.hostLogits = {
      candidateCount,
      candidateIds: new Int32Array(allocateColumns(candidateCount)),
      candidateLogits: new Float32Array(allocateColumns(candidateCount)),
      sumExp: new Float32Array(allocateColumns(1)),
      temperatureScaledSumExp: new Float32Array(allocateColumns(1)),
      readLogits: (row) => logits.readRow(row),
    };
    this.graphOutputs = describeTopKOutputs(candidateCount).map((output) => ({
      ...output,
      buffer: device.allocate(this.hostLogits[output.name].byteLength),
    }));
  }

  bindOutputs(stepShape: StepShape): void {
    for (const { name, type, shape, buffer } of this.graphOutputs) {
      this.device.session.bindOutput(name, buffer, ONNX_DATA_TYPES[type], resolveShape(shape, stepShape));
    }
  }

  sample(requests: readonly SamplingRequest[]): void {
    const { device, hostLogits } = this;
    const endRow = requests.reduce((max, { firstRow, rowCount }) => Math.max(max, firstRow + rowCount), 0);
    for (const { name, shape, buffer } of endRow > 0 ? this.graphOutputs : []) {
      device.download(hostLogits[name].subarray(0, endRow * shape[1]), buffer, 0);
    }
    device.synchronize();
    this.output = this.sampler.sample(hostLogits, requests);
  }

  readOutput(): SamplerOutput {
    return this.output!;
  }
}
