import type { CudaStream, DeviceBuffer } from '../../../native/addon.ts';
import type { RunnerLimits, SamplerOutput, SamplingRequest } from '../../runner.ts';
import type { FusedKernels } from '../cuda/fused-kernels.ts';
import { packKernelParameter } from '../cuda/kernel-module.ts';
import {
  getSamplingLaunches,
  getScratchBytes,
  RESOLVE_TOKENS_LAUNCHES,
  type SamplingFeatures,
} from '../cuda/sampling-module.ts';
import type { CudaDevice } from '../cuda-device.ts';
import type { GpuSampler } from '../gpu-sampler.ts';
import { BatchedSampler } from './batched-sampler.ts';
import { SampleBatch } from './sample-batch.ts';
import { getSlotWordCount } from './token-state-slots.ts';

/** The distinct prompt tokens of about a hundred long prompts that start decoding in one step. */
const MAX_UPDATE_COUNT = 2 ** 19;
/** Each choice of a prompt samples from the prompt's last row. This is twice as many as a request can have. */
const MAX_SAMPLES_PER_ROW = 256;
/** Of the free memory. A choice with penalties, a bias or `minTokens` needs a slot of 4 bytes for each token id. */
const MAX_STATE_MEMORY_FRACTION = 1 / 32;

type SamplerLimits = Pick<RunnerLimits, 'vocabularySize' | 'maxLogitsRows'>;

/** Encodes the launches for every combination of features now, so that no step waits for a kernel to load. */
function encodeSamplingLaunches(kernels: FusedKernels, vocabularySize: number) {
  const launchLists = Array.from({ length: 8 }, (_, bits) => {
    const features = { hasUpdates: (bits & 1) > 0, hasHistograms: (bits & 2) > 0, hasLogprobs: (bits & 4) > 0 };
    return kernels.encodeLaunches(getSamplingLaunches(vocabularySize, features));
  });
  return ({ hasUpdates, hasHistograms, hasLogprobs }: SamplingFeatures) =>
    launchLists[Number(hasUpdates) + 2 * Number(hasHistograms) + 4 * Number(hasLogprobs)]!;
}

/** Samples from logits in device memory, on the device's stream. It allocates all its memory when it is constructed. */
export class CudaSampler implements GpuSampler {
  /** An int32 for each sample of the last step, with 0 for an error code. The address is fixed. */
  readonly sampledTokens: DeviceBuffer;
  private readonly sampler: BatchedSampler;
  private readonly stream: CudaStream;
  private readonly resolveLaunches: readonly number[];

  constructor(
    device: Pick<CudaDevice, 'stream' | 'allocateStaging'>,
    kernels: FusedKernels,
    logits: DeviceBuffer,
    { vocabularySize, maxLogitsRows }: SamplerLimits,
  ) {
    const { stream } = device;
    this.stream = stream;
    this.resolveLaunches = kernels.encodeLaunches(RESOLVE_TOKENS_LAUNCHES);
    const getLaunches = encodeSamplingLaunches(kernels, vocabularySize);
    const maxSampleCount = MAX_SAMPLES_PER_ROW * maxLogitsRows;
    const limits = { vocabularySize, maxJobCount: maxLogitsRows, maxUpdateCount: MAX_UPDATE_COUNT, maxSampleCount };
    const batch = new SampleBatch(limits, (bytes) => device.allocateStaging(bytes));
    const slotBytes = 4 * getSlotWordCount(vocabularySize);
    const maxStateBytes = MAX_STATE_MEMORY_FRACTION * stream.getMemoryInfo().freeBytes;
    const slotCount = Math.max(1, Math.min(maxLogitsRows, Math.floor(maxStateBytes / slotBytes)));
    const input = stream.allocate(4 * batch.inputWordCount);
    const tokenStates = stream.allocate(slotCount * slotBytes);
    const emptySlot = stream.allocate(slotBytes);
    const scratch = getScratchBytes(vocabularySize, maxLogitsRows).map((bytes) => stream.allocate(bytes));
    const results = stream.allocate(batch.results.byteLength);
    this.sampledTokens = stream.allocate(4 * maxSampleCount);
    const buffers = [logits, input, tokenStates, ...scratch, results, this.sampledTokens];
    const addresses = buffers.map(({ address }) => BigInt(address));
    this.sampler = new BatchedSampler(batch, slotCount, {
      clearSlot: (offset) =>
        stream.copy({ address: tokenStates.address + 4 * offset, byteLength: slotBytes }, emptySlot),
      launch: (firstSample) => {
        const used = batch.finish(firstSample);
        for (const { offset, words } of used.uploads) {
          stream.copy({ address: input.address + 4 * offset, byteLength: words.byteLength }, words);
        }
        stream.launch(getLaunches(batch), batch.jobCount, packKernelParameter(addresses, used.scalars));
        stream.copy(used.results, { address: results.address, byteLength: used.results.byteLength });
      },
      synchronize: () => stream.synchronize(),
    });
  }

  /** Queues the uploads, the kernels and one download. */
  sample(requests: readonly SamplingRequest[]): void {
    this.sampler.sample(requests);
  }

  /** The stream must have completed the operations of `sample`. */
  readOutput(): SamplerOutput {
    return this.sampler.readOutput();
  }

  resolveTokens(tokens: DeviceBuffer, sources: DeviceBuffer, tokenCount: number): void {
    const addresses = [sources, this.sampledTokens, tokens].map(({ address }) => BigInt(address));
    this.stream.launch(this.resolveLaunches, tokenCount, packKernelParameter(addresses, { rowCount: tokenCount }));
  }
}
