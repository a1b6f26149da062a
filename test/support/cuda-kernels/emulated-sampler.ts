// CudaSampler with emulated kernels, on a stream whose operations run as late as CUDA allows.
import { GREEDY_SAMPLING } from '../../../src/common/sampling-options.ts';
import { createSamplingSpec, SamplingModule } from '../../../src/runner/gpu/cuda/sampling-module.ts';
import { CudaSampler } from '../../../src/runner/gpu/sampling/cuda-sampler.ts';
import { SimulatedStream, toBytes } from '../simulated-stream.ts';
import { createEmulatedLauncher, SMALL_GPUS } from './emulator.ts';

export const SAMPLING_MODULE = new SamplingModule(createSamplingSpec(SMALL_GPUS.mma));
const launchKernels = createEmulatedLauncher(SAMPLING_MODULE);

export function createSamplingParams(options) {
  return { ...GREEDY_SAMPLING, temperature: 1, choice: 0, promptLength: 0, minTokens: 0, stopTokenIds: [], ...options };
}

/**
 * Returns a function that samples one step from the logits `rows`. Its result is a `SamplerOutput` with the step's
 * `sampledTokens` on the device, `uploadBytes` and `synchronizeCount`.
 */
export function createEmulatedSampler(rows, { maxLogitsRows = 64, freeBytes = 2 ** 30 } = {}) {
  const vocabularySize = rows[0].length;
  let counters;
  const stream = new (class extends SimulatedStream {
    getMemoryInfo = () => ({ freeBytes });
    launch = (...args) => this.queueOperation(() => launchKernels(...args));

    copy(to, from) {
      if (ArrayBuffer.isView(from)) counters.uploadBytes += from.byteLength;
      super.copy(to, from);
    }

    synchronize() {
      counters.synchronizeCount++;
      super.synchronize();
    }
  })();
  const logits = stream.allocate(4 * rows.length * vocabularySize);
  for (const [index, row] of rows.entries()) toBytes(logits).set(toBytes(row), index * row.byteLength);
  const device = { stream, allocateStaging: (bytes) => new ArrayBuffer(bytes) };
  const kernels = { encodeLaunches: (launches) => launches };
  const sampler = new CudaSampler(device, kernels, logits, { vocabularySize, maxLogitsRows });
  return (requests) => {
    counters = { uploadBytes: 0, synchronizeCount: 0 };
    sampler.sample(requests);
    stream.advance(Infinity);
    const output = sampler.readOutput();
    const sampledTokens = new Int32Array(toBytes(sampler.sampledTokens).buffer).slice(0, output.tokens.length);
    return { ...output, ...counters, sampledTokens };
  };
}
